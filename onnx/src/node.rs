//! A node as an operator's import function sees it: operands, attributes and outputs.

use anyshape_core::{DType, Dim, Tensor};
use anyshape_graph::{Graph, NodeId};

use crate::error::{Problem, Result, ensure, invalid, unsupported};
use crate::scope::{Attributes, Scope};
use crate::strings::{Strings, decoded};
use crate::value::Value;
use crate::{proto, tensor};

pub struct Node<'s, 'm> {
    pub proto: &'m proto::Node,
    pub name: String,
    /// The version of the operator's domain that the model uses.
    pub opset: i64,
    pub inputs: Vec<Value>,
    pub attributes: Attributes<'m>,
    pub scope: &'s Scope<'m>,
}

/// Operands and outputs.
impl Node<'_, '_> {
    pub fn value(&self, position: usize) -> &Value {
        self.inputs.get(position).unwrap_or(&Value::Absent)
    }

    /// A copy of this node with other operands.
    pub fn with_inputs(&self, inputs: impl IntoIterator<Item = Option<NodeId>>) -> Self {
        self.with_values(
            inputs.into_iter().map(|x| x.map_or(Value::Absent, Value::Tensor)).collect(),
        )
    }

    /// As [`Node::with_inputs`], for operands of any kind.
    pub fn with_values(&self, inputs: Vec<Value>) -> Self {
        Self { inputs, name: self.name.clone(), attributes: self.attributes.clone(), ..*self }
    }

    /// A tensor operand that may be left out.
    pub fn optional(&self, position: usize) -> Result<Option<NodeId>> {
        match self.value(position) {
            Value::Tensor(id) => Ok(Some(*id)),
            Value::Absent => Ok(None),
            Value::Strings { .. } => unsupported!("input {position} cannot hold strings"),
            _ => invalid!("input {position} must be a tensor"),
        }
    }

    /// An operand that is a tensor of strings.
    pub fn strings(&self, position: usize) -> Result<Strings> {
        let missing = || Problem::Invalid(format!("input {position} must be a tensor of strings"));
        Strings::of(self.value(position)).ok_or_else(missing)
    }

    pub fn input(&self, position: usize) -> Result<NodeId> {
        let missing = || Problem::Invalid(format!("input {position} is missing"));
        self.optional(position)?.ok_or_else(missing)
    }

    /// The first `N` operands.
    pub fn inputs<const N: usize>(&self) -> Result<[NodeId; N]> {
        let mut ids = [NodeId::new(0); N];
        for (position, id) in ids.iter_mut().enumerate() {
            *id = self.input(position)?;
        }
        Ok(ids)
    }

    /// Every operand. There is at least one.
    pub fn variadic(&self) -> Result<Vec<NodeId>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// Whether the model names the output at this position.
    pub fn wants(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| !name.is_empty())
    }

    /// The elements of `x`, which must be known on import. Use it only for what decides a rank or
    /// axes: if `x` comes from an input, the model is compiled again for each value.
    pub fn known(&self, g: &Graph, x: NodeId) -> Result<Tensor> {
        let empty = g.ty(x).fixed_shape().filter(|shape| shape.contains(&0));
        if let Some(shape) = empty {
            return Ok(Tensor::from_bytes(g.dtype(x), &shape, &[])?);
        }
        g.as_tensor(x).ok_or_else(|| Problem::NeedsValue { value: x, node: self.name.clone() })
    }

    /// The elements of `x` as integers, which must be known on import; see [`Node::known`].
    pub fn known_ints(&self, g: &Graph, x: NodeId) -> Result<Vec<i64>> {
        ensure!(!g.dtype(x).is_float(), "it needs integers, not {}", g.dtype(x));
        Ok(self.known(g, x)?.scalars().map(|value| value.to_int() as i64).collect())
    }

    /// The elements of a short list of integers. Those that depend on data become symbols called
    /// `name`, which may be negative. If the length is known from elsewhere, reshape to it first.
    pub fn sizes(&self, g: &mut Graph, x: NodeId, name: &str) -> Result<Vec<Dim>> {
        if g.ty(x).count().as_const().is_none() || g.as_tensor(x).is_some() {
            return Ok(self.known_ints(g, x)?.into_iter().map(Dim::from).collect());
        }
        Ok(g.bind(x, name)?)
    }

    /// Integers that are the attribute `name` in early opsets, and a known operand in later ones.
    pub fn ints_or_input(
        &self,
        g: &Graph,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<i64>>> {
        match self.optional(position)? {
            Some(x) => self.known_ints(g, x).map(Some),
            None => Ok(self.ints(name).map(<[i64]>::to_vec)),
        }
    }

    /// Sizes that are the attribute `name` in early opsets, and an operand in later ones. The
    /// operand may depend on sizes and data.
    pub fn sizes_or_input(
        &self,
        g: &mut Graph,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<Dim>>> {
        match self.optional(position)? {
            Some(x) => self.sizes(g, x, name).map(Some),
            None => Ok(self.ints(name).map(|ints| ints.iter().map(|&n| n.into()).collect())),
        }
    }
}

/// Attributes. Writers may leave out a value of 0, so one that is present and empty is 0.
impl<'m> Node<'_, 'm> {
    pub fn attribute(&self, name: &str) -> Option<&'m proto::Attribute> {
        self.attributes.iter().find(|(known, _)| *known == name).map(|found| found.1)
    }

    /// A copy of this node in which `attributes` replace those of the same names.
    pub fn with_attributes<'a>(&'a self, attributes: &'a [proto::Attribute]) -> Node<'a, 'a> {
        let added = attributes.iter().map(|attribute| (attribute.name.as_str(), attribute));
        let attributes = added.chain(self.attributes.iter().copied()).collect();
        Node { inputs: self.inputs.clone(), name: self.name.clone(), attributes, ..*self }
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(|a| a.i.or(a.f.map(|f| f as i64)).unwrap_or(0))
    }

    /// Whether an integer attribute is present and not 0.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.attribute(name).map(|a| a.f.map(f64::from).or(a.i.map(|i| i as f64)).unwrap_or(0.0))
    }

    pub fn ints(&self, name: &str) -> Option<&'m [i64]> {
        self.attribute(name).map(|a| a.i.as_ref().map_or(&a.ints[..], std::slice::from_ref))
    }

    pub fn floats(&self, name: &str) -> Option<&'m [f32]> {
        self.attribute(name).map(|a| a.f.as_ref().map_or(&a.floats[..], std::slice::from_ref))
    }

    /// Text that is not UTF-8 reads as `?`, which no operator accepts.
    pub fn string(&self, name: &str) -> Option<&'m str> {
        self.attribute(name).map(|a| str::from_utf8(a.s.as_deref().unwrap_or(&[])).unwrap_or("?"))
    }

    /// A string that is data, and so must be UTF-8.
    pub fn text(&self, name: &str) -> Result<Option<&'m str>> {
        self.attribute(name).map(|a| decoded(a.s.as_deref().unwrap_or(&[]))).transpose()
    }

    /// A list of strings, or the elements of a tensor of strings. It is empty if it is left out.
    pub fn texts(&self, name: &str) -> Result<Vec<&'m str>> {
        let list =
            self.attribute(name).map(|a| a.t.as_ref().map_or(&a.strings, |it| &it.string_data));
        list.into_iter().flatten().map(|bytes| decoded(bytes)).collect()
    }

    pub fn graph(&self, name: &str) -> Option<&'m proto::Graph> {
        self.attribute(name)?.g.as_deref()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let stored = self.attribute(name).and_then(|a| a.t.as_deref());
        Ok(stored.map(|stored| self.scope.model.storage().tensor(stored)).transpose()?)
    }

    /// An element type. 0 counts as left out.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let code = self.int(name).filter(|&code| code != 0);
        code.map(|code| tensor::dtype(code).map_err(Problem::Unsupported)).transpose()
    }

    /// The attribute `axis` for a tensor of this rank, counted from the start.
    pub fn axis(&self, g: &Graph, default: i64, rank: usize) -> Result<usize> {
        Ok(g.axis(self.int("axis").unwrap_or(default), rank)?)
    }

    /// An attribute that has no default: `n.required("k", Node::int)`.
    pub fn required<T>(&self, name: &str, get: fn(&Self, &str) -> Option<T>) -> Result<T> {
        get(self, name)
            .ok_or_else(|| Problem::Invalid(format!("the attribute `{name}` is missing")))
    }
}

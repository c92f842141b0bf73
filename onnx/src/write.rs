//! Writes small ONNX models, for tests.
//!
//! ```
//! use anyshape_core::DType::F32;
//! use anyshape_onnx::{OnnxFile, Options, write::Writer};
//!
//! let bytes = Writer::new(17)
//!     .input("x", F32, "batch, 3")
//!     .ints("axes", &[1])
//!     .node("ReduceSum", "x, axes", "y", &[("keepdims", 0.into())])
//!     .output("y")
//!     .bytes();
//! let graph = OnnxFile::from_bytes(&bytes)?.import(&Options::default())?;
//! assert_eq!(graph.rank(graph.outputs()[0].1), 1);
//! # Ok::<(), anyshape_onnx::Error>(())
//! ```
//!
//! Lists of names and sizes are separated by commas. An empty entry is an operand left out.

use anyshape_core::{DType, Tensor};
use prost::Message;

use crate::{proto, tensor};

/// A model, a subgraph or a function's body.
#[derive(Clone, Default)]
pub struct Writer {
    model: proto::Model,
    graph: proto::Graph,
}

/// An attribute's value. Make one with `into`.
#[derive(Clone)]
pub struct Attribute(proto::Attribute);

macro_rules! attributes {
    ($($from:ty, $kind:literal, $field:ident: |$x:ident| $value:expr;)*) => {$(
        impl From<$from> for Attribute {
            fn from($x: $from) -> Self {
                Self(proto::Attribute { kind: $kind, $field: $value, ..Default::default() })
            }
        }
    )*};
}

attributes! {
    f64, 1, f: |x| Some(x as f32);
    i64, 2, i: |x| Some(x);
    DType, 2, i: |x| Some(x.onnx_number().into());
    &str, 3, s: |x| Some(x.into());
    Tensor, 4, t: |x| Some(tensor::to_proto("", &x).into());
    Writer, 5, g: |x| Some(proto::Graph { name: "body".into(), ..x.graph }.into());
    &[f32], 6, floats: |x| x.to_vec();
    &[i64], 7, ints: |x| x.to_vec();
    &[&str], 8, strings: |x| x.iter().map(|&text| text.into()).collect();
}

impl<const N: usize> From<[f32; N]> for Attribute {
    fn from(values: [f32; N]) -> Self {
        values[..].into()
    }
}

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(values: [i64; N]) -> Self {
        values[..].into()
    }
}

impl Attribute {
    /// Within a function, the attribute of the call that has this name.
    pub fn reference(name: &str) -> Self {
        Self(proto::Attribute { ref_attr_name: name.into(), ..Default::default() })
    }
}

fn list(text: &str) -> Vec<String> {
    text.split(',').filter(|_| !text.is_empty()).map(|entry| entry.trim().to_owned()).collect()
}

fn named(attributes: &[(&str, Attribute)]) -> Vec<proto::Attribute> {
    let named = |(name, value): &(&str, Attribute)| proto::Attribute {
        name: (*name).to_owned(),
        ..value.0.clone()
    };
    attributes.iter().map(named).collect()
}

fn typed(name: &str, dtype: DType, shape: Option<&str>) -> proto::ValueInfo {
    let size = |size: String| match size.parse() {
        Ok(value) => proto::Size { value: Some(value), name: None },
        Err(_) => proto::Size { value: None, name: Some(size) },
    };
    let shape = shape.map(|text| proto::Shape { dim: list(text).into_iter().map(size).collect() });
    let tensor = Some(proto::TensorType { elem_type: dtype.onnx_number(), shape });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor, ..Default::default() }) }
}

impl Writer {
    /// An empty model in this version of the standard domain. For a subgraph, use `default`.
    pub fn new(opset: i64) -> Self {
        let model = proto::Model { ir_version: 10, ..Default::default() };
        Self { model, graph: proto::Graph::default() }.opset("", opset)
    }

    /// Uses another domain too.
    pub fn opset(mut self, domain: &str, version: i64) -> Self {
        self.model.opset_import.push(proto::Opset { domain: domain.into(), version });
        self
    }

    pub fn metadata(mut self, key: &str, value: &str) -> Self {
        self.model.metadata_props.push(proto::Entry { key: key.into(), value: value.into() });
        self
    }

    /// Adds an input. Each size is a number or a name.
    pub fn input(mut self, name: &str, dtype: DType, shape: &str) -> Self {
        self.graph.input.push(typed(name, dtype, Some(shape)));
        self
    }

    /// Adds an input with no declared rank, as subgraphs often have.
    pub fn unranked(mut self, name: &str, dtype: DType) -> Self {
        self.graph.input.push(typed(name, dtype, None));
        self
    }

    /// Adds an input that is a sequence of tensors with no declared rank.
    pub fn sequence(mut self, name: &str, dtype: DType) -> Self {
        let elem_type = typed(name, dtype, None).ty.map(Box::new);
        let ty = proto::Type {
            sequence: Some(proto::ContainerType { elem_type }),
            ..Default::default()
        };
        self.graph.input.push(proto::ValueInfo { name: name.into(), ty: Some(ty) });
        self
    }

    /// Adds outputs with no declared type.
    pub fn output(self, names: &str) -> Self {
        list(names).iter().fold(self, |writer, name| writer.untyped_output(name))
    }

    /// Adds one, whose name may have commas.
    pub fn untyped_output(mut self, name: &str) -> Self {
        self.graph.output.push(proto::ValueInfo { name: name.into(), ty: None });
        self
    }

    pub fn typed_output(mut self, name: &str, dtype: DType, shape: &str) -> Self {
        self.graph.output.push(typed(name, dtype, Some(shape)));
        self
    }

    /// Adds an initializer.
    pub fn constant(mut self, name: &str, value: &Tensor) -> Self {
        self.graph.initializer.push(tensor::to_proto(name, value));
        self
    }

    /// Adds an initializer that is an `i64` vector.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.constant(name, &Tensor::new(&[values.len()], values).expect("a short vector"))
    }

    /// Adds an initializer of rank 0.
    pub fn scalar(self, name: &str, value: impl Into<anyshape_core::Scalar>) -> Self {
        self.constant(name, &Tensor::scalar(value.into()))
    }

    /// Adds an initializer that has the type and shape of `like`, and its data in another file.
    pub fn external(mut self, name: &str, like: &Tensor, location: &str, offset: usize) -> Self {
        let entries = [("location", location.to_owned()), ("offset", offset.to_string())];
        let entries =
            entries.map(|(key, text)| proto::Entry { key: key.into(), value: text.into() });
        self.graph.initializer.push(proto::Tensor {
            raw_data: None,
            data_location: 1,
            external_data: entries.into(),
            ..tensor::to_proto(name, like)
        });
        self
    }

    /// Adds a node, named after its first output. `operator` may start with a domain and a dot.
    pub fn node(
        mut self,
        operator: &str,
        inputs: &str,
        outputs: &str,
        attributes: &[(&str, Attribute)],
    ) -> Self {
        let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
        let output = list(outputs);
        self.graph.node.push(proto::Node {
            name: output.first().cloned().unwrap_or_default(),
            input: list(inputs),
            output,
            op_type: op_type.into(),
            domain: domain.into(),
            attribute: named(attributes),
            overload: String::new(),
        });
        self
    }

    /// Adds a node that has no attributes.
    pub fn op(self, operator: &str, inputs: &str, outputs: &str) -> Self {
        self.node(operator, inputs, outputs, &[])
    }

    /// Adds a function called `domain.Name`, with the nodes, outputs and opsets of `body`.
    pub fn function(
        mut self,
        name: &str,
        inputs: &str,
        defaults: &[(&str, Attribute)],
        body: Writer,
    ) -> Self {
        let (domain, name) = name.rsplit_once('.').unwrap_or(("", name));
        self.model.functions.push(proto::Function {
            name: name.into(),
            domain: domain.into(),
            input: list(inputs),
            output: body.graph.output.into_iter().map(|output| output.name).collect(),
            node: body.graph.node,
            opset_import: body.model.opset_import,
            attribute_proto: named(defaults),
            overload: String::new(),
        });
        self
    }

    /// The contents of the model's file.
    pub fn bytes(&self) -> Vec<u8> {
        proto::Model { graph: Some(self.graph.clone()), ..self.model.clone() }.encode_to_vec()
    }
}

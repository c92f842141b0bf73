//! The run-time semantics that the interpreter and the runtime share: how inputs bind symbols, how
//! loops iterate, and how failures are reported.

use std::fmt::Write;

use anyshape_core::dim::{Atom, Env, Names, Symbol};
use anyshape_core::{
    AlignedBytes, Class, Cond, DType, Dim, Guard, Port, Scalar, Sym, Tensor, TensorError,
    TensorType,
};

/// Why a run stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// An input is missing, unknown, or of the wrong type, rank or size.
    #[error("inputs do not fit the model\n  {}", .0.replace('\n', "\n  "))]
    Inputs(String),
    /// A node met data that it cannot work on, such as an index out of range.
    #[error("node `{node}` failed: {problem}")]
    Node {
        /// The node's name in the model.
        node: String,
        /// What was wrong with the data.
        problem: String,
    },
    /// See [`anyshape_core::cancel`].
    #[error("the work was cancelled")]
    Cancelled,
    /// A tensor could not be made.
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

/// A data-dependent failure of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An index was outside an axis of this size.
    Index(Dim),
    /// An integer was divided by zero.
    DivisionByZero,
}

impl Fault {
    /// The error for `node`. `detail` is the index that was out of range.
    pub fn error(&self, node: &str, detail: i64, syms: &[i64]) -> RunError {
        let problem = match self {
            Fault::Index(extent) => match extent.eval(Env::new(syms)) {
                Some(size) => format!("index {detail} is out of range for an axis of size {size}"),
                None => format!("index {detail} is out of range"),
            },
            Fault::DivisionByZero => "integer division by zero".to_owned(),
        };
        RunError::Node { node: node.to_owned(), problem }
    }
}

/// Fails if cancellation has been requested.
pub fn proceed() -> Result<(), RunError> {
    if anyshape_core::cancel::is_requested() { Err(RunError::Cancelled) } else { Ok(()) }
}

/// Evaluates the size of a loop's result. A symbol that no iteration bound counts as 0.
fn size_or_zero(size: &Dim, syms: &[i64]) -> usize {
    size.eval(Env::new(syms)).and_then(|size| size.try_into().ok()).unwrap_or(0)
}

/// The sizes of a tensor of this shape.
pub fn sizes(shape: &[Dim], syms: &[i64]) -> Result<Vec<usize>, RunError> {
    let size = |dim: &Dim| usize::try_from(dim.eval(Env::new(syms))?).ok();
    let sizes: Option<Vec<usize>> = shape.iter().map(size).collect();
    sizes.ok_or_else(overflow)
}

/// The output `name` without its first `count` axes, each of which must have size 1.
pub fn drop_axes(
    name: &str,
    tensor: Tensor,
    count: Option<&Dim>,
    syms: &[i64],
) -> Result<Tensor, RunError> {
    let Some(count) = count else { return Ok(tensor) };
    let (count, shape) = (count.eval(Env::new(syms)).ok_or_else(overflow)?, tensor.shape());
    match usize::try_from(count).ok().and_then(|count| shape.split_at_checked(count)) {
        Some((dropped, kept)) if dropped.iter().all(|&size| size == 1) => {
            Ok(tensor.reshaped(kept)?)
        }
        _ => Err(RunError::Inputs(format!(
            "output `{name}` has shape {shape:?}, so it cannot drop {count} leading axes of size 1"
        ))),
    }
}

/// The error for a size that has no value in an `i64`.
pub fn overflow() -> RunError {
    RunError::Inputs("a size within the model overflows".into())
}

/// Binds each next unbound symbol that is an axis of `declared` to the size of that axis.
pub fn bind(syms: &mut Vec<i64>, declared: &TensorType, actual: &Tensor) {
    for (dim, &size) in declared.shape.iter().zip(actual.shape()) {
        if dim.as_sym() == Some(Sym::new(syms.len())) {
            syms.push(size as i64);
        }
    }
}

/// The end of the error message for a tensor of the wrong element type, with advice on converting
/// it.
pub fn mismatch(held: DType, wanted: DType) -> String {
    let numpy = match wanted.class() {
        _ if wanted == DType::BF16 || wanted.is_narrow() => {
            return format!(
                "holds {held}, but must hold {wanted}; convert it, in Python with ml_dtypes"
            );
        }
        Class::Bool => "bool".to_owned(),
        Class::Signed => format!("int{}", wanted.bits()),
        Class::Unsigned => format!("uint{}", wanted.bits()),
        Class::Float => format!("float{}", wanted.bits()),
    };
    format!("holds {held}, but must hold {wanted}; convert it, in NumPy with .astype(\"{numpy}\")")
}

/// The prefix of a guard's origin if the user declared it, and no node needs it.
pub const DECLARED: &str = "the declared size";

/// A procedure's input types, and the symbols that they bind.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// The inputs, in order.
    pub inputs: Vec<Port>,
    /// Every symbol in scope.
    pub symbols: Vec<Symbol>,
}

impl Signature {
    /// Checks `inputs` against their declarations and adds the symbols that they bind to `syms`.
    pub fn accept(&self, syms: &mut Vec<i64>, inputs: &[Tensor]) -> Result<(), RunError> {
        if inputs.len() != self.inputs.len() {
            let (given, taken) = (inputs.len(), self.inputs.len());
            return Err(RunError::Inputs(format!("{given} were given, but it takes {taken}")));
        }
        for (Port { name, ty }, tensor) in self.inputs.iter().zip(inputs) {
            let (dtype, shape) = (tensor.dtype(), tensor.shape());
            let problem = if dtype != ty.dtype {
                mismatch(dtype, ty.dtype)
            } else if shape.len() != ty.shape.len() {
                let expected = Names(&self.symbols).show(&ty.shape);
                format!("has shape {shape:?}, but must have rank {}: {expected}", ty.shape.len())
            } else {
                bind(syms, ty, tensor);
                continue;
            };
            return Err(RunError::Inputs(format!("`{name}` {problem}")));
        }
        for (Port { name, ty }, tensor) in self.inputs.iter().zip(inputs) {
            for (axis, (dim, &size)) in ty.shape.iter().zip(tensor.shape()).enumerate() {
                if dim.eval(Env::new(syms)) != Some(size as i64) {
                    let expected = self.with_value(dim, syms);
                    let mut text =
                        format!("`{name}` axis {axis} is {size}, but must be {expected}");
                    self.list_sources(&mut text, &dim.equals(-1), None, syms);
                    return Err(RunError::Inputs(text));
                }
            }
        }
        Ok(())
    }

    /// Checks a guard whose symbols are all bound.
    pub fn check(&self, guard: &Guard, syms: &[i64]) -> Result<(), RunError> {
        if guard.cond.eval(Env::new(syms)) == Some(true) {
            return Ok(());
        }
        let (mut text, subject) = match self.as_limit(&guard.cond, syms) {
            Some((text, subject)) => (text, Some(subject)),
            None => (format!("it needs {}", Names(&self.symbols).show(&guard.cond)), None),
        };
        self.list_sources(&mut text, &guard.cond, subject, syms);
        if guard.origin.starts_with(DECLARED) {
            write!(text, "\nneeded by {}", guard.origin).expect("strings accept text");
        } else if !guard.origin.is_empty() {
            write!(text, "\nneeded by node `{}`", guard.origin).expect("strings accept text");
        }
        Err(RunError::Inputs(text))
    }

    /// Describes a failed condition as a limit on one input's axis, if it can be read as one.
    fn as_limit(&self, cond: &Cond, syms: &[i64]) -> Option<(String, Sym)> {
        let (Cond::Zero(dim) | Cond::NonZero(dim) | Cond::NonNegative(dim)) = cond else {
            return None;
        };
        // A symbol that stands alone on its side of the comparison gives the clearest message.
        let alone =
            |sign| dim.terms().iter().filter(|t| t.coefficient.signum() == sign).count() == 1;
        dim.terms().iter().rev().find_map(|term| {
            let ([Atom::Sym(sym)], sign @ (1 | -1)) = (&term.factors[..], term.coefficient) else {
                return None;
            };
            let limit = Dim::from(*sym) - dim * sign;
            (alone(sign) && !limit.mentions(|atom| *atom == Atom::Sym(*sym))).then_some(())?;
            let relation = match (cond, sign) {
                (Cond::Zero(_), _) => "be",
                (Cond::NonZero(_), _) => "not be",
                (_, 1) => "be at least",
                _ => "be at most",
            };
            let (source, limit) = (self.source(*sym)?, self.with_value(&limit, syms));
            Some((format!("{source} is {}, but must {relation} {limit}", syms[sym.get()]), *sym))
        })
    }

    fn with_value(&self, dim: &Dim, syms: &[i64]) -> String {
        let text = Names(&self.symbols).show(dim).to_string();
        match dim.eval(Env::new(syms)) {
            Some(value) if dim.as_const().is_none() => format!("{text} = {value}"),
            _ => text,
        }
    }

    fn source(&self, sym: Sym) -> Option<String> {
        self.inputs.iter().find_map(|Port { name, ty }| {
            let axis = ty.shape.iter().position(|dim| dim.as_sym() == Some(sym))?;
            Some(format!("`{name}` axis {axis}"))
        })
    }

    /// Adds a line that says where the symbols of `cond` got their values.
    fn list_sources(&self, text: &mut String, cond: &Cond, except: Option<Sym>, syms: &[i64]) {
        let mut mentioned = std::collections::BTreeSet::new();
        cond.visit(&mut |atom| match atom {
            Atom::Sym(sym) if Some(*sym) != except => _ = mentioned.insert(*sym),
            _ => {}
        });
        for (position, &sym) in mentioned.iter().enumerate() {
            text.push_str(if position == 0 { "\n" } else { "; " });
            text.push_str(&self.with_value(&sym.into(), syms));
            text.extend(self.source(sym).map(|source| format!(" from {source}")));
        }
    }
}

/// Runs the body of a Loop, on the host or on a device.
pub trait Looping {
    /// Runs one iteration. The first output, which says whether to go on, is on the host.
    fn iterate(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError>;

    /// A tensor of this type and shape that holds the elements of `parts`, one after another.
    fn stack(
        &mut self,
        dtype: DType,
        shape: &[usize],
        parts: &[Tensor],
    ) -> Result<Tensor, RunError> {
        stack(dtype, shape, parts)
    }
}

impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>, RunError>> Looping for F {
    fn iterate(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        self(inputs)
    }
}

/// Runs a loop's `body` on its `args`, of which the first two are on the host; see
/// [`crate::Kind::Loop`].
pub fn repeat(
    node: &str,
    carried: usize,
    results: &[TensorType],
    syms: &[i64],
    args: &[Tensor],
    mut body: impl Looping,
) -> Result<Vec<Tensor>, RunError> {
    let (limit, mut running) = (args[0].get(0).to_int(), args[1].get(0).is_true());
    let mut inputs = args[1..].to_vec();
    let mut stacks = vec![Vec::new(); results.len() - carried];
    let mut iteration = 0i64;
    while running && i128::from(iteration) < limit {
        inputs[0] = Tensor::scalar(Scalar::from(iteration));
        let mut outputs = body.iterate(&inputs)?.into_iter();
        running = outputs.next().is_some_and(|flag| flag.get(0).is_true());
        inputs[1..=carried].iter_mut().zip(&mut outputs).for_each(|(slot, next)| *slot = next);
        stacks.iter_mut().zip(outputs).for_each(|(stack, next)| stack.push(next));
        iteration += 1;
    }
    let mut outputs: Vec<Tensor> = inputs.drain(1..=carried).collect();
    for (parts, ty) in stacks.iter().zip(&results[carried..]) {
        outputs.push(body.stack(ty.dtype, &stack_shape(node, ty, parts, syms)?, parts)?);
    }
    Ok(outputs)
}

/// The shape of a loop's result of type `ty`, to which each iteration gave one of `parts`.
fn stack_shape(
    node: &str,
    ty: &TensorType,
    parts: &[Tensor],
    syms: &[i64],
) -> Result<Vec<usize>, RunError> {
    let Some(first) = parts.first().map(Tensor::shape) else {
        let others = ty.shape[1..].iter().map(|size| size_or_zero(size, syms));
        return Ok([0].into_iter().chain(others).collect());
    };
    // A part has one axis of the result's rows, or none.
    let row_axes = usize::from(first.len() == ty.shape.len());
    if let Some(odd) = parts.iter().find(|part| part.shape()[row_axes..] != first[row_axes..]) {
        let problem = format!("cannot stack the shapes {first:?} and {:?}", odd.shape());
        return Err(RunError::Node { node: node.to_owned(), problem });
    }
    let mut rows = parts.iter().map(|part| part.shape()[..row_axes].iter().product::<usize>());
    let rows = rows.try_fold(0, usize::checked_add).ok_or_else(overflow)?;
    Ok([&[rows], &first[row_axes..]].concat())
}

/// [`Looping::stack`] on the host.
pub fn stack(dtype: DType, shape: &[usize], parts: &[Tensor]) -> Result<Tensor, RunError> {
    let (mut bytes, mut end) = (AlignedBytes::for_tensor(dtype, shape)?, 0);
    for part in parts.iter().map(Tensor::as_bytes) {
        bytes[end..][..part.len()].copy_from_slice(part);
        end += part.len();
    }
    Ok(Tensor::from_aligned(dtype, shape, bytes)?)
}

/// Binds the symbols of a body's `results`, and checks that they have the sizes promised.
pub fn accept_results(
    node: &str,
    syms: &mut Vec<i64>,
    declared: &[TensorType],
    results: &[Tensor],
) -> Result<(), RunError> {
    declared.iter().zip(results).for_each(|(ty, tensor)| bind(syms, ty, tensor));
    for (ty, tensor) in declared.iter().zip(results) {
        let expected = sizes(&ty.shape, syms)?;
        if expected != tensor.shape() {
            let problem = format!("gave the shape {:?}, not {expected:?}", tensor.shape());
            return Err(RunError::Node { node: node.to_owned(), problem });
        }
    }
    Ok(())
}

//! Converts between Python objects and the builder's types.

use anyshape::binding::{self, Argument, OnnxAttribute};
use anyshape::{
    Axes, Condition, Coordinate, DType, Dim, Expr, Extent, Graph, Rng, Subscript, Value, keepdims,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PySlice, PyString};
use pyo3::{IntoPyObjectExt, intern};

use crate::arrays::DenseArray;
use crate::dlpack;

/// A part of the builder, whose reference counts are not atomic, in a Python object that any thread may drop.
pub struct UnderGil<T>(pub T);

// SAFETY: only Python objects hold this, and the builder never runs with the GIL released. The module is built for
// the stable ABI, which a Python without a GIL does not load. So one thread at a time touches the counts.
unsafe impl<T> Send for UnderGil<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for UnderGil<T> {}

#[derive(Clone)]
pub enum Kind {
    Value(Value),
    Dim(Dim),
    Condition(Condition),
    Expr(Expr),
    Rng(std::rc::Rc<Rng>),
}

/// What the classes of `anyshape._tracing` wrap, in their attribute `_term`.
#[pyclass(frozen, module = "anyshape._native")]
pub struct Term(UnderGil<Kind>);

#[pymethods]
impl Term {
    #[getter]
    fn kind(&self) -> &'static str {
        match self.0.0 {
            Kind::Value(_) => "Array",
            Kind::Dim(_) => "Dim",
            Kind::Condition(_) => "Condition",
            Kind::Expr(_) => "Expr",
            Kind::Rng(_) => "Generator",
        }
    }
}

pub fn term(object: &Bound<'_, PyAny>) -> Option<Kind> {
    let inner = object.getattr_opt(intern!(object.py(), "_term")).ok()??;
    Some(inner.cast::<Term>().ok()?.get().0.0.clone())
}

fn expected<T>(wanted: &str, object: &Bound<'_, PyAny>) -> PyResult<T> {
    Err(PyTypeError::new_err(format!("expected {wanted}, not {}", object.get_type().name()?)))
}

/// An argument of one of the builder's methods.
pub trait Read: Sized {
    fn read(object: &Bound<'_, PyAny>, graph: &Graph) -> PyResult<Self>;
}

macro_rules! read {
    ($($($type:ty),+ => |$object:ident, $graph:pat_param| $body:expr;)*) => {$($(
        impl Read for $type {
            fn read($object: &Bound<'_, PyAny>, $graph: &Graph) -> PyResult<Self> {
                $body
            }
        }
    )+)*};
}

read! {
    bool, i64, isize, u64, usize, f64, String => |object, _| object.extract();
    Py<PyAny> => |object, _| Ok(object.clone().unbind());
    DType => |object, _| DType::from_name(&object.extract::<String>()?).map_or_else(|| expected("a type", object), Ok);
    Argument => |object, _| Ok(match term(object) {
        Some(Kind::Value(value)) => Argument::Value(value),
        Some(Kind::Dim(dim)) => Argument::Dim(dim),
        Some(Kind::Condition(condition)) => Argument::Condition(condition),
        Some(_) => return expected("an array, outside `compute`", object),
        None if object.is_instance_of::<PyBool>() => Argument::Bool(object.extract()?),
        None if object.is_instance_of::<PyInt>() => Argument::Int(object.extract()?),
        // NumPy's `float64` is a subclass, and has a type of its own.
        None if object.is_exact_instance_of::<PyFloat>() => Argument::Float(object.extract()?),
        None if dlpack::is_capsule(object) => Argument::Tensor(dlpack::HostTensor::take(object)?.copy(object.py())?),
        None => Argument::Tensor(DenseArray::new("a constant", object, || None)?.copy()?),
    });
    Value => |object, graph| Ok(match Argument::read(object, graph)? {
        Argument::Value(value) => value,
        other => graph.constant(other),
    });
    Dim => |object, _| match term(object) {
        Some(Kind::Dim(dim)) => Ok(dim),
        Some(Kind::Condition(condition)) => Ok(binding::indicator(&condition)),
        Some(_) => expected("a size (`to_dim` makes one of an array)", object),
        None => Ok(object.extract::<i64>()?.into()),
    };
    Condition => |object, graph| match term(object) {
        Some(Kind::Condition(condition)) => Ok(condition),
        _ => Ok(Dim::read(object, graph)?.ne(0)),
    };
    Extent => |object, graph| match object.cast::<PyString>() {
        Ok(name) => Ok(Extent::from(&*name.to_cow()?)),
        Err(_) => Dim::read(object, graph).map(Extent::from),
    };
    Expr => |object, graph| Ok(match term(object) {
        Some(Kind::Expr(expr)) => expr,
        _ => match Argument::read(object, graph)? {
            Argument::Dim(dim) => dim.into(),
            Argument::Condition(condition) => condition.into(),
            Argument::Bool(flag) => flag.into(),
            Argument::Int(_) => object.extract::<i64>()?.into(),
            Argument::Float(number) => number.into(),
            array => graph.constant(array).at(()),
        },
    });
    Coordinate => |object, graph| match term(object) {
        Some(Kind::Expr(expr)) => Ok(expr.into()),
        _ => Dim::read(object, graph).map(Coordinate::from),
    };
    Axes => |object, _| {
        let (listed, keep): (Option<Vec<isize>>, bool) = object.extract()?;
        let axes = listed.map_or(Axes::from(..), |axes| axes[..].into());
        Ok(if keep { keepdims(axes) } else { axes })
    };
    Subscript => |object, graph| subscript(object, graph);
    OnnxAttribute => |object, _| Ok(match object.extract::<i64>() {
        Ok(number) => number.into(),
        _ if let Ok(number) = object.extract::<f64>() => number.into(),
        _ if let Ok(text) = object.extract::<String>() => (*text).into(),
        _ => object.extract::<Vec<i64>>()?[..].into(),
    });
    std::rc::Rc<Rng> => |object, _| match term(object) {
        Some(Kind::Rng(rng)) => Ok(rng),
        _ => expected("a generator", object),
    };
}

fn subscript(object: &Bound<'_, PyAny>, graph: &Graph) -> PyResult<Subscript> {
    if object.is_none() {
        return Ok(Subscript::NEW_AXIS);
    } else if object.is(object.py().Ellipsis()) {
        return Ok(Subscript::ELLIPSIS);
    } else if object.is_instance_of::<PySlice>() {
        let part = |name| Option::<Dim>::read(&object.getattr(name)?, graph);
        let range = match (part("start")?, part("stop")?) {
            (Some(start), Some(stop)) => Subscript::from(start..stop),
            (Some(start), None) => (start..).into(),
            (None, Some(stop)) => (..stop).into(),
            (None, None) => (..).into(),
        };
        return Ok(part("step")?.into_iter().fold(range, Subscript::step));
    }
    match Argument::read(object, graph)? {
        Argument::Dim(_) | Argument::Int(_) => Dim::read(object, graph).map(Subscript::from),
        array => Ok(graph.constant(array).into()),
    }
}

impl<T: Read> Read for Option<T> {
    fn read(object: &Bound<'_, PyAny>, graph: &Graph) -> PyResult<Self> {
        (!object.is_none()).then(|| T::read(object, graph)).transpose()
    }
}

impl<T: Read> Read for Vec<T> {
    fn read(object: &Bound<'_, PyAny>, graph: &Graph) -> PyResult<Self> {
        object.try_iter()?.map(|item| T::read(&item?, graph)).collect()
    }
}

impl<A: Read, B: Read> Read for (A, B) {
    fn read(object: &Bound<'_, PyAny>, graph: &Graph) -> PyResult<Self> {
        let (first, second): (Bound<'_, PyAny>, Bound<'_, PyAny>) = object.extract()?;
        Ok((A::read(&first, graph)?, B::read(&second, graph)?))
    }
}

/// A result of one of the builder's methods. A size or a condition that is known becomes an `int` or a `bool`.
pub trait Write {
    fn write(self, py: Python<'_>, graph: &Graph) -> PyResult<Py<PyAny>>;
}

macro_rules! write {
    ($($($type:ty),+ => |$this:ident, $py:ident, $graph:pat_param| $body:expr;)*) => {$($(
        impl Write for $type {
            fn write(self, $py: Python<'_>, $graph: &Graph) -> PyResult<Py<PyAny>> {
                let $this = self;
                $body
            }
        }
    )+)*};
}

write! {
    (), String, &'static str => |it, py, _| it.into_py_any(py);
    Kind => |it, py, _| Term(UnderGil(it)).into_py_any(py);
    Value => |it, py, graph| Kind::Value(it).write(py, graph);
    Expr => |it, py, graph| Kind::Expr(it).write(py, graph);
    Dim => |it, py, graph| match it.as_fixed().or_else(|| binding::fixed(graph, &it)) {
        Some(size) => size.into_py_any(py),
        None => Kind::Dim(it).write(py, graph),
    };
    Condition => |it, py, graph| match binding::fixed(graph, &binding::indicator(&it)) {
        Some(holds) => (holds != 0).into_py_any(py),
        None => Kind::Condition(it).write(py, graph),
    };
}

impl<T: Write> Write for Vec<T> {
    fn write(self, py: Python<'_>, graph: &Graph) -> PyResult<Py<PyAny>> {
        let items = self.into_iter().map(|item| item.write(py, graph));
        items.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
    }
}

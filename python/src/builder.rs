//! The graph builder, as one table of methods. `anyshape._tracing` gives them NumPy's signatures.

use std::cell::RefCell;
use std::rc::Rc;

use anyshape::binding::{self, Argument, OnnxAttribute};
use anyshape::{
    Attention, Axes, Condition, Conv, Coordinate, DType, Dim, Error, ErrorKind, Expr, Extent,
    Graph, Kernel, Rng, Subscript, Value,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::gil::exception;
use crate::source::Source;
use crate::terms::{Kind, Read, UnderGil, Write};

#[pyclass(frozen, module = "anyshape._native")]
pub struct Builder(UnderGil<Graph>);

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Self {
        Self(UnderGil(Graph::new()))
    }

    /// Calls a method of the builder for the line of source at `place`, and raises its error at once.
    fn apply(&self, place: &str, method: &str, args: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let graph = &self.0.0;
        binding::locate(graph, place);
        let call = Call { py: args.py(), graph, place, raised: RefCell::default() };
        let result = call.dispatch(method, args);
        match (call.raised.into_inner(), binding::take_failure(graph)) {
            (Some(raised), _) => Err(raised),
            (None, Some(problem)) => {
                Err(exception(args.py(), Error::new(ErrorKind::Model, problem)))
            }
            (None, None) => result,
        }
    }

    fn finish(&self, outputs: &Bound<'_, PyAny>) -> PyResult<Source> {
        let finished = binding::finish(&self.0.0, Read::read(outputs, &self.0.0)?);
        finished.map(Source).map_err(|error| exception(outputs.py(), error))
    }
}

/// One call of a method, which may call back into Python.
struct Call<'a> {
    py: Python<'a>,
    graph: &'a Graph,
    place: &'a str,
    /// The first exception of a callback. The builder's closures cannot fail, so it waits here.
    raised: RefCell<Option<PyErr>>,
}

impl Call<'_> {
    /// What `function` returns for `argument`, or `None` once a callback has raised.
    fn back<T: Read>(&self, function: &Py<PyAny>, argument: impl Write) -> Option<T> {
        if self.raised.borrow().is_some() {
            return None;
        }
        let call = || {
            let result = function.bind(self.py).call1((argument.write(self.py, self.graph)?,));
            binding::locate(self.graph, self.place);
            T::read(&result?, self.graph)
        };
        call().map_err(|error| self.raised.replace(Some(error))).ok()
    }

    fn element(&self, function: &Py<PyAny>, indices: &[Dim]) -> Expr {
        self.back(function, indices.to_vec()).unwrap_or_else(|| 0.into())
    }

    fn dispatch(&self, method: &str, args: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let g = self.graph;
        let unknown =
            |name: &str| PyTypeError::new_err(format!("`{name}` does not take these operands"));
        let term = |function: Py<PyAny>| {
            move |index: &Dim| self.element(&function, std::slice::from_ref(index))
        };
        macro_rules! methods {
            ($($name:ident($($arg:ident: $type:ty),*) => $body:expr;)*) => {
                match method {
                    $(stringify!($name) => {
                        let mut rest = args.iter();
                        $(let $arg = <$type>::read(&rest.next().ok_or_else(|| unknown(method))?, g)?;)*
                        Write::write($body, self.py, g)
                    })*
                    _ => Err(unknown(method)),
                }
            };
        }
        methods! {
            input(name: String, dtype: DType, shape: Vec<Extent>) => g.input(&name, dtype, shape);
            require(condition: Condition) => g.require(condition);
            text(outputs: Vec<(String, Value)>) => g.to_text(outputs).map_err(|it| exception(self.py, it))?;

            dtype(x: Value) => x.dtype().name();
            shape(x: Value) => x.shape();
            describe(x: Value) => x.to_string();
            to_dim(x: Value) => x.to_dim();
            show(dim: Dim) => binding::show(g, &dim);
            dim_map(name: String, a: Dim, b: Dim) => match &*name {
                "add" => a + b,
                "subtract" => a - b,
                "multiply" => a * b,
                "floor_divide" => a / b,
                "remainder" => a % b,
                "minimum" => a.min(b),
                "maximum" => a.max(b),
                _ => return Err(unknown(&name)),
            };
            dim_compare(name: String, a: Dim, b: Dim) => match &*name {
                "equal" => a.eq(b),
                "not_equal" => a.ne(b),
                "less" => a.lt(b),
                "less_equal" => a.le(b),
                "greater" => a.gt(b),
                "greater_equal" => a.ge(b),
                _ => return Err(unknown(&name)),
            };
            both(a: Condition, b: Condition) => a & b;
            either(a: Condition, b: Condition) => a | b;
            negate(a: Condition) => !a;

            constant(x: Value) => x;
            full(shape: Vec<Extent>, value: Argument, dtype: DType) => g.full(shape, value, dtype);
            arange(stop: Dim) => g.arange(stop);
            linspace(start: f64, stop: f64, count: Dim) => g.linspace(start, stop, count);
            rng(seed: u64) => Kind::Rng(g.rng(seed).into());
            uniform(rng: Rc<Rng>, shape: Vec<Extent>) => rng.uniform(shape);
            normal(rng: Rc<Rng>, shape: Vec<Extent>) => rng.normal(shape);

            map(name: String, operands: Vec<Argument>) => binding::map(g, &name, &operands).ok_or_else(|| unknown(&name))?;
            astype(x: Value, dtype: DType) => x.astype(dtype);
            demote(x: Value, dtype: DType) => binding::demote(&x, dtype);
            bitcast(x: Value, dtype: DType) => binding::bitcast(&x, dtype);

            reshape(x: Value, shape: Vec<Extent>) => x.reshape(shape);
            expand_dims(x: Value, axis: isize) => x.expand_dims(axis);
            squeeze(x: Value, axis: isize) => x.squeeze(axis);
            broadcast_to(x: Value, shape: Vec<Extent>) => x.broadcast_to(shape);
            transpose(x: Value, order: Vec<usize>) => x.transpose(&order);
            swapaxes(x: Value, first: isize, second: isize) => x.swapaxes(first, second);
            moveaxis(x: Value, from: isize, to: isize) => x.moveaxis(from, to);
            flip(x: Value, axes: Axes) => x.flip(axes);
            roll(x: Value, shift: Dim, axis: isize) => x.roll(shift, axis);
            repeat(x: Value, count: Dim, axis: isize) => x.repeat(count, axis);
            tile(x: Value, counts: Vec<Extent>) => x.tile(counts);
            pad(x: Value, widths: Vec<(Dim, Dim)>, value: Argument) => x.pad(widths, value);
            narrow(x: Value, axis: isize, start: Dim, step: Dim, size: Dim) => binding::narrow(&x, axis, [start, step, size]);
            diagonal(x: Value) => x.diagonal();
            tril(x: Value, k: Dim) => x.tril(k);
            triu(x: Value, k: Dim) => x.triu(k);
            concatenate(parts: Vec<Argument>, axis: isize) => g.concatenate(parts, axis);
            stack(parts: Vec<Argument>, axis: isize) => g.stack(parts, axis);
            get(x: Value, at: Vec<Subscript>) => x.get(at);
            set(x: Value, at: Vec<Subscript>, values: Argument) => x.set(at, values);
            add_at(x: Value, at: Vec<Subscript>, values: Argument) => x.add_at(at, values);
            take(x: Value, indices: Argument, axis: isize) => x.take(indices, axis);
            take_along_axis(x: Value, indices: Argument, axis: isize) => x.take_along_axis(indices, axis);
            nonzero(x: Value) => x.nonzero();

            sum(x: Value, axes: Axes) => x.sum(axes);
            prod(x: Value, axes: Axes) => x.prod(axes);
            mean(x: Value, axes: Axes) => x.mean(axes);
            max(x: Value, axes: Axes) => x.max(axes);
            min(x: Value, axes: Axes) => x.min(axes);
            argmax(x: Value, axes: Axes) => x.argmax(axes);
            argmin(x: Value, axes: Axes) => x.argmin(axes);
            all(x: Value, axes: Axes) => x.all(axes);
            any(x: Value, axes: Axes) => x.any(axes);
            var(x: Value, axes: Axes, ddof: usize) => x.var(axes, ddof);
            std(x: Value, axes: Axes, ddof: usize) => x.std(axes, ddof);
            norm(x: Value, axes: Axes, order: f64) => x.norm(order, axes);
            quantile(x: Value, axes: Axes, q: Argument) => x.quantile(q, axes);
            cumsum(x: Value, axis: isize) => x.cumsum(axis);
            cumprod(x: Value, axis: isize) => x.cumprod(axis);
            diff(x: Value, axis: isize) => x.diff(axis);
            sort(x: Value, axis: isize) => x.sort(axis);
            argsort(x: Value, axis: isize) => x.argsort(axis);
            top_k(x: Value, k: Dim, axis: isize) => Vec::from(x.top_k(k, axis));

            matmul(a: Value, b: Argument) => a.matmul(b);
            einsum(equation: String, operands: Vec<Argument>) => g.einsum(&equation, operands);
            softmax(x: Value, axis: isize) => x.softmax(axis);
            layer_norm(x: Value, epsilon: f64) => x.layer_norm(epsilon);
            rms_norm(x: Value, epsilon: f64) => x.rms_norm(epsilon);
            conv(x: Value, filters: Argument, strides: Vec<usize>, dilations: Vec<usize>, padding: Vec<usize>, groups: usize) => {
                let options = Conv::new().strides(strides).dilations(dilations).groups(groups);
                x.conv(filters, options.padding(padding.clone(), padding))
            };
            attention(q: Value, k: Value, v: Value, mask: Option<Value>, scale: Option<f64>, causal: bool) => {
                let options = mask.iter().fold(Attention::new(), Attention::mask);
                let options = scale.into_iter().fold(options, Attention::scale);
                q.attention(&k, &v, if causal { options.causal() } else { options })
            };
            onnx(name: String, operands: Vec<Option<Value>>, attributes: Vec<(String, OnnxAttribute)>, outputs: usize) => {
                let attributes = Vec::from_iter(attributes.iter().map(|(name, it)| (&**name, it.clone())));
                binding::onnx_operator(g, &name, &operands, &attributes, outputs)
            };

            launch(signature: String, source: String, inputs: Vec<Argument>) => {
                let kernel = Kernel::new(&signature, &source).map_err(|it| exception(self.py, it))?;
                binding::launch(g, &kernel, &inputs)
            };

            compute(shape: Vec<Extent>, element: Py<PyAny>) => g.compute(shape, |at| self.element(&element, at));
            at(x: Value, index: Vec<Coordinate>) => x.at(index);
            map_elements(name: String, operands: Vec<Expr>) => binding::map_elements(&name, operands).ok_or_else(|| unknown(&name))?;
            cast_element(x: Expr, dtype: DType) => x.astype(dtype);
            choose(condition: Condition, then: Expr, otherwise: Expr) => condition.select(then, otherwise);
            sum_over(count: Dim, function: Py<PyAny>) => Expr::sum(count, term(function));
            prod_over(count: Dim, function: Py<PyAny>) => Expr::prod(count, term(function));
            max_over(count: Dim, function: Py<PyAny>) => Expr::max(count, term(function));
            min_over(count: Dim, function: Py<PyAny>) => Expr::min(count, term(function));

            cond(condition: Argument, then: Py<PyAny>, otherwise: Py<PyAny>) => {
                let branch = |function| self.back::<Vec<Value>>(function, Vec::<Value>::new()).unwrap_or_default();
                g.cond(condition, || branch(&then), || branch(&otherwise))
            };
            while_loop(initial: Vec<Value>, condition: Py<PyAny>, body: Py<PyAny>) => g.while_loop(
                initial,
                |values| self.back(&condition, values.clone()).unwrap_or_else(|| g.constant(false)),
                |values| self.back(&body, values.clone()).unwrap_or(values),
            );
        }
    }
}

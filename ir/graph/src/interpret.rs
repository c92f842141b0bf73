//! The reference interpreter: each operator in plain loops, one element at a time.
//!
//! It is for `verify`, for tests and for folding constants. It shares no index arithmetic with the
//! compiler, and it sums floats in `f64`. Threads share the elements of a large result.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Mutex;

use anyshape_core::dim::Env;
use anyshape_core::scalar::{Binary, Compare};
use anyshape_core::{AlignedBytes, DType, Dim, Scalar, Tensor, TensorError, TensorType, parallel};
use anyshape_program::run::{self, Fault, RunError, Signature};
use anyshape_program::{Kind, Native, NativeCall};
use smallvec::SmallVec;

use crate::{Control, Expr, Graph, NodeId, Op};

/// About how many scalar operations a thread takes at a time. A smaller result stays on one thread.
const TASK: usize = 1 << 15;

/// The coordinates of an element.
type Index = SmallVec<[i64; 8]>;

/// Why the evaluation of one operator failed.
pub(super) enum Stop {
    Fault(Fault, i64),
    Run(RunError),
}

impl<E: Into<RunError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Stop::Run(error.into())
    }
}

type Result<T, E = Stop> = std::result::Result<T, E>;

type Natives<'a> = &'a dyn Fn(&Native, NativeCall<'_>) -> Result<Vec<Tensor>, RunError>;

/// A callback that may replace a node's result. It receives the operator, the values of the
/// symbols, the arguments and the result.
type Alter<'a> = &'a dyn Fn(&Op, &[i64], &[Tensor], Tensor) -> Tensor;

pub(super) const UNALTERED: Alter<'static> = &|_, _, _, result| result;

#[derive(Clone, Copy)]
struct Hooks<'a> {
    natives: Natives<'a>,
    alter: Alter<'a>,
}

impl Graph {
    /// The graph's inputs and symbols, without its nodes.
    pub fn signature(&self) -> Signature {
        let inputs = self.inputs.iter().map(|(port, _)| port.clone()).collect();
        Signature { inputs, symbols: self.facts.symbols().to_vec() }
    }

    /// Runs the graph on `inputs`, as a model's first call, and returns the outputs in order.
    pub fn interpret(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        self.interpret_altered(inputs, UNALTERED)
    }

    /// As [`Graph::interpret`], where `alter` may replace each result, including those within the
    /// definition of an anchor.
    pub fn interpret_altered(
        &self,
        inputs: &[Tensor],
        alter: Alter<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        let lacking = |native: &Native, call: NativeCall<'_>| {
            Err(call.failure(format!("`{}` is not registered", native.name)))
        };
        self.start(inputs, Hooks { natives: &lacking, alter })
    }

    /// As [`Graph::interpret`], where `natives` runs the native operators.
    pub fn interpret_with(
        &self,
        inputs: &[Tensor],
        natives: Natives<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        self.start(inputs, Hooks { natives, alter: UNALTERED })
    }

    fn start(&self, inputs: &[Tensor], hooks: Hooks<'_>) -> Result<Vec<Tensor>, RunError> {
        anyshape_core::float_mode::standard(|| {
            let graph = self.widen_halves().map_err(|error| RunError::Inputs(error.to_string()))?;
            graph.with_symbols_in_binding_order().call(&[], inputs, hooks)
        })
    }

    fn call(
        &self,
        outer: &[i64],
        inputs: &[Tensor],
        hooks: Hooks<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        let (signature, mut syms) = (self.signature(), outer[..self.inherited].to_vec());
        signature.accept(&mut syms, inputs)?;
        let check = |syms: &[i64]| {
            let mut due = self.guards.iter().filter(|guard| guard.cond.syms_needed() <= syms.len());
            due.try_for_each(|guard| signature.check(guard, syms))
        };
        check(&syms)?;
        let mut uses = self.use_counts();
        let mut values: Vec<Vec<Tensor>> = vec![Vec::new(); self.len()];
        for id in self.ids() {
            if uses[id.get()] == 0 {
                continue;
            }
            let node = &self[id];
            let args =
                || node.args.iter().map(|arg| values[arg.get()][0].clone()).collect::<Vec<_>>();
            values[id.get()] = match &node.op {
                Op::Input(position) => vec![inputs[*position].clone()],
                Op::Result(position) => vec![values[node.args[0].get()][*position].clone()],
                Op::Control(control) => {
                    run_control(control, &node.origin, &mut syms, &args(), hooks)?
                }
                Op::Bind(_) => {
                    syms.push(args()[0].get(0).to_int() as i64);
                    args()
                }
                Op::Define(_, size) => {
                    syms.push(size.eval(Env::new(&syms)).ok_or_else(run::overflow)?);
                    Vec::new()
                }
                op => match evaluate(op, &args(), &node.ty, &syms, hooks.alter) {
                    Ok(result) => vec![(hooks.alter)(op, &syms, &args(), result)],
                    Err(Stop::Fault(fault, at)) => {
                        return Err(fault.error(&node.origin, at, &syms));
                    }
                    Err(Stop::Run(error)) => return Err(error),
                },
            };
            if !node.op.binds().is_empty() {
                check(&syms)?;
            }
            for arg in &node.args {
                uses[arg.get()] -= 1;
                if uses[arg.get()] == 0 {
                    values[arg.get()].clear();
                }
            }
        }
        let output = |(position, (name, id)): (usize, &(String, NodeId))| {
            let tensor = values[id.get()][0].clone().detached()?;
            run::drop_axes(name, tensor, self.axes_dropped_from(position), &syms)
        };
        self.outputs.iter().enumerate().map(output).collect()
    }
}

fn run_control(
    control: &Control,
    node: &str,
    syms: &mut Vec<i64>,
    args: &[Tensor],
    hooks: Hooks<'_>,
) -> Result<Vec<Tensor>, RunError> {
    let results = match &control.kind {
        Kind::If(cond) => {
            let (first, second) = args.split_at(control.bodies[0].inputs.len());
            match run::sizes(&[cond.clone().into()], syms)?[..] {
                [1] => control.bodies[0].call(syms, first, hooks)?,
                _ => control.bodies[1].call(syms, second, hooks)?,
            }
        }
        Kind::Loop { carried } => {
            run::repeat(node, *carried, &control.results, syms, args, |x: &[Tensor]| {
                control.bodies[0].call(syms, x, hooks)
            })?
        }
        Kind::Native(native) => {
            let call = NativeCall { node, args, results: &control.results, syms };
            match anyshape_program::host::find(&native.name) {
                Some(operator) => operator.call(native, call)?,
                None => (hooks.natives)(native, call)?,
            }
        }
    };
    run::accept_results(node, syms, &control.results, &results)?;
    Ok(results)
}

fn value(dim: &Dim, env: Env<'_>) -> Result<i64> {
    Ok(dim.eval(env).ok_or(RunError::Inputs("an index within the model overflows".into()))?)
}

fn index_of(mut position: usize, shape: &[usize]) -> Index {
    let mut index = Index::from_elem(0, shape.len());
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        (*i, position) = ((position % size) as i64, position / size);
    }
    index
}

fn position_of(index: &[i64], shape: &[usize]) -> Option<usize> {
    index.iter().zip(shape).try_fold(0, |position, (&i, &size)| {
        usize::try_from(i).ok().filter(|&i| i < size).map(|i| position * size + i)
    })
}

fn at(tensor: &Tensor, index: &[i64]) -> Result<Scalar> {
    let position = position_of(index, tensor.shape()).ok_or_else(|| {
        let problem = format!("read {index:?} of a tensor of shape {:?}", tensor.shape());
        RunError::Node { node: "(a bug in anyshape)".into(), problem }
    });
    Ok(tensor.get(position?))
}

/// A tensor whose elements `fill` writes, a range of positions at a time and on all threads. Each
/// range is a multiple of `unit` elements, and an element takes about `cost` operations.
fn in_parallel(
    (dtype, shape): (DType, &[usize]),
    [unit, cost]: [usize; 2],
    fill: impl Fn(Range<usize>, &mut dyn FnMut(Scalar)) -> Result<()> + Sync,
) -> Result<Tensor> {
    let mut bytes = AlignedBytes::for_tensor(dtype, shape)?;
    if bytes.is_empty() {
        return Ok(Tensor::from_aligned(dtype, shape, bytes)?);
    }
    let length = (TASK / cost.max(1)).max(1).next_multiple_of(unit);
    let parts = bytes.chunks_mut(length * dtype.size()).map(Mutex::new);
    let parts: Vec<_> = parts.enumerate().collect();
    let run = |parts: &[(usize, Mutex<&mut [u8]>)]| {
        parts.iter().try_for_each(|(number, part)| {
            let mut part = part.lock().expect("each part has one user");
            let positions = number * length..number * length + part.len() / dtype.size();
            let mut slots = part.chunks_exact_mut(dtype.size());
            fill(positions, &mut |value| {
                let value = if value.dtype() == dtype { value } else { value.cast(dtype) };
                value.write(slots.next().expect("one value for each position"));
            })
        })
    };
    match parts.len() {
        1 => run(&parts)?,
        _ => drop(parallel::map_batches(&parts, |_| TASK, run)?),
    }
    drop(parts);
    Ok(Tensor::from_aligned(dtype, shape, bytes)?)
}

/// A tensor with `element` of each index, which takes about `cost` operations.
fn tabulate(
    (dtype, shape): (DType, &[usize]),
    cost: usize,
    element: impl Fn(Index) -> Result<Scalar> + Sync,
) -> Result<Tensor> {
    in_parallel((dtype, shape), [1, cost], |positions, write| {
        let mut index = index_of(positions.start, shape);
        for _ in positions {
            write(element(Index::from_slice(&index))?);
            for (i, &size) in index.iter_mut().zip(shape).rev() {
                *i = if *i + 1 < size as i64 { *i + 1 } else { 0 };
                if *i > 0 {
                    break;
                }
            }
        }
        Ok(())
    })
}

fn checked(index: i64, size: i64, wrap: bool) -> Result<i64> {
    let wrapped = if wrap && index < 0 { index + size } else { index };
    let valid = (0..size).contains(&wrapped).then_some(wrapped);
    valid.ok_or(Stop::Fault(Fault::Index(size.into()), index))
}

/// The accumulator of a reduction.
struct Total(Binary, Scalar);

impl Total {
    fn new(op: Binary, dtype: DType) -> Self {
        let wide = if dtype.is_float() { DType::F64 } else { dtype };
        Total(op, op.identity(wide).expect("checked when the node was added"))
    }

    fn add(&mut self, value: Scalar) -> Scalar {
        self.1 =
            self.1.binary(self.0, value.cast(self.1.dtype())).expect("reductions do not divide");
        self.1
    }
}

/// The result of an operator that neither binds symbols nor has bodies.
pub(super) fn evaluate(
    op: &Op,
    args: &[Tensor],
    ty: &TensorType,
    syms: &[i64],
    alter: Alter<'_>,
) -> Result<Tensor> {
    let (shape, env) = (run::sizes(&ty.shape, syms)?, Env::new(syms));
    let result = (ty.dtype, &shape[..]);
    match op {
        Op::Constant(tensor) => Ok(tensor.clone()),
        Op::CallNumber | Op::Seed => Ok(Tensor::scalar(0i64.into())),
        Op::Fill(value, _) => Ok(Tensor::from_fn(ty.dtype, &shape, |_| *value)?),
        Op::Dims(dims, _) => {
            let values = values(dims, env)?;
            Ok(Tensor::from_fn(ty.dtype, &shape, |position| values[position].into())?)
        }
        Op::Map(function) => in_parallel(result, [1, 1], |positions, write| {
            let mut operands = [Scalar::from(false); 3];
            for position in positions {
                operands.iter_mut().zip(args).for_each(|(x, arg)| *x = arg.get(position));
                let value = function.eval(&operands[..args.len()]);
                write(value.ok_or(Stop::Fault(Fault::DivisionByZero, 0))?);
            }
            Ok(())
        }),
        Op::Demote(_) => Ok(Tensor::from_fn(ty.dtype, &shape, |position| args[0].get(position))?),
        Op::Reduce(_, axes) | Op::Mean(axes) => {
            let inner: Vec<usize> = axes.iter().map(|&axis| args[0].shape()[axis]).collect();
            let count: usize = inner.iter().product();
            tabulate(result, count, |mut index| {
                let combine = if let Op::Reduce(op, _) = op { *op } else { Binary::Add };
                let mut total = Total::new(combine, ty.dtype);
                for position in 0..count {
                    axes.iter().zip(index_of(position, &inner)).for_each(|(&n, i)| index[n] = i);
                    total.add(at(&args[0], &index)?);
                }
                let mean = || (total.1.to_f64() / count as f64).into();
                Ok(if let Op::Mean(_) = op { mean() } else { total.1 })
            })
        }
        Op::Reshape(_) => Ok(args[0].reshaped(&shape)?),
        Op::Transpose(_)
        | Op::Broadcast(_)
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::Concat(_)
        | Op::Gather(_)
        | Op::Update { .. } => move_elements(op, args, ty.dtype, &shape, env),
        Op::Compute(expr, _) => {
            let types: Vec<TensorType> = args.iter().map(type_of).collect();
            let (element, mut cost) = (Element { args, types: &types, syms }, 0);
            // A reduction's length may depend on the index, so it counts as a usual one.
            expr.visit(&mut |part| cost += if let Expr::Reduce(..) = part { 64 } else { 1 });
            tabulate(result, cost, |mut index| element.eval(expr, &mut index))
        }
        Op::Scatter(combine) => scatter(*combine, args),
        Op::Scan(op) => {
            let length = shape[shape.len() - 1];
            in_parallel(result, [length, 1], |positions, write| {
                for start in positions.step_by(length) {
                    let mut total = Total::new(*op, ty.dtype);
                    (start..start + length).for_each(|at| write(total.add(args[0].get(at))));
                }
                Ok(())
            })
        }
        Op::Sort { descending } => Ok(sort(&args[0], *descending)?),
        Op::MatMul if ty.dtype.is_float() => product(&args[0], &args[1], &shape),
        Op::MatMul
        | Op::QuantizedMatMul { .. }
        | Op::Conv(_)
        | Op::Physical(_)
        | Op::Softmax
        | Op::Norm { .. }
        | Op::Attention { .. }
        | Op::Kth => by_definition(op, args, syms, alter),
        Op::Input(_)
        | Op::Weight(..)
        | Op::Bind(_)
        | Op::Define(..)
        | Op::Control(_)
        | Op::Result(_) => {
            Err(RunError::Inputs(format!("`{}` has no value here", op.name())).into())
        }
    }
}

/// The result of an operator that only moves its arguments' elements.
fn move_elements(
    op: &Op,
    args: &[Tensor],
    dtype: DType,
    shape: &[usize],
    env: Env<'_>,
) -> Result<Tensor> {
    let result = (dtype, shape);
    match op {
        Op::Transpose(order) => tabulate(result, 1, |index| {
            let mut source = index.clone();
            order.iter().zip(index).for_each(|(&axis, i)| source[axis] = i);
            at(&args[0], &source)
        }),
        Op::Broadcast(_) => tabulate(result, 1, |index| {
            let axes = index[shape.len() - args[0].shape().len()..].iter().zip(args[0].shape());
            at(&args[0], &axes.map(|(&i, &size)| if size == 1 { 0 } else { i }).collect::<Index>())
        }),
        Op::Slice { starts, steps, .. } => {
            let (starts, steps) = (values(starts, env)?, values(steps, env)?);
            tabulate(result, 1, |index| {
                let source = (0..shape.len()).map(|axis| starts[axis] + index[axis] * steps[axis]);
                at(&args[0], &source.collect::<Index>())
            })
        }
        Op::Pad { before, .. } => {
            let before = values(before, env)?;
            tabulate(result, 1, |index| {
                let source: Index = index.iter().zip(&before).map(|(i, n)| i - n).collect();
                Ok(position_of(&source, args[0].shape()).map_or(args[1].get(0), |p| args[0].get(p)))
            })
        }
        Op::Concat(axis) => tabulate(result, 1, |mut index| {
            let mut parts = args;
            while index[*axis] >= parts[0].shape()[*axis] as i64 {
                index[*axis] -= parts[0].shape()[*axis] as i64;
                parts = &parts[1..];
            }
            at(&parts[0], &index)
        }),
        Op::Gather(axis) => tabulate(result, 1, |index| {
            let (inner, after) = index[*axis..].split_at(args[1].shape().len());
            let size = args[0].shape()[*axis] as i64;
            let found = checked(at(&args[1], inner)?.to_int() as i64, size, true)?;
            at(&args[0], &[&index[..*axis], &[found], after].concat())
        }),
        Op::Update { axis, start } => tabulate(result, 1, |index| {
            let mut within = index.clone();
            within[*axis] -= value(start, env)?;
            position_of(&within, args[1].shape())
                .map_or_else(|| at(&args[0], &index), |p| Ok(args[1].get(p)))
        }),
        _ => unreachable!("`{}` does more than move elements", op.name()),
    }
}

fn values(dims: &[Dim], env: Env<'_>) -> Result<Vec<i64>> {
    dims.iter().map(|dim| value(dim, env)).collect()
}

fn type_of(tensor: &Tensor) -> TensorType {
    TensorType::new(tensor.dtype(), tensor.shape().iter().map(|&n| n.into()).collect::<Vec<_>>())
}

fn by_definition(op: &Op, args: &[Tensor], syms: &[i64], alter: Alter<'_>) -> Result<Tensor> {
    let mut graph = Graph::new();
    let inputs: Vec<NodeId> = args.iter().map(|arg| graph.input("", type_of(arg))).collect();
    let defined = graph.define(&op.at_sizes(syms), &inputs);
    let defined = defined.map_err(|error| RunError::Inputs(error.to_string()))?;
    graph.output("", defined.expect("every anchor has a definition"));
    Ok(graph.interpret_altered(args, alter)?.remove(0))
}

/// A direct matmul. It equals the operator's definition and is a hundred times faster, which makes
/// whole models checkable.
fn product(a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    /// How many rows share each pass over the right operand.
    const ROWS: usize = 8;
    let [left, right] = [a, b].map(|x| x.scalars().map(Scalar::to_f64).collect::<Vec<f64>>());
    let (&[.., rows, cols], &[.., depth]) = (shape, a.shape()) else {
        unreachable!("checked when the node was added")
    };
    in_parallel((a.dtype(), shape), [cols.saturating_mul(ROWS), depth / 16], |positions, write| {
        let (first, mut sums) = (positions.start / cols, vec![0.0; positions.len()]);
        for k in 0..depth {
            for (row, sums) in (first..).zip(sums.chunks_mut(cols)) {
                let matrix = if b.shape().len() == 2 { 0 } else { row / rows };
                let (x, others) = (left[row * depth + k], &right[(matrix * depth + k) * cols..]);
                sums.iter_mut().zip(others).for_each(|(sum, y)| *sum += x * y);
            }
        }
        sums.into_iter().for_each(|sum| write(sum.into()));
        Ok(())
    })
}

fn scatter(combine: Option<Binary>, args: &[Tensor]) -> Result<Tensor> {
    let [data, indices, updates] = args else { unreachable!("checked when the node was added") };
    let mut result: Vec<Scalar> = data.scalars().collect();
    for (position, update) in updates.scalars().enumerate() {
        let index = index_of(position, updates.shape());
        let mut target = Vec::new();
        for (axis, &size) in data.shape()[..indices.shape()[1]].iter().enumerate() {
            let found = at(indices, &[index[0], axis as i64])?.to_int() as i64;
            target.push(checked(found, size as i64, true)?);
        }
        target.extend(&index[1..]);
        let slot = &mut result[position_of(&target, data.shape()).expect("checked above")];
        *slot = combine.and_then(|op| slot.binary(op, update)).unwrap_or(update);
    }
    Ok(Tensor::from_fn(data.dtype(), data.shape(), |position| result[position])?)
}

fn sort(x: &Tensor, descending: bool) -> Result<Tensor, TensorError> {
    let length = x.shape()[x.shape().len() - 1];
    let is_nan = |value: Scalar| value.compare(Compare::Ne, value);
    let less = |a: Scalar, b: Scalar| a.compare(Compare::Lt, b) || is_nan(b) && !is_nan(a);
    let mut positions: Vec<usize> = (0..x.len()).collect();
    for row in positions.chunks_mut(length.max(1)) {
        row.sort_by(|&a, &b| {
            let order: Ordering = less(x.get(b), x.get(a)).cmp(&less(x.get(a), x.get(b)));
            if descending { order.reverse() } else { order }
        });
    }
    Tensor::from_fn(DType::I64, x.shape(), |at| ((positions[at] % length) as i64).into())
}

/// Evaluates the expression of a `Compute`.
struct Element<'a> {
    args: &'a [Tensor],
    types: &'a [TensorType],
    syms: &'a [i64],
}

impl Element<'_> {
    fn eval(&self, expr: &Expr, indices: &mut Index) -> Result<Scalar> {
        let value = |dim: &Dim, indices: &[i64]| value(dim, Env { syms: self.syms, indices });
        match expr {
            Expr::Const(constant) => Ok(*constant),
            Expr::Dim(dim) => Ok(value(dim, indices)?.into()),
            Expr::Load(arg, index) => {
                let index: Result<Index> = index.iter().map(|i| value(i, indices)).collect();
                at(&self.args[*arg], &index?)
            }
            Expr::Map(function, parts) => {
                let mut args = [Scalar::from(false); 3];
                for (arg, part) in args.iter_mut().zip(parts.iter()) {
                    *arg = self.eval(part, indices)?;
                }
                function.eval(&args).ok_or(Stop::Fault(Fault::DivisionByZero, 0))
            }
            Expr::If(cond, arms) => {
                let holds = cond.eval(Env { syms: self.syms, indices }).map(i64::from);
                self.eval(&arms[usize::from(value(&holds.into(), indices)? == 0)], indices)
            }
            Expr::Reduce(op, extent, body) => {
                let dtype = expr.dtype(self.types, indices.len()).map_err(RunError::Inputs)?;
                let mut total = Total::new(*op, dtype);
                for k in 0..value(extent, indices)? {
                    total.add(self.at(k, body, indices)?);
                }
                Ok(total.1.cast(dtype))
            }
            Expr::Lookup { value: found, extent, wrap, body } => {
                let found = self.eval(found, indices)?.to_int() as i64;
                self.at(checked(found, value(extent, indices)?, *wrap)?, body, indices)
            }
        }
    }

    fn at(&self, next: i64, body: &Expr, indices: &mut Index) -> Result<Scalar> {
        indices.push(next);
        let result = self.eval(body, indices);
        indices.pop();
        result
    }
}

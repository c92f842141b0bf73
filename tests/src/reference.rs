//! The expected outputs of a call, and how far rounding alone can move each element.
//!
//! No fixed tolerance suits every graph: a difference of sums magnifies their rounding, and a
//! comparison turns it into a jump. So the interpreter runs again, with noise of the size of its
//! rounding error added to each result that compiled code may round differently. An element may be
//! off by a few times what such trials moved it. One that no trial moves must be exact.
//!
//! A sum gets noise by the size of its terms. An outlier adds to that only in the sums that read
//! it. If the magnitudes of the terms add up to an overflow, the result depends on their order.
//!
//! Noise crosses a discontinuity, but never lands on a single point. So a graph must not test
//! rounded floats for equality.

use std::borrow::Cow;
use std::cell::RefCell;

use anyshape_core::scalar::{Binary, Func, Unary};
use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::{Elementwise, Expr, Graph, Op, Result as Built};
use fastrand::Rng;

/// The most noise in a result, in units of its type's epsilon. With [`MARGIN`], it covers the error
/// bounds of the vector functions.
const NOISE: f64 = 4.0;

/// How many times as far as any trial an element may move.
const MARGIN: f64 = 4.0;

/// If rounding takes a value over a jump, so does about every other trial.
const MAX_TRIALS: usize = 32;

/// A larger magnitude is an outlier.
const ORDINARY: f64 = 1e3;

/// Which implementation's rounding is allowed for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// anyshape's: plain arithmetic on exact values gives the interpreter's bits.
    Ours,
    /// Another runtime's: arithmetic may be fused or widened, any f16 or bf16 value may be rounded,
    /// a function's error may be absolute, and `f64` may use constants of `f32`.
    Foreign,
}

/// The interpreter's answer to one call.
pub struct Reference<'a> {
    /// The graph that the trials run.
    graph: Cow<'a, Graph>,
    /// The call's inputs.
    pub inputs: &'a [Tensor],
    rounding: Rounding,
    /// The interpreter's outputs.
    pub expected: Vec<Tensor>,
    /// The allowed error of each element of each output.
    slack: Vec<Vec<f64>>,
    trials: usize,
}

/// The absolute difference. It is 0 for equal values, and NaN equals NaN.
fn distance(a: Scalar, b: Scalar) -> f64 {
    let (x, y) = (a.to_f64(), b.to_f64());
    match (x - y).abs() {
        _ if !a.dtype().is_float() => (a.to_int() - b.to_int()).abs() as f64,
        _ if x == y || x.is_nan() && y.is_nan() => 0.0,
        apart if apart.is_nan() => f64::INFINITY,
        apart => apart,
    }
}

fn with_every_half_rounded(graph: &Graph) -> Built<Graph> {
    graph.rebuild(|new, id, args| {
        let op = match &graph[id].op {
            Op::Control(control) => control.map_bodies(with_every_half_rounded)?,
            op => op.clone(),
        };
        let copy = new.add(op, args)?;
        if args.is_empty() { Ok(copy) } else { new.rounded(copy) }.map(Some)
    })
}

impl<'a> Reference<'a> {
    /// Interprets the call. Fails if the interpreter refuses it.
    pub fn new(graph: &'a Graph, inputs: &'a [Tensor], rounding: Rounding) -> Result<Self, String> {
        let expected = graph.interpret(inputs).map_err(|error| error.to_string())?;
        let slack = expected.iter().map(|output| vec![0.0; output.len()]).collect();
        let graph = match rounding {
            Rounding::Ours => Cow::Borrowed(graph),
            Rounding::Foreign => Cow::Owned(with_every_half_rounded(graph).unwrap()),
        };
        Ok(Self { graph, inputs, rounding, expected, slack, trials: 0 })
    }

    /// What is wrong with `ours`, if anything. It makes only as many trials as it needs.
    pub fn difference(&mut self, ours: &[Tensor]) -> Option<String> {
        assert_eq!(ours.len(), self.expected.len());
        let form = |x: &Tensor| (x.dtype(), x.shape().to_vec());
        for (output, ours) in ours.iter().enumerate() {
            let expected = self.expected[output].clone();
            if form(ours) != form(&expected) {
                return Some(format!("output {output} is {ours}, not {expected}"));
            }
            for (at, (a, b)) in ours.scalars().zip(expected.scalars()).enumerate() {
                while distance(a, b) > self.slack[output][at] {
                    if !self.try_once_more() {
                        let (shape, slack) = (ours.shape(), self.slack[output][at]);
                        return Some(format!(
                            "element {at} of output {output}, of shape {shape:?}, is {a}, \
                             not within {slack:.1e} of {b}"
                        ));
                    }
                }
            }
        }
        None
    }

    /// Makes a trial, unless there have been enough.
    fn try_once_more(&mut self) -> bool {
        if self.trials == MAX_TRIALS {
            return false;
        }
        self.trials += 1;
        let random = Rng::with_seed(self.trials as u64);
        let trial = RefCell::new(Trial { random, rounding: self.rounding, moved: Vec::new() });
        let alter = |op: &Op, syms: &[i64], args: &[Tensor], result| {
            trial.borrow_mut().alter(op, syms, args, result)
        };
        let outputs = self.graph.interpret_altered(self.inputs, &alter);
        let outputs = outputs.iter().flatten().zip(&self.expected).zip(&mut self.slack);
        for ((moved, expected), slack) in outputs {
            for ((a, b), slack) in moved.scalars().zip(expected.scalars()).zip(slack) {
                *slack = slack.max(MARGIN * distance(a, b));
            }
        }
        true
    }
}

struct Trial {
    random: Rng,
    rounding: Rounding,
    /// The results that noise has reached.
    moved: Vec<Tensor>,
}

impl Trial {
    fn alter(&mut self, op: &Op, syms: &[i64], args: &[Tensor], result: Tensor) -> Tensor {
        let is_moved = |x: &Tensor| self.moved.iter().any(|it| it.start() == x.start());
        let is_reached = args.iter().any(is_moved);
        let rounding = self.rounding;
        let up_to = |limit| terms(op, args, &result, rounding, is_reached, limit);
        let result = match up_to(f64::MAX).zip(up_to(ORDINARY)) {
            // ONNX leaves the mean of nothing open.
            _ if self.rounding == Rounding::Foreign
                && matches!(op, Op::Mean(_))
                && args[0].is_empty() =>
            {
                Tensor::from_fn(result.dtype(), result.shape(), |_| 0f32.into()).unwrap()
            }
            Some((all, ordinary))
                if all > ordinary
                    && let Some((sums, gain)) = magnitudes(&op.at_sizes(syms), args) =>
            {
                let own = |at| all.min(ordinary + gain * sums.get(at).to_f64());
                let moved = self.with_noise(&result, own);
                // A convolution's own matmul has been here already.
                let overflows =
                    |at| sums.get(at).to_f64().is_infinite() && !matches!(op, Op::Conv(_));
                // Similar sums overflow alike, so some trials give them all one result.
                let results = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0];
                let shared = results.get(self.random.usize(..=results.len())).copied();
                let mut any =
                    || shared.unwrap_or_else(|| results[self.random.usize(..results.len())]);
                let element = |at| if overflows(at) { any().into() } else { moved.get(at) };
                Tensor::from_fn(moved.dtype(), moved.shape(), element).unwrap()
            }
            // A rewrite may multiply in another order, and then need not overflow.
            Some(_) if *op == Op::Map(Binary::Mul.into()) && self.random.bool() => {
                let is_finite = |x: &Tensor, at| x.get(at).to_f64().is_finite();
                let overflows =
                    |at| !is_finite(&result, at) && args.iter().all(|x| is_finite(x, at));
                let most = |at| result.get(at).to_f64().clamp(f32::MIN.into(), f32::MAX.into());
                let moved = self.with_noise(&result, |_| 0.0);
                let element = |at| if overflows(at) { most(at).into() } else { moved.get(at) };
                Tensor::from_fn(moved.dtype(), moved.shape(), element).unwrap()
            }
            Some((all, _)) => self.with_noise(&result, |_| all),
            None if is_reached => result,
            None => return result,
        };
        self.moved.push(result.clone());
        result
    }

    fn with_noise(&mut self, x: &Tensor, terms: impl Fn(usize) -> f64) -> Tensor {
        // Halves are computed as `f32`, and then rounded once more.
        let (epsilon, stored, least) = match x.dtype() {
            DType::F64 if self.rounding == Rounding::Ours => (f64::EPSILON, 0.0, f64::MIN_POSITIVE),
            DType::F16 => (f32::EPSILON.into(), 2f64.powi(-10), 2f64.powi(-24)),
            DType::BF16 => (f32::EPSILON.into(), 2f64.powi(-7), f32::MIN_POSITIVE.into()),
            _ => (f32::EPSILON.into(), 0.0, f32::MIN_POSITIVE.into()),
        };
        let moved = |at| {
            let value = x.get(at).to_f64();
            let most = NOISE * epsilon * (value.abs() + terms(at)) + stored * value.abs() + least;
            if value.is_finite() { value + most * (2.0 * self.random.f64() - 1.0) } else { value }
                .into()
        };
        Tensor::from_fn(x.dtype(), x.shape(), moved).unwrap()
    }
}

/// The largest magnitude up to `limit`.
fn peak(x: &Tensor, limit: f64) -> f64 {
    x.scalars().map(|it| it.to_f64().abs()).filter(|&it| it <= limit).fold(0.0, f64::max)
}

/// The roundings of a sum are a random walk, whose steps are those of its partial sums.
fn walk(steps: usize) -> f64 {
    (steps as f64).sqrt()
}

/// For each sum of `op`, that of the finite magnitudes of its terms, and what its error is to that.
fn magnitudes(op: &Op, args: &[Tensor]) -> Option<(Tensor, f64)> {
    let last = || args[0].shape()[args[0].shape().len() - 1];
    let count = |axes: &[usize]| axes.iter().map(|&axis| args[0].shape()[axis]).product();
    let (op, gain) = match op {
        Op::MatMul | Op::Scan(_) => (op.clone(), walk(last())),
        Op::Reduce(_, axes) => (op.clone(), walk(count(axes))),
        Op::Mean(axes) => (Op::Reduce(Binary::Add, axes.clone()), 2.0 / walk(count(axes))),
        // Winograd's errors follow values up to this many times those in the window.
        Op::Conv(_) => (op.clone(), 64.0),
        Op::Compute(..) => (op.clone(), 8.0),
        _ => return None,
    };
    let mut graph = Graph::new();
    let mut sizes = |(position, x): (usize, &Tensor)| {
        // Winograd's transforms mix the taps of a filter.
        let flat = (position == 1 && matches!(op, Op::Conv(_))).then(|| peak(x, f64::MAX));
        let size = |at| match x.get(at).to_f64().abs() {
            _ if !x.dtype().is_float() => x.get(at),
            size => flat.unwrap_or(if size.is_finite() { size } else { 0.0 }).into(),
        };
        graph.constant(Tensor::from_fn(x.dtype(), x.shape(), size).unwrap())
    };
    let args: Vec<_> = args.iter().enumerate().map(&mut sizes).collect();
    let sums = graph.add(op, &args).ok()?;
    let sums = graph.map(Unary::Abs, &[sums]).ok()?;
    Some((graph.with_outputs([sums]).interpret(&[]).ok()?.remove(0), gain))
}

/// If `op` may be rounded otherwise, the size of what it adds up on the way to its result.
/// Plain arithmetic may be once noise `is_reached`, since a rewrite can then leave its rounding out.
/// Magnitudes above `limit` are left out.
fn terms(
    op: &Op,
    args: &[Tensor],
    result: &Tensor,
    rounding: Rounding,
    is_reached: bool,
    limit: f64,
) -> Option<f64> {
    let peak = |x: &Tensor| peak(x, limit);
    let is_foreign = rounding == Rounding::Foreign;
    let depth = || args[0].shape()[args[0].shape().len() - 1];
    let is_narrowed =
        || args[0].dtype().is_float() && args[0].dtype().size() >= result.dtype().size();
    let each = || args[0].len() / result.len();
    let floats = || args.iter().filter(|arg| arg.dtype().is_float());
    (result.dtype().is_float() && !result.is_empty()).then_some(())?;
    Some(match op {
        Op::Map(Elementwise::Func(_)) if is_foreign => 1.0,
        Op::Map(Elementwise::Func(Func::Gelu)) => peak(&args[0]),
        Op::Map(Elementwise::Func(_) | Elementwise::Pow) | Op::Reduce(Binary::Mul, _) => 0.0,
        Op::Map(
            Elementwise::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
            | Elementwise::Unary(Unary::Sqrt),
        ) if is_foreign || is_reached => 0.0,
        Op::Map(Elementwise::Cast(_)) if (is_foreign || is_reached) && is_narrowed() => 0.0,
        Op::Reduce(Binary::Add, _) => (peak(&args[0]) + peak(result)) * walk(each()),
        Op::Softmax | Op::Norm { .. } | Op::Attention { .. } => 0.0,
        Op::Mean(_) => peak(&args[0]) + peak(result) * walk(each()),
        Op::Scan(Binary::Add) => (peak(&args[0]) + peak(result)) * walk(depth()),
        Op::MatMul => peak(&args[0]) * peak(&args[1]) * walk(depth()),
        // Winograd's transforms add up multiples of as much as 8.
        Op::Conv(_) if matches!(args[1].shape(), [_, (16..), 3, 3]) => 8.0 * peak(result),
        Op::Compute(expr, _) => {
            let (mut sums, mut has_function) = (false, false);
            expr.visit(&mut |part| {
                sums |= matches!(part, Expr::Reduce(Binary::Add | Binary::Mul, ..));
                has_function |=
                    matches!(part, Expr::Map(Elementwise::Func(_) | Elementwise::Pow, _));
            });
            match () {
                () if sums => floats().chain([result]).map(peak).sum(),
                () if has_function || is_foreign => 1.0,
                () => None?,
            }
        }
        _ => None?,
    })
}

//! What a call must give, and how far rounding alone can take each element from that.
//!
//! No fixed tolerance suits every graph: a difference of sums magnifies their rounding, and a
//! comparison turns it into a jump. So the interpreter runs again, with noise of the size of its
//! rounding error added to each result that compiled code may round otherwise. An element may be off
//! by a few times what such trials moved it. One that no trial moves must be exact.
//!
//! Noise crosses a jump, but never lands on a point. So a graph must not test rounded floats for
//! equality.

use std::cell::RefCell;

use anyshape_ir::graph::{Elementwise, Expr, Graph, Op};
use anyshape_ir::scalar::{Binary, Func, Unary};
use anyshape_ir::{DType, Scalar, Tensor};
use fastrand::Rng;

/// The most noise in a result, in units of its type's epsilon. With [`MARGIN`], it covers the error
/// bounds of the vector functions.
const NOISE: f64 = 4.0;

/// How many times as far as any trial an element may move.
const MARGIN: f64 = 4.0;

/// If rounding takes a value over a jump, so does about every other trial.
const MAX_TRIALS: usize = 32;

/// Whose rounding is allowed for.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// Plain arithmetic on exact values gives the interpreter's bits.
    Ours,
    /// It may be fused or widened, a function's error may be absolute, and `f64` may use constants
    /// of `f32`.
    Foreign,
}

/// The interpreter's answer to one call.
pub struct Reference<'a> {
    graph: &'a Graph,
    /// What the call is given.
    pub inputs: &'a [Tensor],
    rounding: Rounding,
    /// The outputs.
    pub expected: Vec<Tensor>,
    /// For each of their elements, how far it may be off.
    slack: Vec<Vec<f64>>,
    trials: usize,
}

/// 0 if they are the same, NaN being the same as NaN.
fn distance(a: Scalar, b: Scalar) -> f64 {
    let (x, y) = (a.to_f64(), b.to_f64());
    match (x - y).abs() {
        _ if !a.dtype().is_float() => (a.to_int() - b.to_int()).abs() as f64,
        _ if x == y || x.is_nan() && y.is_nan() => 0.0,
        apart if apart.is_nan() => f64::INFINITY,
        apart => apart,
    }
}

impl<'a> Reference<'a> {
    /// Fails if the interpreter refuses the call.
    pub fn new(graph: &'a Graph, inputs: &'a [Tensor], rounding: Rounding) -> Result<Self, String> {
        let expected = graph.interpret(inputs).map_err(|error| error.to_string())?;
        let slack = expected.iter().map(|output| vec![0.0; output.len()]).collect();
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
        let alter = |op: &Op, args: &[Tensor], result| trial.borrow_mut().alter(op, args, result);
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
    fn alter(&mut self, op: &Op, args: &[Tensor], result: Tensor) -> Tensor {
        let is_moved = |x: &Tensor| self.moved.iter().any(|it| it.start() == x.start());
        let is_reached = args.iter().any(is_moved);
        let result = match terms(op, args, &result, self.rounding, is_reached) {
            // ONNX leaves the mean of nothing open.
            _ if self.rounding == Rounding::Foreign
                && matches!(op, Op::Mean(_))
                && args[0].is_empty() =>
            {
                Tensor::from_fn(result.dtype(), result.shape(), |_| 0f32.into()).unwrap()
            }
            Some(terms) => self.with_noise(&result, terms),
            None if is_reached => result,
            None => return result,
        };
        self.moved.push(result.clone());
        result
    }

    fn with_noise(&mut self, x: &Tensor, terms: f64) -> Tensor {
        // Halves are computed as `f32`, and then rounded once more.
        let (epsilon, stored, least) = match x.dtype() {
            DType::F64 if self.rounding == Rounding::Ours => (f64::EPSILON, 0.0, f64::MIN_POSITIVE),
            DType::F16 => (f32::EPSILON.into(), 2f64.powi(-10), 2f64.powi(-24)),
            DType::BF16 => (f32::EPSILON.into(), 2f64.powi(-7), f32::MIN_POSITIVE.into()),
            _ => (f32::EPSILON.into(), 0.0, f32::MIN_POSITIVE.into()),
        };
        let moved = |at| {
            let value = x.get(at).to_f64();
            let most = NOISE * epsilon * (value.abs() + terms) + stored * value.abs() + least;
            if value.is_finite() { value + most * (2.0 * self.random.f64() - 1.0) } else { value }
                .into()
        };
        Tensor::from_fn(x.dtype(), x.shape(), moved).unwrap()
    }
}

/// The largest finite magnitude.
fn peak(x: &Tensor) -> f64 {
    x.scalars().map(|it| it.to_f64().abs()).filter(|it| it.is_finite()).fold(0.0, f64::max)
}

/// If `op` may be rounded otherwise, the size of what it adds up on the way to its result.
/// Plain arithmetic may be once noise `is_reached`, since a rewrite can then leave its rounding out.
fn terms(
    op: &Op,
    args: &[Tensor],
    result: &Tensor,
    rounding: Rounding,
    is_reached: bool,
) -> Option<f64> {
    let is_foreign = rounding == Rounding::Foreign;
    // The roundings of a sum are a random walk, whose steps are those of its partial sums.
    let walk = |steps: usize| (steps as f64).sqrt();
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
        Op::Conv(_) if matches!(args[1].shape(), [(32..), (32..), 3, 3]) => 8.0 * peak(result),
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

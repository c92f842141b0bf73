//! RNN, GRU and LSTM. The inputs of all steps are projected at once, and a loop does the rest.
//! The two directions of a layer share one loop, which halves its launches and gives each its own threads.

use super::activation::{ramp, softplus};
use super::prelude::*;
use super::quantize::{dequantize_to_f32, quantize_dynamically};
use crate::body::{self, BodyBuilder, Step};

pub const OPERATORS: &[Operator] = &[
    many("DynamicQuantizeLSTM", 1, |g, n| recurrent(g, n, &Cell { is_quantized: true, ..LSTM }))
        .domain(MICROSOFT),
    many("GRU", 7, |g, n| recurrent(g, n, &GRU)),
    many("LSTM", 7, |g, n| recurrent(g, n, &LSTM)),
    many("RNN", 7, |g, n| recurrent(g, n, &RNN)),
];

/// The parameters that distinguish RNN, GRU and LSTM.
struct Cell {
    gates: usize,
    /// How many tensors are carried. The first is the output.
    states: usize,
    activations: &'static [&'static str],
    next: Update,
    /// Whether the weights are int8, and their other operand is quantised dynamically.
    is_quantized: bool,
}

/// The next states, from the projected input and the last states.
type Update = fn(&mut BodyBuilder, &Layer<'_>, NodeId, &[NodeId]) -> Result<Vec<Term>>;

const RNN: Cell =
    Cell { gates: 1, states: 1, activations: &["Tanh"], next: rnn_step, is_quantized: false };
const GRU: Cell =
    Cell { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], next: gru_step, ..RNN };
const LSTM: Cell =
    Cell { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], next: lstm_step, ..RNN };

type Activation = Box<dyn Fn(&Term) -> Term>;

/// The parameters of a loop, in the graph around it. With two directions, each has a first axis for them.
struct Layer<'a> {
    hidden: Dim,
    /// `[hidden, gates * hidden]`.
    recurrence: NodeId,
    /// The bias of the recurrence, if it could not join that of the input.
    late_bias: Option<NodeId>,
    peepholes: Option<NodeId>,
    activations: &'a [Activation],
    clip: Option<f64>,
    /// A GRU's `linear_before_reset`, or an LSTM's `input_forget`.
    variant: bool,
    is_quantized: bool,
}

impl Layer<'_> {
    /// The part of the last axis of `x` that belongs to `count` gates from `first`.
    fn gates(&self, g: &mut Graph, x: NodeId, first: usize, count: usize) -> Result<NodeId> {
        Ok(g.part(x, g.rank(x) - 1, &(&self.hidden * first), &(&self.hidden * count))?)
    }

    fn activate(&self, which: usize, x: Term) -> Term {
        self.activations[which](&self.clip.map_or(x.clone(), |clip| x.min(clip).max(-clip)))
    }

    /// `h` times the recurrence of `count` gates from `first`.
    fn recur(
        &self,
        step: &mut BodyBuilder,
        h: NodeId,
        first: usize,
        count: usize,
    ) -> Result<NodeId> {
        let weights = step.capture(self.recurrence)?;
        let weights = self.gates(step.graph(), weights, first, count)?;
        product(step.graph(), h, weights, self.is_quantized)
    }
}

fn product(g: &mut Graph, mut x: NodeId, w: NodeId, is_quantized: bool) -> Result<NodeId> {
    if is_quantized {
        let [quantized, scale, zero] = quantize_dynamically(g, x)?;
        x = dequantize_to_f32(g, quantized, scale, Some(zero), -1)?;
    }
    Ok(g.matmul(x, w)?)
}

/// One direction's `[depth, gates * hidden]` weights, dequantised from operand 1 or 2.
fn dequantized(g: &mut Graph, n: &Node, position: usize, direction: usize) -> Result<NodeId> {
    let [quantized, scale, zero] =
        [position, 6 + 2 * position, 7 + 2 * position].map(|position| -> Result<_> {
            let own = g.part(n.input(position)?, 0, &direction.into(), &Dim::ONE)?;
            Ok(g.squeeze(own, &[0])?)
        });
    dequantize_to_f32(g, quantized?, scale?, Some(zero?), -1)
}

fn rnn_step(
    step: &mut BodyBuilder,
    layer: &Layer<'_>,
    x: NodeId,
    last: &[NodeId],
) -> Result<Vec<Term>> {
    Ok(vec![layer.activate(0, t(x) + layer.recur(step, last[0], 0, 1)?)])
}

fn gru_step(
    step: &mut BodyBuilder,
    layer: &Layer<'_>,
    x: NodeId,
    last: &[NodeId],
) -> Result<Vec<Term>> {
    let mut fed_back = layer.recur(step, last[0], 0, if layer.variant { 3 } else { 2 })?;
    if let Some(bias) = layer.late_bias {
        let sum = t(fed_back) + step.capture(bias)?;
        fed_back = step.graph().eval(sum)?;
    }
    let g = step.graph();
    let mut gate = |k| -> Result<_> {
        Ok(layer.activate(0, t(layer.gates(g, x, k, 1)?) + layer.gates(g, fed_back, k, 1)?))
    };
    let (update, reset, own) = (gate(0)?, gate(1)?, layer.gates(g, x, 2, 1)?);
    let remembered = if layer.variant {
        reset * layer.gates(g, fed_back, 2, 1)?
    } else {
        let kept = g.eval(reset * last[0])?;
        t(layer.recur(step, kept, 2, 1)?)
    };
    Ok(vec![(t(1.0) - &update) * layer.activate(1, remembered + own) + update * last[0]])
}

fn lstm_step(
    step: &mut BodyBuilder,
    layer: &Layer<'_>,
    x: NodeId,
    last: &[NodeId],
) -> Result<Vec<Term>> {
    let sum = t(layer.recur(step, last[0], 0, 4)?) + x;
    let peepholes = layer.peepholes.map(|weights| step.capture(weights)).transpose()?;
    let g = step.graph();
    let (sum, old) = (g.eval(sum)?, t(last[1]));
    let candidate = layer.activate(1, t(layer.gates(g, sum, 3, 1)?));
    // The gates are in the order input, output, forget.
    let mut gate = |k, cell: &Term| -> Result<_> {
        let peep = peepholes.map(|weights| layer.gates(g, weights, k, 1)).transpose()?;
        let sum =
            peep.into_iter().fold(t(layer.gates(g, sum, k, 1)?), |sum, peep| sum + cell * peep);
        Ok(layer.activate(0, sum))
    };
    let input = gate(0, &old)?;
    let forget = if layer.variant { t(1.0) - &input } else { gate(2, &old)? };
    let cell = forget * old + input * candidate;
    Ok(vec![gate(1, &cell)? * layer.activations[2](&cell), cell])
}

/// The activations of every direction. Those that have parameters take the next of each list.
fn activations(n: &Node, cell: &Cell, directions: usize) -> Result<Vec<Activation>> {
    let count = directions * cell.activations.len();
    let names: Vec<String> = match n.attribute("activations").filter(|a| !a.strings.is_empty()) {
        Some(given) => {
            given.strings.iter().map(|name| String::from_utf8_lossy(name).into()).collect()
        }
        None => cell.activations.iter().cycle().take(count).map(|&name| name.into()).collect(),
    };
    ensure!(names.len() >= count, "it needs {count} activations, not {}", names.len());
    let [mut alpha, mut beta] = ["activation_alpha", "activation_beta"].map(|name| {
        let mut values = n.floats(name).unwrap_or_default().iter();
        move |default: f64| values.next().map_or(default, |&value| value.into())
    });
    let activation = |name: &String| -> Result<Activation> {
        let (formula, a, b): (fn(&Term, f64, f64) -> Term, _, _) =
            match name.to_lowercase().as_str() {
                "relu" => (|x, _, _| x.max(0.0), 0.0, 0.0),
                "tanh" => (|x, _, _| x.map(Func::Tanh), 0.0, 0.0),
                "sigmoid" => (|x, _, _| x.map(Func::Sigmoid), 0.0, 0.0),
                "softsign" => (|x, _, _| x / (x.map(Unary::Abs) + 1.0), 0.0, 0.0),
                "softplus" => (|x, _, _| softplus(x), 0.0, 0.0),
                "affine" => (|x, a, b| x * a + b, alpha(1.0), beta(0.0)),
                "scaledtanh" => (|x, a, b| (x * b).map(Func::Tanh) * a, alpha(1.0), beta(1.0)),
                "hardsigmoid" => (ramp, alpha(0.2), beta(0.5)),
                "leakyrelu" => (|x, a, _| x.lt(0.0).select(x * a, x), alpha(0.01), 0.0),
                "thresholdedrelu" => (|x, a, _| x.ge(a).select(x, 0.0), alpha(1.0), 0.0),
                "elu" => (|x, a, _| x.lt(0.0).select(x.map(Func::Expm1) * a, x), alpha(1.0), 0.0),
                _ => invalid!("there is no activation `{name}`"),
            };
        Ok(Box::new(move |x| formula(x, a, b)))
    };
    names[..count].iter().map(activation).collect()
}

fn recurrent(g: &mut Graph, n: &Node, cell: &Cell) -> Result<Vec<NodeId>> {
    let backwards: &[bool] = match n.string("direction").unwrap_or("forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => invalid!("there is no direction `{other}`"),
    };
    let activations = activations(n, cell, backwards.len())?;
    let directions =
        (0..backwards.len()).map(|number| Direction::new(g, n, cell, number, backwards));
    let directions: Vec<Direction> = directions.collect::<Result<_>>()?;
    let is_alike = n.attribute("activations").is_none_or(|given| {
        let (first, second) = given.strings.split_at(given.strings.len() / 2);
        first == second
            && ["activation_alpha", "activation_beta"].map(|it| n.floats(it)) == [None; 2]
    });
    // A quantised step scales each direction by its own range.
    let together = if is_alike && !cell.is_quantized { directions.len() } else { 1 };
    let mut runs = Vec::new();
    for (some, own) in directions.chunks(together).zip(activations.chunks(cell.activations.len())) {
        runs.extend(run(g, n, cell, some, own)?);
    }
    let dtype = g.dtype(n.input(0)?);
    let mut outputs = Vec::new();
    for output in 0..=cell.states {
        let axis = usize::from(output == 0);
        let parts: Result<Vec<_>, _> =
            runs.iter().map(|run| g.unsqueeze(run[output], &[axis])).collect();
        let mut joined = g.concat(&parts?, axis)?;
        if n.flag("layout") {
            joined = g.move_axis(joined, axis + 1, 0)?;
        }
        outputs.push(g.cast(joined, dtype)?);
    }
    Ok(outputs)
}

/// The operands of one direction.
struct Direction {
    is_backwards: bool,
    /// `[steps, batch, gates * hidden]`: the inputs times their weights, with the biases.
    projected: NodeId,
    initial: Vec<NodeId>,
    recurrence: NodeId,
    late_bias: Option<NodeId>,
    peepholes: Option<NodeId>,
}

impl Direction {
    fn new(
        g: &mut Graph,
        n: &Node,
        cell: &Cell,
        direction: usize,
        backwards: &[bool],
    ) -> Result<Self> {
        let (x, batch_first) = (g.widen(n.input(0)?)?, usize::from(n.flag("layout")));
        let x = g.move_axis(x, batch_first, 0)?;
        let ([_, batch, features], [_, rows, cols]) = (g.sizes(x)?, g.sizes(n.input(2)?)?);
        let hidden =
            n.int("hidden_size").map_or(if cell.is_quantized { rows } else { cols }, Dim::from);
        let (width, zero) = (&hidden * cell.gates, Scalar::int(g.dtype(x), 0));
        // This direction's part of an operand, whose axis for the directions is `axis`.
        let operand = |g: &mut Graph, x, name, axis, shape: &[&Dim]| {
            let mut shape: Vec<Dim> = shape.iter().map(|&size| size.clone()).collect();
            shape.insert(axis, backwards.len().into());
            g.need_shape(
                x,
                &shape,
                &format!("`{name}` must have the shape {}", g.names().show(&shape)),
            )?;
            let own = g.part(x, axis, &direction.into(), &Dim::ONE)?;
            let own = g.squeeze(own, &[axis])?;
            g.widen(own)
        };
        let mut weights = |position, name, depth: &Dim| -> Result<_> {
            if cell.is_quantized {
                operand(g, n.input(position)?, name, 0, &[depth, &width])?;
                return dequantized(g, n, position, direction);
            }
            let stored = operand(g, n.input(position)?, name, 0, &[&width, depth])?;
            Ok(g.transpose(stored, &[1, 0])?)
        };
        let (w, recurrence) = (weights(1, "W", &features)?, weights(2, "R", &hidden)?);
        let (mut projected, mut late_bias) = (t(product(g, x, w, cell.is_quantized)?), None);
        if let Some(bias) = n.optional(3)? {
            let bias = operand(g, bias, "B", 0, &[&(&width * 2)])?;
            let (early, late) =
                (g.part(bias, 0, &Dim::ZERO, &width)?, g.part(bias, 0, &width, &width)?);
            late_bias = n.flag("linear_before_reset").then_some(late);
            projected = projected + if late_bias.is_some() { t(early) } else { t(early) + late };
        }
        let projected = g.eval(projected)?;
        let initial = (0..cell.states).map(|k| {
            Ok(match n.optional(5 + k)? {
                Some(state) => operand(
                    g,
                    state,
                    ["initial_h", "initial_c"][k],
                    batch_first,
                    &[&batch, &hidden],
                )?,
                None => g.fill(zero, &[batch.clone(), hidden.clone()])?,
            })
        });
        let initial: Vec<NodeId> = initial.collect::<Result<_>>()?;
        let peepholes =
            n.optional(7)?.map(|p| operand(g, p, "P", 0, &[&(&hidden * 3)])).transpose()?;
        let is_backwards = backwards[direction];
        Ok(Self { is_backwards, projected, initial, recurrence, late_bias, peepholes })
    }
}

/// Several matrices or rows with a first axis for the directions, or else the only one.
fn stacked(g: &mut Graph, each: Vec<NodeId>) -> Result<Option<NodeId>> {
    if each.len() < 2 {
        return Ok(each.first().copied());
    }
    let parts = each.into_iter().map(|x| g.unsqueeze(x, &Vec::from_iter(0..3 - g.rank(x))));
    let parts: Vec<NodeId> = parts.collect::<Result<_, _>>()?;
    Ok(Some(g.concat(&parts, 0)?))
}

/// One loop for all `directions`. Gives for each the output of every step, and then the last states.
fn run(
    g: &mut Graph,
    n: &Node,
    cell: &Cell,
    directions: &[Direction],
    activations: &[Activation],
) -> Result<Vec<Vec<NodeId>>> {
    let ([steps, batch, _], [hidden, _]) =
        (g.sizes(directions[0].projected)?, g.sizes(directions[0].recurrence)?);
    let zero = Scalar::int(g.dtype(directions[0].projected), 0);
    let lengths = n.optional(4)?.map(|x| g.reshape(x, &[batch, Dim::ONE])).transpose()?;
    let mut all = |part: &dyn Fn(&Direction) -> Option<NodeId>| {
        stacked(g, directions.iter().filter_map(part).collect())
    };
    let initial = (0..cell.states).filter_map(|k| all(&|it| Some(it.initial[k])).transpose());
    let initial: Vec<NodeId> = initial.collect::<Result<_>>()?;
    let layer = Layer {
        hidden,
        recurrence: all(&|it| Some(it.recurrence))?.expect("there is a direction"),
        late_bias: all(&|it| it.late_bias)?,
        peepholes: all(&|it| it.peepholes)?,
        activations,
        clip: n.float("clip"),
        variant: n.flag("linear_before_reset") || n.flag("input_forget"),
        is_quantized: cell.is_quantized,
    };

    let mut results = body::counted(g, &steps, &initial, &|step, number, last| {
        let (mut times, mut rows) = (Vec::new(), Vec::new());
        for &Direction { is_backwards, projected, .. } in directions {
            let time = if is_backwards { t(&steps - 1) - number } else { t(number) };
            times.push(step.graph().eval(time)?);
            rows.extend(super::control::rows(step, &[projected], times[times.len() - 1])?);
        }
        let [time, x] = [times, rows].map(|each| stacked(step.graph(), each).transpose());
        let (time, x) = time.zip(x).expect("there is a direction");
        let mut next = (cell.next)(step, &layer, x?, last)?;
        next.push(next[0].clone());
        if let Some(lengths) = lengths {
            // Past its length, a sequence keeps its states and gives zeros.
            let running = t(time?).lt(t(step.capture(lengths)?).cast(DType::I64));
            let idle = last.iter().map(|&state| t(state)).chain([t(zero)]);
            next = next.iter().zip(idle).map(|(next, idle)| running.select(next, idle)).collect();
        }
        let next: Result<Vec<_>, _> =
            next.into_iter().map(|next| step.graph().eval(next)).collect();
        let mut carried = next?;
        Ok(Step { again: None, stacked: carried.split_off(cell.states), carried })
    })?;
    if let Some(lengths) = lengths {
        // As in ONNX Runtime, an empty sequence ends in zeros, whatever its initial state.
        for state in &mut results[..cell.states] {
            *state = g.eval(t(lengths).gt(0.0).select(*state, zero))?;
        }
    }
    results.rotate_right(1);
    let of_direction = |(number, direction): (usize, &Direction)| {
        let mut own = results.clone();
        for x in own.iter_mut().filter(|_| directions.len() > 1) {
            let axis = g.rank(*x) - 3;
            *x = g.part(*x, axis, &number.into(), &Dim::ONE)?;
            *x = g.squeeze(*x, &[axis])?;
        }
        if direction.is_backwards {
            own[0] = g.reverse(own[0], 0)?;
        }
        Ok(own)
    };
    directions.iter().enumerate().map(of_direction).collect()
}

//! Bounds the part of each buffer that a range of a kernel's tasks touches, so that the runtime can run
//! several layers on one band of an image at a time.
//!
//! A template says which positions of its anchor each task computes. The code for one element is emitted and
//! discarded, to learn which elements of the buffers go with a position.

use anyshape_core::dim::{Atom, flatten};
use anyshape_core::{Dim, Facts, TensorType};
use anyshape_graph::{Filtering, NodeId, Op, Physical, Template};
use anyshape_program::{Access, RangeMap, Window};

use crate::kernel::{Job, is_weight};
use crate::scope::Scope;

/// The most rows that a window may span.
const MOST_REACH: i128 = 1 << 20;

/// The order in which tasks go through the elements of a kernel's head.
pub struct Sweep {
    /// How many leading axes make a position. A task may compute any part of each of its positions.
    pub axes: usize,
    /// They take tasks to positions.
    pub maps: Vec<RangeMap>,
}

/// An element that is loaded or stored.
pub struct Touch {
    pub buffer: usize,
    pub ty: TensorType,
    pub index: Vec<Dim>,
    pub facts: Facts,
}

/// The accesses of a kernel whose tasks follow `sweep`.
pub fn accesses(job: Job<'_>, sweep: &Sweep) -> Vec<Access> {
    let Job { graph, group, .. } = job;
    let (head, template) = (group.head(), group.template(graph));
    let (kernel, shape) = (job.start(job.builder()), graph.shape(head));
    kernel.touches.replace(Some(Vec::new()));
    let (scope, index) = Scope::outermost(&kernel).unravel(&shape, kernel.builder.dim(0));
    if template.is_some() {
        let (inner, at) = first_operand(&scope, &index);
        inner.value(graph[head].args[0], &at);
        scope.finish(&index, kernel.builder.zero(graph.dtype(head).widened()));
    } else {
        scope.put(&index, scope.value(group.root(), &index));
    }

    let mut unbounded = vec![false; group.inputs.len() + group.stores.len()];
    // An anchor's other operands are read whole.
    let mut pending = Vec::from_iter(template.iter().flat_map(|_| &graph[head].args[1..]).copied());
    let is_given = |&id: &NodeId| is_weight(graph, id) || matches!(graph[id].op, Op::Input(_));
    pending.extend(group.inputs.iter().copied().filter(is_given));
    while let Some(id) = pending.pop() {
        match kernel.input(id) {
            Some(buf) => unbounded[buf.get()] = true,
            None => pending.extend(&graph[id].args),
        }
    }
    let (mut all, space) = (Vec::new(), [&shape[..sweep.axes], &index[..sweep.axes]]);
    for touch in kernel.touches.take().into_iter().flatten() {
        let buffer = touch.buffer;
        let Some(own) = (!unbounded[buffer]).then(|| touch.maps(space)).flatten() else {
            unbounded[buffer] = true;
            continue;
        };
        let maps = sweep.maps.iter().cloned().chain(own);
        let access =
            Access { buffer, maps: maps.filter(|it| it.from != 1 || it.to != 1).collect() };
        if !all.contains(&access) {
            all.push(access);
        }
    }
    all.retain(|access| !unbounded[access.buffer]);
    all
}

/// Any element of its first operand that the anchor reads for its element at `index`.
fn first_operand<'k>(scope: &Scope<'k>, index: &[Dim]) -> (Scope<'k>, Vec<Dim>) {
    let (graph, head) = (scope.kernel.graph, scope.kernel.group.head());
    let (operand, last) = (graph.shape(graph[head].args[0]), index.len() - 1);
    let window = match &graph[head].op {
        Op::Physical(Physical::Depthwise(conv)) => {
            Some((conv, graph.shape(graph[head].args[1])[..last - 1].to_vec()))
        }
        // A tile reads all of its patch, even where it has fewer outputs.
        Op::Physical(Physical::Winograd(op)) => Some((&op.conv, op.shape(Filtering::reach))),
        op => {
            debug_assert!(matches!(
                Template::of(op),
                Some(Template::MatMul | Template::Norm | Template::Softmax)
            ));
            None
        }
    };
    let unknown = scope.builder().dim(1);
    let (scope, col) = scope.at(&operand[last], unknown);
    let Some((conv, taps)) = window else { return (scope, [&index[..last], &[col]].concat()) };
    let (scope, tap) = scope.unravel(&taps, unknown);
    (scope, [&index[..1], &conv.source(&index[1..last], &tap), &[col]].concat())
}

impl Touch {
    /// The maps from positions to the bytes that this touches. A position is an `index` within `shape`.
    fn maps(&self, [shape, index]: [&[Dim]; 2]) -> Option<Vec<RangeMap>> {
        let (own, facts) = (&self.ty.shape, &self.facts);
        let count = |sizes: &[Dim]| sizes.iter().product::<Dim>();
        let bytes = |axis: usize| {
            RangeMap::shares(&Dim::ONE, &(count(&own[axis..]) * self.ty.dtype.size()))
        };
        // Find the most leading axes that number the same items in the position and in the buffer.
        let pairs = (0..=shape.len())
            .rev()
            .flat_map(|theirs| (0..=own.len()).rev().map(move |ours| (theirs, ours)));
        let mut pairs =
            pairs.filter(|&(theirs, ours)| count(&shape[..theirs]) == count(&own[..ours]));
        let (theirs, ours) = pairs.find(|&(theirs, ours)| {
            let [a, b] = [
                flatten(&index[..theirs], &shape[..theirs]),
                flatten(&self.index[..ours], &own[..ours]),
            ];
            facts.simplify(&(a - b)) == 0
        })?;
        let window =
            (theirs < shape.len() && ours < own.len()).then(|| self.window(&index[theirs], ours));
        Some(match window.flatten() {
            None if count(&own[..ours]) == 1 => return None,
            None => vec![RangeMap::merge(&count(&shape[theirs..])), bytes(ours)],
            window => vec![
                RangeMap::merge(&count(&shape[theirs + 1..])),
                RangeMap { from: shape[theirs].clone(), to: own[ours].clone(), window },
                bytes(ours + 1),
            ],
        })
    }

    /// The window along `axis` that this touches, if that moves with `row` at a constant step.
    fn window(&self, row: &Dim, axis: usize) -> Option<Window> {
        let (step, rest) = self.index[axis].linear_in(row.as_index()?)?;
        let fixed = rest.substitute(&|atom| matches!(atom, Atom::Index(_)).then_some(Dim::ZERO));
        let (least, most) = self.facts.range(&(rest - &fixed));
        let is_short = -MOST_REACH < least && least <= most && most < MOST_REACH;
        let step = step.as_const().filter(|&step| step > 0 && is_short)?;
        Some(Window { step, before: -fixed - least as i64, reach: (most - least + 1) as i64 })
    }
}

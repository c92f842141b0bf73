//! Einsum, as a chain of matrix products from left to right.

use anyshape_core::scalar::Binary;
use anyshape_core::{Cond, Dim};

use super::t;
use crate::{Graph, NodeId, Result, ensure};

/// The label of an einsum axis. The axes that an ellipsis covers sort before the letters, as an
/// implicit output requires.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis under the ellipsis, counted from its end: the last is -1.
    Covered(i64),
    Letter(char),
}

/// A tensor with a label on each axis.
struct Operand {
    x: NodeId,
    labels: Vec<Label>,
}

fn letters(term: &str) -> usize {
    term.replacen("...", "", 1).chars().count()
}

/// The labels of one term, whose ellipsis, if it has one, covers this many axes.
fn parse(g: &Graph, term: &str, covered: usize) -> Result<Vec<Label>> {
    let (head, tail) = term.split_once("...").map_or((term, None), |(a, b)| (a, Some(b)));
    let valid = head.chars().chain(tail.unwrap_or("").chars()).all(|c| c.is_ascii_alphabetic());
    ensure!(g, valid, "`{term}` is not a valid term");
    let middle = (-(covered as i64)..0).filter(|_| tail.is_some()).map(Label::Covered);
    let tail = tail.unwrap_or("").chars().map(Label::Letter);
    Ok(head.chars().map(Label::Letter).chain(middle).chain(tail).collect())
}

impl Graph {
    /// NumPy's `einsum`, for inputs of one type.
    pub fn einsum(&mut self, equation: &str, inputs: &[NodeId]) -> Result<NodeId> {
        let equation = equation.replace(' ', "");
        let (left, right) =
            equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
        ensure!(
            self,
            left.split(',').count() == inputs.len(),
            "`{equation}` needs a term for each input"
        );
        let (mut operands, mut widest) = (Vec::new(), 0);
        for (term, &x) in left.split(',').zip(inputs) {
            let covered = self.rank(x).saturating_sub(letters(term));
            let labels = parse(self, term, covered)?;
            ensure!(
                self,
                labels.len() == self.rank(x),
                "`{term}` does not fit a tensor of rank {}",
                self.rank(x)
            );
            widest = widest.max(covered);
            operands.push(Operand { x, labels });
        }
        let mut all: Vec<Label> =
            operands.iter().flat_map(|operand| operand.labels.clone()).collect();
        all.sort();
        let output = match right {
            Some(term) => parse(self, term, widest)?,
            None => {
                let kept = |run: &&[Label]| run.len() == 1 || matches!(run[0], Label::Covered(_));
                all.chunk_by(|a, b| a == b).filter(kept).map(|run| run[0]).collect()
            }
        };
        let valid = distinct(&output) == output && output.iter().all(|label| all.contains(label));
        ensure!(self, valid, "the output of `{equation}` repeats a letter or has a new one");

        // In f16 or bf16, a partial result would be rounded when it became a matmul operand.
        let is_summed_alone = |run: &[Label]| run.len() == 1 && !output.contains(&run[0]);
        let (dtype, has_steps) = (
            self.dtype(inputs[0]),
            inputs.len() > 2 || all.chunk_by(|a, b| a == b).any(is_summed_alone),
        );
        for operand in operands.iter_mut().filter(|_| has_steps && dtype.is_half()) {
            operand.x = self.widen(operand.x)?;
        }
        let mut total = diagonal(self, &operands[0])?;
        for position in 1..operands.len() {
            let later = operands[position + 1..].iter().flat_map(|operand| &operand.labels);
            let needed: Vec<Label> = later.chain(&output).copied().collect();
            let next = diagonal(self, &operands[position])?;
            total = contract(self, total, next, &needed)?;
        }
        let total = keep(self, total, &output)?;
        let result = arrange(self, &total, &output)?;
        if dtype.is_half() { self.demote(result, dtype) } else { Ok(result) }
    }
}

fn distinct(labels: &[Label]) -> Vec<Label> {
    (0..labels.len()).filter(|&n| !labels[..n].contains(&labels[n])).map(|n| labels[n]).collect()
}

/// The axes that have these labels. All must be among `labels`.
fn axes_of(labels: &[Label], wanted: &[Label]) -> Vec<usize> {
    wanted.iter().filter_map(|label| labels.iter().position(|known| known == label)).collect()
}

fn sizes(g: &Graph, operand: &Operand, labels: &[Label]) -> Vec<Dim> {
    let shape = g.shape(operand.x);
    axes_of(&operand.labels, labels).into_iter().map(|axis| shape[axis].clone()).collect()
}

fn arrange(g: &mut Graph, operand: &Operand, labels: &[Label]) -> Result<NodeId> {
    g.transpose(operand.x, &axes_of(&operand.labels, labels))
}

/// Takes the diagonal of the axes that share a label.
fn diagonal(g: &mut Graph, operand: &Operand) -> Result<Operand> {
    let (mut x, labels) = (operand.x, distinct(&operand.labels));
    if labels != operand.labels {
        let (shape, axes) = (sizes(g, operand, &labels), axes_of(&labels, &operand.labels));
        let square =
            Cond::all(g.shape(x).iter().zip(&axes).map(|(size, &n)| size.equals(&shape[n])));
        g.need(square, "axes that share a letter must have one size")?;
        let index = |i: &[Dim]| axes.iter().map(|&axis| i[axis].clone()).collect::<Vec<_>>();
        x = g.compute(&shape, |s, i| s.load(x, index(i)))?;
    }
    Ok(Operand { x, labels })
}

/// Sums over the axes whose labels are not `needed`.
fn keep(g: &mut Graph, operand: Operand, needed: &[Label]) -> Result<Operand> {
    let (labels, summed): (Vec<_>, Vec<_>) =
        operand.labels.iter().partition(|l| needed.contains(l));
    let axes = axes_of(&operand.labels, &summed);
    let total = g.reduce(Binary::Add, operand.x, &axes)?;
    Ok(Operand { x: g.squeeze(total, &axes)?, labels })
}

/// The sizes of labels that both operands have. A size of 1 is broadcast.
fn agree(g: &mut Graph, a: &Operand, b: &Operand, labels: &[Label]) -> Result<Vec<Dim>> {
    let shapes = [sizes(g, a, labels), sizes(g, b, labels)];
    g.broadcast_shapes(&shapes).map_err(|_| g.error("axes that share a letter must have one size"))
}

fn contract(g: &mut Graph, a: Operand, b: Operand, needed: &[Label]) -> Result<Operand> {
    let (for_a, for_b) = ([needed, &b.labels].concat(), [needed, &a.labels].concat());
    let (a, b) = (keep(g, a, &for_a)?, keep(g, b, &for_b)?);
    let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|l| b.labels.contains(l));
    let (batch, depth): (Vec<_>, Vec<_>) = shared.iter().partition(|l| needed.contains(l));
    let cols: Vec<Label> = b.labels.iter().copied().filter(|l| !shared.contains(l)).collect();
    let (leading, inner) = (agree(g, &a, &b, &batch)?, agree(g, &a, &b, &depth)?);
    let (height, width) = (sizes(g, &a, &rows), sizes(g, &b, &cols));
    let mut matrices = |operand: &Operand, labels: [&[Label]; 2], sizes: [&[Dim]; 2]| {
        let x = arrange(g, operand, &[&batch, labels[0], labels[1]].concat())?;
        let x = g.broadcast(x, &[&leading, sizes[0], sizes[1]].concat())?;
        let matrix = sizes.map(|part| part.iter().product::<Dim>());
        g.reshape(x, &[&leading[..], &matrix].concat())
    };
    let left = matrices(&a, [&rows, &depth], [&height, &inner])?;
    let right = matrices(&b, [&depth, &cols], [&inner, &width])?;
    let product = if depth.is_empty() { g.eval(t(left) * right)? } else { g.matmul(left, right)? };
    let x = g.reshape(product, &[leading, height, width].concat())?;
    Ok(Operand { x, labels: [batch, rows, cols].concat() })
}

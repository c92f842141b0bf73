//! Operators that move elements by a rule that does not depend on them.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("Concat", 4, |g, n| concat(g, n, &n.variadic()?))
        .note("See [empty parts](#empty-parts-of-a-concat)."),
    one("DepthToSpace", 1, depth_to_space),
    one("Slice", 1, slice),
    one("SpaceToDepth", 1, space_to_depth),
    many("Split", 2, split),
    one("Tile", 6, tile),
    one("Transpose", 1, transpose),
    one("Trilu", 14, trilu),
];

pub fn concat(g: &mut Graph, n: &Node, parts: &[NodeId]) -> Result<NodeId> {
    let axis = g.axis(n.required("axis", Node::int)?, g.rank(parts[0]))?;
    let is_input = |&part: &NodeId| matches!(g[part].op, Op::Input(_)) && !n.scope.binds_state;
    let length = |part: NodeId| g.shape(part).get(axis).cloned().unwrap_or(Dim::ONE);
    let is_empty = |part| g.facts().simplify_cond(&length(part).equals(0));
    // Letting every part differ would put a choice of sizes in each shape that follows.
    let (loose, firm): (Vec<NodeId>, Vec<NodeId>) = parts.iter().partition(|&part| {
        is_empty(*part) == Cond::TRUE || is_input(part) && is_empty(*part) != Cond::FALSE
    });
    if loose.is_empty() || parts.iter().any(|&part| g.rank(part) != g.rank(parts[0])) {
        return Ok(g.concat(parts, axis)?);
    }
    let size = |other: usize| match firm.first() {
        Some(&part) => g.shape(part).swap_remove(other),
        None => loose.iter().rfold(g.shape(parts[0]).swap_remove(other), |rest, &part| {
            Dim::select(is_empty(part), rest, &g.shape(part)[other])
        }),
    };
    let shape: Vec<Dim> = (0..g.rank(parts[0])).map(size).collect();
    let fitted = parts.iter().map(|&part| {
        if loose.contains(&part) { fitted_if_empty(g, part, axis, &shape) } else { Ok(part) }
    });
    let parts = fitted.collect::<Result<Vec<_>>>()?;
    Ok(g.concat(&parts, axis)?)
}

/// `part` with the sizes of `shape` on the axes other than `axis`. It must have them, or be empty.
fn fitted_if_empty(g: &mut Graph, part: NodeId, axis: usize, shape: &[Dim]) -> Result<NodeId> {
    let own = g.shape(part);
    let shape = g.facts().simplify_all(&replaced(shape, axis, own[axis].clone()));
    let is_same = Cond::all(own.iter().zip(&shape).map(|(a, b)| a.equals(b)));
    g.need(is_same | own[axis].equals(0), "it needs equal sizes on the other axes")?;
    Ok(g.reshape(part, &shape)?)
}

fn block_size(n: &Node) -> Result<Dim> {
    let size = n.required("blocksize", Node::int)?;
    ensure!(size > 0, "its block size must be positive");
    Ok(size.into())
}

/// Whether a block's rows and columns come before the depth in the channel axis.
fn depth_is_last(n: &Node) -> Result<bool> {
    match n.string("mode").unwrap_or("DCR") {
        "DCR" => Ok(true),
        "CRD" => Ok(false),
        other => invalid!("there is no mode `{other}`"),
    }
}

fn depth_to_space(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, block) = (n.input(0)?, block_size(n)?);
    let [batch, channels, height, width] = g.sizes(x)?;
    g.need(channels.modulo(&block * &block).equals(0), "its channels do not fill whole blocks")?;
    let depth = channels.floor_div(&block * &block);
    let ([a, b, c], order) = match depth_is_last(n)? {
        true => ([&block, &block, &depth], [0, 3, 4, 1, 5, 2]),
        false => ([&depth, &block, &block], [0, 1, 4, 2, 5, 3]),
    };
    let apart = g.reshape(x, &[&batch, a, b, c, &height, &width].map(Dim::clone))?;
    let moved = g.transpose(apart, &order)?;
    Ok(g.reshape(moved, &[batch, depth, height * &block, width * &block])?)
}

fn space_to_depth(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, block) = (n.input(0)?, block_size(n)?);
    let [batch, depth, height, width] = g.sizes(x)?;
    let whole = height.modulo(&block).equals(0) & width.modulo(&block).equals(0);
    g.need(whole, "its height and width must be multiples of the block size")?;
    let (rows, cols) = (height.floor_div(&block), width.floor_div(&block));
    let apart = g.reshape(x, &[&batch, &depth, &rows, &block, &cols, &block].map(Dim::clone))?;
    let order = if depth_is_last(n)? { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let moved = g.transpose(apart, &order)?;
    Ok(g.reshape(moved, &[batch, depth * &block * &block, rows, cols])?)
}

fn slice(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let mut x = n.input(0)?;
    let axes = n.ints_or_input(g, "axes", 3)?;
    let (Some(starts), Some(ends)) =
        (n.sizes_or_input(g, "starts", 1)?, n.sizes_or_input(g, "ends", 2)?)
    else {
        invalid!("it needs starts and ends")
    };
    let count = starts.len();
    let steps = n.sizes_or_input(g, "steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; count]);
    let axes = g.axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), g.rank(x))?;
    ensure!([ends.len(), steps.len(), axes.len()] == [count; 3], "its lists differ in length");
    for (position, axis) in axes.into_iter().enumerate() {
        let (start, step) = (&starts[position], &steps[position]);
        // Going backward, a start before the axis is its first element. Python takes nothing.
        let length = g.shape(x).swap_remove(axis);
        let clamped = Dim::select(step.lt(0) & start.lt(0), start.max(-length.max(1)), start);
        x = g.slice(x, axis, [&clamped, &ends[position], step])?;
    }
    Ok(x)
}

fn split(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let (x, count) = (n.input(0)?, n.proto.output.len());
    let axis = n.axis(g, 0, g.rank(x))?;
    let length = g.shape(x).swap_remove(axis);
    let sizes = match n.sizes_or_input(g, "split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => sizes,
        None if n.opset < 18 => vec![length.floor_div(count); count],
        None => {
            let size = length.ceil_div(count);
            let mut sizes = vec![size.clone(); count - 1];
            sizes.push(&length - size * (count - 1));
            sizes
        }
    };
    let declared = n.int("num_outputs").unwrap_or(count as i64);
    ensure!(sizes.len() == count && declared == count as i64, "it needs one size for each output");
    pieces(g, x, axis, &sizes)
}

/// Cuts all of an axis into pieces of these sizes.
pub fn pieces(g: &mut Graph, x: NodeId, axis: usize, sizes: &[Dim]) -> Result<Vec<NodeId>> {
    let whole = sizes.iter().sum::<Dim>().equals(&g.shape(x)[axis]);
    g.need(whole, "the pieces do not add up to the axis")?;
    let mut end = Dim::ZERO;
    let piece = |size: &Dim| {
        end = &end + size;
        g.part(x, axis, &(&end - size), size)
    };
    Ok(sizes.iter().map(piece).collect::<Result<_, _>>()?)
}

fn tile(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, repeats] = n.inputs()?;
    let shape = g.shape(x);
    let repeats = g.reshape(repeats, &[shape.len().into()])?;
    let repeats = n.sizes(g, repeats, "repeats")?;
    let (mut apart, mut spread, mut joined) = (Vec::new(), Vec::new(), Vec::new());
    for (size, count) in shape.into_iter().zip(repeats) {
        joined.push(&size * &count);
        if count != 1 {
            apart.push(Dim::ONE);
            spread.push(count);
        }
        apart.push(size.clone());
        spread.push(size);
    }
    let x = g.reshape(x, &apart)?;
    let x = g.broadcast(x, &spread)?;
    Ok(g.reshape(x, &joined)?)
}

fn transpose(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let order = match n.ints("perm") {
        Some(order) => g.axes(order, g.rank(x))?,
        None => (0..g.rank(x)).rev().collect(),
    };
    Ok(g.transpose(x, &order)?)
}

fn trilu(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let x = n.input(0)?;
    let [.., rows, cols] = &g.shape(x)[..] else { invalid!("it needs at least two axes") };
    let k = match n.optional(1)? {
        Some(k) => t(g.only(k)?).cast(DType::I64),
        None => t(0.0),
    };
    let diagonal = t(g.compute(&[rows.clone(), cols.clone()], |_, i| Expr::Dim(&i[1] - &i[0]))?);
    let kept = if n.int("upper") == Some(0) { diagonal.le(k) } else { diagonal.ge(k) };
    Ok(g.eval(kept.select(x, 0.0))?)
}

//! Operators that read an image at coordinates that come from data.

use super::prelude::*;
use super::taps::{Edge, Filter, Taps, interpolation_type};
use super::window::image;

pub const OPERATORS: &[Operator] = &[
    one("AffineGrid", 20, affine_grid),
    one("GridSample", 16, grid_sample),
    one("MaxRoiPool", 1, max_roi_pool),
    one("RoiAlign", 10, roi_align),
];

/// The elements at `position` of the last axis, without that axis.
pub fn component(g: &mut Graph, x: NodeId, position: usize) -> Result<NodeId> {
    let last = g.axis(-1, g.rank(x))?;
    let slice = g.part(x, last, &position.into(), &Dim::ONE)?;
    Ok(g.squeeze(slice, &[last])?)
}

fn affine_grid(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [theta, size] = n.inputs()?;
    let (size, dtype) = (n.sizes(g, size, "size")?, g.dtype(theta));
    let [batch, _, sizes @ ..] = &size[..] else {
        invalid!("`size` needs a batch size and channels")
    };
    let (rank, wide) = (sizes.len(), g.widen(theta)?);
    let [count, rows, cols] = g.sizes(theta)?;
    g.need(
        count.equals(batch) & rows.equals(rank) & cols.equals(rank + 1),
        "its matrices do not fit `size`",
    )?;
    let real = {
        let wide = g.dtype(wide);
        move |value: Dim| Expr::Dim(value).cast(wide)
    };
    let shape = [std::slice::from_ref(batch), sizes, &[rank.into()]].concat();
    Ok(g.compute(&shape, |s, i| {
        let entry = |col: usize| s.load(wide, [i[0].clone(), i[rank + 1].clone(), col.into()]);
        // Coordinates run from -1 to 1, and list the last axis first.
        let terms = sizes.iter().zip(&i[1..]).rev().enumerate().map(|(col, (size, i))| {
            let span = if n.flag("align_corners") { (size - 1).max(1) } else { size.clone() };
            let inset = i64::from(!n.flag("align_corners"));
            entry(col) * (real(i * 2 + inset - &span) / real(span))
        });
        terms.fold(entry(rank), |sum, term| sum + term).cast(dtype)
    })?)
}

fn grid_sample(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, grid] = n.inputs()?;
    let ((batch, channels, sizes), shape) = (image(g, x)?, g.shape(grid));
    ensure!(shape.len() == sizes.len() + 2, "its image and grid must have one rank");
    let fits = shape[0].equals(&batch) & shape[sizes.len() + 1].equals(sizes.len());
    g.need(fits, "its grid needs the image's batch size, and a coordinate for each axis")?;
    let filter = match n.string("mode").unwrap_or("linear") {
        "nearest" => Filter::Nearest,
        "linear" | "bilinear" => Filter::Linear,
        "cubic" | "bicubic" => Filter::Cubic(-0.75),
        other => invalid!("there is no mode `{other}`"),
    };
    let edge = match (n.string("padding_mode").unwrap_or("zeros"), n.flag("align_corners")) {
        ("zeros", _) => Edge::Zero,
        ("border", _) => Edge::Border,
        ("reflection", true) => Edge::MirrorCentres,
        ("reflection", false) => Edge::MirrorSides,
        (other, _) => invalid!("there is no padding mode `{other}`"),
    };
    let (dtype, wide, mut axes) = (g.dtype(x), interpolation_type(g.dtype(x)), Vec::new());
    for (axis, size) in sizes.iter().enumerate() {
        let unit = t(component(g, grid, sizes.len() - 1 - axis)?).cast(wide) + 1.0;
        let doubled = if n.flag("align_corners") { unit * (size - 1) } else { unit * size - 1.0 };
        let positions = g.eval(doubled * 0.5)?;
        axes.push(Taps::around(g, positions, filter, size, edge)?);
    }
    Ok(g.compute(&[&[batch, channels], &shape[1..=sizes.len()]].concat(), |s, i| {
        let read = |at: &[Dim]| s.load(x, [&i[..2], at].concat()).cast(wide);
        Taps::sum_all(&axes, s, &[&i[..1], &i[2..]].concat(), &read).cast(dtype)
    })?)
}

/// One coordinate of each region's corners, scaled, as a column.
fn corner(g: &mut Graph, n: &Node, regions: NodeId, position: usize) -> Result<Term> {
    let column = g.part(regions, 1, &position.into(), &Dim::ONE)?;
    Ok(t(g.widen(column)?) * n.float("spatial_scale").unwrap_or(1.0))
}

/// The largest of `counts`, which are not negative, and at least 1.
fn most(g: &mut Graph, counts: Term, name: &str) -> Result<Dim> {
    let counts = g.eval(counts.cast(DType::I64))?;
    let most = g.reduce(Binary::Max, counts, &(0..g.rank(counts)).collect::<Vec<_>>())?;
    let most = g.eval(t(most).max(1.0))?;
    let most = g.size_from(most, name)?;
    g.require(most.ge(1))?;
    Ok(most)
}

/// The taps along one axis for each region, bin and sample, and the most samples in a bin.
fn bin_samples(
    g: &mut Graph,
    n: &Node,
    [start, end]: [Term; 2],
    bins: i64,
    extent: &Dim,
    op: Binary,
) -> Result<(Taps, Dim)> {
    let default = if n.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let (start, length) = match n.string("coordinate_transformation_mode").unwrap_or(default) {
        "half_pixel" => (&start - 0.5, (end - 0.5) - (start - 0.5)),
        "output_half_pixel" => (start.clone(), (end - start).max(1.0)),
        other => invalid!("there is no coordinate transformation `{other}`"),
    };
    let [start, bin] = [start, length / bins as f64].map(|column| {
        let column = g.eval(column)?;
        g.unsqueeze(column, &[2])
    });
    let (dtype, start, bin) = (g.dtype(n.input(0)?).widened(), t(start?), t(bin?));
    let (count, limit) = match n.int("sampling_ratio").unwrap_or(0) {
        fixed @ 1.. => (t(Scalar::int(dtype, fixed.into())), fixed.into()),
        _ => {
            let count = bin.map(Unary::Ceil).max(0.0);
            (count.clone(), most(g, count, "samples")?)
        }
    };
    let (which, sample) = (g.iota(&bins.into())?, t(g.iota(&limit)?).cast(dtype));
    let which = t(g.unsqueeze(which, &[1])?).cast(dtype);
    // A region with fewer samples repeats its last, which changes no maximum.
    let along = (sample.min(&count - 1.0) + 0.5) * &bin / count.max(1.0);
    let at = t(g.eval(start + which * bin + along)?);
    let (counts, share) = if op == Binary::Max {
        (count.gt(0.0), t(1.0))
    } else {
        (sample.lt(&count), t(1.0) / &count)
    };
    let counts = counts & at.ge(-1.0) & at.le(extent);
    let share = g.eval(counts.cast(dtype) * counts.select(share, Scalar::int(dtype, 0)))?;
    let clamped = g.eval(at.min(extent - 1).max(0.0))?;
    let mut taps = Taps::around(g, clamped, Filter::Linear, extent, Edge::Border)?;
    let share = g.unsqueeze(share, &[3])?;
    taps.weights = g.eval(t(taps.weights) * share)?;
    Ok((taps, limit))
}

fn roi_align(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, regions, items] = n.inputs()?;
    let ([batch, channels, height, width], [count, corners]) = (g.sizes(x)?, g.sizes(regions)?);
    g.need(corners.equals(4), "a region has 4 coordinates")?;
    let (items, dtype) = (g.indices(items)?, g.dtype(x));
    let items = g.reshape(items, std::slice::from_ref(&count))?;
    let op = match n.string("mode").unwrap_or("avg") {
        "avg" => Binary::Add,
        "max" => Binary::Max,
        other => invalid!("there is no mode `{other}`"),
    };
    let bins = ["output_height", "output_width"].map(|name| n.int(name).unwrap_or(1));
    let [left, top, right, bottom] = [0, 1, 2, 3].map(|position| corner(g, n, regions, position));
    let (rows, down) = bin_samples(g, n, [top?, bottom?], bins[0], &height, op)?;
    let (cols, across) = bin_samples(g, n, [left?, right?], bins[1], &width, op)?;
    Ok(g.compute(&[count, channels, bins[0].into(), bins[1].into()], |s, i| {
        let pooled = s.lookup(s.load(items, &i[..1]), &batch, false, |item| {
            s.reduce_all(op, &[down, across], &|sample| {
                let entry = |axis: usize| [i[0].clone(), i[2 + axis].clone(), sample[axis].clone()];
                rows.reduce(s, op, &entry(0), |row| {
                    let read = |col| {
                        s.load(x, [item.clone(), i[1].clone(), row, col]).cast(dtype.widened())
                    };
                    cols.reduce(s, op, &entry(1), read)
                })
            })
        });
        pooled.cast(dtype)
    })?)
}

/// Along one axis, the first element and the length of each bin of each region, and the longest.
fn bin_ranges(
    g: &mut Graph,
    ends: [Term; 2],
    bins: i64,
    extent: &Dim,
) -> Result<([NodeId; 2], Dim)> {
    let [first, last] =
        ends.map(|x| (&x + x.lt(0.0).select(t(-0.5), 0.5).cast(DType::F32)).map(Unary::Trunc));
    let bin = (last - &first + 1.0).max(1.0) / bins as f64;
    let which = t(g.iota(&bins.into())?).cast(DType::F32);
    let bound = |offset: Term| (offset + &first).cast(DType::I64).max(0.0).min(extent);
    let start = bound((&which * &bin).map(Unary::Floor));
    let length = bound(((which + 1.0) * bin).map(Unary::Ceil)) - &start;
    Ok(([g.eval(start)?, g.eval(length.clone())?], most(g, length, "bin")?))
}

fn max_roi_pool(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, regions] = n.inputs()?;
    let ([batch, channels, height, width], [count, fields]) = (g.sizes(x)?, g.sizes(regions)?);
    g.need(fields.equals(5), "a region has an image's number and 4 coordinates")?;
    let &[down, across] = n.required("pooled_shape", Node::ints)? else {
        invalid!("`pooled_shape` needs 2 sizes")
    };
    let (regions, dtype) = (g.cast(regions, DType::F32)?, g.dtype(x));
    let [left, top, right, bottom] = [1, 2, 3, 4].map(|position| corner(g, n, regions, position));
    let axes = [
        bin_ranges(g, [top?, bottom?], down, &height)?,
        bin_ranges(g, [left?, right?], across, &width)?,
    ];
    let pooled = g.compute(&[count, channels, down.into(), across.into()], |s, i| {
        // A shorter bin repeats its last element. An empty one reads any, and is replaced below.
        let along = |axis: usize, extent: &Dim, read: &dyn Fn(Dim) -> Expr| {
            let ([start, length], longest) = &axes[axis];
            let [start, length] =
                [start, length].map(|table| s.load(*table, [i[0].clone(), i[2 + axis].clone()]));
            s.reduce(Binary::Max, longest, |k| {
                let at =
                    start + Expr::map(Binary::Min, [Expr::Dim(k), length - Expr::Dim(Dim::ONE)]);
                s.lookup(at, extent, true, read)
            })
        };
        let item = s.load(regions, [i[0].clone(), Dim::ZERO]).cast(DType::I64);
        let peak = s.lookup(item, &batch, false, |item| {
            along(0, &height, &|row| {
                along(1, &width, &|col| s.load(x, [item.clone(), i[1].clone(), row.clone(), col]))
            })
        });
        let length = |axis: usize| s.load(axes[axis].0[1], [i[0].clone(), i[2 + axis].clone()]);
        let filled = (length(0) * length(1)).cast(DType::Bool);
        Expr::map(Elementwise::Select, [filled, peak, Expr::Const(Scalar::int(dtype, 0))])
    })?;
    Ok(pooled)
}

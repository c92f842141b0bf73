//! ONNX Runtime's own tensor operators. Most came before a standard operator that does the same.

use super::prelude::*;
use super::sample::component;
use super::taps::{Edge, Filter, Taps};
use super::{gather, movement, pad, sample, select, shape};
use crate::proto::Attribute;

pub const OPERATORS: &[Operator] = &in_domain(
    MICROSOFT,
    [
        one("CropAndResize", 1, crop_and_resize),
        one("ExpandDims", 1, |g, n| n.import_as(g, shape::OPERATORS, "Unsqueeze")),
        one("GatherND", 1, |g, n| n.import_as(g, gather::OPERATORS, "GatherND")),
        one("GridSample", 1, |g, n| n.import_as(g, sample::OPERATORS, "GridSample")),
        one("MurmurHash3", 1, murmur_hash),
        one("NGramRepeatBlock", 1, ban_repeated_ngrams),
        one("Pad", 1, |g, n| n.import_as(g, pad::OPERATORS, "Pad")),
        one("Range", 1, range),
        one("SampleOp", 1, |_, n| n.input(0)),
        one("Trilu", 1, |g, n| n.import_as(g, movement::OPERATORS, "Trilu")),
        one("UnfoldTensor", 1, unfold),
        many("Unique", 1, unique),
    ],
);

fn range(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [start, limit] = n.inputs()?;
    let step = n.optional(2)?.unwrap_or_else(|| g.scalar(Scalar::int(g.dtype(start), 1)));
    n.with_inputs([start, limit, step].map(Some)).import_as(g, shape::OPERATORS, "Range")
}

fn unique(g: &mut Graph, n: &Node) -> Result<Vec<NodeId>> {
    let unsorted = [Attribute { name: "sorted".into(), i: Some(0), ..Attribute::default() }];
    let mut outputs = select::unique(g, &n.with_attributes(&unsorted))?;
    // This Unique has no output of first occurrences.
    outputs.remove(1);
    Ok(outputs)
}

/// PyTorch's `unfold`: the windows along an axis, with their elements in a new last axis.
fn unfold(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, size, step) = (n.input(0)?, n.required("size", Node::int)?, n.int("step").unwrap_or(1));
    let (shape, axis) = (g.shape(x), g.axis(n.int("dim").unwrap_or(-1), g.rank(x))?);
    let fits = shape[axis].ge(size) & (size >= 0 && step > 0).into();
    g.need(fits, "it needs a positive step, and a window that fits the axis")?;
    let count = (&shape[axis] - size).floor_div(step) + 1;
    Ok(g.compute(&[replaced(&shape, axis, count), vec![size.into()]].concat(), |s, i| {
        s.load(x, replaced(&i[..shape.len()], axis, &i[axis] * step + &i[shape.len()]))
    })?)
}

/// Sets the score of each token that would complete a repeated n-gram to minus infinity.
fn ban_repeated_ngrams(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ([tokens, scores], size) = (n.inputs()?, n.required("ngram_size", Node::int)?);
    ensure!(size > 0, "`ngram_size` must be positive");
    let ([batch, length], [rows, _], tokens) =
        (g.sizes(tokens)?, g.sizes(scores)?, g.indices(tokens)?);
    g.need(batch.equals(rows), "it needs a row of scores for each sequence")?;
    // The n-gram at `start` repeats if all but its last token are the sequence's last tokens.
    let starts = (&length - size + 1).max(0);
    let shape = [batch.clone(), starts.clone()];
    let repeats = g.compute(&shape, |s, i| {
        s.reduce(Binary::And, &(size - 1).into(), |k| {
            let pair = [&i[1], &starts].map(|start| s.load(tokens, [i[0].clone(), start + &k]));
            Expr::map(Compare::Eq, pair)
        })
    })?;
    let places = g.compute(&[batch, starts, 2.into()], |s, i| {
        let last = s.load(tokens, [i[0].clone(), &i[1] + (size - 1)]);
        Expr::choose(i[2].equals(0), Expr::Dim(i[0].clone()), last)
    })?;
    let places = g.reshape(places, &[shape.iter().product(), 2.into()])?;
    let [banned, free] =
        [f64::NEG_INFINITY, f64::INFINITY].map(|it| Scalar::float(g.dtype(scores), it));
    let limits = g.eval(t(repeats).select(banned, free))?;
    let limits = g.flat(limits)?;
    Ok(g.add(Op::Scatter(Some(Binary::Min)), &[scores, places, limits])?)
}

/// The 32-bit MurmurHash3 of each element's bytes.
fn murmur_hash(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, size) = (n.input(0)?, g.dtype(n.input(0)?).size());
    ensure!([4, 8].contains(&size), "it needs elements of 32 or 64 bits");
    let bits = t(x).map(Elementwise::Bitcast(if size == 4 { DType::U32 } else { DType::U64 }));
    let word = |value: u32| t(Scalar::from(value));
    let rotated =
        |x: Term, by: u32| x.with(Binary::Shl, word(by)) | x.with(Binary::Shr, word(32 - by));
    let mut hash = word(n.int("seed").unwrap_or(0) as u32);
    for shift in (0..8 * size).step_by(32) {
        let block = bits.with(Binary::Shr, shift as f64).cast(DType::U32) * word(0xcc9e_2d51);
        let mixed = hash.with(Binary::Xor, rotated(block, 15) * word(0x1b87_3593));
        hash = t(g.eval(rotated(mixed, 13) * word(5) + word(0xe654_6b64))?);
    }
    hash = hash.with(Binary::Xor, word(size as u32));
    for (shift, factor) in [(16, 0x85eb_ca6b), (13, 0xc2b2_ae35), (16, 1)] {
        hash =
            t(g.eval(hash.with(Binary::Xor, hash.with(Binary::Shr, word(shift))) * word(factor))?);
    }
    Ok(g.eval(if n.int("positive") == Some(0) { hash.cast(DType::I32) } else { hash })?)
}

/// TensorFlow's `crop_and_resize`, whose boxes are fractions of the image.
fn crop_and_resize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, boxes, items, size] = n.inputs()?;
    let ([batch, channels, height, width], [count, corners]) = (g.sizes(x)?, g.sizes(boxes)?);
    g.need(corners.equals(4), "a box has 4 coordinates")?;
    let (size, items) = (g.reshape(size, &[2.into()])?, g.indices(items)?);
    let (size, items) =
        (n.sizes(g, size, "crop")?, g.reshape(items, std::slice::from_ref(&count))?);
    let is_nearest = match n.string("mode").unwrap_or("bilinear").to_ascii_lowercase().as_str() {
        "bilinear" => false,
        "nearest" => true,
        other => invalid!("there is no mode `{other}`"),
    };
    let (dtype, boxes) = (g.dtype(x), g.unsqueeze(boxes, &[1])?);
    let [rows, cols] = [(0, &height), (1, &width)].map(|(axis, extent)| -> Result<_> {
        let [start, end] = [axis, axis + 2].map(|corner| component(g, boxes, corner));
        let [start, end] = [start?, end?].map(|corner| t(corner).cast(dtype.widened()));
        let (last, steps) = (extent - 1, t(g.iota(&size[axis])?).cast(dtype.widened()));
        let spaced = &start * &last + steps * ((&end - &start) * &last / (&size[axis] - 1).max(1));
        let at = t(g.dim(&size[axis])?).gt(1.0).select(spaced, (start + end) * 0.5 * &last);
        let is_outside = g.eval(at.lt(0.0) | at.gt(&last))?;
        let at = g.eval(if is_nearest { (at + 0.5).map(Unary::Floor) } else { at })?;
        Ok((Taps::around(g, at, Filter::Linear, extent, Edge::Border)?, is_outside))
    });
    let ((rows, row_is_outside), (cols, col_is_outside)) = (rows?, cols?);
    let beyond = Expr::Const(Scalar::float(dtype, n.float("extrapolation_value").unwrap_or(0.0)));
    Ok(g.compute(&[&[count, channels], &size[..]].concat(), |s, i| {
        let [down, across] = [2, 3].map(|axis| [i[0].clone(), i[axis].clone()]);
        let value = s.lookup(s.load(items, &i[..1]), &batch, false, |item| {
            rows.reduce(s, Binary::Add, &down, |row| {
                let read = |col| s.load(x, [item, i[1].clone(), row, col]).cast(dtype.widened());
                cols.reduce(s, Binary::Add, &across, read)
            })
        });
        let is_outside =
            Expr::map(Binary::Or, [s.load(row_is_outside, down), s.load(col_is_outside, across)]);
        Expr::map(Elementwise::Select, [is_outside, beyond, value.cast(dtype)])
    })?)
}

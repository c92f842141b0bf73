//! Fourier transforms, and the windows and filter banks that go with them.

use std::f64::consts::{FRAC_PI_2, TAU};

use anyshape_program::Attributes;

use super::prelude::*;

const METHOD: &str =
    "A matmul for a fixed length up to 1,024, and otherwise a fast Fourier transform on the host.";

/// The longest fixed transform that is one matmul, which up to here is as fast as an FFT.
const LONGEST_DIRECT: i64 = 1024;

pub const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", 17, |g, n| window(g, n, &[0.42, -0.5, 0.08])),
    one("DFT", 17, dft).note(METHOD),
    one("HammingWindow", 17, hamming),
    one("HannWindow", 17, |g, n| window(g, n, &[0.5, -0.5])),
    one("MelWeightMatrix", 17, mel_weights),
    one("STFT", 17, stft).note(METHOD),
];

fn output(g: &mut Graph, n: &Node, values: Term) -> Result<NodeId> {
    Ok(g.eval(values.cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))?)
}

/// A sum of cosines of 0, 1, 2... turns over the window.
fn window(g: &mut Graph, n: &Node, amplitudes: &[f64]) -> Result<NodeId> {
    let size = g.size_from(n.input(0)?, "size")?;
    let period = &size - i64::from(n.int("periodic") == Some(0));
    let angle = t(g.iota(&size)?).cast(DType::F64) * TAU / period;
    let term = |(turns, &amplitude)| (&angle * turns as f64).map(Func::Cos) * amplitude;
    output(
        g,
        n,
        amplitudes.iter().enumerate().skip(1).map(term).fold(t(amplitudes[0]), |a, b| a + b),
    )
}

fn hamming(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [alpha, beta] = match n.opset {
        ..29 => [25.0 / 46.0, 21.0 / 46.0],
        _ => [n.float("alpha").unwrap_or(0.54), n.float("beta").unwrap_or(0.46)],
    };
    window(g, n, &[alpha, -beta])
}

fn mel_weights(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (bands, length) = (g.size_from(n.input(0)?, "bands")?, g.size_from(n.input(1)?, "length")?);
    let [rate, low, high] = [2, 3, 4]
        .map(|position| -> Result<_> { Ok(t(g.only(n.input(position)?)?).cast(DType::F64)) });
    // The mel scale's constant factor cancels.
    let [low, high] = [low?, high?].map(|hertz| (hertz / 700.0).map(Func::Log1p));
    let (rate, band) = (rate?, t(g.iota(&bands)?).cast(DType::F64));
    let [left, centre, right] = [0.0, 1.0, 2.0].map(|corner| {
        let mel = (&band + corner) * ((&high - &low) / (&bands + 2)) + &low;
        (mel.map(Func::Expm1) * 700.0 * (&length + 1) / &rate).map(Unary::Floor)
    });
    let bin = g.iota(&(length.floor_div(2) + 1))?;
    let bin = t(g.unsqueeze(bin, &[1])?).cast(DType::F64);
    let (rising, falling) =
        ((&bin - &left) / (&centre - &left), (&right - &bin) / (&right - &centre));
    output(g, n, bin.equals(&centre).select(1.0, bin.lt(&centre).select(rising, falling).max(0.0)))
}

/// Transforms `[.., samples, parts]`, where a sample is a real number or a complex one.
fn transform(
    g: &mut Graph,
    x: NodeId,
    length: &Dim,
    inverse: bool,
    onesided: bool,
) -> Result<NodeId> {
    let (shape, dtype, x) = (g.shape(x), g.dtype(x), g.widen(x)?);
    let [outer @ .., samples, parts] = &shape[..] else { invalid!("it needs at least two axes") };
    g.need(parts.ge(1) & parts.le(2), "its last axis must have size 1 or 2")?;
    g.need(length.ge(1), "its length must be positive")?;
    let (half, to_real) = (length.floor_div(2) + 1, inverse && onesided);
    let samples = samples.min(if to_real { &half } else { length });
    let result =
        [if onesided && !inverse { half } else { length.clone() }, (2 - i64::from(to_real)).into()];
    if length.as_const().is_none_or(|length| length > LONGEST_DIRECT) {
        let signal = whole_signal(g, x, [&samples, length], to_real)?;
        let direction = [("inverse".into(), Tensor::scalar(i64::from(inverse).into()))];
        let y = t(g.call_built_in("fft", Attributes::from(direction), &[signal])?[0]);
        let y = g.eval(if inverse { y / length } else { y })?;
        let y = g.part(y, 1, &Dim::ZERO, &result[0])?;
        let y = g.part(y, 2, &Dim::ZERO, &result[1])?;
        let y = g.reshape(y, &[outer, &result].concat())?;
        return Ok(g.cast(y, dtype)?);
    }
    // Angles count quarters of a step, so that a sine is a cosine a whole number of them later.
    let (turn, wide) = (length * 4, g.dtype(x));
    let cosines = (t(g.iota(&turn)?).cast(DType::F64) * FRAC_PI_2 / length).map(Func::Cos);
    let cosines = g.eval(if inverse { cosines / length } else { cosines }.cast(wide))?;
    let factors =
        g.compute(&[&[samples.clone(), parts.clone()], &result[..]].concat(), |s, i| {
            let angle = &i[0] * &i[2] * if inverse { 4 } else { -4 } + (&i[1] - &i[3]) * length;
            let factor = s.load(cosines, [angle.modulo(&turn)]);
            // In half a spectrum, a frequency stands for its mirror image too, unless it is its own.
            let paired = i[0].gt(0) & (&i[0] * 2).lt(length) & to_real.into();
            Expr::choose(paired, factor.clone() + factor.clone(), factor)
        })?;
    let factors = g.reshape(factors, &[&samples * parts, result.iter().product()])?;
    let x = g.part(x, outer.len(), &Dim::ZERO, &samples)?;
    let x = g.reshape(x, &[outer, &[samples * parts]].concat())?;
    let y = g.matmul(x, factors)?;
    let y = g.reshape(y, &[outer, &result].concat())?;
    Ok(g.cast(y, dtype)?)
}

/// The first `samples` of `x` as complex `[signals, length, 2]`, padded with zeros. If `x` is half a
/// `spectrum`, the other half is its conjugate mirror image.
fn whole_signal(
    g: &mut Graph,
    x: NodeId,
    [samples, length]: [&Dim; 2],
    spectrum: bool,
) -> Result<NodeId> {
    let (mut shape, zero) = (g.shape(x), Expr::Const(Scalar::int(g.dtype(x), 0)));
    let matrix = shape.split_off(shape.len() - 2);
    let signals: Dim = shape.iter().product();
    let x = g.reshape(x, &[std::slice::from_ref(&signals), &matrix].concat())?;
    Ok(g.compute(&[signals, length.clone(), 2.into()], |s, i| {
        let sample = |at: Dim| {
            let is_given = at.lt(samples) & i[2].lt(&matrix[1]);
            Expr::choose(is_given, s.load(x, replaced(i, 1, at)), zero.clone())
        };
        let mirrored = sample(length - &i[1]);
        let conjugate =
            Expr::choose(i[2].equals(0), mirrored.clone(), Expr::map(Unary::Neg, [mirrored]));
        Expr::choose((&i[1] * 2).gt(length) & spectrum.into(), conjugate, sample(i[1].clone()))
    })?)
}

fn dft(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (x, inverse, onesided) = (n.input(0)?, n.flag("inverse"), n.flag("onesided"));
    let axis = match n.ints_or_input(g, "axis", 2)?.as_deref() {
        Some(&[axis]) => axis,
        Some(_) => invalid!("it needs one axis"),
        None if n.opset < 20 => 1,
        None => -2,
    };
    let (shape, axis) = (g.shape(x), g.axis(axis, g.rank(x))?);
    ensure!(axis + 1 < shape.len(), "the last axis holds the parts of a number, not a signal");
    let length = match n.optional(1)? {
        Some(length) => g.size_from(length, "length")?,
        None if inverse && onesided => (&shape[axis] - 1) * 2,
        None => shape[axis].clone(),
    };
    let x = g.move_axis(x, axis, shape.len() - 2)?;
    let y = transform(g, x, &length, inverse, onesided)?;
    Ok(g.move_axis(y, shape.len() - 2, axis)?)
}

fn stft(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let (mut x, window) = (n.input(0)?, n.optional(2)?);
    // PyTorch's exporter leaves out the last axis of a real signal.
    if g.rank(x) == 2 {
        x = g.unsqueeze(x, &[2])?;
    }
    let ([batch, samples, parts], step) = (g.sizes(x)?, g.size_from(n.input(1)?, "step")?);
    let length = match (n.optional(3)?, window) {
        (Some(length), _) => g.size_from(length, "length")?,
        (None, Some(window)) => g.ty(window).count(),
        (None, None) => samples.clone(),
    };
    g.need(step.ge(1) & length.ge(1), "its step and frame length must be positive")?;
    let window =
        window.map(|window| g.reshape(window, std::slice::from_ref(&length))).transpose()?;
    let (count, dtype) = ((samples - &length).floor_div(&step) + 1, g.dtype(x));
    let frames = g.compute(&[batch, count, length.clone(), parts], |s, i| {
        let sample =
            s.load(x, [i[0].clone(), &i[1] * &step + &i[2], i[3].clone()]).cast(dtype.widened());
        window
            .into_iter()
            .fold(sample, |sample, window| sample * s.load(window, &i[2..3]).cast(dtype.widened()))
    })?;
    let y = transform(g, frames, &length, false, n.int("onesided") != Some(0))?;
    Ok(g.cast(y, dtype)?)
}

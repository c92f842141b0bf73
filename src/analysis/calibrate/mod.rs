//! Measures activation ranges for int8: runs a model on samples, and watches the input of each layer
//! with weights.

mod histogram;

use std::collections::HashMap;

use anyshape_compiler::calibration::{self, Calibration, Entry, Layer, fingerprint};

use super::samples::{Compiled, Sample, Samples, plain};
use super::{Cases, Progress, source_for, usage};
use crate::{Error, ErrorKind, ModelFile, Options, Result, Tensor};
use histogram::Histogram;
pub use histogram::Method;

/// The least smoothing factor, as a share of the largest, since a channel that is small in the
/// samples need not stay so.
const LEAST_FACTOR: f32 = 1.0 / 16.0;

/// The least and the greatest value of each of a layer's channels, with 0 among them.
struct Extremes {
    layer: Layer,
    ends: Vec<[f32; 2]>,
}

impl Method {
    /// The method called `min-max`, `percentile` or `entropy`. Only the second takes a percentage.
    pub fn named(name: &str, percentile: Option<f64>) -> Result<Self> {
        match (name, percentile) {
            ("min-max", None) => Ok(Self::MinMax),
            ("entropy", None) => Ok(Self::Entropy),
            ("percentile", None) => Ok(Self::Percentile(99.999)),
            ("percentile", Some(kept @ 50.0..=100.0)) => Ok(Self::Percentile(kept)),
            ("percentile", _) => Err(usage("--percentile is from 50 to 100")),
            ("min-max" | "entropy", _) => Err(usage("--percentile needs --method percentile")),
            _ => Err(usage(format!("the method is min-max, percentile or entropy, not `{name}`"))),
        }
    }
}

/// Measures the range of each layer's input on `cases`, in full precision.
pub fn calibrate(
    file: &ModelFile,
    options: &Options,
    cases: impl Cases,
    method: Method,
    progress: Progress<'_>,
) -> Result<Calibration> {
    let options = plain(options).seed(0);
    progress("loading the model");
    anyshape_compiler::cancellable(|| {
        let samples = Samples::gather(source_for("calibration", file, &options)?, &options, cases)?;
        samples.require_numbers()?;
        measure(&samples, method, &options, progress)
    })
}

fn measure(
    samples: &Samples,
    method: Method,
    options: &Options,
    progress: Progress<'_>,
) -> Result<Calibration> {
    let mut programs = Vec::new();
    for (graph, calls) in &samples.groups {
        let graph = calibration::prepare(graph).map_err(Error::bug)?;
        let mut layers = calibration::layers(&graph);
        layers.retain(|layer| layer.input.is_some());
        let mut watching = graph.clone();
        let inputs = layers.iter().filter_map(|layer| layer.input).map(|(x, _)| watching.widen(x));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>().map_err(Error::bug)?;
        programs.push((Compiled::new(&watching.with_outputs(inputs), options)?, layers, calls));
    }
    let watch = |stage: &str, see: &mut dyn FnMut(&Sample, &Layer, &Tensor) -> Result<()>| {
        let (mut done, count) = (0, samples.all().count());
        for (program, layers, calls) in &programs {
            for sample in *calls {
                done += 1;
                progress(&format!("{stage} sample {done} of {count}"));
                let seen = sample.run(program)?;
                layers.iter().zip(&seen).try_for_each(|(layer, x)| see(sample, layer, x))?;
            }
        }
        Ok::<(), Error>(())
    };

    let (mut found, mut positions) = (Vec::new(), HashMap::new());
    watch("measuring", &mut |sample, layer, x| {
        let position = *positions.entry(layer.name.clone()).or_insert_with(|| {
            found.push(Extremes { layer: layer.clone(), ends: vec![[0.0; 2]; layer.channels] });
            found.len() - 1
        });
        let (ends, mut is_finite) = (&mut found[position].ends, true);
        each_value(layer, x, |channel, value| {
            is_finite &= value.is_finite();
            ends[channel] = [ends[channel][0].min(value), ends[channel][1].max(value)];
        })?;
        is_finite.then_some(()).ok_or_else(|| {
            let problem = format!(
                "the sample `{}` gives the layer `{}` NaN or an infinity",
                sample.label, layer.name
            );
            Error::new(ErrorKind::Inputs, problem)
        })
    })?;
    if found.is_empty() {
        let problem = "there is nothing to calibrate: the model has no float matmul or convolution \
                       with constant weights outside If and Loop";
        return Err(Error::new(ErrorKind::Model, problem));
    }

    let mut layers: Vec<Entry> = found.iter().map(Extremes::entry).collect();
    if method != Method::MinMax {
        let mut histograms: Vec<_> =
            layers.iter().map(|entry| Histogram::new(entry.max.max(-entry.min))).collect();
        watch("counting", &mut |_, layer, x| {
            let position = positions[&layer.name];
            each_value(layer, x, |channel, value| {
                histograms[position].add(value / layers[position].factors[channel])
            })
        })?;
        for (entry, histogram) in layers.iter_mut().zip(&histograms) {
            let limit = histogram.limit(method, if entry.min < 0.0 { 128 } else { 255 });
            (entry.min, entry.max) = (entry.min.max(-limit), entry.max.min(limit));
        }
    }
    Ok(Calibration { method: method.to_string(), samples: samples.all().count(), layers })
}

/// Calls `see` with the channel and the value of each element of a layer's input.
fn each_value(layer: &Layer, x: &Tensor, mut see: impl FnMut(usize, f32)) -> Result<()> {
    let axis = layer.input.map_or(0, |(_, axis)| axis);
    let run = x.shape()[axis + 1..].iter().product::<usize>().max(1);
    for (values, channel) in x.as_slice::<f32>()?.chunks(run).zip((0..layer.channels).cycle()) {
        values.iter().for_each(|&value| see(channel, value));
    }
    Ok(())
}

impl Extremes {
    /// This layer's calibration entry. A channel's smoothing factor is the square root of its
    /// magnitude, which splits the imbalance equally between input and weights.
    fn entry(&self) -> Entry {
        let size = |[low, high]: &[f32; 2]| high.max(-low);
        let largest = self.ends.iter().map(size).fold(0.0, f32::max);
        let factor = |ends| {
            let share = if largest > 0.0 { size(ends) / largest } else { 1.0 };
            // Three decimals keep the file short.
            (share.sqrt().max(LEAST_FACTOR) * 1e3).round() / 1e3
        };
        let factors: Vec<f32> = self.ends.iter().map(factor).collect();
        let side = |side: usize| {
            self.ends
                .iter()
                .zip(&factors)
                .map(move |(ends, factor)| (ends[side] / factor).clamp(f32::MIN, f32::MAX))
        };
        let (min, max) = (side(0).fold(0.0, f32::min), side(1).fold(0.0, f32::max));
        Entry {
            name: self.layer.name.clone(),
            weights: fingerprint(&self.layer),
            min,
            max,
            factors,
        }
    }
}

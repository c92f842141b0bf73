//! Measures the error of a lower precision on samples, and finds the layers that cause it.

use anyshape_compiler::PrecisionOptions;

use crate::cli::Progress;
use crate::cli::samples::{Compiled, Samples, is_all_nan};
use crate::{Error, ErrorKind, Options, Result, Tensor};

pub struct Study<'s> {
    samples: &'s Samples,
    options: &'s Options,
    /// The outputs for each sample, with nothing lowered.
    expected: Vec<Vec<Tensor>>,
    progress: Progress<'s>,
}

/// The relative L2 error, or for integers the share of elements that differ. Infinite if the shapes
/// differ, or a value is finite in only one of the two.
fn error(ours: &Tensor, expected: &Tensor) -> f64 {
    if ours.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let pairs = ours.scalars().zip(expected.scalars());
    if !expected.dtype().is_float() {
        return pairs.filter(|(a, b)| a != b).count() as f64 / expected.len().max(1) as f64;
    }
    let (mut apart, mut length) = (0.0, 0.0);
    for (x, y) in pairs.map(|(a, b)| (a.to_f64(), b.to_f64())) {
        if x.is_finite() && y.is_finite() {
            (apart, length) = (apart + (x - y).powi(2), length + y * y);
        } else if x != y && !(x.is_nan() && y.is_nan()) {
            return f64::INFINITY;
        }
    }
    if apart == 0.0 { 0.0 } else { (apart / length).sqrt() }
}

pub fn worst(errors: &[f64]) -> f64 {
    errors.iter().copied().fold(0.0, f64::max)
}

impl<'s> Study<'s> {
    pub fn new(samples: &'s Samples, options: &'s Options, progress: Progress<'s>) -> Result<Self> {
        if !options.settings.precision.is_asked() {
            let problem = "--max-error needs --precision or --weights, or nothing is lowered";
            return Err(Error::new(ErrorKind::Options, problem));
        }
        samples.require_numbers()?;
        progress("running in f32");
        let study = Self { samples, options, expected: Vec::new(), progress };
        let (expected, names) =
            (study.outputs(PrecisionOptions::default())?, samples.groups[0].0.outputs());
        if let Some(at) = expected.iter().find_map(|outputs| outputs.iter().position(is_all_nan)) {
            let problem =
                format!("`{}` is all NaN even in f32, so it has no error to measure", names[at].0);
            return Err(Error::new(ErrorKind::Inputs, problem));
        }
        Ok(Self { expected, ..study })
    }

    fn outputs(&self, precision: PrecisionOptions) -> Result<Vec<Vec<Tensor>>> {
        let (mut options, mut outputs) = (self.options.clone(), Vec::new());
        options.settings.precision = precision;
        for (graph, samples) in &self.samples.groups {
            let program = Compiled::new(graph, &options)?;
            samples
                .iter()
                .try_for_each(|sample| sample.run(&program).map(|it| outputs.push(it)))?;
        }
        Ok(outputs)
    }

    /// For each output, its error on its worst sample, with these layers kept as well.
    pub fn errors(&self, kept: &[String]) -> Result<Vec<f64>> {
        let mut precision = self.options.settings.precision.clone();
        precision.kept.extend_from_slice(kept);
        let mut errors = vec![0f64; self.expected[0].len()];
        for (ours, expected) in self.outputs(precision)?.iter().zip(&self.expected) {
            for ((most, ours), expected) in errors.iter_mut().zip(ours).zip(expected) {
                *most = most.max(error(ours, expected));
            }
        }
        Ok(errors)
    }

    /// Each layer with the worst error when only it is lowered, from the greatest down.
    pub fn blame(&self) -> Result<Vec<(String, f64)>> {
        let names = self.options.settings.precision.lowered(&self.samples.groups[0].0)?;
        let mut blamed = Vec::new();
        for (number, name) in names.iter().enumerate() {
            (self.progress)(&format!("trying layer {} of {}", number + 1, names.len()));
            let others = [&names[..number], &names[number + 1..]].concat();
            blamed.push((name.clone(), worst(&self.errors(&others)?)));
        }
        blamed.sort_by(|a, b| b.1.total_cmp(&a.1));
        Ok(blamed)
    }

    /// The fewest of the first of `blamed` whose exemption brings every error within `bound`, and
    /// the errors then. Exempting none is known to fail.
    pub fn remedy(&self, blamed: &[(String, f64)], bound: f64) -> Result<(Vec<String>, Vec<f64>)> {
        let names: Vec<String> = blamed.iter().map(|(name, _)| name.clone()).collect();
        let (mut too_few, mut enough, mut errors) = (0, names.len(), self.errors(&names)?);
        if worst(&errors) > bound {
            let problem = format!(
                "with every layer in f32, rounding still gives an error of {:.1e}",
                worst(&errors)
            );
            return Err(Error::new(ErrorKind::Options, problem));
        }
        while too_few + 1 < enough {
            let count = too_few.midpoint(enough);
            (self.progress)(&format!("keeping {count} layers"));
            match self.errors(&names[..count])? {
                found if worst(&found) <= bound => (enough, errors) = (count, found),
                _ => too_few = count,
            }
        }
        Ok((names[..enough].to_vec(), errors))
    }
}

//! Measures the error of a lower precision on samples, and finds the layers that cause it.

use anyshape_compiler::PrecisionOptions;
use serde::Serialize;

use super::samples::{Compiled, Samples};
use super::{Progress, compare};
use crate::{Error, ErrorKind, Options, Result, Tensor};

pub struct Study<'s> {
    samples: &'s Samples,
    options: &'s Options,
    /// The outputs for each sample, with nothing lowered.
    expected: Vec<Vec<Tensor>>,
    progress: Progress<'s>,
}

/// What a lower precision costs. Each error is an L2 error against `f32`, on the worst sample.
#[derive(Clone, Debug, Serialize)]
pub struct Accuracy {
    /// How many samples were run.
    pub samples: usize,
    /// The error of each output.
    pub errors: Vec<(String, f64)>,
    /// Each layer with the error when only it is lowered, from the greatest down. Empty if a bound
    /// holds already.
    pub layers: Vec<(String, f64)>,
    /// The layers to keep in `f32` for the bound to hold.
    pub kept: Vec<String>,
    /// The error of each output with those layers kept.
    pub errors_when_kept: Vec<(String, f64)>,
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
        let is_all_nan = |output: &Tensor| compare(output, output).is_all_nan;
        if let Some(at) = expected.iter().find_map(|outputs| outputs.iter().position(is_all_nan)) {
            let problem =
                format!("`{}` is all NaN even in f32, so it has no error to measure", names[at].0);
            return Err(Error::new(ErrorKind::Inputs, problem));
        }
        Ok(Self { expected, ..study })
    }

    /// Measures the errors and the layers to blame. With a `bound`, finds the layers to keep.
    pub fn accuracy(&self, bound: Option<f64>) -> Result<Accuracy> {
        let errors = self.errors(&[])?;
        let is_enough = bound.is_some_and(|bound| worst(&errors) <= bound);
        let layers = if is_enough { Vec::new() } else { self.blame()? };
        let remedy = bound.filter(|_| !is_enough).map(|bound| self.remedy(&layers, bound));
        let (kept, when_kept) = remedy.transpose()?.unwrap_or((Vec::new(), errors.clone()));
        let names = || self.samples.groups[0].0.outputs().iter().map(|(name, _)| name.clone());
        let [errors, errors_when_kept] = [errors, when_kept].map(|all| names().zip(all).collect());
        Ok(Accuracy { samples: self.expected.len(), errors, layers, kept, errors_when_kept })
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
                *most = most.max(compare(ours, expected).l2_error);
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

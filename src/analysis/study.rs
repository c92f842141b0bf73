//! Measures the error of a lower precision on samples, and finds the layers that cause it.

use anyshape_compiler::PrecisionOptions;
use serde::Serialize;

use super::samples::{Compiled, Samples};
use super::{Progress, compare};
use crate::Precision;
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
    /// For the precision `auto`, the one that each layer gets.
    #[serde(serialize_with = "by_name")]
    pub chosen: Vec<(String, Precision)>,
    /// The error of each output with those layers kept, or with those precisions.
    pub errors_when_kept: Vec<(String, f64)>,
}

fn by_name<S: serde::Serializer>(chosen: &[(String, Precision)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(chosen.iter().map(|(name, precision)| (name, precision.to_string())))
}

impl Accuracy {
    /// Changes `options` so that the bound holds.
    pub(crate) fn adopt(&self, options: &mut PrecisionOptions) {
        options.kept.extend_from_slice(&self.kept);
        if std::mem::take(&mut options.is_automatic) {
            options.layers.clone_from(&self.chosen);
        }
    }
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
        if let Some(bound) = bound.filter(|_| self.options.settings.precision.is_automatic) {
            return self.choose(bound);
        }
        let errors = self.errors(&[])?;
        let is_enough = bound.is_some_and(|bound| worst(&errors) <= bound);
        let layers = if is_enough { Vec::new() } else { self.blame()? };
        let remedy = bound.filter(|_| !is_enough).map(|bound| self.remedy(&layers, bound));
        let (kept, when_kept) = remedy.transpose()?.unwrap_or((Vec::new(), errors.clone()));
        let [errors, errors_when_kept] = [errors, when_kept].map(|all| self.named(all));
        Ok(Accuracy {
            samples: self.expected.len(),
            errors,
            layers,
            kept,
            chosen: Vec::new(),
            errors_when_kept,
        })
    }

    fn named(&self, errors: Vec<f64>) -> Vec<(String, f64)> {
        self.samples.groups[0]
            .0
            .outputs()
            .iter()
            .map(|(name, _)| name.clone())
            .zip(errors)
            .collect()
    }

    /// Gives each layer the fastest precision for which `bound` holds.
    ///
    /// From the fastest of all, layers step up in the order of the squared error that a step removes for the
    /// time that it adds. The errors of layers are nearly independent, so their squares add up.
    fn choose(&self, bound: f64) -> Result<Accuracy> {
        let given = &self.options.settings.precision;
        let all = given.choices(&self.samples.groups[0].0, self.options.host_processor()?)?;
        let chosen = |rungs: &[usize]| {
            Vec::from_iter(
                all.iter().zip(rungs).map(|(it, &rung)| (it.name.clone(), it.ladder[rung].0)),
            )
        };
        let errors = |rungs: &[usize]| {
            self.errors_of(PrecisionOptions {
                is_automatic: false,
                layers: chosen(rungs),
                ..given.clone()
            })
        };
        let fastest = Vec::from_iter(all.iter().map(|it| it.ladder.len() - 1));
        let (at_first, mut steps) = (errors(&fastest)?, Vec::new());
        for (number, layer) in all.iter().enumerate().filter(|_| worst(&at_first) > bound) {
            (self.progress)(&format!("trying layer {} of {}", number + 1, all.len()));
            let (mut rungs, mut before, mut least) = (vec![0; all.len()], 0.0, 0.0);
            for (rung, pair) in (1..).zip(layer.ladder.windows(2)) {
                rungs[number] = rung;
                let squared = worst(&errors(&rungs)?).powi(2);
                // A layer's steps must come in order.
                least = f64::max(least, (squared - before) / (pair[0].1 - pair[1].1));
                before = squared;
                steps.push((number, least));
            }
        }
        steps.sort_by(|a, b| b.1.total_cmp(&a.1));
        let after = |count: usize| {
            let mut rungs = fastest.clone();
            steps[..count].iter().for_each(|&(number, _)| rungs[number] -= 1);
            rungs
        };
        let (count, at_last) = self.fewest(steps.len(), bound, |count| errors(&after(count)))?;
        let [errors, errors_when_kept] = [at_first, at_last].map(|all| self.named(all));
        Ok(Accuracy {
            samples: self.expected.len(),
            errors,
            layers: Vec::new(),
            kept: Vec::new(),
            chosen: chosen(&after(count)),
            errors_when_kept,
        })
    }

    fn outputs(&self, precision: PrecisionOptions) -> Result<Vec<Vec<Tensor>>> {
        let (mut options, mut outputs) = (self.options.clone(), Vec::new());
        options.settings.precision = precision;
        // It compiles several times as fast, and gives the same bits.
        if !options.is_for_gpu() {
            options.backend = crate::Backend::Cranelift;
        }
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
        self.errors_of(precision)
    }

    fn errors_of(&self, precision: PrecisionOptions) -> Result<Vec<f64>> {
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
        let (count, errors) =
            self.fewest(names.len(), bound, |count| self.errors(&names[..count]))?;
        Ok((names[..count].to_vec(), errors))
    }

    /// Bisects for the fewest of `most` steps after which the errors are within `bound`, and gives those too.
    fn fewest(
        &self,
        most: usize,
        bound: f64,
        after: impl Fn(usize) -> Result<Vec<f64>>,
    ) -> Result<(usize, Vec<f64>)> {
        let (mut too_few, mut enough, mut errors) = (0, most, after(most)?);
        if worst(&errors) > bound {
            let problem = format!(
                "with every layer in f32, rounding still gives an error of {:.1e}",
                worst(&errors)
            );
            return Err(Error::new(ErrorKind::Options, problem));
        }
        while too_few + 1 < enough {
            let count = too_few.midpoint(enough);
            (self.progress)(&format!("trying {count} of {most} changes"));
            match after(count)? {
                found if worst(&found) <= bound => (enough, errors) = (count, found),
                _ => too_few = count,
            }
        }
        Ok((enough, errors))
    }
}

//! Reports what a lower precision costs, for `verify` and `compile`.

use super::with_progress;
use crate::cli::samples::Samples;
use crate::cli::study::{Study, worst};
use crate::{Options, Result};

/// How many layers are listed.
const SHOWN: usize = 10;

/// Prints the errors and the layers to blame. Gives the layers that must be kept for `bound` to
/// hold, and the worst error then.
pub fn report(
    samples: &Samples,
    options: &Options,
    bound: Option<f64>,
    say: fn(String) -> Result<()>,
) -> Result<(Vec<String>, f64)> {
    let (errors, blamed, remedy) = with_progress(|progress| -> Result<_> {
        let study = Study::new(samples, options, progress)?;
        let errors = study.errors(&[])?;
        let is_enough = bound.is_some_and(|bound| worst(&errors) <= bound);
        let blamed = if is_enough { Vec::new() } else { study.blame()? };
        let remedy = bound.filter(|_| !is_enough).map(|bound| study.remedy(&blamed, bound));
        Ok((errors, blamed, remedy.transpose()?))
    })?;
    let outputs = |heading: String, errors: &[f64]| {
        let names = samples.groups[0].0.outputs().iter().map(|(name, _)| name.clone());
        let lines = names.zip(errors).map(|(name, error)| format!("\n  {name}: error {error:.1e}"));
        say(heading + &lines.collect::<String>())
    };
    outputs(format!("against f32, on the worst of {} samples", samples.all().count()), &errors)?;
    if !blamed.is_empty() {
        say(format!("of {} layers, these cause most, each lowered alone", blamed.len()))?;
    }
    for (name, error) in blamed.iter().take(SHOWN) {
        say(format!("  {error:.1e}  {name}"))?;
    }
    let Some((kept, errors)) = remedy else { return Ok((Vec::new(), worst(&errors))) };
    let flags = kept.iter().map(|name| format!(" --keep-f32='{}'", name.replace('\'', r"'\''")));
    outputs(format!("with{}", flags.collect::<String>()), &errors)?;
    Ok((kept, worst(&errors)))
}

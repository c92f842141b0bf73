//! Reports what a lower precision costs, for `verify` and `compile`.

use std::collections::BTreeSet;

use super::with_progress;
use crate::Precision;
use crate::analysis::Accuracy;
use crate::analysis::samples::Samples;
use crate::analysis::study::Study;
use crate::{Options, Result};

/// How many layers are listed.
const SHOWN: usize = 10;

/// Measures and prints the errors, the layers to blame, and those to keep for `bound` to hold.
pub fn report(
    samples: &Samples,
    options: &Options,
    bound: Option<f64>,
    say: fn(String) -> Result<()>,
) -> Result<Accuracy> {
    let found = with_progress(|progress| Study::new(samples, options, progress)?.accuracy(bound))?;
    print(&found, say).map(|()| found)
}

pub fn print(found: &Accuracy, say: fn(String) -> Result<()>) -> Result<()> {
    let outputs = |heading: String, errors: &[(String, f64)]| {
        let lines = errors.iter().map(|(name, error)| format!("\n  {name}: error {error:.1e}"));
        say(heading + &lines.collect::<String>())
    };
    outputs(format!("against f32, on the worst of {} samples", found.samples), &found.errors)?;
    if !found.layers.is_empty() {
        say(format!("of {} layers, these cause most, each lowered alone", found.layers.len()))?;
    }
    for (name, error) in found.layers.iter().take(SHOWN) {
        say(format!("  {error:.1e}  {name}"))?;
    }
    for precision in BTreeSet::from_iter(found.chosen.iter().map(|(_, it)| it.to_string())) {
        let count = found.chosen.iter().filter(|(_, it)| it.to_string() == precision).count();
        say(format!("{precision}: {count} of {} layers", found.chosen.len()))?;
    }
    let quoted = |text: String| format!("'{}'", text.replace('\'', r"'\''"));
    let lowered = found.chosen.iter().filter(|(_, it)| *it != Precision::F32);
    let mut flags = Vec::from_iter(
        lowered.map(|(name, it)| format!(" --layer-precision={}", quoted(format!("{name}={it}")))),
    );
    flags.extend(found.kept.iter().map(|name| format!(" --keep-f32={}", quoted(name.clone()))));
    if flags.is_empty() {
        Ok(())
    } else {
        outputs(format!("with{}", flags.concat()), &found.errors_when_kept)
    }
}

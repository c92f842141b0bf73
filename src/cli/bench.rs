//! `anyshape bench`: times calls of a model.

use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::Args;
use serde_json::json;

use super::args::ModelArgs;
use super::inputs::InputArgs;
use super::say;
use crate::Result;
use crate::analysis::samples::Call;

const WARM_UPS: usize = 2;
const MIN_CALLS: usize = 5;

#[derive(Args)]
pub struct Bench {
    /// How long to repeat each call
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a number of seconds".into())
}

fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

fn time(call: &mut Call<'_>) -> Result<f64> {
    let start = Instant::now();
    call.run()?;
    Ok(milliseconds(start))
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let model = self.model.load()?;
        let (load, mut runs) = (milliseconds(start), Vec::new());
        if !self.json {
            say(format_args!("load: {load:.1} ms"))?;
        }
        let mut calls = Vec::new();
        for case in self.inputs.cases(&model)? {
            let mut call = Call::new(&model, case.inputs)?;
            let first = time(&mut call)?;
            let answered_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            calls.push((case.label, first, answered_at, call));
        }
        model.wait_until_optimized()?;
        for (label, first, answered_at, mut call) in calls {
            (0..WARM_UPS).try_for_each(|_| time(&mut call).map(drop))?;
            let (start, mut times) = (Instant::now(), Vec::new());
            while times.len() < MIN_CALLS || start.elapsed() < self.seconds {
                times.push(time(&mut call)?);
            }
            times.sort_by(f64::total_cmp);
            let (calls, shown) = (times.len(), if label.is_empty() { "call" } else { &label });
            let median = (times[(calls - 1) / 2] + times[calls / 2]) / 2.0;
            runs.push(
                json!({ "label": label, "first_ms": first, "answered_at": answered_at, "median_ms": median, "calls": calls }),
            );
            if !self.json {
                say(format_args!(
                    "{shown}: first {first:.3} ms, median {median:.3} ms of {calls} calls"
                ))?;
            }
        }
        if self.json { say(json!({ "load_ms": load, "runs": runs })) } else { Ok(()) }
    }
}

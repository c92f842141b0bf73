//! The time of each kernel in a call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyshape_compiler::peak::Limits;
use anyshape_program::Launch;
use anyshape_runtime::unstable::{Event, ModelExt, Program, StateExt};
use serde::Serialize;
use serde_json::json;

use super::kernels::{Kernel, Kernels};
use super::{Case, Cases, usage};
use crate::{Model, ModelFile, Options, Result, Tensor};

/// Calls are repeated for this long, and at least and at most this often.
const REPEAT_FOR: Duration = Duration::from_millis(500);
const REPEATS: std::ops::Range<usize> = 5..200;

/// The cost of one launch in one call. In a loop, it is the total of all iterations.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub seconds: f64,
    pub variant: usize,
    flops: f64,
    bytes: f64,
}

impl Cost {
    fn add(&mut self, other: Cost) {
        self.seconds += other.seconds;
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.variant = other.variant;
    }
}

pub struct Profile {
    /// For each launch that ran, by its number, the median over the calls.
    costs: BTreeMap<usize, Cost>,
    total: Cost,
    last_call: Vec<Event>,
}

/// One kernel, and its cost in a call. In a loop, that is the total of all iterations.
#[derive(Clone, Debug, Serialize)]
pub struct KernelCost {
    /// The kernel's number, as `explain` prints it.
    pub number: usize,
    /// The operator that decided its schedule.
    pub operator: String,
    /// The type of its result, with symbolic sizes.
    pub result: String,
    /// The source nodes that it computes.
    pub nodes: Vec<String>,
    /// The schedule that ran.
    pub schedule: String,
    /// Its median time.
    pub seconds: f64,
    /// Its arithmetic operations, by the model's definition.
    pub flops: f64,
    /// The bytes that it reads and writes.
    pub bytes: f64,
}

/// Times each kernel that runs in the one call that `cases` gives.
pub fn profile(file: &ModelFile, options: &Options, cases: impl Cases) -> Result<Vec<KernelCost>> {
    let model = file.load(&options.untiered())?;
    let Ok([case]) = <[Case; 1]>::try_from(cases(&model)?) else {
        return Err(usage("a profile takes the inputs of one call"));
    };
    let (program, profile) = Profile::of_call(&model, case)?;
    let describe = |kernel: Kernel<'_>| {
        let Cost { seconds, variant, flops, bytes } = profile.of(kernel.launch)?;
        let (about, schedule) =
            (&kernel.launch.about, kernel.launch.variants[variant].schedule.clone());
        let (number, operator, result) = (about.number, about.operator.clone(), kernel.result());
        Some(KernelCost {
            number,
            operator,
            result,
            nodes: kernel.nodes,
            schedule,
            seconds,
            flops,
            bytes,
        })
    };
    Ok(Kernels::of(program.procedure(), file.source())?
        .all
        .into_iter()
        .filter_map(describe)
        .collect())
}

impl Profile {
    /// Times a call of `model`, whose bound inputs are its state. Also gives the program that ran.
    pub fn of_call(model: &Model, case: Case) -> Result<(Arc<Program>, Self)> {
        let parts = model.internals();
        let (free, state) = super::samples::with_state(model, case.inputs)?;
        let (program, inputs) = parts.program_for(parts.interface.in_order(free)?)?;
        let profile = match state {
            Some(state) => state.with_arguments(&program, inputs, |all| Self::take(&program, all)),
            None => Self::take(&program, &inputs),
        };
        Ok((program.into_owned(), profile?))
    }

    fn take(program: &Program, inputs: &[Tensor]) -> Result<Self> {
        let mut last_call = program.profile(inputs)?;
        let (start, mut samples) = (Instant::now(), BTreeMap::<usize, Vec<Cost>>::new());
        for _ in (0..REPEATS.end)
            .take_while(|&call| call < REPEATS.start || start.elapsed() < REPEAT_FOR)
        {
            last_call = program.profile(inputs)?;
            let mut costs = BTreeMap::<usize, Cost>::new();
            for &Event { launch, variant, flops, bytes, ref time, .. } in &last_call {
                let seconds = (time.end - time.start).as_secs_f64();
                costs.entry(launch).or_default().add(Cost {
                    seconds,
                    variant,
                    flops: flops as f64,
                    bytes: bytes as f64,
                });
            }
            costs
                .into_iter()
                .for_each(|(launch, cost)| samples.entry(launch).or_default().push(cost));
        }
        let (mut costs, mut total) = (BTreeMap::new(), Cost::default());
        for (launch, mut all) in samples {
            all.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            costs.insert(launch, all[all.len() / 2]);
            total.add(all[all.len() / 2]);
        }
        Ok(Self { costs, total, last_call })
    }

    pub fn of(&self, launch: &Launch) -> Option<Cost> {
        self.costs.get(&launch.about.number).copied()
    }

    /// Describes a cost beside the machine's `limits`, which are not measured for a GPU.
    pub fn describe(&self, cost: Cost, limits: Option<&Limits>) -> String {
        let [flops, bytes] = [cost.flops, cost.bytes].map(|amount| amount / cost.seconds.max(1e-9));
        let shares = limits.map(|limits| [flops / limits.flops, bytes / limits.bytes]);
        let [of_flops, of_bytes] = shares
            .map(|all| all.map(|share| format!(" ({:3.0}%)", 100.0 * share)))
            .unwrap_or_default();
        format!(
            "{:9.3} ms {:5.1}%  {:6.1} GFLOP/s{of_flops}  {:6.1} GB/s{of_bytes}",
            cost.seconds * 1e3,
            100.0 * cost.seconds / self.total.seconds.max(1e-9),
            flops / 1e9,
            bytes / 1e9,
        )
    }

    /// The costs by operator, the slowest first.
    pub fn summary(&self, kernels: &[Kernel<'_>], limits: Option<&Limits>) -> Vec<String> {
        let mut sums = BTreeMap::<&str, Cost>::new();
        for (kernel, cost) in
            kernels.iter().filter_map(|kernel| Some((kernel, self.of(kernel.launch)?)))
        {
            sums.entry(&kernel.launch.about.operator).or_default().add(cost);
        }
        let mut rows: Vec<(&str, Cost)> = sums.into_iter().collect();
        rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        rows.push(("total", self.total));
        let head = limits.map_or_else(String::new, |limits| {
            let (flops, bytes) = (limits.flops / 1e9, limits.bytes / 1e9);
            format!("\nlimits of this machine: {flops:.0} GFLOP/s in f32, and {bytes:.0} GB/s from memory")
        });
        let rows =
            rows.iter().map(|(name, cost)| format!("{name:16}{}", self.describe(*cost, limits)));
        [head].into_iter().chain(rows).collect()
    }

    /// One call in the Trace Event format.
    pub fn trace(&self, kernels: &[Kernel<'_>]) -> String {
        let by_number: BTreeMap<usize, &Kernel<'_>> =
            kernels.iter().map(|k| (k.launch.about.number, k)).collect();
        let events = self.last_call.iter().map(|event| {
            let (kernel, micros) =
                (by_number[&event.launch], |time: Duration| time.as_secs_f64() * 1e6);
            let about = &kernel.launch.about;
            json!({
                "name": about.operator, "ph": "X", "pid": 1, "tid": 1,
                "ts": micros(event.time.start - self.last_call[0].time.start),
                "dur": micros(event.time.end - event.time.start),
                "args": {
                    "kernel": kernel.title(), "nodes": kernel.nodes.join(", "),
                    "schedule": kernel.launch.variants[event.variant].schedule,
                    "threads": event.threads, "flops": event.flops, "bytes": event.bytes,
                },
            })
        });
        json!({ "traceEvents": events.collect::<Vec<_>>() }).to_string()
    }
}

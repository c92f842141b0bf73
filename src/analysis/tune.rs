//! Searches for the fastest cache blocking of each kind of kernel.
//!
//! Program `n` has candidate `n` of every kernel, and is timed in whole calls. So a kernel finds
//! its weights as cold as it will in use, and the number of compiles does not grow with the model.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyshape_compiler::Processor;
use anyshape_compiler::tuning::{self, Blocks, Choice, Tuning, candidates};
use anyshape_graph::{Fused, Stage};
use anyshape_runtime::unstable::{ModelExt, Program};
use anyshape_targets::{Cpu, CpuSpec};

use super::seeded::{At, seeded};
use super::{Cases, Progress, source_for, usage};
use crate::compile::with_advice;
use crate::{Model, ModelFile, Options, Result, Tensor, compile};

/// A candidate must take less than this share of the default's time. Less of a gain is noise.
const WIN: f64 = 0.97;

/// The rounds of timing at one size: the fewest for a result to count, and the most.
const ROUNDS: std::ops::Range<usize> = 3..25;

/// Where a size with no upper end is taken to stop.
const USUAL_MOST: i64 = 256;

/// The result of [`tune`].
pub struct Tuned {
    /// The schedules that beat the default.
    pub tuning: Tuning,
    /// How many pairs of a kernel and a size were timed often enough.
    pub contests: usize,
}

/// For a kind of kernel and its arithmetic: for each program, the time in each round.
type Times = BTreeMap<(String, i64), BTreeMap<usize, Vec<f64>>>;

/// The kernels of a program that can be tuned, and their candidates.
#[derive(Default)]
struct Survey {
    /// The kind of kernel of each launch, by launch number.
    kinds: Vec<String>,
    candidates: BTreeMap<String, Vec<Blocks>>,
}

/// Times the candidates on `cases`, or if there are none, at a few points of the sizes' ranges.
/// Nothing new starts after `budget`.
pub fn tune(
    file: &ModelFile,
    options: &Options,
    cases: impl Cases,
    budget: Duration,
    progress: Progress<'_>,
) -> Result<Tuned> {
    anyshape_compiler::cancellable(|| search(file, options, cases, budget, progress))
}

fn search(
    file: &ModelFile,
    options: &Options,
    cases: impl Cases,
    budget: Duration,
    progress: Progress<'_>,
) -> Result<Tuned> {
    let start = Instant::now();
    let left = || budget.saturating_sub(start.elapsed());
    let mut options = options.clone().without_state();
    if options.is_for_gpu() {
        return Err(usage("only schedules for CPUs can be tuned"));
    }
    options.settings.shapes = options.settings.shapes.only_ranges();
    let (backend, cpu) = (options.choose_backend()?, options.host_cpu()?);
    progress("compiling the model");
    let source = source_for("tuning", file, &options)?;
    let (graph, _) = source.import(&options.import).map_err(with_advice)?;
    let optimized = compile::optimize(graph, &options, &|_: &str| {})?;
    let model = Model::new(source, &options.untiered())?;
    let given =
        cases(&model)?.into_iter().map(|case| model.internals().interface.in_order(case.inputs));
    let given: Vec<Vec<Tensor>> = given.map(|all| Ok(all?.tensors)).collect::<Result<_>>()?;
    let are_given = !given.is_empty();
    let (weights, mut survey) = (model.artifact()?.image.weights.tensors()?, Survey::default());
    survey.add(&optimized.fused, cpu);

    let (count, mut programs) = (survey.programs(), Vec::new());
    // Half of the time is kept for timing.
    for number in (0..count).take_while(|_| left() > budget / 2) {
        progress(&format!("compiling candidate {} of {count}", number + 1));
        let trial =
            optimized.lower_tuned(survey.trial(number, cpu), Processor::Cpu(cpu), backend)?;
        let machine = trial.generate()?;
        // SAFETY: it was made for this machine, from the graph that the weights were packed for.
        programs.push(unsafe { machine.link(weights.clone(), &options.linking())? });
    }

    let (calls, mut times) = (if are_given { given } else { usual_calls(&model)? }, Times::new());
    for (position, inputs) in calls.iter().enumerate() {
        progress(&format!("timing size {} of {}", position + 1, calls.len()));
        // Time that one size does not need goes to the larger ones after it.
        let end = left() - left() / (calls.len() - position) as u32;
        let trials = (0..ROUNDS.end).flat_map(|_| programs.iter().enumerate());
        for (number, program) in trials.take_while(|_| left() > end) {
            // A made-up size may be one that the model refuses.
            match survey.time(program, inputs) {
                Ok(spent) => spent.into_iter().for_each(|(key, seconds)| {
                    times.entry(key).or_default().entry(number).or_default().push(seconds)
                }),
                Err(_) if !are_given && calls.len() > position + 1 => break,
                Err(error) if are_given => return Err(error),
                Err(error) => {
                    return Err(usage(format!("{error}\ngive calls with --at or --inputs")));
                }
            }
        }
    }
    for programs in times.values_mut() {
        programs.retain(|_, rounds| rounds.len() >= ROUNDS.start);
    }
    times.retain(|_, programs| programs.len() > 1);
    let tuning = Tuning { cpu: cpu.name().into(), choices: survey.winners(&times) };
    Ok(Tuned { tuning, contests: times.len() })
}

/// Seeded inputs at a few points of the sizes' ranges.
fn usual_calls(model: &Model) -> Result<Vec<Vec<Tensor>>> {
    let (interface, image) = (&model.internals().interface, &model.artifact()?.image);
    let symbols = &image.targets[0].procedure.signature.symbols;
    let point = |share: f64| {
        let mut sizes = BTreeMap::new();
        for (axis, size) in interface.shapes.iter().flat_map(|shape| shape.iter().enumerate()) {
            let Some(symbol) = size.as_sym().map(|sym| &symbols[sym.get()]) else { continue };
            // A first axis is most often a batch.
            let usual = if axis == 0 && symbols.len() > 1 { 1 } else { USUAL_MOST };
            let least = symbol.min.unwrap_or(0).max(1) as f64;
            let most = least.max(symbol.max.unwrap_or(usual) as f64);
            let size = (least * (most / least).powf(share)).round() as usize;
            sizes.entry(symbol.name.to_string()).or_insert(size);
        }
        sizes.into_iter().map(|(name, size)| (name, vec![size])).collect::<Vec<_>>()
    };
    let mut points = [0.3, 0.55, 0.8, 1.0].map(point).to_vec();
    points.dedup();
    let call = |values| interface.in_order(seeded(model, &At { values, ..At::default() }, &[])?);
    points.into_iter().map(|values| Ok(call(values)?.tensors)).collect()
}

impl Survey {
    fn add(&mut self, Fused { graph, stages }: &Fused, cpu: Cpu) {
        for stage in stages {
            match stage {
                Stage::Kernel(group) => {
                    let (kind, found) =
                        (tuning::kind(graph, group), candidates(graph, group, CpuSpec::of(cpu)));
                    self.candidates.extend((!found.is_empty()).then(|| (kind.clone(), found)));
                    self.kinds.push(kind);
                }
                Stage::Control(_, bodies) => bodies.iter().for_each(|body| self.add(body, cpu)),
                Stage::Stored(_) => {}
            }
        }
    }

    fn programs(&self) -> usize {
        self.candidates.values().map(Vec::len).max().unwrap_or(0)
    }

    /// The tuning that selects candidate `number` of every kernel.
    fn trial(&self, number: usize, cpu: Cpu) -> Tuning {
        let all = self.candidates.iter();
        let choices =
            all.filter_map(|(kind, all)| Some(Choice::new(kind, (0, None), *all.get(number)?)));
        Tuning { cpu: cpu.name().into(), choices: choices.collect() }
    }

    /// The seconds of one call, for each kind of kernel and its arithmetic.
    fn time(&self, program: &Program, inputs: &[Tensor]) -> Result<BTreeMap<(String, i64), f64>> {
        let mut spent = BTreeMap::new();
        for event in program.profile(inputs)? {
            let (kind, time) = (&self.kinds[event.launch], event.time.end - event.time.start);
            if self.candidates.contains_key(kind) {
                *spent.entry((kind.clone(), event.flops)).or_default() += time.as_secs_f64();
            }
        }
        Ok(spent)
    }

    /// Turns the timings into choices. Each winner applies up to the geometric mean of its size and
    /// the next size that was timed.
    fn winners(&self, times: &Times) -> Vec<Choice> {
        let points: Vec<&(String, i64)> = times.keys().collect();
        let edge = |low: Option<usize>, high: usize| {
            let ((kind, a), (other, b)) = (points[low?], points.get(high)?);
            (kind == other).then(|| (*a as f64 * *b as f64).sqrt() as i64)
        };
        let winner = |(at, ((kind, _), programs)): (usize, (&(String, i64), _))| {
            let least = edge(at.checked_sub(1), at).map_or(0, |edge| edge + 1);
            let blocks = *self.candidates[kind].get(fastest(programs)?)?;
            Some(Choice::new(kind, (least, edge(Some(at), at + 1)), blocks))
        };
        times.iter().enumerate().filter_map(winner).collect()
    }
}

/// The program that clearly beats the first, in its best round and in its median one.
fn fastest(programs: &BTreeMap<usize, Vec<f64>>) -> Option<usize> {
    let summary = |rounds: &Vec<f64>| {
        let mut rounds = rounds.clone();
        rounds.sort_by(f64::total_cmp);
        [rounds[0], rounds[rounds.len() / 2]]
    };
    let default = summary(programs.get(&0)?);
    let all = programs.iter().map(|(&number, rounds)| (number, summary(rounds)));
    let better = all.filter(|(_, own)| own[0] < WIN * default[0] && own[1] < WIN * default[1]);
    better.min_by(|a, b| a.1[1].total_cmp(&b.1[1])).map(|(number, _)| number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_winner_counts_and_only_near_its_size() {
        let all = [96, 48].map(|rows| Blocks { rows, depth: 256, width: 64 });
        let survey = Survey { kinds: Vec::new(), candidates: [("it".into(), all.to_vec())].into() };
        let point = |flops, rounds: [f64; 3]| {
            (("it".to_owned(), flops), [(0, vec![1.0; 3]), (1, rounds.to_vec())].into())
        };
        let times = [point(100, [0.99; 3]), point(400, [0.9; 3]), point(1600, [0.5, 1.0, 1.0])];
        assert_eq!(survey.winners(&times.into()), [Choice::new("it", (201, Some(800)), all[1])]);
    }
}

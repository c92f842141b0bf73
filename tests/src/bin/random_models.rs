//! Differential testing of compiled code against the interpreter on random models. See
//! `docs/testing.md`.
//!
//! The models run in child processes, so that a crash is reported like any other failure.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyshape_core::Tensor;
use anyshape_graph::Graph;
use anyshape_onnx::{read_tensor, write_tensor};
use anyshape_tests::random::{Call, Case};
use anyshape_tests::reference::{Reference, Rounding};
use anyshape_tests::shrink::{Example, Shrink};
use anyshape_tests::subject::Subject;
use clap::{Args, Parser};

#[derive(Parser)]
enum Task {
    /// Checks the models of these seeds, and shrinks each that fails.
    Check {
        #[command(flatten)]
        work: Work,
        /// Where failures are written.
        #[arg(long, default_value = "target/failures")]
        out: PathBuf,
    },
    /// Checks a failure again, from its folder.
    Replay { folder: PathBuf, on: Subject },
    /// Writes models with their inputs, for another runtime.
    Export(Exported),
    /// Checks the outputs that another runtime wrote beside the exported inputs.
    Judge(Exported),
    /// The child process: prints each case before checking it, and ends at the first failure.
    #[command(hide = true)]
    Child(Work),
}

#[derive(Args)]
struct Work {
    /// The seeds of the models, as in 0..1000.
    #[arg(value_parser = seeds)]
    seeds: Range<u64>,
    /// What to check, as in llvm-x86-64-v3,cuda-sim. The default is all that this machine can.
    #[arg(long, value_delimiter = ',')]
    on: Vec<Subject>,
    /// Checks each model on only one of those targets, chosen by its seed.
    #[arg(long)]
    in_turn: bool,
}

#[derive(Args)]
struct Exported {
    #[arg(value_parser = seeds)]
    seeds: Range<u64>,
    folder: PathBuf,
}

fn seeds(text: &str) -> Result<Range<u64>, String> {
    let range = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    text.split_once("..").and_then(range).ok_or("it is not a range".into())
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Check { work, out } => check(&work, &out),
        Task::Replay { folder, on } => {
            let graph =
                Graph::parse(&fs::read_to_string(folder.join("model.any")).unwrap()).unwrap();
            on.check_graph(&graph, &read_tensors(&folder, "input")[..graph.inputs().len()])
        }
        Task::Export(Exported { seeds, folder }) => {
            seeds.for_each(|seed| export(seed, &folder.join(seed.to_string())));
            Ok(())
        }
        Task::Judge(exported) => judge(exported),
        Task::Child(work) => work.seeds.clone().try_for_each(|seed| check_one(&work, seed)),
    };
    outcome
        .inspect_err(|problem| eprintln!("{problem}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn child(task: &str) -> Command {
    let mut command = anyshape_tests::command(env::current_exe().unwrap());
    command.arg(task);
    command
}

fn check(work: &Work, out: &Path) -> Result<(), String> {
    let (mut next, mut failures) = (work.seeds.start, 0);
    while next < work.seeds.end {
        let mut command = child("child");
        command.arg(format!("{next}..{}", work.seeds.end)).stdout(Stdio::piped());
        command.args(work.on.iter().map(|on| format!("--on={on}")));
        let mut running = command.args(work.in_turn.then_some("--in-turn")).spawn().unwrap();
        let last = BufReader::new(running.stdout.take().unwrap()).lines().last();
        let status = running.wait().unwrap();
        if status.success() {
            break;
        }
        let last = last.expect("the child starts").unwrap();
        let (seed, on) = last.split_once(' ').unwrap();
        let (seed, folder) = (seed.parse().unwrap(), out.join(seed));
        eprintln!("seed {seed} failed on {on}, with {status}; see {}", folder.display());
        keep(&Case::new(seed), on.parse().ok(), &folder);
        (next, failures) = (seed + 1, failures + 1);
    }
    println!("seeds {:?}: {failures} failed", work.seeds);
    if failures == 0 { Ok(()) } else { Err(format!("the failures are in {}", out.display())) }
}

fn check_one(work: &Work, seed: u64) -> Result<(), String> {
    let case = Case::new(seed);
    println!("{seed} import");
    let graph = case.graph();
    let mut references = references(&case, &graph, Rounding::Ours)?;
    let mut subjects = if work.on.is_empty() { Subject::all() } else { work.on.clone() };
    if work.in_turn {
        subjects = vec![subjects[seed as usize % subjects.len()]];
    }
    subjects.into_iter().try_for_each(|on| {
        println!("{seed} {on}");
        let outcome = match on.own_meaning(&graph) {
            Some(own) => {
                on.check(&case.onnx, &own, &mut self::references(&case, &own, Rounding::Ours)?)
            }
            None => on.check(&case.onnx, &graph, &mut references),
        };
        outcome.map_err(|(call, problem)| format!("call {call}: {problem}"))
    })
}

fn references<'a>(
    case: &'a Case,
    graph: &'a Graph,
    rounding: Rounding,
) -> Result<Vec<Reference<'a>>, String> {
    let reference = |call: &'a Call| {
        let reference = Reference::new(graph, &call.inputs, rounding)?;
        let shapes: Vec<&[usize]> = reference.expected.iter().map(Tensor::shape).collect();
        if shapes != call.shapes {
            return Err(format!("the outputs have the shapes {shapes:?}, not {:?}", call.shapes));
        }
        Ok(reference)
    };
    case.calls.iter().map(reference).collect()
}

/// Saves a failing model, and if a subject is at fault, also its shrunk form.
fn keep(case: &Case, on: Option<Subject>, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("model.onnx"), &case.onnx).unwrap();
    let Some(on) = on else { return };
    let fails = |example: &Example| {
        let scratch = tempfile::tempdir().unwrap();
        write(example, scratch.path());
        !child("replay").arg(scratch.path()).arg(on.to_string()).output().unwrap().status.success()
    };
    let graph = case.graph();
    let mut calls =
        case.calls.iter().map(|it| Example { graph: graph.clone(), inputs: it.inputs.clone() });
    if let Some(least) = calls.find(fails).map(|example| example.shrunk(fails)) {
        write(&least, folder);
        eprintln!(
            "{}with {:?}",
            least.graph.outline(),
            least.inputs.iter().map(Tensor::shape).collect::<Vec<_>>()
        );
    }
}

fn write_inputs(inputs: &[Tensor], folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for (position, tensor) in inputs.iter().enumerate() {
        fs::write(folder.join(format!("input_{position}.pb")), write_tensor("", tensor)).unwrap();
    }
}

fn read_tensors(folder: &Path, kind: &str) -> Vec<Tensor> {
    let files =
        (0..).map_while(|position| fs::read(folder.join(format!("{kind}_{position}.pb"))).ok());
    files.map(|bytes| read_tensor(&bytes).unwrap().1).collect()
}

fn write(example: &Example, folder: &Path) {
    write_inputs(&example.inputs, folder);
    fs::write(folder.join("model.any"), example.graph.text().to_string()).unwrap();
}

fn export(seed: u64, folder: &Path) {
    let case = Case::new(seed);
    keep(&case, None, folder);
    // Runtimes differ over NaN and overflow, where ONNX does not say.
    for (number, call) in case.calls.iter().enumerate().filter(|(_, call)| call.is_ordinary()) {
        write_inputs(&call.inputs, &folder.join(number.to_string()));
    }
}

fn judge(Exported { seeds, folder }: Exported) -> Result<(), String> {
    let (mut agree, mut differ, mut unanswered) = (0, 0, 0);
    for seed in seeds {
        let case = Case::new(seed);
        let graph = case.graph();
        for (call, mut ours) in
            references(&case, &graph, Rounding::Foreign)?.into_iter().enumerate()
        {
            let folder = folder.join(format!("{seed}/{call}"));
            let theirs = read_tensors(&folder, "output");
            if theirs.len() < ours.expected.len() {
                unanswered += 1;
            } else if let Some(problem) = ours.difference(&theirs) {
                println!("{}: {problem}", folder.display());
                differ += 1;
            } else {
                agree += 1;
            }
        }
    }
    println!("{agree} calls agree, {differ} differ, and {unanswered} have no answer");
    if agree > 0 && differ == 0 { Ok(()) } else { Err("the comparison failed".into()) }
}

//! The `anyshape` command, for programs that embed it. It needs the default feature `cli`.

mod accuracy;
mod args;
mod bench;
mod cache;
mod calibrate;
mod check;
mod compile;
mod dump;
mod explain;
mod files;
mod inputs;
mod new_op;
mod run;
mod tune;
mod verify;
mod workspace;

use std::ffi::OsString;
use std::io::{self, Write};
use std::thread;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::analysis::{Progress, usage};
pub use crate::tensor_files::decode as read_tensors;
use crate::{Error, ErrorKind, Result};

/// Compile a model once, and run it at any shape.
#[derive(Parser)]
#[command(name = "anyshape", version, after_help = example("run model.onnx --at batch=2,seq=7"))]
enum Command {
    /// Run a model, and print or save its outputs
    #[command(after_help = example("run model.onnx --input x=x.npy --outputs results"))]
    Run(run::Run),
    /// Compile a model to one file that runs with no compiler
    #[command(after_help = example("compile model.onnx --dim seq=1..512 -o model.anyshape"))]
    Compile(compile::Compile),
    /// Time a model
    #[command(after_help = example("bench model.onnx --at batch=1,seq=16 --at batch=8,seq=128"))]
    Bench(bench::Bench),
    /// Show a model's inputs, outputs and conditions, or all that keeps it from compiling
    #[command(after_help = example("check model.onnx"))]
    Check(check::Check),
    /// Compare a model or an artifact with stored outputs, another model, ONNX Runtime or the interpreter
    #[command(after_help = example("verify model.onnx --against onnxruntime --at batch=2,seq=7"))]
    Verify(verify::Verify),
    /// Measure the ranges of a model's values on samples, for --precision int8
    #[command(after_help = example("calibrate model.onnx --inputs samples -o model.calibration.json"))]
    Calibrate(calibrate::Calibrate),
    /// Show each kernel, what was fused into it and, with --profile, its time
    #[command(after_help = example("explain model.onnx --profile --at batch=1,seq=128"))]
    Explain(explain::Explain),
    /// Time the schedules of each heavy kernel, and write the winners for --tuning
    #[command(after_help = example("tune model.onnx --seconds 30 -o model.tuning.json"))]
    Tune(tune::Tune),
    /// Print a stage of the compiler
    #[command(after_help = example("dump model.onnx --stage loops"))]
    Dump(dump::Dump),
    /// Write a project for a native operator, which builds, tests and packages as it stands
    #[command(after_help = example("new-op moving-mean --lang c"))]
    NewOp(new_op::NewOp),
    /// List or clear the cache of compiled programs
    #[command(subcommand, after_help = example("cache list"))]
    Cache(cache::Cache),
    /// Print a script that completes these commands in a shell
    #[command(after_help = example("completions bash > ~/.local/share/bash-completion/completions/anyshape"))]
    Completions {
        /// The shell that is to read it
        shell: Shell,
    },
}

fn example(arguments: &str) -> String {
    format!("Example:\n  anyshape {arguments}")
}

/// Runs the command with these arguments, and gives its exit status: 0, or 1 after an error.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    anyshape_core::os::survive_file_size_limit();
    let args = Vec::from_iter(args);
    // On Windows the main thread has an eighth of the stack that it has elsewhere.
    let thread = thread::Builder::new().stack_size(anyshape_core::parallel::STACK_BYTES);
    thread::scope(|scope| match cfg!(windows).then(|| thread.spawn_scoped(scope, || run(&args))) {
        Some(Ok(it)) => it.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload)),
        _ => run(&args),
    })
}

fn run(args: &[OsString]) -> u8 {
    let command = match Command::try_parse_from(args) {
        Ok(command) => command,
        Err(error) => return u8::from(error.print().is_err() || error.use_stderr()),
    };
    let log = tracing_subscriber::fmt().with_writer(io::stderr).without_time().with_target(false);
    // A program that embeds the command may have a subscriber already.
    let _ = log.with_max_level(tracing::Level::WARN).try_init();
    let result = match command {
        Command::Run(run) => run.run(),
        Command::Compile(compile) => compile.run(),
        Command::Cache(cache) => cache.run(),
        Command::Bench(bench) => bench.run(),
        Command::Check(check) => check.run(),
        Command::Verify(verify) => verify.run(),
        Command::Calibrate(calibrate) => calibrate.run(),
        Command::Explain(explain) => explain.run(),
        Command::Tune(tune) => tune.run(),
        Command::NewOp(new) => new.run(),
        Command::Dump(dump) => dump.run(),
        Command::Completions { shell } => completions(shell),
    };
    result.map_or_else(
        |error| writeln!(io::stderr(), "error: {}", inert(error)).map_or(1, |()| 1),
        |()| 0,
    )
}

fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "anyshape", &mut script);
    say(String::from_utf8_lossy(&script).trim_end())
}

/// Prints a line. A reader that has gone away, such as `head`, is no error.
fn say(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", inert(line)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::File, format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// A name from a model must not be able to command the terminal.
fn inert(text: impl std::fmt::Display) -> String {
    let is_command = |c: char| c < ' ' && c != '\n' && c != '\t';
    text.to_string().replace(is_command, "\u{fffd}")
}

/// A size for people to read.
fn in_bytes(bytes: impl TryInto<u64>) -> String {
    indicatif::DecimalBytes(bytes.try_into().unwrap_or(u64::MAX)).to_string()
}

/// Runs `work` with a line on the terminal, if there is one, that says what it is doing.
fn with_progress<T>(work: impl FnOnce(Progress<'_>) -> T) -> T {
    let line = indicatif::ProgressBar::new_spinner();
    let style = indicatif::ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
    line.set_style(style.expect("the template is valid"));
    line.enable_steady_tick(std::time::Duration::from_millis(100));
    let result = work(&|stage| line.set_message(inert(stage)));
    line.finish_and_clear();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command) {
        let help = command.get_after_help().expect("each command has an example").to_string();
        let words = help.lines().last().unwrap().split_whitespace().take_while(|word| *word != ">");
        assert!(help.contains(command.get_name()), "{help}");
        assert!(Command::try_parse_from(words).is_ok(), "{help}");
        command.get_subcommands().for_each(check_examples);
    }

    #[test]
    fn every_help_has_an_example_that_parses() {
        check_examples(&Command::command());
    }
}

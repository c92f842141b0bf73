//! The arguments that say which model to compile, and how.

use std::path::PathBuf;

use anyshape_ir::graph::Graph;
use anyshape_onnx as onnx;
use clap::{Args, ValueEnum};

use super::{files, usage};
use crate::error::Explain;
use crate::source::Source;
use crate::{Backend, Cpu, Model, Options, Result, Size};

#[derive(Args)]
pub struct ModelArgs {
    /// An ONNX or .any file
    pub model: PathBuf,
    /// What generates the machine code
    #[arg(long, default_value = "auto", help_heading = "Compiling")]
    backend: BackendName,
    /// native, x86-64-v2 (SSE), x86-64-v3 (AVX2) or x86-64-v4 (AVX-512)
    #[arg(long, value_name = "CPU", default_value = "native", value_parser = cpu, help_heading = "Compiling")]
    target_cpu: Level,
    /// The most threads of one call [default: every core]
    #[arg(long, value_name = "N", help_heading = "Compiling")]
    threads: Option<usize>,
    /// Replace an input's declared shape, as in image=batch,3,h,w
    #[arg(long, value_name = "NAME=SIZES", value_parser = pair, help_heading = "Compiling")]
    shape: Vec<(String, String)>,
    /// Fix an input's value to that in a .npy or .pb file
    #[arg(long = "const", value_name = "NAME=FILE", value_parser = pair, help_heading = "Compiling")]
    constants: Vec<(String, String)>,
    /// Make an intermediate value one more output
    #[arg(long, value_name = "NAME", help_heading = "Compiling")]
    expose: Vec<String>,
    /// Compile afresh, and store nothing
    #[arg(long, help_heading = "Compiling")]
    no_cache: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    Auto,
    Cranelift,
    Llvm,
}

/// `None` is the host's.
#[derive(Clone, Copy)]
struct Level(Option<Cpu>);

fn cpu(name: &str) -> Result<Level, String> {
    match Cpu::from_name(name) {
        None if name != "native" => {
            Err("expected native, x86-64-v2, x86-64-v3 or x86-64-v4".into())
        }
        level => Ok(Level(level)),
    }
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl ModelArgs {
    pub fn options(&self) -> Result<Options> {
        let backend = match self.backend {
            BackendName::Auto => Backend::Auto,
            BackendName::Cranelift => Backend::Cranelift,
            BackendName::Llvm => Backend::Llvm,
        };
        let mut options = Options::new()
            .backend(backend)
            .threads(self.threads.unwrap_or(0))
            .cache(!self.no_cache);
        options = self.target_cpu.0.into_iter().fold(options, Options::target_cpu);
        for (input, sizes) in &self.shape {
            options = options
                .shape(input, sizes.split_terminator(',').map(|size| Size::from(size.trim())));
        }
        for (input, file) in &self.constants {
            options = options.constant(input, files::read_tensor(file.as_ref())?.1);
        }
        Ok(self.expose.iter().fold(options, |options, name| options.expose(name)))
    }

    pub fn load(&self) -> Result<Model> {
        self.options()?.load(&self.model)
    }

    /// The graph, for the commands that have no inputs to complete it from.
    pub fn import(&self) -> Result<Graph> {
        let imported = Source::open(&self.model)?.import(&self.options()?.import);
        Ok(imported.map_err(with_advice)?.0)
    }
}

pub fn with_advice(error: onnx::Error) -> crate::Error {
    match &error {
        onnx::Error::NeedsShape { input } => {
            usage(format!("{error}, as in --shape {input}=batch,3"))
        }
        onnx::Error::NeedsValue { input, .. } => {
            usage(format!("{error}, with --const {input}=FILE.npy"))
        }
        _ => error.explain(),
    }
}

//! The arguments that say which model to compile, and how.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyshape_graph::Graph;
use clap::{Args, ValueEnum};

use super::files;
use super::usage;
use crate::AnyValue;
use crate::analysis::Cases;
use crate::analysis::samples::Samples;
use crate::compile::with_advice;
use crate::source::Source;
use crate::{Backend, Cpu, Model, Options, Precision, Result, Size, Target, Weights, model_file};

#[derive(Args)]
pub struct ModelArgs {
    /// An ONNX or .any file, or an artifact
    pub model: PathBuf,
    /// cpu, cuda (this machine's GPU), cuda:sm_80, cuda:sm_90 or cuda:sm_90a [default: cpu]
    #[arg(long, help_heading = "Compiling")]
    target: Option<Target>,
    /// Which GPU to use, counted from 0
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Compiling")]
    device: usize,
    /// Let a GPU round the factors of f32 matrix products, to use its tensor cores
    #[arg(long, help_heading = "Compiling")]
    tf32: bool,
    /// Make outputs zero where this input is 0, so that padded positions are not computed
    #[arg(long, value_name = "MASK_INPUT", help_heading = "Compiling")]
    skip_padding: Option<String>,
    /// What the factors of matmuls, convolutions and attentions are rounded to
    #[arg(long, default_value = "f32", help_heading = "Precision")]
    precision: PrecisionName,
    /// Store weights and embedding tables as small integers
    #[arg(long, help_heading = "Precision")]
    weights: Option<WeightsName>,
    /// Exempt the layers with such a name, where * is any text. Repeatable
    #[arg(long, value_name = "PATTERN", help_heading = "Precision")]
    keep_f32: Vec<String>,
    /// Give the layers with such a name a precision of their own. Repeatable
    #[arg(long, value_name = "PATTERN=TYPE", value_parser = layer_precision, help_heading = "Precision")]
    layer_precision: Vec<(String, Precision)>,
    /// For int8, use the ranges that `anyshape calibrate` found [default: each call measures its own]
    #[arg(long, value_name = "FILE", help_heading = "Precision")]
    calibration: Option<PathBuf>,
    /// What generates the machine code
    #[arg(long, default_value = "auto", help_heading = "Compiling")]
    backend: BackendName,
    /// native, x86-64-v2 (SSE), x86-64-v3 (AVX2) or x86-64-v4 (AVX-512); or for narrow types,
    /// x86-64-v3-vnni, x86-64-v4-vnni or x86-64-v4-bf16; or for Arm, aarch64, aarch64-dotprod,
    /// aarch64-i8mm or aarch64-bf16. Repeatable
    /// [default: native]
    #[arg(long, value_name = "CPU", value_parser = str::parse::<Cpu>, help_heading = "Compiling")]
    target_cpu: Vec<Cpu>,
    /// The most threads of one call [default: every core]
    #[arg(long, value_name = "N", help_heading = "Compiling")]
    threads: Option<usize>,
    /// Refuse a call that needs more memory, as in 2GB [default: the machine's, or the cgroup's]
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Compiling")]
    memory_limit: Option<usize>,
    /// Replace an input's declared shape, as in image=batch,3,h,w
    #[arg(long, value_name = "NAME=SIZES", value_parser = pair, help_heading = "Compiling")]
    shape: Vec<(String, String)>,
    /// Fix an input's value to that in a .npy, .npz, .safetensors or .pb file
    #[arg(long = "const", value_name = "NAME=FILE", value_parser = pair, help_heading = "Compiling")]
    constants: Vec<(String, String)>,
    /// Register the operators in a .any file, or in a shared library, which runs its code. Repeatable
    #[arg(long, value_name = "FILE", help_heading = "Compiling")]
    ops: Vec<PathBuf>,
    /// Make the values with such a name, or those of such a node, outputs too. * is any text
    #[arg(long, value_name = "PATTERN", help_heading = "Compiling")]
    expose: Vec<String>,
    /// Ignore this input's initializer, so that every call gives its value
    #[arg(long, value_name = "INPUT", help_heading = "Compiling")]
    feed: Vec<String>,
    /// Let the axes that share this name differ in size
    #[arg(long, value_name = "NAME", help_heading = "Compiling")]
    split_dim: Vec<String>,
    /// Keep an output as state that feeds an input, as in present.*=past_key_values.*
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = pair, help_heading = "Compiling")]
    bind: Vec<(String, String)>,
    /// Declare a range with both ends, as in seq=1..512, or fix a size, as in batch=1
    #[arg(long, value_name = "NAME=RANGE", value_parser = range, value_delimiter = ',', help_heading = "Sizes")]
    dim: Vec<(String, RangeInclusive<usize>)>,
    /// Add kernels for these sizes, as in batch=1,seq=128. Repeatable
    #[arg(long, value_name = "SIZES", value_parser = sizes, help_heading = "Sizes")]
    specialize: Vec<Sizes>,
    /// Add kernels for the sizes of the inputs in this folder, or in each folder within it
    #[arg(long, value_name = "DIR", help_heading = "Sizes")]
    specialize_for: Vec<PathBuf>,
    /// Use the schedules that `anyshape tune` found
    #[arg(long, value_name = "FILE", help_heading = "Sizes")]
    tuning: Option<PathBuf>,
    /// Compile afresh, and store nothing
    #[arg(long, help_heading = "Compiling")]
    no_cache: bool,
    /// Use the cache even with --const, or for a file with no name, such as a memfd
    #[arg(long, conflicts_with = "no_cache", help_heading = "Compiling")]
    cache: bool,
    /// Map files and do not copy them, so that processes share the weights. They must not change
    #[arg(long, help_heading = "Compiling")]
    share_weights: bool,
    /// Seed the random operators that have no seed of their own [default: new numbers in each run]
    #[arg(long, value_name = "N", help_heading = "Compiling")]
    seed: Option<u64>,
    /// Refuse all but an ONNX model, whatever the file's name
    #[arg(long, help_heading = "Compiling")]
    onnx_only: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    Auto,
    Cranelift,
    Llvm,
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionName {
    /// For each layer, the fastest that keeps within --max-error
    Auto,
    F32,
    Bf16,
    F16,
    Int16,
    Int8,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightsName {
    Int8,
    Int4,
}

pub fn share(text: &str) -> Result<f64, String> {
    let share = text.trim().parse().ok().filter(|share: &f64| *share >= 0.0 && share.is_finite());
    share.ok_or_else(|| format!("`{text}` is not a number from 0 up"))
}

pub fn size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse::<i64>().ok().and_then(|size| size.try_into().ok());
    size.ok_or_else(|| format!("`{text}` is not a size"))
}

fn bytes(text: &str) -> Result<usize, String> {
    let bytes = parse_size::parse_size(text).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| format!("`{text}` is not an amount of memory, such as 512MiB or 2GB"))
}

fn range(text: &str) -> Result<(String, RangeInclusive<usize>), String> {
    let (name, range) = text.rsplit_once('=').ok_or("expected NAME=SIZE or NAME=LEAST..MOST")?;
    let (least, most) = range.split_once("..").unwrap_or((range, range));
    match (size(least)?, size(most)?) {
        (least, most) if least <= most => Ok((name.trim().to_owned(), least..=most)),
        _ => Err(format!("the range {range} is empty")),
    }
}

/// A value for each of some named sizes.
#[derive(Clone, Default)]
pub struct Sizes {
    pub values: Vec<(String, usize)>,
}

pub fn sizes(text: &str) -> Result<Sizes, String> {
    let one = |part: &str| {
        let (name, value) = part.rsplit_once('=').ok_or("expected NAME=SIZE,...")?;
        Ok((name.trim().to_owned(), size(value)?))
    };
    let values = text.split_terminator(',').map(one).collect::<Result<_, String>>()?;
    Ok(Sizes { values })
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
            .memory_limit(self.memory_limit.unwrap_or(0))
            .device(self.device)
            .tf32(self.tf32)
            .share_weights(self.share_weights)
            .onnx_only(self.onnx_only)
            .having_read(&self.model, "the model itself");
        options.seed = self.seed;
        options.settings.skip_padding.clone_from(&self.skip_padding);
        options.cache = (self.cache || self.no_cache).then_some(self.cache);
        options = self.target.into_iter().fold(options, Options::target);
        options = options.precision(match self.precision {
            PrecisionName::F32 | PrecisionName::Auto => Precision::F32,
            PrecisionName::Bf16 => Precision::Bf16,
            PrecisionName::F16 => Precision::F16,
            PrecisionName::Int16 => Precision::Int16,
            PrecisionName::Int8 => Precision::Int8,
        });
        options.settings.precision.is_automatic = matches!(self.precision, PrecisionName::Auto);
        options.settings.precision.layers.clone_from(&self.layer_precision);
        options = self.weights.into_iter().fold(options, |options, weights| match weights {
            WeightsName::Int8 => options.weights(Weights::Int8),
            WeightsName::Int4 => options.weights(Weights::Int4),
        });
        options = self.keep_f32.iter().fold(options, |options, name| options.keep_f32(name));
        options = self.calibration.iter().try_fold(options, Options::calibration)?;
        self.ops.iter().try_for_each(|file| options.operators.load(file))?;
        options = self.target_cpu.iter().copied().fold(options, Options::target_cpu);
        for (input, sizes) in &self.shape {
            options = options
                .shape(input, sizes.split_terminator(',').map(|size| Size::from(size.trim())));
        }
        for (input, file) in &self.constants {
            let AnyValue::Tensor(value) = files::read_named(file.as_ref(), input, &[])? else {
                return Err(usage(format!("the constant `{input}` must hold numbers")));
            };
            options = options.constant(input, value);
            options = options.having_read(file.as_ref(), "the value of an input");
        }
        for (output, input) in &self.bind {
            options = options.bind(output, input);
        }
        for (name, range) in &self.dim {
            options = options.dim(name, range.clone());
        }
        for sizes in &self.specialize {
            options = options.specialize(sizes.values.iter().cloned());
        }
        for folder in &self.specialize_for {
            options.read.extend(files::sample_files(folder));
            for inputs in files::read_samples(folder)? {
                let mut shapes = Vec::new();
                for (name, input) in inputs {
                    match (name, input) {
                        (Some(name), Err(error)) => tracing::warn!("`{name}` is left out: {error}"),
                        (name, input) => {
                            shapes.extend(input?.shape().map(|it| (name, it.to_vec())))
                        }
                    }
                }
                options.settings.shapes.samples.push(shapes);
            }
        }
        options = self.tuning.iter().try_fold(options, Options::tuning)?;
        options = self.feed.iter().fold(options, |options, name| options.feed(name));
        options = self.split_dim.iter().fold(options, |options, name| options.split_dim(name));
        Ok(self.expose.iter().fold(options, |options, name| options.expose(name)))
    }

    pub fn load(&self) -> Result<Model> {
        self.options()?.load(&self.model)
    }

    /// The model, which must not be an artifact.
    pub fn source(&self, options: &Options) -> Result<Source> {
        model_file::source(&self.model, options)
    }

    /// The calls that `cases` gives for the model, and the options to run them with. State is not
    /// bound in the model that `cases` gets, so every input is given.
    pub fn samples(&self, cases: impl Cases) -> Result<(Samples, Options)> {
        // Programs can be compared only if they draw the same numbers, which are the interpreter's.
        let options = self.options()?.seed(0);
        Ok((Samples::gather(self.source(&options)?, &options, cases)?, options))
    }
}

/// The graph, for the commands that have no inputs to complete it from.
pub fn import(source: &Source, options: &Options) -> Result<Graph> {
    Ok(source.import(&options.import).map_err(with_advice)?.0)
}

fn layer_precision(text: &str) -> Result<(String, Precision), String> {
    let (pattern, name) = text.rsplit_once('=').ok_or("expected PATTERN=TYPE")?;
    Ok((pattern.to_owned(), name.parse().map_err(|error: crate::Error| error.to_string())?))
}

//! Reads the provider's options, and what it needs of the session's own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyshape::{Backend, Cpu, Error, ErrorKind, Operators, Options, Result, Weights};

use crate::ort::SessionOptions;
use crate::{Host, NAME};

/// Crossing into a partition costs about as much as a few small nodes do in ONNX Runtime, and
/// fewer nodes leave little to fuse.
const MIN_NODES: usize = 5;

/// Where the code of an EPContext model goes.
pub struct ContextOutput {
    pub is_embedded: bool,
    /// The path of the EPContext model, if it is not the default one.
    pub model: Option<PathBuf>,
    pub node_prefix: String,
}

#[derive(Default)]
pub struct Settings {
    /// The options that every partition is compiled with.
    pub options: Options,
    /// The options that name sizes, which apply only to the partitions whose inputs have them.
    ranges: BTreeMap<String, [usize; 2]>,
    signatures: Vec<BTreeMap<String, usize>>,
    split_dims: Vec<String>,
    seed: Option<u64>,
    /// The most threads of a call, in which 0 is one for each core.
    pub threads: usize,
    pub min_nodes: usize,
    /// The operators and the names of nodes that stay with ONNX Runtime.
    pub excluded: Vec<String>,
    pub report: Option<PathBuf>,
    pub trusts_precompiled: bool,
    pub host: Option<Arc<Host>>,
    /// Whether ONNX Runtime's idle threads spin.
    pub pool_spins: bool,
    /// Whether ONNX Runtime inlines the model's own functions before it partitions in earnest.
    pub inlines_first: bool,
    /// Set if the session is to write an EPContext model.
    pub context: Option<ContextOutput>,
}

/// The result of reading an option's text, or what is wrong with it.
type Parsed<T> = std::result::Result<T, String>;

fn parse<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| text.eq_ignore_ascii_case(name));
    let names = || Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
    found.map(|&(_, value)| value).ok_or_else(|| format!("it must be one of {}", names()))
}

fn flag(text: &str) -> Parsed<bool> {
    one_of(text, &[("1", true), ("0", false), ("true", true), ("false", false)])
}

/// Reads `name=value,name=value`.
fn named<T>(text: &str, value: impl Fn(&str) -> Parsed<T>) -> Parsed<BTreeMap<String, T>> {
    let pair = |pair: &str| {
        let (name, text) = pair.rsplit_once('=').ok_or("each item must be NAME=VALUE")?;
        Ok((name.trim().to_owned(), value(text)?))
    };
    text.split(',').map(pair).collect()
}

/// Reads a size, or `least..most` with both ends included.
fn range(text: &str) -> Parsed<[usize; 2]> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    Ok([parse(least)?, parse(most)?])
}

impl Settings {
    pub fn new(session: &SessionOptions) -> Result<Self> {
        let entry = |key: &str| session.entries.get(key).filter(|it| !it.is_empty()).cloned();
        let is_on = |key: &str| entry(key).is_some_and(|value| value == "1");
        let mut settings = Self {
            threads: session.threads.unwrap_or(0),
            min_nodes: MIN_NODES,
            pool_spins: entry("session.intra_op.allow_spinning").is_none_or(|value| value != "0"),
            inlines_first: !is_on("session.disable_aot_function_inlining"),
            context: is_on("ep.context_enable").then(|| ContextOutput {
                is_embedded: is_on("ep.context_embed_mode"),
                model: entry("ep.context_file_path").map(PathBuf::from),
                node_prefix: entry("ep.context_node_name_prefix").unwrap_or_default(),
            }),
            ..Self::default()
        };
        let prefix = format!("ep.{}.", NAME.to_string_lossy().to_lowercase());
        let own =
            session.entries.iter().filter_map(|(key, it)| Some((key.strip_prefix(&prefix)?, it)));
        let mut own = Vec::from_iter(own);
        // The other options add to the host's.
        own.sort_by_key(|&(key, _)| key != "host");
        for (key, value) in own {
            let unfit = |why| format!("the option `{key}` cannot be `{value}`: {why}");
            settings.set(key, value).map_err(|why| Error::new(ErrorKind::Options, unfit(why)))?;
        }
        settings.options = settings.options.threads(settings.threads);
        Ok(settings)
    }

    fn set(&mut self, key: &str, text: &str) -> Parsed<()> {
        let list = || text.split(',').map(|it| it.trim().into()).collect();
        match key {
            "dims" => self.ranges = named(text, range)?,
            "specialize" => {
                self.signatures =
                    text.split(';').map(|it| named(it, parse)).collect::<Parsed<_>>()?;
            }
            "split_dims" => self.split_dims = list(),
            "exclude" => self.excluded = list(),
            "seed" => self.seed = Some(parse(text)?),
            "threads" => self.threads = parse(text)?,
            "min_nodes" => self.min_nodes = parse(text)?,
            "report" => self.report = Some(text.into()),
            "trust_precompiled" => self.trusts_precompiled = flag(text)?,
            "host" => {
                let host = Host::find(parse(text)?).ok_or("this process has no such host")?;
                (self.options, self.host) = (host.options.clone(), Some(host));
            }
            _ => self.options = with_option(self.options.clone(), key, text)?,
        }
        Ok(())
    }

    /// The options for the partition `number`, whose inputs have sizes with these `names`.
    pub fn for_partition(&self, number: usize, names: &[&str]) -> Options {
        let has = |name: &&String| names.contains(&name.as_str());
        let mut options = self.options.clone();
        for (name, &[least, most]) in self.ranges.iter().filter(|(name, _)| has(name)) {
            options = options.dim(name, least..=most);
        }
        for signature in self.signatures.iter().filter(|it| it.keys().any(|name| has(&name))) {
            let known = signature.iter().filter(|(name, _)| has(name));
            options = options.specialize(known.map(|(name, &size)| (name, size)));
        }
        options = self.split_dims.iter().filter(has).fold(options, |all, it| all.split_dim(it));
        // With one seed, two partitions would draw the same numbers.
        let seed = self.seed.map(|seed| seed.wrapping_add(number as u64));
        seed.into_iter().fold(options, Options::seed)
    }

    /// The size names that the options mention.
    pub fn size_names(&self) -> impl Iterator<Item = &String> {
        let specialised = self.signatures.iter().flat_map(BTreeMap::keys);
        self.ranges.keys().chain(specialised).chain(&self.split_dims)
    }
}

fn with_option(options: Options, key: &str, text: &str) -> Parsed<Options> {
    let backends =
        [("auto", Backend::Auto), ("cranelift", Backend::Cranelift), ("llvm", Backend::Llvm)];
    let explained = |error: Error| error.to_string();
    Ok(match key {
        "backend" => options.backend(one_of(text, &backends)?),
        "target" => options.target(parse(text)?),
        "device" => options.device(parse(text)?),
        "tf32" => options.tf32(flag(text)?),
        "target_cpu" => options.target_cpu(parse::<Cpu>(text)?),
        "precision" => options.precision(text.parse().map_err(explained)?),
        "weights" => {
            options.weights(one_of(text, &[("int8", Weights::Int8), ("int4", Weights::Int4)])?)
        }
        "keep_f32" => text.split(',').fold(options, |options, it| options.keep_f32(it.trim())),
        "skip_padding" => options.skip_padding(text),
        "calibration" => options.calibration(text).map_err(explained)?,
        "tuning" => options.tuning(text).map_err(explained)?,
        "memory_limit" => options.memory_limit(parse(text)?),
        "cache" => options.cache(flag(text)?),
        "ops" => {
            let mut operators = Operators::new();
            std::env::split_paths(text).try_for_each(|it| operators.load(it)).map_err(explained)?;
            options.operators(operators)
        }
        _ => return Err("there is no such option".into()),
    })
}

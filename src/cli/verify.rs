//! `anyshape verify`: compares a model or an artifact with a reference.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;

use super::args::{ModelArgs, share};
use super::files::{self, OutputFolders, Role};
use super::inputs::{InputArgs, read_call};
use super::{accuracy, say, usage, with_progress};
use crate::analysis::{
    Case, Comparison, Divergence, OnnxRuntime, OutputReport, Reduced, Reference, Report,
    ScoreReport, Thresholds, Values, Verification,
};
use crate::replace::{self, Input};
use crate::{Error, ErrorKind, Model, ModelFile, Options, Result};

/// How many failures the error lists.
const SHOWN: usize = 10;

#[derive(Args)]
pub struct Verify {
    /// onnxruntime, interpreter, or another model or artifact [default: f32 for a lower precision, or
    /// the outputs that lie beside the inputs, or the interpreter]
    #[arg(long, value_name = "REFERENCE", conflicts_with_all = ["expected", "max_error"])]
    against: Option<PathBuf>,
    /// The outputs that a call should give: a file, or a folder with output_0.pb and so on. Or a
    /// folder of those, for many calls. Repeatable
    #[arg(long, value_name = "PATH", conflicts_with = "max_error")]
    expected: Vec<PathBuf>,
    /// Also measure top-1 and top-5 agreement and the KL divergence, on these outputs
    /// [default: the first of floats]
    #[arg(long, value_name = "OUTPUT", num_args = 0.., require_equals = true, value_delimiter = ',')]
    logits: Option<Vec<String>>,
    /// If the model differs, write the smallest ONNX model that still does, and its inputs
    #[arg(long, value_name = "FILE", conflicts_with = "expected")]
    reduce: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    thresholds: ThresholdArgs,
    /// With a lower precision, find the layers to keep in f32 for the error to be at most this
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Precision")]
    max_error: Option<f64>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

#[derive(Args)]
struct ThresholdArgs {
    /// The error allowed in a float, as a share of the largest magnitude in its tensor [default, if no
    /// threshold is given: 1e-4, and 1e-2 for f16 and 5e-2 for bf16]. Against f32, the L2 error allowed
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Thresholds")]
    tolerance: Option<f64>,
    /// The most for the length of the difference, over that of the reference
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Thresholds")]
    max_l2_error: Option<f64>,
    /// The most for any element's absolute error
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Thresholds")]
    max_abs_error: Option<f64>,
    /// The most for any element's error, relative to its reference
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Thresholds")]
    max_rel_error: Option<f64>,
    /// The least cosine similarity
    #[arg(long, value_name = "C", value_parser = fraction, help_heading = "Thresholds")]
    min_cosine: Option<f64>,
    /// The least share of rows, over all calls, whose best class is the reference's
    #[arg(long, value_name = "SHARE", value_parser = fraction, help_heading = "Thresholds")]
    min_top1: Option<f64>,
    /// The least share of rows, over all calls, whose five best classes include the reference's best
    #[arg(long, value_name = "SHARE", value_parser = fraction, help_heading = "Thresholds")]
    min_top5: Option<f64>,
    /// The most for the mean KL divergence of a row, in nats
    #[arg(long, value_name = "NATS", value_parser = share, help_heading = "Thresholds")]
    max_kl: Option<f64>,
}

fn fraction(text: &str) -> Result<f64, String> {
    share(text)
        .ok()
        .filter(|share| *share <= 1.0)
        .ok_or(format!("`{text}` is not a number from 0 to 1"))
}

impl Verify {
    pub fn run(mut self) -> Result<()> {
        let options = self.model.options()?;
        let file = ModelFile::open(&self.model.model, &options)?;
        if !self.inputs.are_given() {
            self.inputs = InputArgs::of(test_data_sets(&self.model.model));
        }
        let ThresholdArgs {
            tolerance,
            max_l2_error,
            max_abs_error,
            max_rel_error,
            min_cosine,
            min_top1,
            min_top5,
            max_kl,
        } = self.thresholds;
        let verification = Verification {
            reference: self.reference(&options)?,
            thresholds: Thresholds {
                tolerance,
                max_l2_error,
                max_abs_error,
                max_rel_error,
                min_cosine,
                min_top1,
                min_top5,
                max_kl,
            },
            logits: self.logits.clone(),
            max_error: self.max_error,
            reduce: self.reduce.is_some(),
        };
        let mut reduction = None;
        let cases = |model: &Model| {
            reduction = self
                .reduce
                .as_ref()
                .map(|path| Reduction::new(path, model, &self.inputs))
                .transpose()?;
            self.cases(model, &options)
        };
        let report = with_progress(|progress| verification.run(&file, &options, cases, progress))?;

        if self.json {
            say(serde_json::to_string_pretty(&report).map_err(Error::bug)?)?;
        } else {
            print(&report)?;
        }
        if report.passed {
            return Ok(());
        }
        let mut lines = vec![format!("the model is not verified against {}", report.reference)];
        lines.extend(report.failures.iter().take(SHOWN).cloned());
        lines.extend(
            report
                .failures
                .get(SHOWN..)
                .filter(|rest| !rest.is_empty())
                .map(|rest| format!("and {} more", rest.len())),
        );
        lines.extend(report.first_difference.as_ref().map(describe));
        if let Some((reduction, reduced)) = reduction.zip(report.reduced.as_ref()) {
            lines.push(reduction.write(reduced, &options)?);
        }
        Err(Error::new(ErrorKind::Model, lines.join("\n  ")))
    }

    fn reference(&self, options: &Options) -> Result<Reference> {
        Ok(match self.against.as_deref() {
            None if self.expected.is_empty() => Reference::Automatic,
            None => Reference::Expected,
            Some(word) if word == "interpreter" => Reference::Interpreter,
            Some(word) if word == "onnxruntime" => Reference::OnnxRuntime(OnnxRuntime::find(None)?),
            Some(path) => Reference::Model {
                name: path.display().to_string(),
                file: ModelFile::open(path, options)?,
            },
        })
    }

    /// The calls, each with the outputs that it is given or that lie beside its inputs.
    fn cases(&self, model: &Model, options: &Options) -> Result<Vec<Case>> {
        let mut cases = self.inputs.cases(model)?;
        let given = self.expected.iter().map(|path| files::calls_at(path, Role::Output));
        let mut paths = given.collect::<Result<Vec<_>>>()?.concat();
        if !paths.is_empty() && paths.len() != cases.len() {
            let (found, calls) = (paths.len(), cases.len());
            return Err(usage(format!(
                "--expected has the outputs of {found} calls, and there are {calls}"
            )));
        }
        // Outputs beside the inputs are of no use once an input is replaced.
        let are_unchanged = !self.inputs.has_single_files() && options.import.constants.is_empty();
        if paths.is_empty() && self.against.is_none() && self.reduce.is_none() && are_unchanged {
            paths = self.inputs.paths()?;
            if !paths
                .iter()
                .all(|path| files::numbered(path, Role::Output).is_ok_and(|it| !it.is_empty()))
            {
                paths.clear();
            }
        }
        for (case, path) in cases.iter_mut().zip(&paths) {
            case.expected = Some(read_expected(path, model)?);
        }
        Ok(cases)
    }
}

/// The folders in which ONNX's tests keep the inputs and outputs of the model at `path`.
fn test_data_sets(path: &Path) -> Vec<PathBuf> {
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    let mut sets = files::entries(folder).unwrap_or_default();
    sets.retain(|set| {
        set.is_dir()
            && set
                .file_name()
                .is_some_and(|it| it.as_encoded_bytes().starts_with(b"test_data_set_"))
    });
    sets
}

fn read_expected(path: &Path, model: &Model) -> Result<Values> {
    let is_port = |ports: &[crate::Port], name: &str| ports.iter().any(|port| port.name() == name);
    let mut all = read_call(path, model.outputs(), Role::Output)?;
    // One file may hold both the inputs and the outputs of a call.
    all.retain(|(name, _)| is_port(model.outputs(), name) || !is_port(model.inputs(), name));
    if all.is_empty() {
        return Err(Error::new(ErrorKind::File, format!("`{}` holds no outputs", path.display())));
    }
    all.into_iter().map(|(name, value)| Ok((name, value?))).collect()
}

fn details(found: &Comparison) -> String {
    found.mismatch.clone().unwrap_or_else(|| {
        let Comparison { absolute, relative, cosine, .. } = found;
        format!("absolute {absolute}, relative {relative}, cosine {cosine:.7}")
    })
}

fn describe(
    Divergence { node, operator, value, only_when_fused, comparison }: &Divergence,
) -> String {
    let when = if *only_when_fused { ", when that is fused with earlier nodes" } else { "" };
    format!(
        "it first differs at node `{node}` ({operator}){when}\n    `{value}`: {}",
        details(comparison)
    )
}

fn print(report: &Report) -> Result<()> {
    if let Some(found) = &report.accuracy {
        accuracy::print(found, say)?;
        print_worst(report)?;
    } else {
        print_calls(report)?;
    }
    for ScoreReport { name, cpu, agreement: found } in &report.agreement {
        let level = cpu.map(|cpu| format!(" with code for {cpu}")).unwrap_or_default();
        say(format_args!(
            "{name}{level}, over {} rows: top-1 {:.4}, top-5 {:.4}, KL {:.1e}",
            found.rows, found.top1, found.top5, found.kl
        ))?;
    }
    report.notes.iter().try_for_each(|note| say(format_args!("note: {note}")))?;
    if report.passed && report.accuracy.is_none() {
        say(format_args!("agrees with {}", report.reference))?;
    }
    Ok(())
}

fn print_calls(report: &Report) -> Result<()> {
    for calls in report.calls.chunk_by(|a, b| a.cpu == b.cpu) {
        calls[0].cpu.iter().try_for_each(|cpu| say(format_args!("with code for {cpu}")))?;
        for call in calls {
            let is_shown = call.outputs.iter().all(|it| it.passed && !it.comparison.is_all_nan);
            say(format!("{} {}", if is_shown { "verified" } else { "compared" }, call.label)
                .trim_end())?;
            for OutputReport { name, passed, comparison: found } in &call.outputs {
                let verdict = if *passed { "" } else { ", too large" };
                say(match passed & found.is_all_nan {
                    true => format!("  {name}: all NaN"),
                    false => format!(
                        "  {name}: error {:.1e}{verdict}\n    {}",
                        found.error,
                        details(found)
                    ),
                })?;
            }
        }
    }
    Ok(())
}

/// Prints the worst figures of each output over all calls.
fn print_worst(report: &Report) -> Result<()> {
    let mut worst = BTreeMap::<&str, Comparison>::new();
    for OutputReport { name, comparison, .. } in report.calls.iter().flat_map(|call| &call.outputs)
    {
        let so_far = worst.remove(&**name).into_iter();
        worst.insert(name, so_far.fold(comparison.clone(), Comparison::worst));
    }
    say("the largest errors in any sample")?;
    worst.iter().try_for_each(|(name, found)| say(format_args!("  {name}: {}", details(found))))
}

/// Where a reduced model goes: its file, and a folder beside it for its call.
struct Reduction<'p> {
    path: &'p Path,
    folder: PathBuf,
    writers: [OutputFolders; 2],
}

impl<'p> Reduction<'p> {
    /// Fails if writing to `path` would lose a file that the command reads.
    fn new(path: &'p Path, model: &Model, inputs: &InputArgs) -> Result<Self> {
        inputs.spare(model, path)?;
        let folder = path.with_extension("data");
        if replace::resolved(&folder) == replace::resolved(path) || folder.is_file() {
            return Err(usage(format!(
                "the reduced model's inputs need the folder `{}`",
                folder.display()
            )));
        }
        let read: Vec<Input> = [model.read.clone(), inputs.files()].concat();
        let writer = |role| OutputFolders::new(std::slice::from_ref(&folder), read.clone(), role);
        Ok(Self { path, writers: [writer(Role::Input)?, writer(Role::Output)?], folder })
    }

    /// Writes the files, and gives a line that describes them.
    fn write(mut self, reduced: &Reduced, options: &Options) -> Result<String> {
        files::write(self.path, &reduced.model)?;
        let declared = ModelFile::from_bytes(&reduced.model, options)?.declared();
        let declared = declared.expect("it is an ONNX model");
        self.writers[0].write(&self.folder, &reduced.inputs, &declared.inputs)?;
        self.writers[1].write(&self.folder, &reduced.expected, &declared.outputs)?;
        let operators: Vec<&str> = reduced.nodes.iter().map(|(_, operator)| &**operator).collect();
        Ok(format!(
            "wrote {}, whose nodes are: {}; its inputs and expected outputs are in {}",
            self.path.display(),
            operators.join(", "),
            self.folder.display()
        ))
    }
}

//! Compares a model's compiled code with a reference, and says where they part.

use std::collections::BTreeMap;

use anyshape_runtime::unstable::ModelExt;

use super::engine::{Engine, Runner, decode, runner};
use super::network::Network;
use super::reduce::reduce;
use super::report::{Pair, Report, ScoreReport};
use super::samples::{Samples, plain, within};
use super::study::Study;
use super::{
    Agreement, Case, Cases, OnnxRuntime, Progress, Thresholds, Values, compare_values, source_for,
    usage,
};
use crate::model_file::Kind;
use crate::source::Source;
use crate::{AnyValue, Cpu, DType, Model, ModelFile, Options, Result};

/// What a model is compared with.
#[derive(Default)]
pub enum Reference {
    /// The same model in `f32` if the options lower the precision. Otherwise the expected outputs if
    /// every call has them, and else the interpreter.
    #[default]
    Automatic,
    /// The reference interpreter.
    Interpreter,
    /// Each call's [`Case::expected`].
    Expected,
    /// Another model or an artifact, in full precision.
    Model {
        /// What to call it in messages.
        name: String,
        /// The model.
        file: ModelFile,
    },
    /// The same model in ONNX Runtime, on the CPU.
    OnnxRuntime(OnnxRuntime),
}

/// What to compare a model with, and how closely it must agree.
#[derive(Default)]
pub struct Verification {
    /// What the model is compared with.
    pub reference: Reference,
    /// If none is set, the tolerance is one that suits the model's element types. Against `f32`,
    /// there is then none, and `tolerance` bounds the L2 error.
    pub thresholds: Thresholds,
    /// The outputs that hold scores of classes, whose [`Agreement`] is measured. An empty list stands
    /// for the first output of floats.
    pub logits: Option<Vec<String>>,
    /// Against `f32`, keeps enough layers in `f32` for the L2 error to be at most this.
    pub max_error: Option<f64>,
    /// Whether to reduce a model that differs.
    pub reduce: bool,
}

/// A model, and what runs it.
struct Side<'s> {
    engine: Engine<'s>,
    source: Source,
    options: Options,
}

impl Side<'_> {
    fn load(&self, exposed: &[String]) -> Result<Runner> {
        self.engine.load(&self.source, &self.options, exposed)
    }
}

/// A [`Reference`], ready to run.
struct Oracle<'o> {
    name: String,
    /// `None` for expected outputs.
    run: Option<Runner>,
    /// `None` if its inner values cannot be seen.
    side: Option<Side<'o>>,
}

/// The model's code for one CPU level.
struct Level {
    cpu: Option<&'static str>,
    options: Options,
    run: Runner,
}

impl Verification {
    /// Compares `file`, a model or an artifact, with the reference on each of `cases`. A model that
    /// differs gives a report that has not passed, and no error.
    pub fn run(
        &self,
        file: &ModelFile,
        options: &Options,
        cases: impl Cases,
        progress: Progress<'_>,
    ) -> Result<Report> {
        anyshape_compiler::cancellable(|| {
            // Programs can be compared only if they draw the same numbers, which are the interpreter's.
            let mut report = self.report(file, options.clone().seed(0), cases, progress)?;
            report.passed = report.failures.is_empty();
            Ok(report)
        })
    }

    fn report(
        &self,
        file: &ModelFile,
        mut options: Options,
        cases: impl Cases,
        progress: Progress<'_>,
    ) -> Result<Report> {
        let (mut report, source) = (Report::default(), source_for("", file, &options).ok());
        let is_lowered = options.settings.precision.is_asked() || self.max_error.is_some();
        let against_f32 = is_lowered && matches!(self.reference, Reference::Automatic);
        if self.max_error.is_some() && !against_f32 {
            return Err(usage("the layers to keep in f32 are found only against the model in f32"));
        }
        let given = options.clone();
        if source.is_none() && matches!(self.reference, Reference::Model { .. }) {
            // An artifact has these compiled in, and the model that it is compared with needs them.
            options.import = Default::default();
        }

        progress("loading the model");
        let model = file.load(&if source.is_some() { plain(&options) } else { options.clone() })?;
        let cases = cases(&model)?;
        if cases.is_empty() {
            return Err(usage("there are no calls to compare"));
        }
        let oracle = self.oracle(file, &given, &cases, against_f32, progress)?;
        let can_reduce = matches!(source, Some(Source::Onnx(_)))
            && oracle.side.as_ref().is_some_and(|side| !matches!(side.engine, Engine::Compiled));
        if self.reduce && !can_reduce {
            return Err(usage(
                "only an ONNX model can be reduced, against onnxruntime or the interpreter",
            ));
        }
        let mut thresholds = self.thresholds;
        if against_f32 {
            let source = source_for("lowering the precision", file, &options)?;
            let samples = Samples::new((source, &model), &options, cases.iter().cloned())?;
            let mut on_host = options.clone();
            on_host.cpus.retain(|cpu| cpu.runs_here());
            let accuracy = Study::new(&samples, &on_host, progress)?.accuracy(self.max_error)?;
            accuracy.adopt(&mut options.settings.precision);
            report.accuracy = Some(accuracy);
            thresholds.max_l2_error = thresholds.max_l2_error.or(thresholds.tolerance.take());
        } else if thresholds == Thresholds::default() {
            thresholds.tolerance = Some(usual_tolerance(source.as_ref(), &model, &options));
        }

        let composites = &model.internals().interface.composite_inputs;
        let inputs = cases.iter().map(|case| decode(composites, case.inputs.clone()));
        let inputs: Vec<Values> = inputs.collect::<Result<_>>()?;
        let levels = levels(file, model, &options, &mut report)?;
        let mut first_failure = None;
        for (number, (case, inputs)) in cases.iter().zip(&inputs).enumerate() {
            progress(&format!("call {} of {}: running {}", number + 1, cases.len(), oracle.name));
            let expected = match (&oracle.run, &case.expected) {
                (Some(run), _) => run(inputs).map_err(|error| within(&case.label, error))?,
                (None, Some(expected)) => expected.clone(),
                (None, None) => return Err(within(&case.label, usage("no outputs are expected"))),
            };
            for level in &levels {
                let ours = (level.run)(inputs).map_err(|error| within(&case.label, error))?;
                let pairs = paired(ours, &expected, &oracle, &mut report.notes);
                let pairs = pairs.map_err(|error| within(&case.label, error))?;
                self.add_agreement(&mut report, level.cpu, &pairs)?;
                if !report.add_call((case, level.cpu), &pairs, &thresholds, &oracle.name) {
                    first_failure.get_or_insert((inputs, level));
                }
            }
        }
        report.calls.sort_by_key(|call| levels.iter().position(|level| level.cpu == call.cpu));
        for ScoreReport { name, agreement, .. } in &report.agreement {
            let all = thresholds.disagreements(agreement).into_iter();
            report.failures.extend(all.map(|why| format!("`{name}`: {why}")));
        }

        if let Some(((inputs, level), (source, theirs))) =
            first_failure.zip(source.zip(oracle.side))
        {
            let options = level.options.clone().without_state();
            let ours = Side { engine: Engine::Compiled, source, options };
            // In a lower precision the first layer differs, which says nothing.
            if !is_lowered {
                report.locate([&ours, &theirs], inputs, &thresholds, progress)?;
            }
            if let (true, Source::Onnx(model)) = (self.reduce, &ours.source) {
                let suspect = report.first_difference.as_ref().map(|found| &found.value);
                let judge = (theirs.engine, &ours.options, thresholds);
                match reduce((model, inputs), suspect, judge, progress) {
                    Ok(reduced) => report.reduced = Some(reduced),
                    Err(error) => report.notes.push(format!("the model is not reduced: {error}")),
                }
            }
        }
        Ok(Report { reference: oracle.name, ..report })
    }

    fn oracle(
        &self,
        file: &ModelFile,
        options: &Options,
        cases: &[Case],
        against_f32: bool,
        progress: Progress<'_>,
    ) -> Result<Oracle<'_>> {
        let stored = || Oracle { name: "the expected outputs".into(), run: None, side: None };
        let mut options = plain(options);
        let (name, engine, file) = match &self.reference {
            Reference::Expected => return Ok(stored()),
            Reference::Automatic if against_f32 => ("f32".into(), Engine::Compiled, file),
            Reference::Automatic if cases.iter().all(|case| case.expected.is_some()) => {
                return Ok(stored());
            }
            Reference::Automatic if file.source().is_none() => {
                return Err(usage(
                    "an artifact is compared with expected outputs or with another model: \
                     give --expected or --against FILE",
                ));
            }
            Reference::Automatic | Reference::Interpreter => {
                ("the interpreter".into(), Engine::Interpreter, file)
            }
            Reference::OnnxRuntime(runtime) => {
                (format!("ONNX Runtime {}", runtime.version()), Engine::OnnxRuntime(runtime), file)
            }
            Reference::Model { name, file } => {
                (options.settings, options.target) = Default::default();
                options.cpus.clear();
                (format!("`{name}`"), Engine::Compiled, file)
            }
        };
        progress(&format!("loading {name}"));
        if file.source().is_none() && matches!(self.reference, Reference::Model { .. }) {
            options.import = Default::default();
            return Ok(Oracle { name, run: Some(runner(file.load(&options)?)), side: None });
        }
        let side = Side { engine, source: source_for(&name, file, &options)?, options };
        Ok(Oracle { name, run: Some(side.load(&[])?), side: Some(side) })
    }

    /// Adds one call's rows to the agreement of each output of scores.
    fn add_agreement(
        &self,
        report: &mut Report,
        cpu: Option<&'static str>,
        pairs: &[Pair],
    ) -> Result<()> {
        let Some(mut names) = self.logits.clone().or(self.thresholds.judge_scores().then(Vec::new))
        else {
            return Ok(());
        };
        let scores = || {
            pairs.iter().filter_map(|pair| match pair {
                (name, AnyValue::Tensor(ours), AnyValue::Tensor(theirs)) => {
                    let has_classes = theirs.shape().last().is_some_and(|&classes| classes > 1);
                    (theirs.dtype().is_float() && has_classes).then_some((name, ours, theirs))
                }
                _ => None,
            })
        };
        let wanted = "floats, with a score for each of two or more classes along the last axis";
        if names.is_empty() {
            let first = scores().next().ok_or_else(|| usage(format!("no output has {wanted}")))?;
            names.push(first.0.clone());
        }
        for name in names {
            let Some((_, ours, theirs)) = scores().find(|(own, ..)| **own == name) else {
                return Err(usage(format!("`{name}` is not a compared output that has {wanted}")));
            };
            let known = report.agreement.iter().position(|it| it.name == name && it.cpu == cpu);
            let position = known.unwrap_or_else(|| {
                report.agreement.push(ScoreReport { name, cpu, agreement: Agreement::default() });
                report.agreement.len() - 1
            });
            // Another shape fails the call itself.
            if ours.shape() == theirs.shape() {
                report.agreement[position].agreement.add(ours, theirs);
            }
        }
        Ok(())
    }
}

/// Pairs outputs by name, or by position if both have as many and no name in common.
fn paired(
    ours: Values,
    expected: &Values,
    oracle: &Oracle<'_>,
    notes: &mut Vec<String>,
) -> Result<Vec<Pair>> {
    let has = |all: &Values, name: &String| all.iter().any(|(own, _)| own == name);
    let shares_names = ours.iter().any(|(name, _)| has(expected, name));
    if !shares_names && ours.len() == expected.len() {
        let pairs = ours.into_iter().zip(expected);
        return Ok(pairs.map(|((name, ours), (_, theirs))| (name, ours, theirs.clone())).collect());
    }
    let unknown = expected.iter().filter(|(name, _)| !has(&ours, name));
    if let Some((name, _)) = unknown.clone().next().filter(|_| oracle.run.is_none()) {
        return Err(usage(format!("`{name}` is expected, but the model has no such output")));
    } else if !shares_names {
        return Err(usage(format!("the model has no output in common with {}", oracle.name)));
    }
    for (name, _) in ours.iter().filter(|(name, _)| !has(expected, name)).chain(unknown) {
        let note = format!("`{name}` is not compared, since only one side has it");
        notes.extend((!notes.contains(&note)).then_some(note));
    }
    let pair = |(name, ours): (String, AnyValue)| {
        let (_, theirs) = expected.iter().find(|(own, _)| *own == name)?;
        Some((name, ours, theirs.clone()))
    };
    Ok(ours.into_iter().filter_map(pair).collect())
}

/// The tolerance that suits the narrowest floats in the model. Of an artifact, only the inputs and
/// outputs are known.
fn usual_tolerance(source: Option<&Source>, model: &Model, options: &Options) -> f64 {
    let graph = source.and_then(|source| source.import(&options.import).ok());
    let inner = graph.iter().flat_map(|(graph, _)| graph.ids().map(|id| graph.dtype(id)));
    let outer = model.inputs().iter().chain(model.outputs()).filter_map(|port| port.dtype());
    let tolerance = |dtype| match dtype {
        DType::BF16 => 5e-2,
        DType::F16 => 1e-2,
        _ => 0.0,
    };
    inner.chain(outer).map(tolerance).fold(1e-4, f64::max)
}

/// The code for each CPU level that the options ask for, or else that an artifact has, as far as this
/// machine runs it. `model` is `file`, loaded in full precision and without state.
fn levels(
    file: &ModelFile,
    model: Model,
    options: &Options,
    report: &mut Report,
) -> Result<Vec<Level>> {
    let cpus: Vec<Cpu> = match &file.0 {
        Kind::Artifact(artifact) if options.cpus.is_empty() && !options.is_for_gpu() => {
            artifact.image.targets.iter().filter_map(|code| Cpu::from_name(&code.target)).collect()
        }
        _ => options.cpus.iter().copied().collect(),
    };
    let (here, elsewhere): (Vec<Cpu>, Vec<Cpu>) = cpus.iter().partition(|cpu| cpu.runs_here());
    if !elsewhere.is_empty() {
        let names = elsewhere.iter().map(|cpu| cpu.name()).collect::<Vec<_>>().join(", ");
        let list = if options.cpus.is_empty() { &mut report.notes } else { &mut report.failures };
        list.push(format!("this machine cannot run code for {names}, so that is not checked"));
    }
    if cpus.len() <= 1 && elsewhere.is_empty() {
        let is_loaded =
            file.source().is_none() || plain(options).of_program() == options.of_program();
        let run = runner(if is_loaded { model } else { file.load(&options.untiered())? });
        return Ok(vec![Level { cpu: None, options: options.clone(), run }]);
    }
    let level = |cpu: Cpu| {
        let options = Options { cpus: [cpu].into(), ..options.clone() };
        Ok(Level { cpu: Some(cpu.name()), run: runner(file.load(&options.untiered())?), options })
    };
    here.into_iter().map(level).collect()
}

impl Report {
    /// Finds the first node at which the two sides differ on `inputs`, or notes why it cannot.
    fn locate(
        &mut self,
        [ours, theirs]: [&Side<'_>; 2],
        inputs: &Values,
        thresholds: &Thresholds,
        progress: Progress<'_>,
    ) -> Result<()> {
        let differences = |values: &[String]| {
            let expected = BTreeMap::from_iter(theirs.load(values)?(inputs)?);
            let compared = ours.load(values)?(inputs)?.into_iter().filter_map(|(name, value)| {
                expected.get(&name).map(|expected| (name, compare_values(&value, expected)))
            });
            Ok(compared.filter(|(_, found)| !thresholds.violations(found).is_empty()).collect())
        };
        let search = || {
            let mut network = Network::of(&ours.source)?;
            let types = network.types((&ours.source, &ours.options), Some(inputs))?;
            network.retain_values(|name| types.get(name).is_some_and(|ty| ty.dtype.bits() >= 8));
            if let Engine::Compiled = theirs.engine {
                // The nodes of two graphs have no names to be paired by.
                if [ours, theirs].iter().any(|side| !matches!(side.source, Source::Onnx(_))) {
                    return Err(usage("that needs two ONNX models"));
                }
                let other = (&theirs.source, &theirs.options);
                let other = Network::of(&theirs.source)?.types(other, Some(inputs))?;
                network.retain_values(|name| other.contains_key(name));
            }
            network.first_to_differ(&differences, progress)
        };
        match search() {
            Ok(Some(found)) => self.first_difference = Some(found),
            Ok(None) => {
                self.notes.push("no node differs when it is inspected, without state".into())
            }
            Err(error) if error.kind() == crate::ErrorKind::Cancelled => return Err(error),
            Err(error) => {
                self.notes.push(format!("the first node that differs is not known: {error}"))
            }
        }
        Ok(())
    }
}

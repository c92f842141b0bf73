//! `anyshape verify`: compares a compiled model with the reference interpreter.

use std::cell::RefCell;

use anyshape_graph::{Graph, NodeId, Op};
use anyshape_runtime::unstable::{CallNumbers, NativeContext, OperatorsExt};
use clap::Args;

use super::args::{ModelArgs, share};
use super::inputs::InputArgs;
use super::{accuracy, say, usage};
use crate::cli::samples::{Compiled, Sample, Samples, is_all_nan};
use crate::{Cpu, DType, Error, ErrorKind, Options, Result, Tensor};

#[derive(Args)]
pub struct Verify {
    /// The error allowed in a float, as a share of the largest magnitude in its tensor
    /// [default: 1e-4, and 1e-2 for f16 and 5e-2 for bf16]. With a lower precision, the error allowed
    /// against f32 [default: any]
    #[arg(long, value_name = "E", value_parser = share)]
    tolerance: Option<f64>,
    /// With a lower precision, find the layers to keep in f32 for the error to be at most this
    #[arg(long, value_name = "E", value_parser = share, help_heading = "Precision")]
    max_error: Option<f64>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
}

/// How far a tensor is from the interpreter's.
struct Difference {
    /// The largest error, as a share of the largest finite magnitude. Infinite if no tolerance
    /// should accept it.
    error: f64,
    passes: bool,
    /// Whether the interpreter gave no number to compare with.
    is_all_nan: bool,
    /// Where the error is largest.
    detail: String,
}

fn compare(ours: &Tensor, expected: &Tensor, tolerance: f64) -> Difference {
    let is_all_nan = is_all_nan(expected);
    if ours.shape() != expected.shape() {
        let detail = format!("the shape is {:?}, not {:?}", ours.shape(), expected.shape());
        return Difference { error: f64::INFINITY, passes: false, is_all_nan, detail };
    }
    let finite = expected.scalars().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
    let scale = finite.fold(f64::MIN_POSITIVE, f64::max);
    let errors =
        ours.scalars().zip(expected.scalars()).map(|(a, b)| match (a.to_f64(), b.to_f64()) {
            (x, y) if a == b || x.is_nan() && y.is_nan() => 0.0,
            (x, y) if a.dtype().is_float() && x.is_finite() && y.is_finite() => {
                (x - y).abs() / scale
            }
            _ => f64::INFINITY,
        });
    match errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((at, error)) => Difference {
            error,
            passes: error <= tolerance,
            is_all_nan,
            detail: format!("element {at} is {}, not {}", ours.get(at), expected.get(at)),
        },
        None => Difference { error: 0.0, passes: true, is_all_nan, detail: String::new() },
    }
}

/// One call of one graph.
struct Trial<'a> {
    graph: &'a Graph,
    inputs: &'a [Tensor],
    options: &'a Options,
    tolerance: Option<f64>,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let (samples, options) = self.model.samples(|model| self.inputs.samples(model))?;
        let (here, elsewhere): (Vec<Cpu>, Vec<Cpu>) =
            options.all_cpus()?.iter().partition(|cpu| cpu.runs_here());
        for &cpu in &here {
            if options.cpus.len() > 1 {
                say(format_args!("with code for {cpu}"))?;
            }
            let mut options = options.clone();
            options.cpus.retain(|own| *own == cpu);
            if options.settings.precision.is_asked() || self.max_error.is_some() {
                self.against_f32(&samples, &options)?;
            } else {
                self.against_interpreter(&samples, &options)?;
            }
        }
        if !elsewhere.is_empty() {
            let names = elsewhere.iter().map(|cpu| cpu.name()).collect::<Vec<_>>().join(", ");
            return Err(usage(format!(
                "this machine cannot run code for {names}, so that is not checked"
            )));
        }
        Ok(())
    }

    fn against_f32(&self, samples: &Samples, options: &Options) -> Result<()> {
        let (_, error) = accuracy::report(samples, options, self.max_error, say)?;
        match self.tolerance.filter(|tolerance| error > *tolerance) {
            Some(most) => Err(usage(format!("the error is {error:.1e}, and {most:e} is allowed"))),
            None => Ok(()),
        }
    }

    fn against_interpreter(&self, samples: &Samples, options: &Options) -> Result<()> {
        let calls =
            samples.groups.iter().flat_map(|(graph, all)| all.iter().map(move |it| (graph, it)));
        for (graph, Sample { label, inputs }) in calls {
            let trial = Trial { graph, inputs, options, tolerance: self.tolerance };
            let differences = trial.differences(graph)?;
            let passes = differences.iter().all(|difference| difference.passes);
            let blank = differences.iter().position(|difference| difference.is_all_nan);
            let verdict = if passes && blank.is_none() { "verified" } else { "compared" };
            say(format!("{verdict} {label}").trim_end())?;
            for ((name, _), Difference { error, passes, is_all_nan, .. }) in
                graph.outputs().iter().zip(&differences)
            {
                say(match (passes, is_all_nan) {
                    (true, true) => format!("  {name}: all NaN"),
                    (true, false) => format!("  {name}: error {error:.1e}"),
                    (false, _) => format!("  {name}: error {error:.1e}, too large"),
                })?;
            }
            if !passes {
                return Err(Error::new(ErrorKind::Bug, trial.cause()?));
            } else if let Some(output) = blank {
                let problem = format!(
                    "`{}` is all NaN in the interpreter too, which shows nothing; give inputs that \
                     the model is meant for",
                    graph.outputs()[output].0
                );
                return Err(Error::new(ErrorKind::Inputs, problem));
            }
        }
        Ok(())
    }
}

impl Trial<'_> {
    /// The difference from the interpreter for each output of `graph`.
    fn differences(&self, graph: &Graph) -> Result<Vec<Difference>> {
        let ours = Compiled::new(graph, self.options)?.run(self.inputs)?;
        let (numbering, natives) =
            (RefCell::new(CallNumbers::default()), &self.options.operators.natives);
        let expected = graph.interpret_with(self.inputs, &|native, call| {
            let call_number = numbering.borrow_mut().next_run(call.node, native);
            natives.run(
                native,
                call,
                NativeContext { threads: 1, call_number, memory: &Default::default() },
            )
        })?;
        let halves = self.graph.ids().map(|id| match self.graph.dtype(id) {
            DType::BF16 => 5e-2,
            DType::F16 => 1e-2,
            _ => 1e-4,
        });
        let tolerance = self.tolerance.unwrap_or(halves.fold(0.0, f64::max));
        Ok(ours
            .iter()
            .zip(&expected)
            .map(|(ours, expected)| compare(ours, expected, tolerance))
            .collect())
    }

    /// Says where a program that differs from the interpreter goes wrong.
    fn cause(&self) -> Result<String> {
        let options = &self.options.clone().without_state();
        let unbound = Trial { options, ..*self };
        if unbound.differences(self.graph)?.iter().all(|difference| difference.passes) {
            return Ok("the compiled code differs from the interpreter only with --bind".into());
        }
        unbound.first_to_differ()
    }

    /// Bisects for the first node after which a value that is still needed differs. Only such
    /// values are made outputs, so the nodes before them are fused as they are in the whole.
    fn first_to_differ(&self) -> Result<String> {
        let graph = self.graph;
        let mut last_use: Vec<usize> = vec![0; graph.len()];
        graph
            .ids()
            .for_each(|id| graph[id].args.iter().for_each(|arg| last_use[arg.get()] = id.get()));
        graph.outputs().iter().for_each(|(_, id)| last_use[id.get()] = usize::MAX);
        let failure_after = |node: usize| -> Result<Option<Difference>> {
            let computed = |id: &NodeId| {
                !graph[*id].args.is_empty() && !matches!(graph[*id].op, Op::Control(_))
            };
            let live = graph.ids().take(node + 1).filter(|id| last_use[id.get()] > node);
            let differences = self.differences(&graph.with_outputs(live.filter(computed)))?;
            Ok(differences.into_iter().find(|difference| !difference.passes))
        };
        let (mut low, mut high) = (0, graph.len() - 1);
        while low < high {
            let middle = low.midpoint(high);
            if failure_after(middle)?.is_some() { high = middle } else { low = middle + 1 }
        }
        let (node, detail) =
            (&graph[NodeId::new(low)], failure_after(low)?.map(|found| found.detail));
        let name = if node.origin.is_empty() { format!("%{low}") } else { node.origin.to_string() };
        let detail = detail.map(|detail| format!("\n  {detail}")).unwrap_or_default();
        Ok(format!(
            "the compiled code first differs from the interpreter at node `{name}` ({}){detail}",
            node.op.name()
        ))
    }
}

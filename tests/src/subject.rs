//! The subjects of differential testing: each way of running a model that is compared with the
//! interpreter.

use std::fmt;
use std::str::FromStr;

use anyshape::{Backend, Cpu, Options, Tensor};
use anyshape_graph::Graph;

use crate::checked::Checked;
use crate::reference::{Reference, Rounding};

type Run<'r> = &'r dyn Fn(&[Tensor]) -> Result<Vec<Tensor>, String>;

/// A way of running a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// Machine code for a level that this machine has.
    Code(Backend, Cpu),
    /// The loop nests of any CPU level, in the loop interpreter.
    Loops(Cpu),
    /// A GPU's nests, in the simulator.
    Simulator,
}

impl Subject {
    /// Both back ends at each level that runs here, the nests of the others, and the simulator.
    pub fn all() -> Vec<Self> {
        let at_level = |&cpu: &Cpu| match cpu.runs_here() {
            true => vec![Self::Code(Backend::Llvm, cpu), Self::Code(Backend::Cranelift, cpu)],
            false => vec![Self::Loops(cpu)],
        };
        Cpu::ALL.iter().flat_map(at_level).chain([Self::Simulator]).collect()
    }

    /// The graph that this subject is compared with, if that is not `graph`: a GPU rounds f16 and
    /// bf16 in more places.
    pub fn own_meaning(self, graph: &Graph) -> Option<Graph> {
        (self == Self::Simulator).then(|| anyshape_passes::round_residuals(graph).unwrap())
    }

    /// Compiles `file`, which holds `graph`, and checks it on the call of each reference.
    /// An error has the position of the call.
    pub fn check(
        self,
        file: &[u8],
        graph: &Graph,
        references: &mut [Reference<'_>],
    ) -> Result<(), (usize, String)> {
        let mut compare = |run: Run<'_>| {
            references.iter_mut().enumerate().try_for_each(|(call, reference)| {
                let problem =
                    run(reference.inputs).map_or_else(Some, |it| reference.difference(&it));
                problem.map_or(Ok(()), |problem| Err((call, problem)))
            })
        };
        let options = match self {
            Self::Code(backend, cpu) => Options::new().backend(backend).target_cpu(cpu),
            Self::Simulator => crate::simulator(),
            Self::Loops(cpu) => {
                let checked = Checked::new(graph, cpu);
                return compare(&|inputs| Ok(checked.run(inputs)));
            }
        };
        let load = |options: Options| {
            options.cache(false).load_bytes(file).map_err(|error| (0, error.to_string()))
        };
        // LLVM's code takes over from Cranelift's while a model runs, so they must give the same bits.
        let successor = match self {
            Self::Code(Backend::Cranelift, cpu) => Some(match crate::cross_compile(file, cpu) {
                Some(model) => model.map_err(|error| (0, error))?,
                None => load(options.clone().backend(Backend::Llvm))?,
            }),
            _ => None,
        };
        let model = load(options)?;
        compare(&|inputs| {
            let run = |model| crate::call(model, inputs).map_err(|error| error.to_string());
            let (ours, later) = (run(&model)?, successor.as_ref().map(run).transpose()?);
            match later.iter().flatten().zip(&ours).position(|(a, b)| !have_same_bits(a, b)) {
                Some(output) => Err(format!("output {output} has other bits with LLVM")),
                None => Ok(ours),
            }
        })
    }

    /// As [`Subject::check`], for the text form of `graph` and one call.
    pub fn check_graph(self, graph: &Graph, inputs: &[Tensor]) -> Result<(), String> {
        let own = self.own_meaning(graph);
        let reference = Reference::new(own.as_ref().unwrap_or(graph), inputs, Rounding::Ours)?;
        let text = graph.text().to_string();
        self.check(text.as_bytes(), graph, &mut [reference]).map_err(|(_, problem)| problem)
    }
}

/// Whether two tensors are equal bit for bit, apart from the sign and payload of a NaN.
fn have_same_bits(a: &Tensor, b: &Tensor) -> bool {
    let is_nan = |value: anyshape_core::Scalar| value.to_f64().is_nan();
    a == b
        || a.shape() == b.shape()
            && a.scalars().zip(b.scalars()).all(|(a, b)| a == b || is_nan(a) && is_nan(b))
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(Backend::Cranelift, cpu) => write!(f, "cranelift-{cpu}"),
            Self::Code(_, cpu) => write!(f, "llvm-{cpu}"),
            Self::Loops(cpu) => write!(f, "loops-{cpu}"),
            Self::Simulator => f.write_str("cuda-sim"),
        }
    }
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (all, names) =
            (Self::all(), Self::all().iter().map(Self::to_string).collect::<Vec<_>>());
        let found = names.iter().position(|known| known == name);
        found.map(|at| all[at]).ok_or(format!("this machine has {}", names.join(", ")))
    }
}

//! Runs a graph's loop nests in the loop IR's interpreter, which refuses any access out of bounds.
//!
//! Buffers have exactly their stated sizes, and outputs and scratch start as NaN. So this finds
//! stray and missing accesses that compiled code would survive, on any machine and for every CPU.
//!
//! It can run the compiled nests instead, a few tasks at a time, to see that each writes only its own.

use std::collections::HashMap;

use anyshape_codegen::Backend;
use anyshape_core::dim::Env;
use anyshape_core::{DType, Dim, Tensor};
use anyshape_graph::Store;
use anyshape_graph::{Fused, Graph, Group, NodeId, Op, Stage};
use anyshape_loops::Nest;
use anyshape_passes::Device;
use anyshape_program::run::{self, sizes};
use anyshape_program::{KernelFn, Kind, Variant};
use anyshape_runtime::unstable::Code;
use anyshape_schedules::{Target, schedule};
use anyshape_targets::Cpu;

/// The byte that memory holds until it is written. It reads as NaN in every float type.
const CANARY: u8 = 0xff;

/// Runs `graph` in the loop interpreter with the schedules for `cpu`, and returns its outputs.
pub fn run(graph: &Graph, cpu: Cpu, inputs: &[Tensor]) -> Vec<Tensor> {
    Checked::new(graph, cpu).run(inputs)
}

/// A graph that is scheduled for a CPU.
pub struct Checked {
    main: Scheduled,
    weights: Vec<Tensor>,
}

impl Checked {
    /// Schedules `graph` for `cpu`, and runs its set-up.
    pub fn new(graph: &Graph, cpu: Cpu) -> Self {
        Self::with(graph, cpu, None)
    }

    /// As [`Checked::new`], but runs machine code. This machine must run `cpu`.
    pub fn compiled(graph: &Graph, cpu: Cpu, backend: Backend) -> Self {
        assert!(cpu.runs_here());
        Self::with(graph, cpu, Some(backend))
    }

    fn with(graph: &Graph, cpu: Cpu, backend: Option<Backend>) -> Self {
        let (graph, setup) = crate::optimized(graph);
        let [main, packing] = [graph, setup.graph]
            .map(|graph| Scheduled::new(anyshape_passes::fuse(graph, Device::Cpu), cpu, backend));
        Self { main, weights: packing.run(&[], &setup.constants, &[]) }
    }

    /// Runs one call. Panics if a nest accesses memory out of bounds or fails.
    pub fn run(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        self.main.run(&[], inputs, &self.weights)
    }

    /// The number of values in the largest nest.
    pub fn largest_nest(&self) -> usize {
        self.main.kernels.values().flatten().map(|(nest, _)| nest.values.len()).max().unwrap_or(0)
    }
}

struct Scheduled {
    fused: Fused,
    cpu: Cpu,
    backend: Option<Backend>,
    kernels: HashMap<Store, Vec<(Nest, Variant)>>,
    bodies: HashMap<NodeId, Vec<Scheduled>>,
}

impl Scheduled {
    fn new(fused: Fused, cpu: Cpu, backend: Option<Backend>) -> Self {
        let (mut kernels, mut bodies) = (HashMap::new(), HashMap::new());
        for stage in &fused.stages {
            match stage {
                Stage::Stored(_) => {}
                Stage::Kernel(group) => {
                    let target = match backend {
                        Some(it @ Backend::Cranelift) => Target::new(cpu, it.lanes(cpu)),
                        _ => Target::whole(cpu),
                    };
                    kernels.insert(group.stores[0].clone(), schedule(&fused.graph, group, target));
                }
                Stage::Control(id, own) => {
                    bodies.insert(
                        *id,
                        own.iter().map(|it| Self::new(it.clone(), cpu, backend)).collect(),
                    );
                }
            }
        }
        Self { fused, cpu, backend, kernels, bodies }
    }

    fn run(&self, outer: &[i64], inputs: &[Tensor], weights: &[Tensor]) -> Vec<Tensor> {
        let graph = &self.fused.graph;
        let mut syms = outer[..graph.inherited()].to_vec();
        let mut values = HashMap::<NodeId, Vec<Tensor>>::new();
        graph.signature().accept(&mut syms, inputs).unwrap();
        for stage in &self.fused.stages {
            let (id, args) = match stage {
                Stage::Kernel(group) => (group.root(), &group.inputs),
                Stage::Stored(id) | Stage::Control(id, _) => (*id, &graph[*id].args),
            };
            if matches!((stage, &graph[id].op), (Stage::Stored(_), Op::Concat(_))) {
                continue;
            }
            let args: Vec<Tensor> = args.iter().flat_map(|arg| &values[arg]).cloned().collect();
            let results = match (stage, &graph[id].op) {
                (Stage::Kernel(group), _) => {
                    let begun = Vec::from_iter(group.outputs().iter().map(|id| values.remove(id)));
                    let written =
                        self.launch(group, &args, &begun, &syms).into_iter().map(|it| vec![it]);
                    values.extend(group.outputs().into_iter().zip(written));
                    continue;
                }
                (_, Op::Input(position)) => vec![inputs[*position].clone()],
                (_, Op::Weight(position, _)) => vec![weights[*position].clone()],
                (_, Op::Result(position)) => vec![args[*position].clone()],
                (_, Op::Define(_, size)) => {
                    syms.push(size.eval(Env::new(&syms)).unwrap());
                    args
                }
                (_, Op::Bind(_)) => {
                    syms.push(args[0].get(0).to_int() as i64);
                    args
                }
                (_, Op::Control(control)) => {
                    let body =
                        |n: usize, args: &[Tensor]| self.bodies[&id][n].run(&syms, args, weights);
                    let (first, second) = args.split_at(control.bodies[0].inputs().len());
                    let results = match &control.kind {
                        Kind::If(cond) if cond.eval(Env::new(&syms)).unwrap() => body(0, first),
                        Kind::If(_) => body(1, second),
                        &Kind::Loop { carried } => {
                            let body = |args: &[Tensor]| Ok(body(0, args));
                            run::repeat("", carried, &control.results, &syms, &args, body).unwrap()
                        }
                        Kind::Native(_) => unreachable!("it has no body"),
                    };
                    run::accept_results("", &mut syms, &control.results, &results).unwrap();
                    results
                }
                _ => vec![args[0].reshaped(&sizes(&graph.shape(id), &syms).unwrap()).unwrap()],
            };
            values.insert(id, results);
        }
        graph.outputs().iter().map(|(_, id)| values[id][0].clone()).collect()
    }

    /// Gives the outputs of `group`. Those in `begun` hold what earlier kernels wrote.
    fn launch(
        &self,
        group: &Group,
        inputs: &[Tensor],
        begun: &[Option<Vec<Tensor>>],
        syms: &[i64],
    ) -> Vec<Tensor> {
        let (graph, root, env) = (&self.fused.graph, group.root(), Env { syms, indices: &[3] });
        let value = |dim: &Dim| dim.eval(env).unwrap_or(0);
        let unwritten =
            |dtype: DType, count: &Dim| vec![CANARY; dtype.size() * value(count) as usize];
        let types = Vec::from_iter(group.outputs().into_iter().map(|id| graph.ty(id)));
        let mut buffers: Vec<Vec<u8>> = inputs.iter().map(|x| x.as_bytes().to_vec()).collect();
        buffers.extend(types.iter().zip(begun).map(|(ty, begun)| match begun {
            Some(tensor) => tensor[0].as_bytes().to_vec(),
            None => unwritten(ty.dtype, &ty.count()),
        }));
        let outputs = inputs.len()..buffers.len();
        if group.is_idle(graph).eval(env) != Some(true) {
            let applies = |(_, variant): &&(Nest, Variant)| variant.when.eval(env) == Some(true);
            let (nest, variant) = self.kernels[&group.stores[0]].iter().find(applies).unwrap();
            let (tasks, dims) = (value(&variant.tasks), variant.dims.iter().map(value));
            let dims: Vec<i64> = dims.collect();
            if let Some(backend) = self.backend {
                buffers.extend(variant.scratch.iter().map(|(dtype, n)| unwritten(*dtype, n)));
                let objects =
                    anyshape_codegen::compile(backend, self.cpu, std::slice::from_ref(nest));
                let code = Code::load(&objects.unwrap(), 1).unwrap();
                let written =
                    |output| between_canaries(code.kernel(0), &buffers, output, &dims, tasks);
                let written: Result<Vec<_>, _> = outputs.clone().map(written).collect();
                buffers.splice(
                    outputs.clone(),
                    written.unwrap_or_else(|stray| panic!("{stray} in\n{}", self.fused)),
                );
            }
            // Two calls, the later tasks first, show that none relies on another's scratch.
            for tasks in [tasks / 2..tasks, 0..tasks / 2]
                .into_iter()
                .filter(|it| !it.is_empty() && self.backend.is_none())
            {
                buffers.truncate(outputs.end);
                buffers.extend(variant.scratch.iter().map(|(dtype, n)| unwritten(*dtype, n)));
                let mut slices: Vec<&mut [u8]> =
                    buffers.iter_mut().map(Vec::as_mut_slice).collect();
                let outcome = nest.interpret(self.cpu, &mut slices, &dims, tasks);
                let (number, fused) = (root.get(), &self.fused);
                assert_eq!(outcome, Ok(None), "at {syms:?}, in the kernel of %{number}:\n{fused}");
            }
        }
        let results = types.iter().zip(&buffers[outputs]);
        results
            .map(|(ty, bytes)| {
                Tensor::from_bytes(ty.dtype, &sizes(&ty.shape, syms).unwrap(), bytes).unwrap()
            })
            .collect()
    }
}

/// Runs each share of the tasks on an output that holds only canaries, and gives what they wrote.
/// It is an error if two write the same byte, or if any writes beside a buffer.
fn between_canaries(
    kernel: KernelFn,
    buffers: &[Vec<u8>],
    output: usize,
    dims: &[i64],
    tasks: i64,
) -> Result<Vec<u8>, String> {
    const FENCE: [u8; 128] = [CANARY; 128];
    let (mut merged, shares) = (buffers[output].clone(), tasks.min(8));
    for share in 0..shares {
        let mut fenced: Vec<_> =
            buffers.iter().map(|it| [&FENCE, &it[..], &FENCE].concat()).collect();
        fenced[output].fill(CANARY);
        let table: Vec<_> = fenced.iter_mut().map(|it| it[FENCE.len()..].as_mut_ptr()).collect();
        let [first, end] = [share, share + 1].map(|share| tasks * share / shares);
        // SAFETY: the buffers have the sizes that the variant states, and the CPU runs the code.
        let status = unsafe { kernel(table.as_ptr(), dims.as_ptr(), first, end, &mut 0) };
        assert_eq!(status, 0);
        if let Some(buffer) =
            fenced.iter().position(|it| !it.starts_with(&FENCE) || !it.ends_with(&FENCE))
        {
            return Err(format!("tasks {first}..{end} write beside buffer {buffer}"));
        }
        let written = merged.iter_mut().zip(&fenced[output][FENCE.len()..]).enumerate();
        for (at, (byte, &new)) in written.filter(|(_, (_, new))| **new != CANARY) {
            if std::mem::replace(byte, new) != CANARY {
                return Err(format!("tasks {first}..{end} write byte {at}, as earlier ones do"));
            }
        }
    }
    Ok(merged)
}

//! Runs a graph's loop nests in the loop IR's interpreter, which refuses any access out of bounds.
//!
//! Buffers have exactly their stated sizes, and outputs and scratch start as NaN. So this finds
//! stray and missing accesses that compiled code would survive, on any machine and for every CPU.

use std::collections::HashMap;

use anyshape_ir::dim::Env;
use anyshape_ir::graph::{Graph, NodeId, Op, Stage};
use anyshape_ir::run::sizes;
use anyshape_ir::{Cpu, Dim, Tensor};
use anyshape_schedules::{Target, schedule};

/// The outputs of `graph`, which binds no symbols but those of its inputs.
pub fn run(graph: &Graph, cpu: Cpu, inputs: &[Tensor]) -> Vec<Tensor> {
    let (graph, setup) = crate::optimized(graph);
    let weights = run_stages(setup.graph, cpu, &setup.constants, &[]);
    run_stages(graph, cpu, inputs, &weights)
}

fn run_stages(graph: Graph, cpu: Cpu, inputs: &[Tensor], weights: &[Tensor]) -> Vec<Tensor> {
    let (target, mut syms) = (Target::new(cpu, cpu.lanes()), Vec::new());
    graph.signature().accept(&mut syms, inputs).unwrap();
    let (fused, env) = (anyshape_passes::fuse(graph), Env { syms: &syms, indices: &[3] });
    let (graph, mut values) = (&fused.graph, HashMap::<NodeId, Tensor>::new());
    let shape = |id| sizes(&graph.shape(id), &syms).unwrap();
    let value = |dim: &Dim| dim.eval(env).unwrap_or(0);
    for stage in &fused.stages {
        let (id, tensor) = match stage {
            Stage::Stored(id) => match graph[*id].op {
                Op::Input(position) => (*id, inputs[position].clone()),
                Op::Weight(position, _) => (*id, weights[position].clone()),
                _ => (*id, values[&graph[*id].args[0]].reshaped(&shape(*id)).unwrap()),
            },
            Stage::Kernel(group) => {
                let (root, nests) = (group.root(), schedule(graph, group, target));
                let (nest, variant) =
                    nests.iter().find(|(_, v)| v.when.eval(env) == Some(true)).unwrap();
                let unwritten = |dtype: anyshape_ir::DType, count: &Dim| {
                    vec![0xff; dtype.size() * value(count) as usize]
                };
                let mut buffers: Vec<Vec<u8>> =
                    group.inputs.iter().map(|id| values[id].as_bytes().to_vec()).collect();
                buffers.push(unwritten(graph.dtype(root), &graph.ty(root).count()));
                let (output, dims) =
                    (buffers.len() - 1, variant.dims.iter().map(value).collect::<Vec<_>>());
                let tasks = if buffers[output].is_empty() { 0 } else { value(&variant.tasks) };
                // Two calls, the later tasks first, show that none relies on another's scratch.
                for tasks in
                    [tasks / 2..tasks, 0..tasks / 2].into_iter().filter(|tasks| !tasks.is_empty())
                {
                    buffers.truncate(output + 1);
                    buffers.extend(
                        variant.scratch.iter().map(|(dtype, count)| unwritten(*dtype, count)),
                    );
                    let mut slices: Vec<&mut [u8]> =
                        buffers.iter_mut().map(Vec::as_mut_slice).collect();
                    let outcome = nest.interpret(cpu, &mut slices, &dims, tasks);
                    assert_eq!(
                        outcome,
                        Ok(None),
                        "at {syms:?}, in the kernel of %{}:\n{fused}",
                        root.get()
                    );
                }
                (
                    root,
                    Tensor::from_bytes(graph.dtype(root), &shape(root), &buffers[output]).unwrap(),
                )
            }
            Stage::Control(..) => panic!("control flow is not run here"),
        };
        values.insert(id, tensor);
    }
    graph.outputs().iter().map(|(_, id)| values[id].clone()).collect()
}

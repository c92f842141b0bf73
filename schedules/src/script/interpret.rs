//! Runs a hand-written kernel in the loop IR's interpreter, and looks for what a kernel must not do.

use anyshape_core::dim::Env;
use anyshape_core::{AlignedBytes, DType, Dim, Tensor, TensorType};
use anyshape_graph::Graph;
use anyshape_program::Native;
use anyshape_targets::{Cpu, CpuSpec};

use crate::Target;

/// Runs the kernel of `call` on `args`, with the vectors and the tiles of `cpu`.
///
/// It runs twice: in opposite orders of the tasks, and with other bytes in the outputs and the local buffers. So an
/// element that is not written, that tasks race for, or that comes from unwritten memory differs between the runs.
pub fn interpret(call: &Native, args: &[Tensor], cpu: Cpu) -> Result<Vec<Tensor>, String> {
    let mut graph = Graph::new();
    let type_of = |x: &Tensor| {
        TensorType::new(x.dtype(), Vec::from_iter(x.shape().iter().map(|&it| Dim::from(it))))
    };
    let inputs = Vec::from_iter(args.iter().map(|arg| graph.input("", type_of(arg))));
    // A call that has an empty result may be folded away, so the node is found by its position.
    let node = anyshape_graph::NodeId::new(graph.len());
    let results = graph.call_native(&call.name, &call.signature, call.attributes.clone(), &inputs);
    let types =
        Vec::from_iter(results.map_err(|error| error.message)?.into_iter().map(|it| graph.ty(it)));
    let (nest, variant) = super::schedule(&graph, node, Target::new(cpu, CpuSpec::of(cpu).lanes))?;
    let name = super::Script::of(call)?.name();

    let value = |dim: &Dim| dim.eval(Env::new(&[])).ok_or("a size overflows");
    let dims: Vec<i64> = variant.dims.iter().map(value).collect::<Result<_, _>>()?;
    let run = |fill: u8, tasks: &mut dyn Iterator<Item = i64>| {
        let unwritten = |dtype: DType, count: &Dim| {
            let mut bytes = AlignedBytes::for_tensor(dtype, &[value(count)? as usize])
                .map_err(|it| it.to_string())?;
            bytes.fill(if dtype == DType::Bool { fill & 1 } else { fill });
            Ok::<_, String>(bytes)
        };
        let mut inputs = Vec::from_iter(args.iter().map(|it| it.as_bytes().to_vec()));
        let mut outputs = types
            .iter()
            .map(|ty| unwritten(ty.dtype, &ty.count()))
            .collect::<Result<Vec<_>, _>>()?;
        for task in tasks {
            let mut locals = variant
                .scratch
                .iter()
                .map(|(dtype, count)| unwritten(*dtype, count))
                .collect::<Result<Vec<_>, _>>()?;
            let written = outputs.iter_mut().chain(&mut locals).map(|it| &mut it[..]);
            let mut buffers =
                Vec::from_iter(inputs.iter_mut().map(Vec::as_mut_slice).chain(written));
            if let Some((status, detail)) =
                nest.interpret(cpu, &mut buffers, &dims, task..task + 1)?
            {
                let (place, fault) = &variant.faults[status as usize - 1];
                return Err(fault.error(place, detail, &[]).to_string());
            }
        }
        Ok(outputs)
    };
    let tasks = 0..value(&variant.tasks)?;
    let (first, second) = (run(0, &mut tasks.clone())?, run(0xff, &mut tasks.rev())?);

    let output = |(number, ((ty, first), second)): (
        usize,
        ((&TensorType, AlignedBytes), AlignedBytes),
    )| {
        if let Some(byte) = first.iter().zip(second.iter()).position(|(a, b)| a != b) {
            let index = anyshape_core::dim::unflatten(&(byte / ty.dtype.size()).into(), &ty.shape);
            return Err(format!(
                "in the kernel `{name}`, element {} of output {number} is not written, is written by several tasks, or comes from memory that is not written",
                graph.names().show(&index)
            ));
        }
        let shape = ty.fixed_shape().expect("it follows from the arguments' shapes");
        Tensor::from_aligned(ty.dtype, &shape, first).map_err(|error| error.to_string())
    };
    types.iter().zip(first).zip(second).enumerate().map(output).collect()
}

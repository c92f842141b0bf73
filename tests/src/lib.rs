//! Helpers for the end-to-end tests: the targets to run on, seeded inputs, and checks of compiled
//! code against the interpreter.

pub mod checked;
mod compare;
pub mod decoders;
pub mod random;
pub mod reference;
pub mod shrink;
pub mod subject;

use std::ffi::OsStr;
use std::process::Command;

use anyshape::{Backend, Cpu, DType, Model, Options, Target, Tensor};
use anyshape_core::Scalar;
use anyshape_graph::Graph;
use anyshape_passes::Device;
use anyshape_program::run::sizes;
use anyshape_targets::Architecture;
pub use compare::difference;
use reference::{Reference, Rounding};

/// The target that `ANYSHAPE_TARGET` names, such as `cuda` or `cuda-sim`. It replaces the CPU in
/// tests.
fn chosen() -> Option<Options> {
    Some(Options::new().target(std::env::var("ANYSHAPE_TARGET").ok()?.parse().unwrap()))
}

/// A command for one of the programs that were built with these tests. Under an emulator, `ANYSHAPE_RUNNER`
/// names it, since the system cannot start such a program by itself.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let Some(runner) = std::env::var_os("ANYSHAPE_RUNNER") else { return Command::new(program) };
    let mut command = Command::new(runner);
    command.arg(program);
    command
}

/// Writes a line directly, since the harness hides what a passing test prints.
pub fn announce(notice: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{notice}\n").as_bytes()).unwrap();
}

/// How many cases of a long sweep to run: `usual`, or the number in `ANYSHAPE_SWEEP`, which may be
/// `all`.
pub fn sweep_size(usual: usize, all: usize) -> usize {
    match std::env::var("ANYSHAPE_SWEEP").as_deref() {
        Ok("all") => all,
        Ok(count) => count.parse::<usize>().expect("ANYSHAPE_SWEEP is a count or `all`").min(all),
        Err(_) => usual,
    }
}

/// Options that select the GPU simulator.
pub fn simulator() -> Options {
    Options::new().target(Target::CudaSim)
}

/// The simulator for each family of kernels, or the GPU that `ANYSHAPE_TARGET` names.
pub fn gpus() -> Vec<Options> {
    chosen().map_or_else(
        || vec![simulator(), Options::new().target(Target::CudaSimSm90a)],
        |gpu| vec![gpu],
    )
}

/// Both back ends at this machine's CPU level. A missing libLLVM fails the test that needs it.
pub fn backends() -> Vec<Options> {
    chosen().map_or_else(cpu_backends, |chosen| vec![chosen])
}

/// Both back ends on the CPU, whatever `ANYSHAPE_TARGET` says.
pub fn cpu_backends() -> Vec<Options> {
    if anyshape_codegen::is_llvm_off() {
        static NOTICE: std::sync::Once = std::sync::Once::new();
        NOTICE.call_once(|| {
            announce("NOT TESTED: LLVM in this process, since ANYSHAPE_LLVM is `none`")
        });
        return vec![Options::new().backend(Backend::Cranelift)];
    }
    [Backend::Llvm, Backend::Cranelift].map(|backend| Options::new().backend(backend)).to_vec()
}

/// Both back ends at every CPU level that this machine runs, or only at that of `ANYSHAPE_TARGET_CPU`.
pub fn targets() -> Vec<Options> {
    if let Some(chosen) = chosen() {
        return vec![chosen];
    }
    if let Ok(name) = std::env::var("ANYSHAPE_TARGET_CPU") {
        return backends().into_iter().map(|it| it.target_cpu(name.parse().unwrap())).collect();
    }
    let levels = Architecture::HOST.levels();
    let (runs, skipped): (Vec<Cpu>, Vec<Cpu>) = levels.partition(|cpu| cpu.runs_here());
    static NOTICE: std::sync::Once = std::sync::Once::new();
    NOTICE.call_once(|| {
        skipped
            .iter()
            .for_each(|cpu| announce(&format!("NOT TESTED: this machine cannot run {cpu}")))
    });
    runs.iter()
        .flat_map(|&cpu| backends().into_iter().map(move |options| options.target_cpu(cpu)))
        .collect()
}

/// Parses the text form, which may leave out its first line.
pub fn parse(text: &str) -> Graph {
    let header = if text.starts_with("anyshape") { "" } else { "anyshape 1\n" };
    Graph::parse(&format!("{header}{text}")).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Compiles `graph` by way of its text form.
pub fn compile(graph: &Graph, options: &Options) -> Model {
    let model = options.load_bytes(graph.text().to_string().as_bytes());
    model.unwrap_or_else(|error| panic!("{error}\n{}", graph.outline()))
}

/// Loads what the command line in `ANYSHAPE_CROSS_COMPILER` makes of `file` with LLVM, if that is set. Under
/// an emulator, a native compiler is many times as fast.
pub fn cross_compile(file: &[u8], cpu: Cpu) -> Option<Result<Model, String>> {
    let mut command = Command::new(std::env::var_os("ANYSHAPE_CROSS_COMPILER")?);
    let folder = tempfile::tempdir().unwrap();
    let [model, artifact] = ["model", "artifact"].map(|name| folder.path().join(name));
    std::fs::write(&model, file).unwrap();
    command.env_remove("ANYSHAPE_LLVM").args([
        "compile",
        "--backend",
        "llvm",
        "--target-cpu",
        cpu.name(),
    ]);
    let ran = command.arg(model).arg("-o").arg(&artifact).output().unwrap();
    Some(match ran.status.success() {
        true => Model::load(artifact).map_err(|error| error.to_string()),
        false => Err(String::from_utf8_lossy(&ran.stderr).into()),
    })
}

/// Floats from -2 to 2, integers from 0 to 4, or bools.
pub fn seeded(dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Tensor {
    let element = |_| match dtype {
        DType::Bool => Scalar::from(random.bool()),
        _ if dtype.is_float() => (4.0 * random.f64() - 2.0).into(),
        _ => random.i64(0..=4).into(),
    };
    Tensor::from_fn(dtype, shape, element).unwrap()
}

/// Seeded inputs for `graph`, whose symbols have these values in order.
pub fn inputs(graph: &Graph, syms: &[i64]) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(syms.iter().sum::<i64>() as u64);
    let ports = graph.inputs().iter().map(|(port, _)| &port.ty);
    ports.map(|ty| seeded(ty.dtype, &sizes(&ty.shape, syms).unwrap(), &mut random)).collect()
}

/// Runs `model` on inputs in its own order.
pub fn call(model: &Model, inputs: &[Tensor]) -> anyshape::Result<Vec<Tensor>> {
    let named = model.inputs().iter().map(|port| port.name()).zip(inputs.iter().cloned());
    Ok(model.run(named)?.into_iter().map(|(_, tensor)| tensor).collect())
}

/// Compiles `graph` once for each of `targets`, and checks each call against the interpreter.
pub fn check_calls(
    graph: &Graph,
    targets: &[Options],
    calls: impl IntoIterator<Item = Vec<Tensor>>,
) {
    let mut models =
        Vec::from_iter(targets.iter().map(|it| (compile(graph, it), format!("{it:?}"))));
    let crossed =
        Cpu::host().and_then(|cpu| cross_compile(graph.text().to_string().as_bytes(), cpu));
    models.extend(crossed.map(|model| (model.unwrap(), "the cross compiler".into())));
    for inputs in calls {
        let mut reference = Reference::new(graph, &inputs, Rounding::Ours)
            .unwrap_or_else(|e| panic!("{e}\n{}", graph.outline()));
        for (model, options) in &models {
            let problem = call(model, &inputs)
                .map_or_else(|e| Some(e.to_string()), |ours| reference.strict_difference(&ours));
            if let Some(problem) = problem {
                panic!("{problem}\nwith {options}\non {inputs:#?}\n{}", graph.outline());
            }
        }
    }
}

/// [`check_calls`] on every target, with seeded inputs at each of these values of the symbols.
pub fn check<S: AsRef<[i64]>>(text: &str, sizes: impl IntoIterator<Item = S>) {
    let graph = parse(text);
    check_calls(&graph, &targets(), sizes.into_iter().map(|syms| inputs(&graph, syms.as_ref())));
}

/// Runs the graph passes, and returns the graph of each call and the set-up that computes its
/// weights.
pub fn optimized(graph: &Graph) -> (Graph, anyshape_passes::Setup) {
    let graph = anyshape_passes::optimize(graph, Device::Cpu).unwrap();
    anyshape_passes::hoist_constants(&graph).unwrap()
}

//! The program in the bundle of `scripts/gpu-check`: it compares a GPU with the CPU, and times it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyshape::{Backend, Model, Options, Outputs, Port, Size, Target, Tensor};
use anyshape_bench::Result;
use anyshape_ir::Scalar;
use clap::Parser;
use serde_json::{Value, json};

/// Enough that a call is launched kernel by kernel, recorded as a graph, and replayed.
const CHECKED_CALLS: usize = 4;

const TIMED_FOR: Duration = Duration::from_millis(500);

#[derive(Parser)]
enum Command {
    /// Print this machine's target
    Device,
    /// Write an artifact
    Compile {
        model: PathBuf,
        artifact: PathBuf,
        target: Target,
        #[arg(long)]
        tf32: bool,
    },
    /// Print a line of JSON for each call, given as a JSON map of sizes
    Check {
        model: PathBuf,
        calls: Vec<String>,
        /// Without one, the simulator runs the model, and nothing is timed
        #[arg(long)]
        artifact: Option<PathBuf>,
        #[arg(long)]
        tf32: bool,
    },
}

/// Weights are inputs too, named `w` and a number, and are scaled so that a layer keeps the size of
/// its values. Other floats lie within 1 of zero, and integers from 0 to 15.
fn seeded(
    port: &Port,
    sizes: &HashMap<String, usize>,
    random: &mut fastrand::Rng,
) -> Result<Tensor> {
    let size = |size: &Size| {
        size.to_string().parse().ok().or_else(|| sizes.get(&size.to_string()).copied())
    };
    let shape: Option<Vec<usize>> = port.shape().and_then(|shape| shape.iter().map(size).collect());
    let (shape, dtype) = shape.zip(port.dtype()).ok_or(format!("no size is given for {port}"))?;
    let summed = shape.iter().rev().skip(1).product::<usize>() as f64;
    let scale = if port.name().starts_with('w') { (3.0 / summed).sqrt() } else { 1.0 };
    let element = |_| match dtype.is_float() {
        true => Scalar::from(scale * (2.0 * random.f64() - 1.0)),
        false => random.i64(0..16).into(),
    };
    Ok(Tensor::from_fn(dtype, &shape, element)?)
}

/// The norm of the difference over that of `expected`. It is infinite where an integer or a shape
/// differs, or anything is NaN.
fn error(ours: &Tensor, expected: &Tensor) -> f64 {
    if !ours.dtype().is_float()
        || (ours.dtype(), ours.shape()) != (expected.dtype(), expected.shape())
    {
        return if ours == expected { 0.0 } else { f64::INFINITY };
    }
    let pairs = ours.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
    let (apart, whole) = pairs.fold((0.0, f64::MIN_POSITIVE), |(apart, whole), (a, b)| {
        (apart + (a - b) * (a - b), whole + b * b)
    });
    if apart.is_nan() { f64::INFINITY } else { (apart / whole).sqrt() }
}

fn check(gpu: &Model, cpu: &Model, sizes: &str, is_real: bool) -> Result<Value> {
    let (sizes, mut random) = (serde_json::from_str(sizes)?, fastrand::Rng::with_seed(1));
    let (mut on_host, mut on_device) = (Vec::new(), Vec::new());
    for port in gpu.inputs() {
        let tensor = seeded(port, &sizes, &mut random)?;
        on_device.push((port.name(), gpu.upload(&tensor)?));
        on_host.push((port.name(), tensor));
    }
    let calls = (0..if is_real { CHECKED_CALLS } else { 1 }).map(|_| gpu.run(on_device.clone()));
    let (all, expected) = (calls.collect::<anyshape::Result<Vec<Outputs>>>()?, cpu.run(on_host)?);
    let errors =
        all[0].iter().zip(expected.iter()).map(|((_, ours), (_, theirs))| error(ours, theirs));
    let (worst, repeats) =
        (errors.fold(0.0, f64::max), all.iter().all(|outputs| *outputs == all[0]));

    let (start, mut times) = (Instant::now(), Vec::new());
    while is_real && (times.len() < 5 || start.elapsed() < TIMED_FOR) {
        let (inputs, start) = (on_device.clone(), Instant::now());
        gpu.run_on_device(inputs)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    // JSON has no infinity, so that becomes null.
    Ok(json!({ "error": worst, "repeats": repeats, "median_ms": times.get(times.len() / 2) }))
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Device => println!("{}", Target::Cuda.resolved()?),
        Command::Compile { model, artifact, target, tf32 } => {
            Options::new().target(target).tf32(tf32).compile(model, artifact)?
        }
        Command::Check { model, calls, artifact, tf32 } => {
            let simulated = || Options::new().target(Target::CudaSim).tf32(tf32).load(&model);
            let gpu = artifact.as_ref().map_or_else(simulated, Model::load)?;
            let cpu = Options::new().backend(Backend::Cranelift).cache(false).load(&model)?;
            for sizes in calls {
                println!("{}", check(&gpu, &cpu, &sizes, artifact.is_some())?);
            }
        }
    }
    Ok(())
}

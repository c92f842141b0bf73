//! A known-answer test of a GPU, before the first model is compiled for it.
//!
//! The driver compiles our PTX to machine code, and there are too many devices and drivers to have
//! tested them all.

use std::sync::{Mutex, PoisonError};

use anyshape_graph::Graph;
use anyshape_runtime::unstable::TargetExt;

use crate::source::Source;
use crate::{Error, ErrorKind, Model, Options, Result, Target, Tensor};

const PROGRAM: &str = include_str!("self_test.any");

/// The allowed error: far above the rounding of f16 in these sums, and far below what a misplaced
/// element gives.
const TOLERANCE: f64 = 0.02;

/// Fails unless the device that `options` name, if they name one, runs their target correctly.
///
/// Gives the test's model if it ran. Keeping that for a while saves opening the device twice.
pub fn check_device(options: &Options) -> Result<Option<Model>> {
    static PASSED: Mutex<Vec<(Target, usize)>> = Mutex::new(Vec::new());
    let passed = || PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    let (target, device) = (options.choose_target()?, options.device);
    target.check_device(device)?;
    if target.gpu().is_none() || passed().contains(&(target, device)) {
        return Ok(None);
    }
    let own = Options::new().target(target).device(device).cache(options.cache != Some(false));
    let graph = Graph::parse(PROGRAM).map_err(Error::bug)?;
    let model = Model::unchecked(
        Source::new(anyshape_onnx::Files::from_bytes(PROGRAM.as_bytes())?, true)?,
        &own,
    )?;
    let input = |shape: [usize; 2]| {
        Tensor::from_fn(crate::DType::F32, &shape, |n| ((n * n) as f64).sin().into())
    };
    let inputs = [input([20, 16])?, input([16, 24])?];
    let (ours, expected) =
        (model.run(["x", "y"].into_iter().zip(inputs.clone()))?, graph.interpret(&inputs)?);
    for ((name, ours), expected) in ours.iter().zip(expected) {
        if !ours
            .scalars()
            .zip(expected.scalars())
            .all(|(a, b)| (a.to_f64() - b.to_f64()).abs() <= TOLERANCE)
        {
            let problem = format!(
                "cannot use a GPU: device {device} got `{name}` wrong in a known-answer test of {target}"
            );
            return Err(Error::new(ErrorKind::Device, problem));
        }
    }
    passed().push((target, device));
    Ok(Some(model))
}

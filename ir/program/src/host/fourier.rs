//! The fast Fourier transform, at any length.

use std::sync::Arc;

use anyshape_core::fork::Lock;
use anyshape_core::{DType, Element, Tensor};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftNum, FftPlannerScalar};

use super::{HostOperator, Result, integer, operators};
use crate::Attributes;

pub const OPERATORS: &[HostOperator] = operators! {
    fft: "T[signals, length, 2] -> T[signals, length, 2]",
};

/// Planning costs more than a transform, so this many of the latest plans are kept.
const KEPT_PLANS: usize = 8;

type Plans<T> = Lock<Vec<Arc<dyn Fft<T>>>>;

/// Transforms complex signals, with no scaling in either direction.
fn fft(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    static SINGLE: Plans<f32> = Lock::new(Vec::new());
    static DOUBLE: Plans<f64> = Lock::new(Vec::new());
    let direction = match integer(attributes, "inverse") {
        Some(1) => FftDirection::Inverse,
        _ => FftDirection::Forward,
    };
    let result = match args {
        [x] if x.is_empty() => Ok(x.clone()),
        [x] if x.dtype() == DType::F64 => transform(x, direction, &DOUBLE),
        [x] => transform(x, direction, &SINGLE),
        _ => Err("it needs one tensor".into()),
    };
    Ok(vec![result?])
}

fn transform<T: FftNum + Element>(
    x: &Tensor,
    direction: FftDirection,
    plans: &Plans<T>,
) -> Result<Tensor> {
    let &[_, length, 2] = x.shape() else { return Err("it needs complex signals".into()) };
    let pairs = x.as_slice::<T>().map_err(|error| error.to_string())?.as_chunks().0;
    let mut signals: Vec<_> = pairs.iter().map(|&[re, im]| Complex { re, im }).collect();
    let plan = plan(length, direction, plans);
    for some in signals.chunks_mut((1usize << 18).next_multiple_of(length)) {
        crate::run::proceed().map_err(|error| error.to_string())?;
        plan.process(some);
    }
    let pairs: Vec<[T; 2]> = signals.into_iter().map(|it| [it.re, it.im]).collect();
    Tensor::new(x.shape(), pairs.as_flattened()).map_err(|error| error.to_string())
}

/// The plan uses no vector instructions by choice, so every CPU gives the same bits.
fn plan<T: FftNum>(length: usize, direction: FftDirection, plans: &Plans<T>) -> Arc<dyn Fft<T>> {
    let mut plans = plans.lock();
    let known = plans.iter().position(|it| it.len() == length && it.fft_direction() == direction);
    let plan = match known {
        Some(position) => plans.remove(position),
        None => FftPlannerScalar::new().plan_fft(length, direction),
    };
    plans.insert(0, plan.clone());
    plans.truncate(KEPT_PLANS);
    plan
}

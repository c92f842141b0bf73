//! Elementary functions, written once as loop IR for every target and lane count.
//!
//! The table bounds the error found by sampling the whole range, in units in the last place (ULP),
//! with or without FMA. The tests read it, and hold compiled code to it against [`Func::eval`].
//! NaN, infinities and signed zeros come out as they do there.
//!
//! | Function | `f32` | `f64` | Notes on `f32` |
//! |---|---|---|---|
//! | `exp` | 1.5 | 1 | |
//! | `exp_nonpositive` | 6 | | Results below 1.7e-38 are 0. |
//! | `expm1` | 2.5 | 2 | |
//! | `log` | 1.5 | 1 | |
//! | `log1p` | 2 | 2 | |
//! | `erf` | 3 | 2 | |
//! | `sigmoid` | 4 | 3 | Results below 1.7e-38 are 0. |
//! | `gelu` | 12 | 8 | Below 0, in ULP of the argument. Below -5.7 the result is -0. |
//! | `sin` | 2 | 3 | |
//! | `cos` | 2 | 3 | |
//! | `tan` | 4 | 5 | |
//! | `asin` | 1 | 3 | |
//! | `acos` | 1 | 3 | |
//! | `atan` | 1 | 2 | |
//! | `sinh` | 3 | 3 | |
//! | `cosh` | 2 | 2 | |
//! | `tanh` | 3 | 4 | |
//! | `asinh` | 3 | 3 | |
//! | `acosh` | 3 | 3 | |
//! | `atanh` | 3 | 3 | |
//! | `pow` | 1 | 1 | |
//! | `rem` | 0 | 0 | |
//!
//! Where the `f64` `gelu` is below 1e-306 in size, its error is in ULP of that.
//!
//! `sin`, `cos` and `tan` add a branch to the open block, and `rem` and integer `pow` add a loop.
//! The rest are straight-line code.

mod coefficients;
mod erf;
mod exp;
mod float;
mod half;
mod log;
mod power;
mod trig;
mod wide;

use anyshape_core::scalar::Func;
use anyshape_loops::Val;

pub use self::exp::exp_nonpositive;
pub use self::half::{narrow, widen};
pub use self::power::{pow, rem};

/// `func` of each lane of an `f32` or `f64`.
pub fn apply(func: Func, x: Val<'_>) -> Val<'_> {
    match func {
        Func::Exp => exp::exp(x),
        Func::Expm1 => exp::expm1(x),
        Func::Log => log::log(x),
        Func::Log1p => log::log1p(x),
        Func::Erf => erf::erf(x),
        Func::Sigmoid => exp::sigmoid(x),
        Func::Gelu => erf::gelu(x),
        Func::Sin => trig::sin(x),
        Func::Cos => trig::cos(x),
        Func::Tan => trig::tan(x),
        Func::Asin => float::in_f64(x, trig::asin),
        Func::Acos => float::in_f64(x, trig::acos),
        Func::Atan => float::in_f64(x, trig::atan),
        Func::Sinh => exp::sinh(x),
        Func::Cosh => exp::cosh(x),
        Func::Tanh => exp::tanh(x),
        Func::Asinh => log::asinh(x),
        Func::Acosh => log::acosh(x),
        Func::Atanh => log::atanh(x),
    }
}

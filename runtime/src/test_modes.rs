//! Modes for tests, which environment variables turn on for the whole process.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// The position among `values` of what `variable` was set to when it was first read.
fn chosen(known: &AtomicU8, variable: &str, values: &[&str]) -> Option<u8> {
    // It is 0 until it is read. Unlike a lazy value, this cannot block a child of `fork`.
    if known.load(Relaxed) == 0 {
        let value = std::env::var_os(variable).unwrap_or_default();
        known
            .store(values.iter().position(|it| value == *it).map_or(1, |at| at as u8 + 2), Relaxed);
    }
    known.load(Relaxed).checked_sub(2)
}

/// Whether each kernel runs on copies of its buffers, between guard pages.
pub fn is_guarded() -> bool {
    static KNOWN: AtomicU8 = AtomicU8::new(0);
    chosen(&KNOWN, "ANYSHAPE_GUARD_PAGES", &["1"]).is_some()
}

/// Which launches run as [pipelines](crate::pipeline).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pipelines {
    None,
    WhereTheyPay,
    /// All that can, in the smallest bands.
    All,
}

impl Pipelines {
    pub fn mode() -> Self {
        static KNOWN: AtomicU8 = AtomicU8::new(0);
        match chosen(&KNOWN, "ANYSHAPE_PIPELINES", &["none", "all"]) {
            _ if is_guarded() => Self::None,
            Some(0) => Self::None,
            Some(_) => Self::All,
            None => Self::WhereTheyPay,
        }
    }
}

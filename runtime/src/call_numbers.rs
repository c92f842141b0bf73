//! The seed and the counters that make each call's random numbers differ from every other call's.

use std::hash::{BuildHasher, RandomState};

use anyshape_program::Native;
use rustc_hash::FxHashMap;

/// Separates the counters of loop iterations. Its multiples lie far from each other and from any
/// realistic count of calls.
const STRIDE: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;

/// The seed and the counters of one call.
#[derive(Default)]
pub struct CallNumbers {
    /// How many calls of the model came before.
    pub call: i64,
    seed: Option<u64>,
    /// How often each node has called its native operator in this call, by node and operator name.
    runs: FxHashMap<(String, String), i64>,
}

impl CallNumbers {
    /// Starts the counters for call number `call`. `seed` is the user's seed, if one was given.
    pub fn new(call: i64, seed: Option<u64>) -> Self {
        Self { call, seed, runs: FxHashMap::default() }
    }

    /// The random seed: the user's, or else a new one each time.
    pub fn seed(&self) -> i64 {
        // A child of `fork` inherits the hasher's keys, so the process id is what makes it differ.
        self.seed.unwrap_or_else(|| RandomState::new().hash_one(std::process::id())) as i64
    }

    /// The call number for the next run of `node`. It differs in each iteration of a loop.
    pub fn next_run(&mut self, node: &str, native: &Native) -> i64 {
        let runs = self.runs.entry((node.to_owned(), native.name.clone())).or_default();
        *runs += 1;
        self.call.wrapping_add(STRIDE.wrapping_mul(*runs - 1))
    }
}

//! The numbers that make a call's random values differ from those of every other.

use std::hash::{BuildHasher, RandomState};

use anyshape_program::Native;
use rustc_hash::FxHashMap;

/// An odd number whose multiples lie far from each other and from every count of calls.
const STRIDE: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;

/// Those of one call.
#[derive(Default)]
pub struct CallNumbers {
    /// How many calls of the model came before.
    pub call: i64,
    seed: Option<u64>,
    /// How often each node has called its native operator so far, by their names.
    runs: FxHashMap<(String, String), i64>,
}

impl CallNumbers {
    /// `seed` is the user's, if there is one.
    pub fn new(call: i64, seed: Option<u64>) -> Self {
        Self { call, seed, runs: FxHashMap::default() }
    }

    /// The value of [`anyshape_graph::Op::Seed`].
    pub fn seed(&self) -> i64 {
        // A child of `fork` inherits the hasher's keys, but has another id.
        self.seed.unwrap_or_else(|| RandomState::new().hash_one(std::process::id())) as i64
    }

    /// The call number for a run of `node`. Each iteration of a loop gets another.
    pub fn next_run(&mut self, node: &str, native: &Native) -> i64 {
        let runs = self.runs.entry((node.to_owned(), native.name.clone())).or_default();
        *runs += 1;
        self.call.wrapping_add(STRIDE.wrapping_mul(*runs - 1))
    }
}

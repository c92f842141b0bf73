//! Finds numbers in a constant list: by their offset if they lie close together, and else by a perfect hash.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::common::vector;
use super::prelude::*;

/// Which entry counts where a key is listed twice.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeated {
    First,
    Last,
}

/// Numbers as `i64` keys. Both zeros have one key, and so do all NaNs.
pub fn as_keys(g: &mut Graph, x: NodeId) -> Result<NodeId> {
    if !g.dtype(x).is_float() {
        return Ok(g.cast(x, DType::I64)?);
    }
    let bits = t(x).cast(DType::F64).map(Elementwise::Bitcast(DType::I64));
    Ok(g.eval(t(x).differs(x).select(-1.0, t(x).equals(0.0).select(0.0, bits)))?)
}

/// The key that [`as_keys`] gives this number.
pub fn key(number: Scalar) -> i64 {
    match number.to_f64() {
        _ if !number.dtype().is_float() => number.to_int() as i64,
        0.0 => 0,
        float if float.is_nan() => -1,
        float => float.to_bits() as i64,
    }
}

/// The position in `keys` of each element of `x`, or -1. `x` and the result are `i64`.
pub fn positions(
    g: &mut Graph,
    keys: impl IntoIterator<Item = i64>,
    x: NodeId,
    repeated: Repeated,
) -> Result<NodeId> {
    let mut entries = Vec::from_iter(keys.into_iter().zip(0..i32::MAX));
    if repeated == Repeated::First {
        entries.reverse();
    }
    let entries = BTreeMap::from_iter(entries);
    let Some((&least, &most)) = entries.keys().next().zip(entries.keys().next_back()) else {
        return Ok(g.fill((-1i64).into(), &g.shape(x))?);
    };
    let found = match most.abs_diff(least) <= 16 * entries.len() as u64 + 1024 {
        true => by_offset(g, &entries, [least, most], x)?,
        false => PerfectHash::new(&entries).find(g, &entries, x)?,
    };
    Ok(g.cast(found, DType::I64)?)
}

/// Looks `x` up in a table with an entry for each number from `least` to `most`.
fn by_offset(
    g: &mut Graph,
    entries: &BTreeMap<i64, i32>,
    [least, most]: [i64; 2],
    x: NodeId,
) -> Result<NodeId> {
    // The last entry is for every number outside the range.
    let mut table = vec![-1i32; (most - least + 2) as usize];
    entries.iter().for_each(|(key, &position)| table[(key - least) as usize] = position);
    let [least, most] = [least, most].map(Scalar::from);
    let at = (t(x).lt(least) | t(x).gt(most)).select(-1.0, t(x) - least);
    let (table, at) = (vector(g, &table)?, g.eval(at)?);
    Ok(g.gather(table, 0, at)?)
}

/// A hash-and-displace table. The top bits of a key's product with `multiplier` are a bucket and a
/// slot, and the bucket's displacement moves its keys to slots that no other key has.
struct PerfectHash {
    multiplier: u64,
    /// There are 2 to this power of buckets, and as many slots.
    bits: u32,
    displacements: Vec<i32>,
    /// The key in each slot that has one.
    slots: Vec<Option<i64>>,
}

impl PerfectHash {
    fn new(entries: &BTreeMap<i64, i32>) -> Self {
        // Three multipliers in four work. The keys seed them, so that no list is slow by design.
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let mut multipliers = (0u64..).map(|attempt| hasher.hash_one((attempt, entries)) | 1);
        multipliers.find_map(|it| Self::with(entries, it)).expect("the attempts never end")
    }

    /// `None` if two keys share both their bucket and their slot, or if a bucket fits nowhere.
    fn with(entries: &BTreeMap<i64, i32>, multiplier: u64) -> Option<Self> {
        let size = (2 * entries.len()).next_power_of_two();
        let (bits, mut buckets) = (size.ilog2(), vec![BTreeMap::new(); size]);
        for &key in entries.keys() {
            let hash = ((key as u64).wrapping_mul(multiplier) >> (64 - 2 * bits)) as usize;
            if buckets[hash >> bits].insert(hash % size, key).is_some() {
                return None;
            }
        }
        let mut buckets = Vec::from_iter(buckets.into_iter().enumerate());
        buckets.sort_by_key(|(_, keys)| Reverse(keys.len()));
        let (mut displacements, mut slots) = (vec![0; size], vec![None; size]);
        for (bucket, keys) in buckets {
            // An odd step visits every displacement, and leaves a crowded run of slots at once.
            let mut all = (0..size).map(|turn| turn.wrapping_mul(multiplier as usize) % size);
            let moved = all.find(|moved| keys.keys().all(|slot| slots[slot ^ moved].is_none()))?;
            keys.into_iter().for_each(|(slot, key)| slots[slot ^ moved] = Some(key));
            displacements[bucket] = moved as i32;
        }
        Some(Self { multiplier, bits, displacements, slots })
    }

    fn find(&self, g: &mut Graph, entries: &BTreeMap<i64, i32>, x: NodeId) -> Result<NodeId> {
        let product = g.eval(t(x) * Scalar::from(self.multiplier as i64))?;
        let field = |number: u32| {
            t(product).with(Binary::Shr, f64::from(64 - number * self.bits))
                & (self.slots.len() - 1) as f64
        };
        let (displacements, bucket) = (vector(g, &self.displacements)?, g.eval(field(1))?);
        let moved = g.gather(displacements, 0, bucket)?;
        let slot = g.eval(field(2).with(Binary::Xor, t(moved).cast(DType::I64)))?;
        let (keys, positions): (Vec<i64>, Vec<i32>) =
            self.slots.iter().map(|key| key.map_or((0, -1), |key| (key, entries[&key]))).unzip();
        let (keys, positions) = (vector(g, &keys)?, vector(g, &positions)?);
        let (key, position) = (g.gather(keys, 0, slot)?, g.gather(positions, 0, slot)?);
        Ok(g.eval(t(key).equals(x).select(position, -1.0))?)
    }
}

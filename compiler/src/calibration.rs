//! The calibration file: for each layer with weights, the range that its input had on samples.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};

use anyshape_passes::precision::Range;
pub use anyshape_passes::precision::{Layer, layers, prepare};
use serde::{Deserialize, Serialize};

use anyshape_runtime::{Error, ErrorKind, Result};

/// The contents of a calibration file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// A description of the calibration method. Only people read it.
    pub method: String,
    /// The number of samples that the ranges were measured on.
    pub samples: usize,
    /// One entry for each calibrated layer.
    pub layers: Vec<Entry>,
}

/// The measured range of one layer's input.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The layer's name.
    pub name: String,
    /// The layer's [`fingerprint`].
    pub weights: String,
    /// The least value of the input, after its division by `factors`.
    pub min: f32,
    /// The greatest value of the input, after its division by `factors`.
    pub max: f32,
    /// For each input channel, a smoothing factor that moves from the input into the weights.
    pub factors: Vec<f32>,
}

impl Calibration {
    /// Says what is wrong with a file whose JSON is well formed.
    pub fn validate(&self) -> Result<(), String> {
        let mut names = HashSet::new();
        for Entry { name, min, max, factors, .. } in &self.layers {
            if !names.insert(name) {
                return Err(format!("it has the layer `{name}` twice"));
            } else if !(*min <= 0.0 && *max >= 0.0 && min.is_finite() && max.is_finite()) {
                return Err(format!("the range of `{name}` must be finite, and include 0"));
            } else if !factors.iter().all(|factor| factor.is_normal() && *factor > 0.0) {
                return Err(format!("the factors of `{name}` must be positive and finite"));
            }
        }
        Ok(())
    }
}

impl Hash for Calibration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for Entry { name, weights, min, max, factors } in &self.layers {
            let numbers: Vec<u32> =
                [min, max].into_iter().chain(factors).map(|x| x.to_bits()).collect();
            (name, weights, numbers).hash(state);
        }
    }
}

/// A checksum of a layer's weights that does not depend on their layout: the sum of their bits.
pub fn fingerprint(layer: &Layer) -> String {
    let sum = layer
        .weights
        .iter()
        .flat_map(|weights| weights.scalars())
        .fold(0u64, |sum, x| sum.wrapping_add(x.bits()));
    format!("{sum:016x}")
}

impl Calibration {
    /// The calibrated input range of each of `layers`, where the file has one.
    pub fn ranges_for(&self, layers: &[Layer]) -> Result<Vec<Option<Range>>> {
        let foreign = |why: String| {
            Error::new(ErrorKind::Options, format!("the calibration is for another model: {why}"))
        };
        let entries: HashMap<&str, &Entry> =
            self.layers.iter().map(|entry| (&*entry.name, entry)).collect();
        let range = |layer: &Layer| match entries.get(&*layer.name) {
            Some(entry)
                if entry.factors.len() != layer.channels || entry.weights != fingerprint(layer) =>
            {
                Err(foreign(format!("its layer `{}` has other weights", layer.name)))
            }
            entry => Ok(entry.map(|&&Entry { min, max, ref factors, .. }| Range {
                min,
                max,
                factors: factors.clone(),
            })),
        };
        let ranges: Vec<_> = layers.iter().map(range).collect::<Result<_>>()?;
        match self.layers.iter().find(|entry| layers.iter().all(|layer| layer.name != entry.name)) {
            Some(Entry { name, .. }) if ranges.iter().all(Option::is_none) => {
                Err(foreign(format!("this one has none of its layers, such as `{name}`")))
            }
            Some(Entry { name, .. }) => Err(foreign(format!("this one has no layer `{name}`"))),
            None => Ok(ranges),
        }
    }
}

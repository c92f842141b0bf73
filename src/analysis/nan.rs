//! Summarises the numbers in a value, and finds the node at which NaN or an infinity arises.

use std::collections::BTreeMap;
use std::fmt;

use anyshape_onnx::NodeInfo;
use anyshape_runtime::unstable::ModelExt;

use super::compare::{Flat, shown};
use super::engine::{Engine, decode};
use super::network::Network;
use super::{Case, Progress, source_for};
use crate::{AnyValue, Model, ModelFile, Options, Result};

/// The range of a value's numbers.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// How many are not NaN. The next three figures are of those.
    pub count: usize,
    /// The least.
    pub min: f64,
    /// The greatest.
    pub max: f64,
    /// The mean.
    pub mean: f64,
    /// How many are NaN.
    pub nans: usize,
    /// How many are infinite.
    pub infinities: usize,
}

impl Summary {
    /// Summarises all the numbers in `value`, which must be on the host.
    pub fn of(value: &AnyValue) -> Self {
        let flat = Flat::of(value);
        let all = || flat.numbers().map(|x| x.to_f64());
        let numbers = || all().filter(|x| !x.is_nan());
        let count = numbers().count();
        Self {
            count,
            min: numbers().fold(f64::INFINITY, f64::min),
            max: numbers().fold(f64::NEG_INFINITY, f64::max),
            mean: numbers().map(|x| x / count as f64).sum(),
            nans: all().count() - count,
            infinities: numbers().filter(|x| x.is_infinite()).count(),
        }
    }

    fn is_finite(&self) -> bool {
        self.nans + self.infinities == 0
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count > 0 {
            // The last digits of a mean are rounding errors.
            let mean = Some(f64::from(self.mean as f32)).filter(|it| it.is_normal());
            let [min, max, mean] = [self.min, self.max, mean.unwrap_or(self.mean)].map(shown);
            write!(f, "min {min}, max {max}, mean {mean}, ")?;
        }
        write!(f, "{} NaN", self.nans)?;
        if self.infinities > 0 { write!(f, ", {} infinite", self.infinities) } else { Ok(()) }
    }
}

/// A node whose results are not all finite.
#[derive(Clone, Debug)]
pub struct NonFinite {
    /// The node's name.
    pub node: String,
    /// The node's operator.
    pub operator: String,
    /// Whether it makes them so, and does not just pass on what an input or a constant holds.
    pub is_origin: bool,
    /// The values that it reads.
    pub inputs: Vec<(String, Summary)>,
    /// The values that it computes.
    pub outputs: Vec<(String, Summary)>,
}

/// Runs the compiled code with every value exposed, and finds the first node that makes an infinity
/// from finite inputs, or NaN from inputs that have none. If no node does, gives the first that passes
/// one on. `model` is `file`, loaded.
pub fn find_nan(
    (file, model): (&ModelFile, &Model),
    options: &Options,
    case: &Case,
    progress: Progress<'_>,
) -> Result<Option<NonFinite>> {
    let source = source_for("finding the node that makes NaN", file, options)?;
    let inputs = decode(&model.internals().interface.composite_inputs, case.inputs.clone())?;
    let mut network = Network::of(&source)?;
    let is_stateless = options.settings.bindings.is_empty();
    let types = network.types((&source, options), Some(&inputs).filter(|_| is_stateless))?;
    network.retain_values(|name| types.contains_key(name));
    let summarise = |values: &[String]| -> Result<Vec<(String, Summary)>> {
        let all = Engine::Compiled.load(&source, options, values)?(&inputs)?;
        Ok(all.iter().map(|(name, value)| (name.clone(), Summary::of(value))).collect())
    };

    let (mut known, mut first_carrier) = (BTreeMap::new(), None);
    for (nodes, values) in network.parts() {
        progress(&format!("inspecting the nodes from `{}` on", nodes[0].name));
        known.extend(summarise(&values)?);
        // A constant that is infinite is meant to be, as in a mask.
        let is_constant =
            |node: &NodeInfo| node.reads.is_empty() || node.operator == "ConstantOfShape";
        for node in nodes.iter().filter(|node| !is_constant(node)) {
            let suspect = NonFinite::at(node, &known);
            if suspect.outputs.iter().all(|(_, it)| it.is_finite())
                || !suspect.is_origin && first_carrier.is_some()
            {
                continue;
            }
            // Weights and inputs are summarised only here, since exposing one copies it.
            let missing =
                Vec::from_iter(node.reads.iter().filter(|it| !known.contains_key(*it)).cloned());
            for name in missing {
                match inputs.iter().find(|(own, _)| *own == name) {
                    Some((_, value)) => known.extend([(name, Summary::of(value))]),
                    None => known.extend(summarise(&[name])?),
                }
            }
            match NonFinite::at(node, &known) {
                found if found.is_origin => return Ok(Some(found)),
                found => first_carrier = first_carrier.or(Some(found)),
            }
        }
    }
    let is_harmless =
        network.outputs.iter().flat_map(|name| known.get(name)).all(Summary::is_finite);
    Ok(first_carrier.filter(|_| !is_harmless))
}

impl NonFinite {
    fn at(node: &NodeInfo, known: &BTreeMap<String, Summary>) -> Self {
        let summaries = |names: &[String]| -> Vec<(String, Summary)> {
            names.iter().filter_map(|name| Some((name.clone(), *known.get(name)?))).collect()
        };
        let (inputs, outputs) = (summaries(&node.reads), summaries(&node.writes));
        let have_nan = |all: &[(String, Summary)]| all.iter().any(|(_, it)| it.nans > 0);
        let is_origin =
            inputs.iter().all(|(_, it)| it.is_finite()) || have_nan(&outputs) && !have_nan(&inputs);
        Self {
            node: node.name.clone(),
            operator: node.operator.clone(),
            is_origin,
            inputs,
            outputs,
        }
    }
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_nan = self.outputs.iter().any(|(_, it)| it.nans > 0);
        let what = if has_nan { "NaN" } else { "an infinity" };
        write!(f, "node `{}` ({}) is the first to ", self.node, self.operator)?;
        match self.is_origin {
            true => write!(f, "make {what}")?,
            false => write!(f, "pass on {what}, which comes from an input or a constant")?,
        }
        for (role, values) in [("input", &self.inputs), ("output", &self.outputs)] {
            values.iter().try_for_each(|(name, it)| write!(f, "\n  {role} `{name}`: {it}"))?;
        }
        Ok(())
    }
}

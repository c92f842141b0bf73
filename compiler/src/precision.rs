//! Chooses the layers of a model that compute in lower precision, from the user's options.

use std::sync::Arc;

use anyshape_core::DType;
use anyshape_graph::Graph;
use anyshape_passes::precision::{self as pass, Kind, Layer, Lowered, Range};
use anyshape_runtime::{Error, ErrorKind, Result};
use wildmatch::WildMatch;

use crate::calibration::Calibration;

/// The type that the operands of matmuls, convolutions and attention are rounded to. Accumulation
/// and all other operators keep the model's own types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded: the model computes in the types that it states.
    #[default]
    F32,
    /// bfloat16: 8 significant bits, with the range of `f32`.
    Bf16,
    /// IEEE half precision: 11 significant bits, up to 65,504.
    F16,
    /// int8 for layers with constant weights, and `bf16` for the others.
    Int8,
    /// int16 for layers with constant weights. It is about as accurate as `f16`, and needs no calibration.
    Int16,
}

/// The type that weights and embedding tables are quantised to, with a scale for each short block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Weights {
    /// About a quarter of the size of `f32`.
    Int8,
    /// About a seventh of the size of `f32`.
    Int4,
}

/// The options that lower precision.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct PrecisionOptions {
    /// The operand type of matmuls, convolutions and attention.
    pub precision: Precision,
    /// The type that weights are stored in, if they are quantised.
    pub weights: Option<Weights>,
    /// Name patterns of the layers that keep full precision.
    pub kept: Vec<String>,
    /// The ranges of activations for int8. Without them, each call measures its own.
    pub calibration: Option<Arc<Calibration>>,
}

impl PrecisionOptions {
    /// Whether these options lower any precision.
    pub fn is_asked(&self) -> bool {
        self.precision != Precision::F32 || self.weights.is_some()
    }

    /// Lowers the precision of the chosen layers of `graph`. Without such options, `graph` is
    /// unchanged.
    pub fn apply(&self, graph: Graph) -> Result<Graph> {
        if self.calibration.is_some()
            && (self.precision != Precision::Int8 || self.weights == Some(Weights::Int4))
        {
            let problem = "a calibration is for the precision int8, without int4 weights";
            return Err(Error::new(ErrorKind::Options, problem));
        } else if !self.is_asked() {
            return Ok(graph);
        }
        let graph = pass::prepare(&graph).map_err(Error::bug)?;
        let layers = pass::layers(&graph);
        let ranges = match &self.calibration {
            Some(calibration) => calibration.ranges_for(&layers)?,
            None => vec![None; layers.len()],
        };
        let kept = self.exempt(&layers)?;
        let mut choices = layers.iter().zip(&ranges).zip(kept).map(|((layer, range), is_kept)| {
            if is_kept { Lowered::Kept } else { self.choose(layer, range.as_ref()) }
        });
        pass::lower(&graph, &mut choices).map_err(Error::bug)
    }

    /// The names of the layers that [`PrecisionOptions::apply`] lowers.
    pub fn lowered(&self, graph: &Graph) -> Result<Vec<String>> {
        let layers = pass::layers(&pass::prepare(graph).map_err(Error::bug)?);
        let kept = self.exempt(&layers)?;
        let lowered = layers
            .into_iter()
            .zip(kept)
            .filter(|(layer, is_kept)| !is_kept && self.choose(layer, None) != Lowered::Kept);
        Ok(lowered.map(|(layer, _)| layer.name).collect())
    }

    fn choose<'r>(&self, layer: &Layer, range: Option<&'r Range>) -> Lowered<'r> {
        let int8_activations = self.precision == Precision::Int8;
        match (layer.kind, self.precision, self.weights) {
            (Kind::Weighted, Precision::Int8, None | Some(Weights::Int8)) => Lowered::Int8(range),
            (Kind::Weighted | Kind::Table, _, Some(Weights::Int8)) => {
                Lowered::BlockQuantized { bits: 8, int8_activations }
            }
            (Kind::Weighted | Kind::Table, _, Some(Weights::Int4)) => {
                Lowered::BlockQuantized { bits: 4, int8_activations }
            }
            (Kind::Weighted, Precision::Int16, _) => Lowered::Int16,
            (Kind::Table, ..) | (_, Precision::F32 | Precision::Int16, _) => Lowered::Kept,
            (_, Precision::F16, _) => Lowered::Float16(DType::F16),
            (_, Precision::Bf16 | Precision::Int8, _) => Lowered::Float16(DType::BF16),
        }
    }

    /// For each layer, whether a pattern exempts it. A pattern that matches no layer is an error,
    /// since it is likely misspelt.
    fn exempt(&self, layers: &[Layer]) -> Result<Vec<bool>> {
        let mut kept = vec![false; layers.len()];
        for text in &self.kept {
            let (pattern, mut is_used) = (WildMatch::new(text), false);
            for (_, is_kept) in
                layers.iter().zip(&mut kept).filter(|(layer, _)| pattern.matches(&layer.name))
            {
                (*is_kept, is_used) = (true, true);
            }
            if !is_used {
                let example = layers
                    .last()
                    .map(|layer| format!(", such as `{}`; `*` stands for any text", layer.name));
                let problem = format!(
                    "`{text}` is not the name of a layer whose precision can be lowered{}",
                    example.unwrap_or_default()
                );
                return Err(Error::new(ErrorKind::Options, problem));
            }
        }
        Ok(kept)
    }
}

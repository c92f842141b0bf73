//! Chooses the layers of a model that compute in lower precision, from the user's options.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyshape_core::DType;
use anyshape_graph::Graph;
use anyshape_passes::precision::{self as pass, Kind, Layer, Lowered, Range};
use anyshape_runtime::{Error, ErrorKind, Result};
use anyshape_targets::{CpuSpec, Word};
use wildmatch::WildMatch;

use crate::Processor;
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
    /// int16 for attention and for layers with constant weights. It is about as accurate as `f16`, and needs no calibration.
    Int16,
}

impl Precision {
    /// Every precision with its name, from the most accurate down.
    const NAMED: [(Self, &str); 5] = [
        (Self::F32, "f32"),
        (Self::Int16, "int16"),
        (Self::F16, "f16"),
        (Self::Bf16, "bf16"),
        (Self::Int8, "int8"),
    ];

    /// About how many times as fast as `f32` a large layer of this kind is.
    fn speed(self, kind: Kind, processor: Processor) -> f64 {
        let has =
            |word| matches!(processor, Processor::Cpu(cpu) if CpuSpec::of(cpu).multiplies(word));
        match (self, kind, processor) {
            (Self::F32, ..) | (_, Kind::Table, _) | (Self::Int16, _, Processor::Gpu(_)) => 1.0,
            (Self::Int8, Kind::Weighted, Processor::Gpu(_)) => 12.0,
            (.., Processor::Gpu(_)) => 8.0,
            (Self::Int8, Kind::Weighted, _) if has(Word::Bytes) || has(Word::Centered) => 3.0,
            (Self::Bf16, Kind::Weighted, _) if has(Word::OddBf16) => 1.7,
            // NEON multiplies no more int16 in one instruction than it does f32.
            _ if !has(Word::Pairs) => 1.0,
            (Self::Int8, Kind::Weighted, _) => 1.9,
            (Self::Int16, Kind::Weighted, _) => 1.6,
            (Self::Int16, Kind::Attention, _) => 1.3,
            (Self::Bf16 | Self::Int8, ..) if has(Word::Bf16) => 1.7,
            _ => 1.0,
        }
    }

    /// The precisions that are worth their error for a layer of this kind, with their speeds, from `f32` to the
    /// fastest.
    fn ladder(kind: Kind, processor: Processor) -> Vec<(Self, f64)> {
        let mut rungs = Vec::from(Self::NAMED.map(|(it, _)| (it, it.speed(kind, processor))));
        rungs.dedup_by(|next, kept| next.1 < 1.15 * kept.1);
        rungs
    }

    /// What to tell a user who asks for this precision where it gains nothing.
    pub(crate) fn advice(self, processors: &[Processor]) -> Option<String> {
        let is_useless =
            self != Self::F32 && processors.iter().all(|&it| self.speed(Kind::Weighted, it) <= 1.0);
        let best = *processors.last().filter(|_| is_useless)?;
        let mut advice =
            format!("{self} is no faster than f32 on {best}, unless memory is the limit");
        if let Some((better @ (Self::Int16 | Self::F16), _)) =
            Self::ladder(Kind::Weighted, best).get(1)
        {
            advice += &format!("; {better} is faster, and as accurate");
        }
        Some(advice)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMED.iter().find(|(it, _)| it == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::NAMED.iter().find(|(_, name)| *name == text).map(|(it, _)| *it);
        let names = Self::NAMED.map(|(_, name)| name).join(", ");
        found.ok_or_else(|| {
            Error::new(ErrorKind::Options, format!("the precision is one of {names}, not `{text}`"))
        })
    }
}

/// A layer, with the precisions that it may take.
pub struct Choices {
    /// The layer's name.
    pub name: String,
    /// Each precision with the layer's estimated time in it, from `f32` to the fastest.
    pub ladder: Vec<(Precision, f64)>,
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
    /// Whether a search on samples has yet to fill in `layers`.
    pub is_automatic: bool,
    /// Name patterns of the layers that have a precision of their own. The last that matches counts.
    pub layers: Vec<(String, Precision)>,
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
        self.precision != Precision::F32
            || self.weights.is_some()
            || self.is_automatic
            || !self.layers.is_empty()
    }

    /// Lowers the precision of the chosen layers of `graph`. Without such options, `graph` is
    /// unchanged.
    pub fn apply(&self, graph: Graph) -> Result<Graph> {
        if self.is_automatic {
            let problem =
                "the precision `auto` is for `compile` and `verify`, with --max-error and --inputs";
            return Err(Error::new(ErrorKind::Options, problem));
        } else if self.calibration.is_some()
            && (self.precision != Precision::Int8 && self.layers.is_empty()
                || self.weights == Some(Weights::Int4))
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
        let precisions = self.of_layers(&layers)?;
        let mut choices = layers
            .iter()
            .zip(&ranges)
            .zip(precisions)
            .map(|((layer, range), precision)| self.choose(layer, precision, range.as_ref()));
        pass::lower(&graph, &mut choices).map_err(Error::bug)
    }

    /// The names of the layers that [`PrecisionOptions::apply`] lowers.
    pub fn lowered(&self, graph: &Graph) -> Result<Vec<String>> {
        let layers = pass::layers(&pass::prepare(graph).map_err(Error::bug)?);
        let precisions = self.of_layers(&layers)?;
        let lowered = layers
            .into_iter()
            .zip(precisions)
            .filter(|(layer, precision)| self.choose(layer, *precision, None) != Lowered::Kept);
        Ok(lowered.map(|(layer, _)| layer.name).collect())
    }

    /// The layers that are not exempt, and that `processor` can speed up.
    pub fn choices(&self, graph: &Graph, processor: Processor) -> Result<Vec<Choices>> {
        let layers = pass::layers(&pass::prepare(graph).map_err(Error::bug)?);
        let free = layers
            .iter()
            .zip(self.of_layers(&layers)?)
            .filter(|(_, precision)| precision.is_some());
        let choices = free.map(|(layer, _)| {
            let ladder = Precision::ladder(layer.kind, processor).into_iter();
            Choices {
                name: layer.name.clone(),
                ladder: ladder.map(|(it, speed)| (it, layer.work / speed)).collect(),
            }
        });
        Ok(choices.filter(|it| it.ladder.len() > 1).collect())
    }

    fn choose<'r>(
        &self,
        layer: &Layer,
        precision: Option<Precision>,
        range: Option<&'r Range>,
    ) -> Lowered<'r> {
        let Some(precision) = precision else { return Lowered::Kept };
        let int8_activations = precision == Precision::Int8;
        match (layer.kind, precision, self.weights) {
            (Kind::Weighted, Precision::Int8, None | Some(Weights::Int8)) => Lowered::Int8(range),
            (Kind::Weighted | Kind::Table, _, Some(Weights::Int8)) => {
                Lowered::BlockQuantized { bits: 8, int8_activations }
            }
            (Kind::Weighted | Kind::Table, _, Some(Weights::Int4)) => {
                // No later layer averages out the error of a head.
                Lowered::BlockQuantized {
                    bits: if layer.is_head { 8 } else { 4 },
                    int8_activations,
                }
            }
            (Kind::Weighted | Kind::Attention, Precision::Int16, _) => Lowered::Int16,
            (Kind::Table, ..) | (_, Precision::F32 | Precision::Int16, _) => Lowered::Kept,
            (_, Precision::F16, _) => Lowered::Float16(DType::F16),
            (_, Precision::Bf16 | Precision::Int8, _) => Lowered::Float16(DType::BF16),
        }
    }

    /// The precision of each layer, or `None` if it is exempt. A pattern that matches no layer is an error,
    /// since it is likely misspelt.
    fn of_layers(&self, layers: &[Layer]) -> Result<Vec<Option<Precision>>> {
        let mut precisions = vec![Some(self.precision); layers.len()];
        let own = self.layers.iter().map(|(text, precision)| (text, Some(*precision)));
        for (text, precision) in own.chain(self.kept.iter().map(|text| (text, None))) {
            let (pattern, mut is_used) = (WildMatch::new(text), false);
            for (_, chosen) in
                layers.iter().zip(&mut precisions).filter(|(layer, _)| pattern.matches(&layer.name))
            {
                (*chosen, is_used) = (precision, true);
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
        Ok(precisions)
    }
}

//! Reduces an ONNX model on which we differ from a reference to a small one for a bug report.

use std::collections::BTreeSet;

use anyshape_onnx::{NodeInfo, OnnxFile};

use super::engine::{Engine, with_constants};
use super::{Progress, Shrink, Thresholds, Values, compare_values, usage};
use crate::error::Explain;
use crate::source::Source;
use crate::{AnyValue, Options, Result};

/// A small model and one call of it, on which the compiled code differs from the reference.
#[derive(Clone, Debug)]
pub struct Reduced {
    /// The contents of its ONNX file, which has no external data.
    pub model: Vec<u8>,
    /// The name and the operator of each of its nodes.
    pub nodes: Vec<(String, String)>,
    /// The call's inputs, in the model's order.
    pub inputs: Values,
    /// The reference's outputs.
    pub expected: Values,
}

/// How the parts of a model are run and judged.
struct Judge<'j> {
    reference: Engine<'j>,
    options: Options,
    thresholds: Thresholds,
}

#[derive(Clone)]
struct Example<'j> {
    model: OnnxFile,
    inputs: Values,
    judge: &'j Judge<'j>,
}

impl Example<'_> {
    fn nodes(&self) -> Vec<NodeInfo> {
        self.model.nodes().unwrap_or_default()
    }

    fn run(&self, engine: Engine<'_>) -> Result<Values> {
        engine.load(&Source::Onnx(self.model.clone().into()), &self.judge.options, &[])?(
            &self.inputs,
        )
    }

    /// Whether both engines run it, and an output differs.
    fn fails(&self) -> bool {
        let Ok(expected) = self.run(self.judge.reference) else { return false };
        self.run(Engine::Compiled).unwrap_or_default().iter().zip(&expected).any(
            |(ours, theirs)| {
                !self.judge.thresholds.violations(&compare_values(&ours.1, &theirs.1)).is_empty()
            },
        )
    }
}

impl Shrink for Example<'_> {
    type Value = String;

    fn outputs(&self) -> Vec<String> {
        self.model.outputs().into_iter().map(|output| output.name).collect()
    }

    fn computed(&self) -> Vec<String> {
        let (nodes, outputs) = (self.nodes(), self.outputs());
        let used: BTreeSet<_> = nodes.iter().flat_map(|node| &node.reads).chain(&outputs).collect();
        nodes.iter().flat_map(|node| &node.writes).filter(|it| used.contains(it)).cloned().collect()
    }

    fn part(&self, outputs: &[String], cut: Option<String>) -> Option<Self> {
        let mut given = self.inputs.clone();
        let model = match cut {
            None => self.model.part(outputs, None),
            Some(cut) => {
                let start = self.part(std::slice::from_ref(&cut), None)?;
                let (_, AnyValue::Tensor(value)) = start.run(self.judge.reference).ok()?.pop()?
                else {
                    return None;
                };
                given.push((cut.clone(), value.clone().into()));
                self.model.part(outputs, Some((&cut, &value)))
            }
        };
        let model = model.ok()?;
        let ports = model.inputs().into_iter().chain(model.inputs_with_defaults());
        let inputs = ports.filter_map(|port| given.iter().find(|(name, _)| *name == port.name));
        Some(Self { inputs: inputs.cloned().collect(), model, judge: self.judge })
    }
}

/// Reduces `model`, whose call on `inputs` fails `thresholds`. `suspect` is a value that may be the
/// first to differ.
pub fn reduce(
    (model, inputs): (&OnnxFile, &Values),
    suspect: Option<&String>,
    (reference, options, thresholds): (Engine<'_>, &Options, Thresholds),
    progress: Progress<'_>,
) -> Result<Reduced> {
    let inputs = with_constants(inputs, options);
    // These options name inputs, sizes and layers, which a part may lack.
    let mut options = Options { import: Default::default(), ..options.clone() }.cache(false);
    options.settings =
        anyshape_compiler::Settings { tf32: options.settings.tf32, ..Default::default() };
    let judge = Judge { reference, options, thresholds };
    let whole = Example { model: model.clone(), inputs, judge: &judge };
    let starts = suspect.map(|value| vec![value.clone()]).into_iter().chain([whole.outputs()]);
    let start = starts.filter_map(|outputs| whole.part(&outputs, None)).find(Example::fails);
    let start = start.ok_or_else(|| {
        usage("no output differs without the options on shapes, state and precision")
    })?;
    let least = start.shrunk(|example| {
        progress(&format!("reducing: trying {} nodes", example.nodes().len()));
        example.fails()
    });
    let expected = least.run(reference)?;
    let model = least.model.self_contained(&expected).map_err(Explain::explain)?;
    let nodes = least.nodes().into_iter().map(|node| (node.name, node.operator)).collect();
    Ok(Reduced { model: model.files().model.to_vec(), nodes, inputs: least.inputs, expected })
}

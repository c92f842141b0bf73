//! Maps a model's strings, sequences, maps and optionals to the tensors that its program has for them.

use std::collections::BTreeMap;

use anyshape_program::run::RunError;
use anyshape_program::values;

use super::Interface;
use crate::{AnyValue, DType, Error, ErrorKind, Outputs, Port, Result, Size, Tensor, ValueKind};

fn named<'p>(ports: &'p [Port], name: &str) -> Option<&'p Port> {
    ports.iter().find(|port| port.name == name)
}

/// `tensors`, with each of `composites` in place of the ports that encode it.
fn grouped(tensors: &[Port], composites: &[Port]) -> Vec<Port> {
    let mut replacements = BTreeMap::new();
    for port in composites {
        replacements.extend(port.kind.tensor_names(&port.name).into_iter().map(|it| (it, None)));
        replacements.insert(port.name.clone(), Some(port));
    }
    let shown = |port| replacements.get(Port::name(port)).copied().unwrap_or(Some(port));
    tensors.iter().filter_map(shown).cloned().collect()
}

impl Interface {
    /// The inputs and the outputs as the model's file has them.
    pub fn ports(&self) -> [Vec<Port>; 2] {
        [
            grouped(&self.inputs, &self.composite_inputs),
            grouped(&self.outputs, &self.composite_outputs),
        ]
    }

    /// The named tensors that encode `value` for the input `name`.
    pub fn encode(&self, name: &str, value: AnyValue) -> Result<Vec<(String, Tensor)>> {
        let port = named(&self.composite_inputs, name);
        let kind = port.map_or(&ValueKind::Tensor, Port::kind);
        let dtype = port.and_then(Port::dtype).unwrap_or(DType::I64);
        let rank = port.and_then(Port::shape).map_or(1, <[_]>::len);
        let tensors = values::encode(value, kind, dtype, rank);
        let tensors = tensors.map_err(|problem| RunError::Inputs(format!("`{name}` {problem}")))?;
        Ok(kind.tensor_names(name).into_iter().zip(tensors).collect())
    }

    /// The names of the tensors that encode the output `name`.
    pub fn tensors_of_output(&self, name: &str) -> Vec<String> {
        named(&self.composite_outputs, name)
            .map_or(&ValueKind::Tensor, Port::kind)
            .tensor_names(name)
    }

    /// The values that `outputs` encode.
    pub fn decode(&self, outputs: Outputs) -> Result<Outputs<AnyValue>> {
        let (mut rest, mut all) = (outputs.into_iter(), Vec::new());
        while let Some((name, first)) = rest.next() {
            let Some(Port { kind, .. }) = named(&self.composite_outputs, &name) else {
                all.push((name, first.into()));
                continue;
            };
            let others = rest.by_ref().take(kind.tensor_names("").len() - 1).map(|(_, it)| it);
            let parts = [first].into_iter().chain(others).map(|part| part.to_host());
            let value = values::decode(&parts.collect::<Result<Vec<_>, _>>()?, kind);
            let unfit = |why| Error::new(ErrorKind::Model, format!("output `{name}`: {why}"));
            let value = value.map_err(unfit)?;
            all.push((name, value));
        }
        Ok(Outputs(all))
    }

    /// The rank of the input whose first tensor is `tensors[at]`. For a sequence, that of its items.
    pub fn rank(&self, at: usize, tensors: &[Tensor]) -> usize {
        let port = self.inputs.get(at).and_then(|it| named(&self.composite_inputs, &it.name));
        match port.map(|port| port.kind.held()) {
            Some(ValueKind::Sequence(_)) => tensors[at + 1].shape().last().copied().unwrap_or(0),
            _ => tensors[at].shape().len(),
        }
    }

    /// Sets the flag of each optional input that a call gives, and fills the others with zeros.
    pub(super) fn complete_optionals(&self, tensors: &mut [Option<Tensor>]) -> Result<()> {
        let optionals = self.composite_inputs.iter().filter(|it| it.kind != *it.kind.held());
        for Port { name, kind, .. } in optionals {
            let parts =
                Vec::from_iter(kind.tensor_names(name).iter().flat_map(|it| self.input(it)));
            let [held @ .., flag] = &parts[..] else { continue };
            let is_given = held.iter().any(|&at| tensors[at].is_some());
            tensors[*flag].get_or_insert(Tensor::scalar(is_given.into()));
            for &at in held.iter().filter(|_| !is_given) {
                let size = |size: &Size| if let Size::Fixed(size) = size { *size } else { 0 };
                let shape = Vec::from_iter(self.inputs[at].shape.iter().flatten().map(size));
                let dtype = self.inputs[at].dtype.unwrap_or(DType::I64);
                tensors[at] = Some(Tensor::from_fn(dtype, &shape, |_| 0i64.into())?);
            }
        }
        Ok(())
    }
}

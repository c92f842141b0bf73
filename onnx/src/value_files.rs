//! Reads and writes single values as ONNX's protobuf messages, which is how its test data is stored.

use anyshape_core::{DType, Tensor};
use anyshape_program::run;
use anyshape_program::values::{AnyValue, Strings, ValueKind};
use prost::Message;

use crate::error::Error;
use crate::proto;
use crate::tensor::{self, STRING, Storage};

/// The name and value in a serialised `TensorProto`, or if `kind` is not that of a tensor, in a
/// `SequenceProto`, a `MapProto` or an `OptionalProto`.
pub fn read_value(bytes: &[u8], kind: &ValueKind) -> Result<(String, AnyValue), Error> {
    let other = |name: &str| Error::Invalid(format!("this is not an ONNX {name}Proto"));
    match kind {
        ValueKind::Tensor | ValueKind::Strings => {
            let stored = proto::Tensor::decode(bytes).ok().filter(|stored| stored.data_type != 0);
            let stored = stored.ok_or_else(|| other("Tensor"))?;
            Ok((stored.name.clone(), from_tensor(&stored)?))
        }
        ValueKind::Map { .. } => {
            let stored = proto::Map::decode(bytes).map_err(|_| other("Map"))?;
            Ok((stored.name.clone(), from_map(&stored)?))
        }
        ValueKind::Sequence(_) => {
            let stored = proto::Container::decode(bytes).map_err(|_| other("Sequence"))?;
            Ok((stored.name.clone(), AnyValue::Sequence(items(&stored)?)))
        }
        ValueKind::Optional(_) => {
            let stored = proto::Container::decode(bytes).map_err(|_| other("Optional"))?;
            let mut held = items(&stored)?;
            let value = held.pop().unwrap_or(AnyValue::None);
            if held.is_empty() { Ok((stored.name, value)) } else { Err(other("Optional")) }
        }
    }
}

fn from_tensor(stored: &proto::Tensor) -> Result<AnyValue, Error> {
    match stored.data_type {
        STRING => tensor::strings(stored).map(AnyValue::Strings),
        _ => Storage(None).tensor(stored).map(AnyValue::Tensor),
    }
}

fn items(stored: &proto::Container) -> Result<Vec<AnyValue>, Error> {
    let sequences = stored.sequences.iter().map(|it| items(it).map(AnyValue::Sequence));
    let maps = stored.maps.iter().map(from_map);
    stored.tensors.iter().map(from_tensor).chain(sequences).chain(maps).collect()
}

fn from_map(stored: &proto::Map) -> Result<AnyValue, Error> {
    let invalid = || Error::Invalid("a map needs one number or one string for each key".into());
    let keys = match stored.key_type {
        STRING => {
            Strings::new(&[stored.string_keys.len()], &stored.string_keys).map(AnyValue::from)
        }
        _ => Tensor::new(&[stored.keys.len()], &stored.keys).ok().map(AnyValue::from),
    };
    let (mut numbers, mut texts) = (Vec::new(), Vec::new());
    for item in items(&stored.values)? {
        match item {
            AnyValue::Tensor(x) if x.len() == 1 => numbers.push(x),
            AnyValue::Strings(all) if all.as_slice().len() == 1 => {
                texts.push(all.as_slice()[0].clone())
            }
            _ => return Err(invalid()),
        }
    }
    let dtype = numbers.first().map_or(DType::F32, Tensor::dtype);
    let values = match (numbers.len(), texts.len()) {
        (count, 0) if numbers.iter().all(|x| x.dtype() == dtype) => {
            run::stack(dtype, &[count], &numbers).ok().map(AnyValue::from)
        }
        (0, count) => Strings::new(&[count], texts).map(AnyValue::from),
        _ => None,
    };
    let (keys, values) = keys.zip(values).ok_or_else(invalid)?;
    Ok(AnyValue::Map { keys: keys.into(), values: values.into() })
}

/// `value` as the message that [`read_value`] reads for `kind`.
pub fn write_value(name: &str, value: &AnyValue, kind: &ValueKind) -> Vec<u8> {
    let name = name.to_owned();
    let mut stored = match (value, kind) {
        (AnyValue::Sequence(items), ValueKind::Sequence(_)) => container(items),
        _ => container(std::slice::from_ref(value)),
    };
    match (kind, stored.tensors.first(), stored.maps.first()) {
        (ValueKind::Tensor | ValueKind::Strings, Some(_), _) => {
            proto::Tensor { name, ..stored.tensors.remove(0) }.encode_to_vec()
        }
        (ValueKind::Map { .. }, _, Some(_)) => {
            proto::Map { name, ..stored.maps.remove(0) }.encode_to_vec()
        }
        _ => proto::Container { name, ..stored }.encode_to_vec(),
    }
}

fn container(items: &[AnyValue]) -> proto::Container {
    // The numbers are those of `SequenceProto.DataType`.
    let mut stored = proto::Container { elem_type: 1, ..Default::default() };
    for item in items {
        match item {
            AnyValue::Tensor(x) => stored.tensors.push(tensor::to_proto("", x)),
            AnyValue::Strings(all) => {
                stored.tensors.push(string_tensor(all.shape(), all.as_slice()))
            }
            AnyValue::Sequence(items) => {
                stored.elem_type = 3;
                stored.sequences.push(container(items));
            }
            AnyValue::Map { keys, values } => {
                stored.elem_type = 4;
                stored.maps.push(map(keys, values));
            }
            AnyValue::None => stored.elem_type = 0,
        }
    }
    stored
}

pub fn string_tensor(shape: &[usize], items: &[impl AsRef<str>]) -> proto::Tensor {
    proto::Tensor {
        dims: shape.iter().map(|&size| size as i64).collect(),
        data_type: STRING,
        string_data: items.iter().map(|item| item.as_ref().into()).collect(),
        ..Default::default()
    }
}

fn map(keys: &AnyValue, values: &AnyValue) -> proto::Map {
    let mut stored = proto::Map { values: container(&[]), ..Default::default() };
    match keys {
        AnyValue::Strings(all) => {
            (stored.key_type, stored.string_keys) = (STRING, all.as_slice().into())
        }
        AnyValue::Tensor(all) => {
            stored.key_type = DType::I64.onnx_number();
            stored.keys = all.scalars().map(|key| key.to_int() as i64).collect();
        }
        _ => {}
    }
    stored.values.tensors = match values {
        AnyValue::Strings(all) => {
            all.as_slice().chunks(1).map(|it| string_tensor(&[], it)).collect()
        }
        AnyValue::Tensor(all) => {
            all.scalars().map(|it| tensor::to_proto("", &Tensor::scalar(it))).collect()
        }
        _ => Vec::new(),
    };
    stored
}

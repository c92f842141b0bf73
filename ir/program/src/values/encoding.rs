//! Converts between a value and the tensors that encode it. `docs/values.md` specifies them.

use std::ops::Range;

use anyshape_core::{DType, Tensor};

use super::{AnyValue, Strings, ValueKind};
use crate::{run, strings};

type Result<T> = std::result::Result<T, String>;

/// The tensors that encode `value`, in the order of [`ValueKind::tensor_names`]. An optional's flag is
/// left out, and so is all of an empty one. `dtype` and `rank` describe the items of an empty sequence.
pub fn encode(value: AnyValue, kind: &ValueKind, dtype: DType, rank: usize) -> Result<Vec<Tensor>> {
    match (value, kind) {
        (AnyValue::None, ValueKind::Optional(_)) => Ok(Vec::new()),
        (value, ValueKind::Optional(inner)) => encode(value, inner, dtype, rank),
        (AnyValue::Tensor(tensor), ValueKind::Tensor) => Ok(vec![tensor]),
        (AnyValue::Strings(all), ValueKind::Strings) => strings::pack(all.shape(), all.as_slice()),
        (AnyValue::Sequence(items), ValueKind::Sequence(kind)) => {
            encode_sequence(&items, kind, dtype, rank)
        }
        (AnyValue::Map { keys, values }, ValueKind::Map { keys: key, values: value }) => {
            if keys.shape() != values.shape() {
                return Err("must have one value for each key".into());
            }
            Ok([encode(*values, value, dtype, 1)?, encode(*keys, key, DType::I64, 1)?].concat())
        }
        _ => Err(format!("must be {kind}")),
    }
}

fn encode_sequence(
    items: &[AnyValue],
    kind: &ValueKind,
    dtype: DType,
    rank: usize,
) -> Result<Vec<Tensor>> {
    let rank = items.iter().filter_map(AnyValue::shape).map(<[_]>::len).max().unwrap_or(rank);
    let (mut tensors, mut texts, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
    for item in items {
        match (item, kind) {
            (AnyValue::Tensor(x), ValueKind::Tensor) if x.dtype() != dtype => {
                return Err(format!("has an item that {}", run::mismatch(x.dtype(), dtype)));
            }
            (AnyValue::Tensor(x), ValueKind::Tensor) => tensors.push(x.to_host().map_err(text)?),
            (AnyValue::Strings(all), ValueKind::Strings) => texts.extend(all.as_slice()),
            _ => return Err(format!("has an item that is not {kind}")),
        }
        let shape = item.shape().unwrap_or_default();
        sizes.extend(std::iter::repeat_n(-1, rank - shape.len()));
        sizes.extend(shape.iter().map(|&size| size as i64));
    }
    let mut parts = if *kind == ValueKind::Strings {
        strings::pack(&[texts.len()], &texts)?
    } else {
        vec![run::stack(dtype, &[tensors.iter().map(Tensor::len).sum()], &tensors).map_err(text)?]
    };
    parts.insert(1, Tensor::new(&[items.len(), rank], &sizes).map_err(text)?);
    Ok(parts)
}

/// The value that `parts` encode. They are in the order of [`ValueKind::tensor_names`].
pub fn decode(parts: &[Tensor], kind: &ValueKind) -> Result<AnyValue> {
    Ok(match (kind, parts) {
        (ValueKind::Tensor, [tensor]) => tensor.clone().into(),
        (ValueKind::Strings, [starts, utf8]) => {
            Strings::new(starts.shape(), strings::unpack(starts, utf8)?).ok_or_else(damaged)?.into()
        }
        (ValueKind::Optional(inner), [held @ .., present]) => match present.as_slice() {
            Ok([true]) => decode(held, inner)?,
            _ => AnyValue::None,
        },
        (ValueKind::Map { keys, values }, _) => {
            let own = parts.split_at_checked(values.tensor_names("").len()).ok_or_else(damaged)?;
            AnyValue::Map {
                values: decode(own.0, values)?.into(),
                keys: decode(own.1, keys)?.into(),
            }
        }
        (ValueKind::Sequence(item), _) if matches!(**item, ValueKind::Map { .. }) => {
            let AnyValue::Map { keys, values } = decode(parts, item)? else {
                return Err(damaged());
            };
            let Some(&[rows, width]) = values.shape() else { return Err(damaged()) };
            let map = |row: usize| {
                let values = part(&values, row * width..(row + 1) * width, &[width])?.into();
                Ok(AnyValue::Map { keys: keys.clone(), values })
            };
            AnyValue::Sequence((0..rows).map(map).collect::<Result<_>>()?)
        }
        (ValueKind::Sequence(item), [data, shapes, rest @ ..]) => {
            decode_sequence(&decode(&[std::slice::from_ref(data), rest].concat(), item)?, shapes)?
        }
        _ => return Err(damaged()),
    })
}

fn decode_sequence(elements: &AnyValue, shapes: &Tensor) -> Result<AnyValue> {
    let &[count, rank] = shapes.shape() else { return Err(damaged()) };
    let (sizes, mut end) = (shapes.as_slice::<i64>().map_err(text)?, 0usize);
    let item = |position: usize| {
        // An item of a lower rank has -1 for each axis that it lacks.
        let sizes = sizes[position * rank..][..rank].iter();
        let (shape, start) = (Vec::from_iter(sizes.filter_map(|&n| n.try_into().ok())), end);
        end = end.saturating_add(shape.iter().copied().fold(1, usize::saturating_mul));
        part(elements, start..end, &shape)
    };
    (0..count).map(item).collect::<Result<_>>().map(AnyValue::Sequence)
}

/// A copy of some consecutive elements of `all`, in this shape.
fn part(all: &AnyValue, range: Range<usize>, shape: &[usize]) -> Result<AnyValue> {
    match all {
        AnyValue::Tensor(x) if range.end <= x.len() => {
            let bytes = range.start * x.dtype().size()..range.end * x.dtype().size();
            Ok(Tensor::from_bytes(x.dtype(), shape, &x.as_bytes()[bytes]).map_err(text)?.into())
        }
        AnyValue::Strings(all) if let Some(items) = all.as_slice().get(range) => {
            Ok(Strings::new(shape, items).ok_or_else(damaged)?.into())
        }
        _ => Err(damaged()),
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

fn damaged() -> String {
    "does not have the type that the model declares".into()
}

//! Converts ONNX Runtime's values to a model's inputs.

use anyshape::{AnyValue, DType, Error, ErrorKind, Result, Strings, Tensor, ValueKind};

use crate::ort::Value;

/// Converts `value`, of this `kind`, for the input `name`. A tensor of numbers is not copied if
/// `may_borrow` is set.
///
/// # Safety
///
/// With `may_borrow`, the result must not outlive `value`.
pub unsafe fn convert(
    name: &str,
    kind: &ValueKind,
    value: Value<'_>,
    may_borrow: bool,
) -> Result<AnyValue> {
    let unfit = |why: &str| Error::new(ErrorKind::Inputs, format!("`{name}` {why}"));
    // SAFETY: nothing is borrowed.
    let copy = |kind, part: Value<'_>| unsafe { convert(name, kind, part, false) };
    let shape = || Result::<_>::Ok(Vec::from_iter(value.ty()?.1.iter().map(|&size| size as usize)));
    Ok(match kind {
        ValueKind::Optional(_) if !value.is_present()? => AnyValue::None,
        _ if !value.is_present()? => return Err(unfit("has no value")),
        // SAFETY: the caller's promise covers it.
        ValueKind::Optional(held) => unsafe { convert(name, held, value, may_borrow) }?,
        ValueKind::Sequence(item) => AnyValue::Sequence(value.parts(|_, part| copy(item, part))?),
        ValueKind::Map { keys, values } => {
            let parts = value.parts(|n, part| copy(if n == 0 { keys } else { values }, part))?;
            let [keys, values] = <[_; 2]>::try_from(parts).map_err(|_| unfit("is not a map"))?;
            AnyValue::Map { keys: keys.into(), values: values.into() }
        }
        ValueKind::Strings => {
            let items: Option<Vec<_>> =
                value.strings()?.into_iter().map(|it| String::from_utf8(it).ok()).collect();
            let shape = shape()?;
            let strings = items.and_then(|items| Strings::new(&shape, items));
            strings.ok_or_else(|| unfit("holds a string that is not UTF-8"))?.into()
        }
        ValueKind::Tensor => {
            let dtype = DType::from_onnx_number(value.ty()?.0.into());
            let (dtype, bytes) =
                (dtype.ok_or_else(|| unfit("has an unknown type"))?, value.bytes()?);
            // Kernels need aligned elements, and 1 for true.
            let is_regular = bytes.as_ptr().addr().is_multiple_of(dtype.size())
                && (dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1));
            if may_borrow && is_regular {
                // SAFETY: the caller keeps the tensor within the value's life, and nothing writes to
                // an input during a call.
                unsafe { Tensor::borrowed(dtype, &shape()?, bytes) }?.into()
            } else {
                Tensor::from_bytes(dtype, &shape()?, bytes)?.into()
            }
        }
    })
}

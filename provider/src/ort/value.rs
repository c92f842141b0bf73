//! Reads ONNX Runtime's tensors and types.

use std::marker::PhantomData;
use std::ptr::null;

use anyshape::{Error, ErrorKind, Result};
use anyshape_onnx::proto;
use ort_sys::{ONNXType, OrtTensorTypeAndShapeInfo, OrtTypeInfo, OrtValue};

use super::{check, receive, slice, text};

/// ONNX's number for strings.
pub const STRING: i32 = 8;

/// ONNX's number for an element type. ONNX Runtime has the three newest in another order.
fn onnx_number(element: i32) -> i32 {
    match element {
        24 | 25 => element + 1,
        26 => 24,
        same => same,
    }
}

/// A tensor, a sequence, a map or an optional.
#[derive(Clone, Copy)]
pub struct Value<'v>(pub(super) *const OrtValue, pub(super) PhantomData<&'v ()>);

impl<'v> Value<'v> {
    /// False for an empty optional. Any other optional is the value that it holds.
    pub fn is_present(self) -> Result<bool> {
        Ok(!self.0.is_null() && get!(HasValue(self.0))? != 0)
    }

    /// Converts the items of a sequence, or the keys and then the values of a map.
    pub fn parts<T>(self, convert: impl Fn(usize, Value<'_>) -> Result<T>) -> Result<Vec<T>> {
        let allocator = get!(GetAllocatorWithDefaultOptions())?;
        let part = |index: usize| {
            let copy = get!(GetValue(self.0, index as i32, allocator))?;
            let converted = convert(index, Value(copy, PhantomData));
            invoke!(ReleaseValue(copy));
            converted
        };
        (0..get!(GetValueCount(self.0))?).map(part).collect()
    }

    /// ONNX's number for its element type, and its shape.
    pub fn ty(self) -> Result<(i32, &'v [i64])> {
        let (mut element, mut start, mut rank) = (0i32, null(), 0);
        let out = (&raw mut element).cast();
        call!(GetTensorElementTypeAndShapeDataReference(self.0, out, &mut start, &mut rank))?;
        // SAFETY: the sizes belong to the value.
        Ok((onnx_number(element), unsafe { slice(start, rank) }))
    }

    /// The elements of a tensor of numbers.
    pub fn bytes(self) -> Result<&'v [u8]> {
        let (start, len) = (get!(GetTensorData(self.0))?, get!(GetTensorSizeInBytes(self.0))?);
        // SAFETY: the elements belong to the value, and are on the host as our device is the CPU.
        Ok(unsafe { slice(start.cast(), len) })
    }

    /// The elements of a tensor of strings.
    pub fn strings(self) -> Result<Vec<Vec<u8>>> {
        let item = |index| {
            let mut item = vec![0u8; get!(GetStringTensorElementLength(self.0, index))?];
            call!(GetStringTensorElement(self.0, item.len(), index, item.as_mut_ptr().cast()))?;
            Ok(item)
        };
        (0..self.ty()?.1.iter().product::<i64>() as usize).map(item).collect()
    }
}

/// Converts a type to ONNX's message.
pub(super) fn read_type(info: *const OrtTypeInfo) -> Result<proto::Type> {
    let inner = |info: *mut OrtTypeInfo| {
        let ty = read_type(info);
        invoke!(ReleaseTypeInfo(info));
        ty.map(|ty| Some(Box::new(ty)))
    };
    let mut ty = proto::Type::default();
    match get!(GetOnnxTypeFromTypeInfo(info))? {
        ONNXType::ONNX_TYPE_TENSOR => {
            ty.tensor = Some(tensor_type(get!(CastTypeInfoToTensorInfo(info))?)?);
        }
        ONNXType::ONNX_TYPE_SEQUENCE => {
            let sequence = get!(CastTypeInfoToSequenceTypeInfo(info))?;
            let elem_type = inner(get!(GetSequenceElementType(sequence))?)?;
            ty.sequence = Some(proto::ContainerType { elem_type });
        }
        ONNXType::ONNX_TYPE_OPTIONAL => {
            let optional = get!(CastTypeInfoToOptionalTypeInfo(info))?;
            let elem_type = inner(get!(GetOptionalContainedTypeInfo(optional))?)?;
            ty.optional = Some(proto::ContainerType { elem_type });
        }
        ONNXType::ONNX_TYPE_MAP => {
            let map = get!(CastTypeInfoToMapTypeInfo(info))?;
            let key_type = receive(|out: *mut i32| invoke!(GetMapKeyType(map, out.cast())))?;
            let value_type = inner(get!(GetMapValueType(map))?)?;
            ty.map = Some(proto::MapType { key_type, value_type });
        }
        _ => return Err(Error::new(ErrorKind::Unsupported, "it is sparse, opaque or untyped")),
    }
    Ok(ty)
}

fn tensor_type(info: *const OrtTensorTypeAndShapeInfo) -> Result<proto::TensorType> {
    let element = receive(|out: *mut i32| invoke!(GetTensorElementType(info, out.cast())))?;
    let rank = get!(GetDimensionsCount(info))?;
    let (mut sizes, mut names) = (vec![0; rank], vec![null(); rank]);
    check(invoke!(GetDimensions(info, sizes.as_mut_ptr(), rank)))?;
    check(invoke!(GetSymbolicDimensions(info, names.as_mut_ptr(), rank)))?;
    let size = |(size, name): (i64, _)| proto::Size {
        value: (size >= 0).then_some(size),
        name: (size < 0).then(|| text(name)),
    };
    let dim = sizes.into_iter().zip(names).map(size).collect();
    // Without this question, a tensor of unknown rank looks like a scalar.
    let has_rank = invoke!(TensorTypeAndShape_HasShape(info));
    let shape = has_rank.then_some(proto::Shape { dim });
    Ok(proto::TensorType { elem_type: onnx_number(element), shape })
}

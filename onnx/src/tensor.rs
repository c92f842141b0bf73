//! Tensors as ONNX stores them: in typed lists, as raw bytes, or in files beside the model.

use std::ops::Range;

use anyshape_core::{AlignedBytes, DType, Tensor, TensorError, limits};
use anyshape_program::values::Strings;
use prost::Message;

use crate::error::Error;
use crate::files::{Contents, Files};
use crate::{data_files, proto};

/// The code of strings in `TensorProto.DataType`.
pub const STRING: i32 = 8;

/// The rest of `TensorProto.DataType`, beside those of [`DType`].
const UNSUPPORTED: [(i64, &str); 6] = [
    (0, "undefined"),
    (8, "string"),
    (14, "complex64"),
    (15, "complex128"),
    (27, "float6e2m3"),
    (28, "float6e3m2"),
];

/// Tensors smaller than a page are copied, which aligns them and keeps no mapped page in memory.
const MIN_SHARED: usize = 4096;

/// The element type with this code, or why there is none.
pub fn dtype(code: i64) -> Result<DType, String> {
    DType::from_onnx_number(code).ok_or_else(|| {
        match UNSUPPORTED.iter().find(|(own, _)| *own == code) {
            Some((_, name)) => format!("the element type {name} is not supported"),
            None => format!("the element type {code} is unknown"),
        }
    })
}

/// The name and value in a serialised `TensorProto`.
pub fn read_tensor(bytes: &[u8]) -> Result<(String, Tensor), Error> {
    let stored = proto::Tensor::decode(bytes).ok().filter(|stored| stored.data_type != 0);
    let stored = stored.ok_or_else(|| Error::Invalid("this is not an ONNX TensorProto".into()))?;
    let tensor = Storage(None).tensor(&stored)?;
    Ok((stored.name, tensor))
}

/// A serialised `TensorProto`.
pub fn write_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    to_proto(name, tensor).encode_to_vec()
}

pub fn to_proto(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: name.to_owned(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: tensor.dtype().onnx_number(),
        raw_data: Some(packed(tensor).into()),
        ..Default::default()
    }
}

/// The elements of a tensor of strings.
pub fn strings(stored: &proto::Tensor) -> Result<Strings, Error> {
    let shape = sizes(&stored.dims).map_err(|problem| invalid(stored, &problem))?;
    let items: Result<Vec<_>, _> = stored.string_data.iter().map(|it| str::from_utf8(it)).collect();
    let items = items.map_err(|_| invalid(stored, "it has a string that is not UTF-8"))?;
    let unfit = || format!("{} strings do not fill the shape {shape:?}", stored.string_data.len());
    Strings::new(&shape, items).ok_or_else(|| invalid(stored, &unfit()))
}

/// Where tensors keep their elements: in the files of a model, or else only in themselves.
#[derive(Clone, Copy)]
pub struct Storage<'f>(pub Option<&'f Files>);

impl<'f> Storage<'f> {
    pub fn tensor(&self, stored: &proto::Tensor) -> Result<Tensor, Error> {
        let invalid = |problem: String| invalid(stored, &problem);
        let dtype = dtype(stored.data_type.into()).map_err(invalid)?;
        let shape = sizes(&stored.dims).map_err(invalid)?;
        if stored.segment.is_some() {
            return Err(invalid("it is only a segment of a tensor, which is not supported".into()));
        }
        let copy = |bytes: &[u8]| unpacked(dtype, &shape, bytes);
        let within = |file: &Contents, range: Range<usize>| {
            if range.len() < MIN_SHARED || dtype.bits() < 8 {
                copy(&file[range])
            } else {
                file.tensor(dtype, &shape, range).map_err(|error| error.to_string())
            }
        };
        let tensor = if stored.data_location == 1 {
            let (file, range) = self.external(stored, stored_size(dtype, &shape))?;
            within(file, range)
        } else if let Some(raw) = stored.raw_data.as_ref().filter(|raw| !raw.is_empty()) {
            match self.locate(raw) {
                Some((file, range)) => within(file, range),
                None => copy(raw),
            }
        } else {
            copy(&listed(stored, dtype))
        };
        tensor.map_err(invalid)
    }

    /// The elements of a tensor that has external data, as they are stored.
    pub fn external_bytes(&self, stored: &proto::Tensor) -> Result<&'f [u8], Error> {
        let shape = sizes(&stored.dims).map_err(|problem| invalid(stored, &problem))?;
        // A type that we lack must state its length.
        let length = dtype(stored.data_type.into()).map_or(0, |dtype| stored_size(dtype, &shape));
        self.external(stored, length).map(|(file, range)| &file[range])
    }

    /// The raw elements of a tensor, if they lie in a mapped file.
    pub fn mapped(&self, stored: &proto::Tensor) -> Option<Contents> {
        let (file, range) = if stored.data_location == 1 {
            let (dtype, shape) = (dtype(stored.data_type.into()).ok()?, sizes(&stored.dims).ok()?);
            self.external(stored, stored_size(dtype, &shape)).ok()?
        } else {
            self.locate(stored.raw_data.as_ref()?)?
        };
        file.mapped_part(range)
    }

    /// A sparse tensor, with its zeros filled in.
    pub fn dense(&self, sparse: &proto::SparseTensor) -> Result<Tensor, Error> {
        let invalid = |problem: &str| invalid(&sparse.values, problem);
        let (values, indices) = (self.tensor(&sparse.values)?, self.tensor(&sparse.indices)?);
        let shape = sizes(&sparse.dims).map_err(|problem| invalid(&problem))?;
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        if count > limits::UNLISTED_ELEMENTS {
            let most = limits::UNLISTED_ELEMENTS;
            return Err(invalid(&format!("a sparse tensor may have at most {most} elements")));
        }
        // Indices are either positions, or one row of coordinates for each value.
        let extents = if indices.shape().len() == 2 { shape.clone() } else { vec![count] };
        if indices.len() != values.len() * extents.len() {
            return Err(invalid("it does not have one index for each value"));
        }
        let mut coordinates = indices.scalars();
        let (dtype, failed) = (values.dtype(), |error: TensorError| invalid(&error.to_string()));
        limits::expand(count * dtype.size()).map_err(Error::Memory)?;
        let mut bytes = AlignedBytes::for_tensor(dtype, &shape).map_err(failed)?;
        for value in values.scalars() {
            let position = extents.iter().try_fold(0usize, |position, &extent| {
                let i =
                    usize::try_from(coordinates.next()?.to_int()).ok().filter(|&i| i < extent)?;
                position.checked_mul(extent)?.checked_add(i)
            });
            let position = position.ok_or_else(|| invalid("an index is out of range"))?;
            value.write(&mut bytes[position * dtype.size()..]);
        }
        Tensor::from_aligned(dtype, &shape, bytes).map_err(failed)
    }

    /// Where `raw` lies in the model's own file.
    fn locate(&self, raw: &[u8]) -> Option<(&'f Contents, Range<usize>)> {
        let file = &self.0?.model;
        let start = raw.as_ptr().addr().checked_sub(file.as_ptr().addr())?;
        (start + raw.len() <= file.len()).then(|| (file, start..start + raw.len()))
    }

    fn external(
        &self,
        stored: &proto::Tensor,
        length: usize,
    ) -> Result<(&'f Contents, Range<usize>), Error> {
        // Readers differ in which of two entries they take.
        if let Some(key) = proto::repeated(stored.external_data.iter().map(|entry| &*entry.key)) {
            return Err(invalid(stored, &format!("its external data has the key `{key}` twice")));
        }
        let is_known = |key: &str| {
            ["location", "offset", "length", "checksum", "basepath"].contains(&key)
            // ONNX Runtime may store a packed copy beside the plain one.
            || key.starts_with("prepacked")
        };
        if let Some(entry) = stored.external_data.iter().find(|entry| !is_known(&entry.key)) {
            let problem = format!("its external data has the unknown key `{}`", entry.key);
            return Err(invalid(stored, &problem));
        }
        let entry = |key: &str| {
            let found = stored.external_data.iter().find(|entry| entry.key == key);
            found.map(|entry| String::from_utf8_lossy(&entry.value))
        };
        let number = |key: &str, default: usize| match entry(key) {
            Some(text) => text.parse().map_err(|_| invalid(stored, &format!("bad {key} `{text}`"))),
            None => Ok(default),
        };
        let location = entry("location").ok_or_else(|| invalid(stored, "it names no data file"))?;
        if !data_files::stays_inside(&location) {
            let problem = format!("its data file `{location}` is outside the model's folder");
            return Err(invalid(stored, &problem));
        }
        let Some((files, file)) = self.0.and_then(|it| Some((it, it.data.get(&*location)?))) else {
            let problem = format!("its data is in `{location}`, so load the model from a path");
            return Err(invalid(stored, &problem));
        };
        let unreadable = |problem: &str| Error::File {
            path: files.data_path(&location).unwrap_or_else(|| (*location).into()),
            problem: format!("{problem}; it is the data file of tensor `{}`", stored.name),
        };
        let file = file.as_ref().map_err(|problem| unreadable(problem))?;
        let start = number("offset", 0)?;
        // Some writers state a length of 0 where they do not know it.
        let stated = number("length", 0)?;
        let end = start.saturating_add(if stated == 0 { length } else { stated });
        if end > file.len() {
            return Err(unreadable(&format!("it has {} bytes, but needs {end}", file.len())));
        }
        Ok((file, start..end))
    }
}

fn invalid(stored: &proto::Tensor, problem: &str) -> Error {
    Error::Invalid(format!("tensor `{}`: {problem}", stored.name))
}

fn sizes(dims: &[i64]) -> Result<Vec<usize>, String> {
    if dims.len() > limits::RANK {
        return Err(format!("it has {} axes, and the limit is {}", dims.len(), limits::RANK));
    }
    let sizes: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    sizes.ok_or_else(|| format!("its shape {dims:?} has a negative size"))
}

fn stored_size(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.bits(), |bits, &size| bits.saturating_mul(size)).div_ceil(8)
}

/// In a file, elements of under 8 bits share a byte, from its low bits up.
fn packed(tensor: &Tensor) -> Vec<u8> {
    let bits @ ..8 = tensor.dtype().bits() else { return tensor.as_bytes().to_vec() };
    let join =
        |parts: &[u8]| parts.iter().rfold(0, |byte, part| (byte << bits) | (part % (1 << bits)));
    tensor.as_bytes().chunks(8 / bits).map(join).collect()
}

fn unpacked(dtype: DType, shape: &[usize], stored: &[u8]) -> Result<Tensor, String> {
    let tensor = match dtype.bits() {
        8.. => Tensor::from_bytes(dtype, shape, stored),
        _ if stored.len() != stored_size(dtype, shape) => {
            let given = stored.len();
            return Err(format!(
                "{given} bytes are not a packed {dtype} tensor of shape {shape:?}"
            ));
        }
        bits => AlignedBytes::for_tensor(dtype, shape).and_then(|mut elements| {
            for (parts, byte) in elements.chunks_mut(8 / bits).zip(stored) {
                for (place, part) in parts.iter_mut().enumerate() {
                    *part = byte >> (place * bits) & ((1 << bits) - 1);
                }
            }
            Tensor::from_aligned(dtype, shape, elements)
        }),
    };
    tensor.map_err(|error| error.to_string())
}

/// The raw bytes of a tensor whose elements are stored in one of `TensorProto`'s typed lists.
fn listed(stored: &proto::Tensor, dtype: DType) -> Vec<u8> {
    let bits: &mut dyn Iterator<Item = u64> = match dtype {
        DType::F32 => &mut stored.float_data.iter().map(|x| x.to_bits().into()),
        DType::F64 => &mut stored.double_data.iter().map(|x| x.to_bits()),
        DType::I64 => &mut stored.int64_data.iter().map(|&x| x as u64),
        DType::U32 | DType::U64 => &mut stored.uint64_data.iter().copied(),
        _ => &mut stored.int32_data.iter().map(|&x| x as u64),
    };
    bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size())).collect()
}

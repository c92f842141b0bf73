//! Reads NumPy's `.npy` and `.npz` files.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use anyshape_core::{AlignedBytes, foreign};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use zip::ZipArchive;

use super::Entry;
use crate::{AnyValue, DType, Strings, Tensor};

/// The longest header that NumPy itself reads.
const MAX_HEADER: usize = 10_000;

const NOT_NUMBERS: &str = "its elements are not plain numbers, bools or strings";

/// Reads the arrays of a `.npz` file. Those that were saved without a name, which NumPy calls
/// `arr_0`, `arr_1` and so on, get none and come first.
pub fn archive(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let damaged = |error| format!("it is not a whole .npz file: {error}");
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
    let entries = (0..archive.len()).map(|position| {
        let entry = archive.by_index(position).map_err(damaged)?;
        let Some(name) = entry.name().strip_suffix(".npy").map(str::to_owned) else {
            let other = format!("it is a zip archive in which `{}` is no array", entry.name());
            return Err(foreign::identify(bytes)
                .filter(|it| it.contains("PyTorch"))
                .map_or(other, str::to_owned));
        };
        Ok((name, array(entry)))
    });
    let mut named: BTreeMap<String, _> = entries.collect::<Result<_, _>>()?;
    let mut all: Vec<Entry> =
        (0..).map_while(|n| Some((None, named.remove(&format!("arr_{n}"))?))).collect();
    all.extend(named.into_iter().map(|(name, tensor)| (Some(name), tensor)));
    Ok(all)
}

/// Reads the array of a `.npy` file.
pub fn array(mut file: impl Read) -> Result<AnyValue, String> {
    let header = header(&mut file)?;
    let npyz::DType::Plain(ty) = header.dtype() else { return Err(NOT_NUMBERS.into()) };
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    // A string is a row of code points or bytes, padded with zeros.
    let mut stored_shape = shape.clone();
    let dtype = match ty.type_char() {
        kind @ (TypeChar::UnicodeStr | TypeChar::ByteStr) if ty.size_field() > 0 => {
            stored_shape.push(ty.size_field() as usize);
            Some(if kind == TypeChar::ByteStr { DType::U8 } else { DType::U32 })
        }
        TypeChar::Bool => Some(DType::Bool),
        kind @ (TypeChar::Int | TypeChar::Uint | TypeChar::Float) => {
            DType::from_name(&format!("{}{}", kind.to_str(), ty.size_field().saturating_mul(8)))
        }
        TypeChar::RawData => {
            return Err("it does not say what its elements are, as when NumPy saves bfloat16; \
                 save them in a .safetensors file"
                .into());
        }
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| format!("its element type {ty} is not supported"))?;
    let mut data =
        AlignedBytes::for_tensor(dtype, &stored_shape).map_err(|error| error.to_string())?;
    let unreadable = |error| format!("it does not hold all of its {dtype}{shape:?}: {error}");
    file.read_exact(&mut data).map_err(unreadable)?;
    // An archive checks its checksum once the end is reached.
    if file.read(&mut [0]).map_err(unreadable)? > 0 {
        return Err(format!("there are bytes after its {dtype}{shape:?}"));
    }
    if ty.endianness() == Endianness::Big {
        data.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let stored = Tensor::from_aligned(dtype, &stored_shape, data).map_err(|it| it.to_string())?;
    let column_major = |mut position: usize| {
        shape.iter().rev().fold(0, |from, &size| {
            let index = position % size;
            position /= size;
            from * size + index
        })
    };
    let place = |at| if header.order() == Order::C { at } else { column_major(at) };
    if let Some(&width) = stored_shape.get(shape.len()) {
        let texts = (0..stored.len() / width).map(|at| text(&stored, place(at) * width, width));
        let all = texts.collect::<Option<Vec<_>>>().and_then(|texts| Strings::new(&shape, texts));
        return all.map(AnyValue::Strings).ok_or("it has a string that is not Unicode".into());
    } else if header.order() == Order::C {
        return Ok(stored.into());
    }
    let ordered = Tensor::from_fn(dtype, &shape, |at| stored.get(place(at)));
    ordered.map(AnyValue::Tensor).map_err(|error| error.to_string())
}

/// The string in `width` elements from `start`, which are code points or the bytes of UTF-8.
fn text(all: &Tensor, start: usize, width: usize) -> Option<String> {
    let padded = match all.as_slice::<u32>() {
        Ok(points) => points[start..][..width].iter().map(|&it| char::from_u32(it)).collect(),
        Err(_) => String::from_utf8(all.as_bytes()[start..][..width].into()).ok(),
    };
    padded.map(|text: String| text.trim_end_matches('\0').to_owned())
}

/// Reads a `.npy` header, which `npyz` parses. That crate allocates any length that a header
/// claims, takes exponential time over nested brackets, and multiplies sizes unchecked, so those
/// three are checked first.
fn header(file: &mut impl Read) -> Result<NpyHeader, String> {
    let damaged = |error| format!("it is not a whole .npy file: {error}");
    let mut bytes = vec![0; 12];
    file.read_exact(&mut bytes).map_err(damaged)?;
    let start = if bytes[6] == 1 { 10 } else { 12 };
    let length = bytes[8..start].iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
    if !(2..=MAX_HEADER).contains(&length) {
        return Err(format!("its header cannot be {length} bytes long"));
    }
    bytes.resize(start + length, 0);
    file.read_exact(&mut bytes[12..]).map_err(damaged)?;
    let text = String::from_utf8_lossy(&bytes[start..]);
    if text.matches(['(', '[', '{']).count() > 2 {
        return Err(NOT_NUMBERS.into());
    } else if text.contains("|O") {
        return Err(
            "an array of Python objects is not supported; for strings, save .astype(str)".into()
        );
    }
    let mut sizes = text.split_once('(').map_or("", |(_, shape)| shape).split([',', ')']);
    let count = sizes.try_fold(1u64, |count, size| match size.trim().trim_end_matches('L') {
        digits if digits.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c)) => {
            count.checked_mul(digits.parse::<u64>().ok()?.max(1))
        }
        _ => Some(count),
    });
    count.ok_or("its shape is impossible")?;
    NpyHeader::from_reader(&bytes[..]).map_err(damaged)
}

//! Tensors of strings, and the built-in operators on them, which run on the host.
//!
//! A program holds strings as two tensors. `utf8` is a `u8` vector of strings, each followed by
//! [`END`]. `starts` is an `i64` tensor of positions in it. So kernels move strings by moving integers.

mod numbers;
mod operators;
mod patterns;

use anyshape_core::{DType, Tensor};
pub(crate) use operators::OPERATORS;

type Result<T, E = String> = std::result::Result<T, E>;

/// The byte that ends a string. It never occurs in UTF-8.
pub const END: u8 = 0xff;

/// The tensors `starts`, of this shape, and `utf8` that hold `items`.
pub fn pack(shape: &[usize], items: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Tensor>> {
    let (mut starts, mut utf8) = (Vec::new(), Vec::new());
    for item in items {
        starts.push(utf8.len() as i64);
        utf8.extend_from_slice(item.as_ref().as_bytes());
        utf8.push(END);
    }
    let parts = [Tensor::new(shape, &starts), Tensor::new(&[utf8.len()], &utf8)];
    parts.into_iter().map(|part| part.map_err(|error| error.to_string())).collect()
}

/// The strings that `starts` and `utf8` hold.
pub fn unpack<'t>(starts: &'t Tensor, utf8: &'t Tensor) -> Result<Vec<&'t str>> {
    let all = Packed::new(starts, utf8)?;
    let text = |at| str::from_utf8(all.get(at)?).map_err(|_| "a string is not UTF-8".to_owned());
    (0..all.starts.len()).map(text).collect()
}

/// Strings that are read in place, one at a time.
struct Packed<'t> {
    starts: &'t [[u8; 8]],
    utf8: &'t [u8],
}

impl<'t> Packed<'t> {
    fn new(starts: &'t Tensor, utf8: &'t Tensor) -> Result<Self> {
        if (starts.dtype(), utf8.dtype()) != (DType::I64, DType::U8) {
            return Err("strings are a tensor of i64 and one of u8".into());
        }
        Ok(Self { starts: starts.as_bytes().as_chunks().0, utf8: utf8.as_bytes() })
    }

    fn get(&self, position: usize) -> Result<&'t [u8]> {
        let start = i64::from_le_bytes(self.starts[position]);
        let rest = usize::try_from(start).ok().and_then(|start| self.utf8.get(start..));
        let string = rest.and_then(|rest| Some(&rest[..rest.iter().position(|&it| it == END)?]));
        string.ok_or_else(|| format!("no string that ends in the byte {END} starts at {start}"))
    }
}

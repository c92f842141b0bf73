//! Reads `.safetensors` files: the length of a JSON header, that header, and the tensors' bytes.
//!
//! The `safetensors` crate refuses a whole file if one element type is unknown to it, so the header is
//! parsed here.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Entry;
use crate::{DType, Tensor};

/// A tensor's description in the header.
#[derive(Deserialize)]
struct Stored {
    dtype: String,
    shape: Vec<usize>,
    /// Where its bytes start and end, counted from the end of the header.
    data_offsets: [usize; 2],
}

/// Reads every tensor of the file, sorted by name.
pub fn all(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let damaged = |problem: String| format!("it is not a whole .safetensors file: {problem}");
    let parts = bytes.split_first_chunk().and_then(|(length, rest)| {
        rest.split_at_checked(usize::try_from(u64::from_le_bytes(*length)).ok()?)
    });
    let (header, data) = parts.ok_or_else(|| damaged("it ends within its header".into()))?;
    let mut header: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(header).map_err(|error| damaged(error.to_string()))?;
    header.remove("__metadata__");
    let parse = |(name, value)| match Stored::deserialize(value) {
        Ok(stored) => Ok((name, stored)),
        Err(error) => Err(damaged(format!("in `{name}`, {error}"))),
    };
    let tensors: Vec<(String, Stored)> = header.into_iter().map(parse).collect::<Result<_, _>>()?;

    // No two tensors share bytes, so reading them all takes no more memory than the file.
    let mut ranges: Vec<[usize; 2]> = tensors.iter().map(|(_, it)| it.data_offsets).collect();
    ranges.sort_unstable();
    let end = ranges.iter().try_fold(0, |at, &[from, to]| (from == at && to >= from).then_some(to));
    if end != Some(data.len()) {
        return Err(damaged(format!("its tensors do not fill its {} bytes of data", data.len())));
    }
    Ok(tensors
        .into_iter()
        .map(|(name, stored)| (Some(name), stored.read(data).map(Into::into)))
        .collect())
}

impl Stored {
    fn read(&self, data: &[u8]) -> Result<Tensor, String> {
        let dtype = match self.dtype.as_str() {
            "F8_E4M3" => Some(DType::F8E4M3FN),
            // The format would pack types of fewer than 8 bits, which a tensor does not.
            other => DType::from_name(&other.to_lowercase().replace('_', ""))
                .filter(|dtype| *dtype == DType::Bool || dtype.bits() >= 8),
        };
        let dtype =
            dtype.ok_or_else(|| format!("its element type {} is not supported", self.dtype))?;
        let [from, to] = self.data_offsets;
        Tensor::from_bytes(dtype, &self.shape, &data[from..to]).map_err(|error| error.to_string())
    }
}

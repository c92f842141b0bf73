//! The file of a saved state. `docs/generation.md` specifies it.

use std::io::{self, Read, Write};

use anyshape_core::{AlignedBytes, Tensor};

use super::row::{Row, Value};
use super::schema::Schema;
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"\x89ANYSTA\n";
const VERSION: u32 = 1;

/// The longest name of a model or of an input.
const LONGEST_NAME: usize = 1 << 16;

/// A reader or a writer, and the checksum of what has passed through it.
struct Summed<T>(T, crc32fast::Hasher);

impl<W: Write> Summed<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.update(bytes);
        self.0.write_all(bytes)
    }

    fn put_number(&mut self, number: usize) -> io::Result<()> {
        self.put(&(number as u64).to_le_bytes())
    }

    fn put_text(&mut self, text: &str) -> io::Result<()> {
        self.put_number(text.len()).and_then(|()| self.put(text.as_bytes()))
    }
}

fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::File, format!("cannot load the state: {why}"))
}

fn damaged() -> Error {
    refusal("it was altered or damaged")
}

impl<R: Read> Summed<R> {
    fn take(&mut self, bytes: &mut [u8]) -> Result<()> {
        let why = |error: io::Error| {
            if error.kind() == io::ErrorKind::UnexpectedEof {
                refusal("it is cut short")
            } else {
                refusal(error)
            }
        };
        self.0.read_exact(bytes).map(|()| self.1.update(bytes)).map_err(why)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.take(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> Result<usize> {
        // No sum of a few such numbers overflows.
        Some(u64::from_le_bytes(self.array()?) as usize)
            .filter(|&number| number < 1 << 48)
            .ok_or_else(damaged)
    }

    fn text(&mut self) -> Result<Vec<u8>> {
        let mut text = vec![
            0;
            Some(self.number()?)
                .filter(|&length| length <= LONGEST_NAME)
                .ok_or_else(damaged)?
        ];
        self.take(&mut text).map(|()| text)
    }
}

impl Schema {
    /// The unit and the member of each binding, in the order of the inputs. Units differ from target to target.
    fn in_order(&self) -> Vec<(usize, usize)> {
        let units = self.units.iter().enumerate();
        let mut all = Vec::from_iter(units.flat_map(|(number, unit)| {
            (0..unit.members.len()).map(move |member| (number, member))
        }));
        all.sort_by_key(|&(unit, member)| self.units[unit].members[member].input);
        all
    }

    fn name_of(&self, (unit, member): (usize, usize)) -> &str {
        self.bindings.name(&self.units[unit].members[member])
    }

    pub fn write(&self, rows: &[Row], to: impl Write) -> Result<()> {
        let failed = |error| Error::new(ErrorKind::File, format!("cannot save the state: {error}"));
        let (mut to, order) =
            (Summed(io::BufWriter::new(to), crc32fast::Hasher::new()), self.in_order());
        let mut header = || {
            to.put(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
            to.put_text(&self.model)?;
            to.put_number(order.len())?;
            order.iter().try_for_each(|&place| to.put_text(self.name_of(place)))?;
            to.put_number(rows.len())
        };
        header().map_err(failed)?;
        for (row, &place) in rows.iter().flat_map(|row| order.iter().map(move |place| (row, place)))
        {
            to.put(&[row[place.0].is_some().into()]).map_err(failed)?;
            let Some(value) = &row[place.0] else { continue };
            let (tensor, [dropped, zeros]) =
                (self.read(place, value)?, value.pages().map_or([0; 2], |pages| pages.margins()));
            let mut numbers = [dropped, zeros].into_iter().chain(tensor.shape().iter().copied());
            numbers
                .try_for_each(|number| to.put_number(number))
                .and_then(|()| to.put(tensor.as_bytes()))
                .map_err(failed)?;
        }
        let checksum = to.1.clone().finalize();
        to.put(&checksum.to_le_bytes()).and_then(|()| to.0.flush()).map_err(failed)
    }

    pub fn load(&self, from: impl Read) -> Result<Vec<Row>> {
        let (mut from, order) =
            (Summed(io::BufReader::new(from), crc32fast::Hasher::new()), self.in_order());
        if from.array()? != *MAGIC {
            return Err(refusal("it is not a saved state"));
        }
        let version = u32::from_le_bytes(from.array()?);
        if version != VERSION {
            return Err(refusal(format!(
                "it has format version {version}, and this anyshape reads {VERSION}"
            )));
        } else if from.text()? != self.model.as_bytes() {
            return Err(refusal("it is of another model"));
        }
        let mut is_bound_alike = from.number()? == order.len();
        for &place in &order {
            is_bound_alike = is_bound_alike && from.text()? == self.name_of(place).as_bytes();
        }
        if !is_bound_alike {
            return Err(refusal("it was saved with other inputs bound"));
        }
        let mut rows = Vec::new();
        for _ in 0..from.number()? {
            let mut tensors =
                Vec::from_iter(self.units.iter().map(|unit| vec![None; unit.members.len()]));
            let mut margins = vec![[0; 2]; self.units.len()];
            for &(number, member) in &order {
                if from.array()? == [0] {
                    continue;
                }
                let unit = &self.units[number];
                margins[number] = [from.number()?, from.number()?];
                let shape: Vec<usize> =
                    unit.shape.iter().map(|_| from.number()).collect::<Result<_>>()?;
                if unit.rows.is_some_and(|axis| shape[axis] != 1) {
                    return Err(damaged());
                }
                let too_large = |error| {
                    Error::new(ErrorKind::Memory, format!("cannot load the state: {error}"))
                };
                let length =
                    shape.iter().fold(unit.dtype.size(), |bytes, &size| bytes.saturating_mul(size));
                let mut bytes = self
                    .account
                    .make_room(length)
                    .and_then(|()| AlignedBytes::zeroed(length))
                    .map_err(too_large)?;
                from.take(&mut bytes)?;
                tensors[number][member] = Some(Tensor::from_aligned(unit.dtype, &shape, bytes)?);
            }
            let values = Vec::from_iter(
                tensors.iter().map(|unit| Vec::from_iter(unit.iter().map(Option::as_ref))),
            );
            let unfit = |error: Error| {
                if error.kind() == ErrorKind::Inputs { refusal(error) } else { error }
            };
            let mut row = self
                .rows_of(&values)
                .map_err(|error| unfit(error.into()))?
                .pop()
                .unwrap_or(vec![None; self.units.len()]);
            for (unit, margins) in margins.into_iter().enumerate() {
                if let Some(Value::Paged(pages)) = &mut row[unit] {
                    pages
                        .set_margins(&super::pages::Geometry::new(self, unit), margins)
                        .ok_or_else(damaged)?;
                }
            }
            rows.push(row);
        }
        let checksum = from.1.clone().finalize();
        if from.array()? == checksum.to_le_bytes() { Ok(rows) } else { Err(damaged()) }
    }
}

//! The byte encoding of an artifact's description, which every version of the format shares.
//!
//! The macros [`structs`] and [`enums`] define a stored type together with its encoding.
//! `docs/artifact-format.md` specifies the bytes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::v1::{Dim, Polynomial};

/// How deep lists may nest. Decoding recurses, and so does the code that walks the result.
const MAX_DEPTH: usize = 1024;

/// Encodes `value`, whose [`Dim`]s refer to the table `dims`.
pub fn encode(value: &impl Wire, dims: &[Polynomial]) -> Vec<u8> {
    let mut writer = Writer { bytes: Vec::new(), dims, numbers: vec![0; dims.len()], defined: 0 };
    value.put(&mut writer);
    writer.bytes
}

/// Decodes all of `bytes`, and returns the value with the table that its [`Dim`]s refer to.
/// An entry of the table refers only to earlier entries.
pub fn decode<T: Wire>(bytes: &[u8]) -> Option<(T, Vec<Polynomial>)> {
    let mut reader = Reader { rest: bytes, dims: Vec::new(), depth: 0 };
    let value = T::get(&mut reader)?;
    reader.rest.is_empty().then_some((value, reader.dims))
}

/// The results of `each`, unless one is `None`. This is a third of the code of `collect`, which counts
/// since every stored type has its own copy.
pub fn try_list<A, B>(
    items: impl IntoIterator<Item = A>,
    mut each: impl FnMut(A) -> Option<B>,
) -> Option<Vec<B>> {
    let mut list = Vec::new();
    for item in items {
        list.push(each(item)?);
    }
    Some(list)
}

/// The state of [`encode`].
pub struct Writer<'d> {
    bytes: Vec<u8>,
    dims: &'d [Polynomial],
    /// Each dim's number in the file, counted from 1, or 0 until it has been written.
    numbers: Vec<usize>,
    /// How many dims have been written.
    defined: usize,
}

/// The state of [`decode`].
pub struct Reader<'b> {
    rest: &'b [u8],
    dims: Vec<Polynomial>,
    depth: usize,
}

/// A type with a byte encoding.
pub trait Wire: Sized {
    fn put(&self, to: &mut Writer<'_>);

    /// Returns `None` if the bytes end early or are not a valid encoding.
    fn get(from: &mut Reader<'_>) -> Option<Self>;

    fn put_all(values: &[Self], to: &mut Writer<'_>) {
        values.iter().for_each(|value| value.put(to));
    }

    fn get_all(count: usize, from: &mut Reader<'_>) -> Option<Vec<Self>> {
        try_list(0..count, |_| Self::get(from))
    }
}

impl Writer<'_> {
    fn list<T: Wire>(&mut self, values: &[T]) {
        values.len().put(self);
        T::put_all(values, self);
    }
}

impl<'b> Reader<'b> {
    fn bytes(&mut self) -> Option<&'b [u8]> {
        let count = usize::get(self)?;
        self.rest.split_off(..count)
    }
}

impl Wire for u8 {
    fn put(&self, to: &mut Writer<'_>) {
        to.bytes.push(*self);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        from.rest.split_off_first().copied()
    }

    fn put_all(values: &[Self], to: &mut Writer<'_>) {
        to.bytes.extend_from_slice(values);
    }

    fn get_all(count: usize, from: &mut Reader<'_>) -> Option<Vec<Self>> {
        from.rest.split_off(..count).map(<[u8]>::to_vec)
    }
}

/// LEB128.
impl Wire for u64 {
    fn put(&self, to: &mut Writer<'_>) {
        let mut rest = *self;
        while rest >= 0x80 {
            to.bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        to.bytes.push(rest as u8);
    }

    #[inline(never)]
    fn get(from: &mut Reader<'_>) -> Option<Self> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = u8::get(from)?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

/// Encodes `$ty` by converting it to `$stored`.
macro_rules! stored_as {
    ($($ty:ty as $stored:ty: $put:expr, $get:expr;)*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer<'_>) {
                let put: fn(&$ty) -> $stored = $put;
                put(self).put(to);
            }

            fn get(from: &mut Reader<'_>) -> Option<Self> {
                <$stored>::get(from).and_then($get)
            }
        }
    )*};
}

/// Defines structs that are encoded as their fields, in order.
macro_rules! structs {
    ($($name:ident { $($field:ident: $ty:ty),* $(,)? })*) => {$(
        pub struct $name {
            $(pub $field: $ty),*
        }

        impl $crate::artifact::wire::Wire for $name {
            fn put(&self, to: &mut $crate::artifact::wire::Writer<'_>) {
                $(self.$field.put(to);)*
            }

            fn get(from: &mut $crate::artifact::wire::Reader<'_>) -> Option<Self> {
                Some(Self { $($field: $crate::artifact::wire::Wire::get(from)?),* })
            }
        }
    )*};
}

/// Defines enums that are encoded as a one-byte tag, and then the fields of that variant.
macro_rules! enums {
    ($($name:ident { $($tag:literal => $variant:ident $(($($field:ident: $ty:ty),*))?,)* })*) => {$(
        pub enum $name {
            $($variant $(($($ty),*))?),*
        }

        impl $crate::artifact::wire::Wire for $name {
            fn put(&self, to: &mut $crate::artifact::wire::Writer<'_>) {
                match self {
                    $(Self::$variant $(($($field),*))? => {
                        u8::put(&$tag, to);
                        $($($field.put(to);)*)?
                    })*
                }
            }

            fn get(from: &mut $crate::artifact::wire::Reader<'_>) -> Option<Self> {
                match u8::get(from)? {
                    $($tag => Some(Self::$variant $(($(<$ty>::get(from)?),*))?),)*
                    _ => None,
                }
            }
        }
    )*};
}

pub(super) use {enums, structs};

stored_as! {
    bool as u8: |&flag| flag.into(), |byte| Some(byte != 0);
    u32 as u64: |&n| n.into(), |n| n.try_into().ok();
    usize as u64: |&n| n as u64, |n| n.try_into().ok();
    i64 as u64: |&n| (n << 1 ^ n >> 63) as u64, |n| Some((n >> 1) as i64 ^ -((n & 1) as i64));
    Range<usize> as (usize, usize): |range| (range.start, range.end), |(start, end)| Some(start..end);
}

macro_rules! texts {
    ($($ty:ty),*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer<'_>) {
                to.list(self.as_bytes());
            }

            #[inline(never)]
            fn get(from: &mut Reader<'_>) -> Option<Self> {
                str::from_utf8(from.bytes()?).ok().map(Self::from)
            }
        }
    )*};
}

texts!(String, Arc<str>);

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, to: &mut Writer<'_>) {
        to.list(self);
    }

    #[inline(never)]
    fn get(from: &mut Reader<'_>) -> Option<Self> {
        from.depth = Some(from.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        let items = T::get_all(usize::get(from)?, from);
        from.depth -= 1;
        items
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, to: &mut Writer<'_>) {
        to.list(self.as_slice());
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        match u8::get(from)? {
            0 => Some(None),
            1 => T::get(from).map(Some),
            _ => None,
        }
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, to: &mut Writer<'_>) {
        self.0.put(to);
        self.1.put(to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        Some((A::get(from)?, B::get(from)?))
    }
}

impl<K: Wire + Ord, V: Wire> Wire for BTreeMap<K, V> {
    fn put(&self, to: &mut Writer<'_>) {
        self.len().put(to);
        for (key, value) in self {
            key.put(to);
            value.put(to);
        }
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        Vec::get(from).map(Self::from_iter)
    }
}

/// A model's layers repeat a few dims many times, so only a dim's first use holds its polynomial,
/// after a 0. Later uses hold its number, counted from 1 in the order in which polynomials end.
impl Wire for Dim {
    fn put(&self, to: &mut Writer<'_>) {
        let (number, dims) = (to.numbers[self.0], to.dims);
        number.put(to);
        if number == 0 {
            dims[self.0].put(to);
            to.defined += 1;
            to.numbers[self.0] = to.defined;
        }
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        if let Some(earlier) = usize::get(from)?.checked_sub(1) {
            return (earlier < from.dims.len()).then_some(Self(earlier));
        }
        let polynomial = Polynomial::get(from)?;
        from.dims.push(polynomial);
        Some(Self(from.dims.len() - 1))
    }
}

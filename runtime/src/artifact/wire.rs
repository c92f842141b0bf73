//! How the values of a description become bytes.
//!
//! It is written out here and not derived, since stored files must outlive the IR's definitions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyshape_core::Dim;
use anyshape_core::dim::Atom;
use anyshape_core::limits::DIM_ATOMS;
use rustc_hash::FxHashMap;

/// How deep lists may nest. Reading recurses, and so does whatever walks the result.
const MAX_DEPTH: usize = 1024;

/// A dim can repeat earlier ones, and so double with every few bytes.
const MAX_ATOMS: usize = 256 * DIM_ATOMS;

#[derive(Default)]
pub struct Writer {
    bytes: Vec<u8>,
    /// The layers of a model repeat a few dims many times.
    dims: FxHashMap<Dim, usize>,
}

pub struct Reader<'b> {
    /// Of the format.
    pub version: u32,
    rest: &'b [u8],
    dims: Vec<Dim>,
    depth: usize,
}

/// A value that can be stored.
pub trait Wire: Sized {
    fn put(&self, to: &mut Writer);

    fn get(from: &mut Reader<'_>) -> Option<Self>;

    fn put_all(values: &[Self], to: &mut Writer) {
        values.iter().for_each(|value| value.put(to));
    }

    fn get_all(count: usize, from: &mut Reader<'_>) -> Option<Vec<Self>> {
        (0..count).map(|_| Self::get(from)).collect()
    }
}

impl Writer {
    pub fn finish(self) -> Vec<u8> {
        self.bytes
    }

    fn list<T: Wire>(&mut self, values: &[T]) {
        values.len().put(self);
        T::put_all(values, self);
    }
}

impl<'b> Reader<'b> {
    pub fn new(bytes: &'b [u8], version: u32) -> Self {
        Self { version, rest: bytes, dims: Vec::new(), depth: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    fn bytes(&mut self) -> Option<&'b [u8]> {
        let count = usize::get(self)?;
        self.rest.split_off(..count)
    }
}

impl Wire for u8 {
    fn put(&self, to: &mut Writer) {
        to.bytes.push(*self);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        from.rest.split_off_first().copied()
    }

    fn put_all(values: &[Self], to: &mut Writer) {
        to.bytes.extend_from_slice(values);
    }

    fn get_all(count: usize, from: &mut Reader<'_>) -> Option<Vec<Self>> {
        from.rest.split_off(..count).map(<[u8]>::to_vec)
    }
}

/// LEB128.
impl Wire for u64 {
    fn put(&self, to: &mut Writer) {
        let mut rest = *self;
        while rest >= 0x80 {
            to.bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        to.bytes.push(rest as u8);
    }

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

/// Stores `$ty` as `$stored`.
macro_rules! stored_as {
    ($($ty:ty as $stored:ty: $put:expr, $get:expr;)*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer) {
                let put: fn(&$ty) -> $stored = $put;
                put(self).put(to);
            }

            fn get(from: &mut Reader<'_>) -> Option<Self> {
                <$stored>::get(from).and_then($get)
            }
        }
    )*};
}

/// Stores each struct as its fields, in this order. A field that is left out does not compile.
macro_rules! records {
    ($($ty:ident { $($field:ident),* })*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer) {
                $(self.$field.put(to);)*
            }

            fn get(from: &mut Reader<'_>) -> Option<Self> {
                Some(Self { $($field: Wire::get(from)?),* })
            }
        }
    )*};
}

/// Stores each enum as a tag and the fields of that variant.
macro_rules! choices {
    ($($ty:ident { $($tag:literal => $variant:ident $(($($at:ident),*))? $({$($named:ident),*})?,)* })*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer) {
                match self {
                    $(Self::$variant $(($($at),*))? $({$($named),*})? => {
                        u8::put(&$tag, to);
                        $($($at.put(to);)*)?
                        $($($named.put(to);)*)?
                    })*
                }
            }

            fn get(from: &mut Reader<'_>) -> Option<Self> {
                match u8::get(from)? {
                    $($tag => {
                        $($(let $at = Wire::get(from)?;)*)?
                        $($(let $named = Wire::get(from)?;)*)?
                        Some(Self::$variant $(($($at),*))? $({$($named),*})?)
                    })*
                    _ => None,
                }
            }
        }
    )*};
}

pub(super) use {choices, records, stored_as};

stored_as! {
    usize as u64: |&n| n as u64, |n| n.try_into().ok();
    i64 as u64: |&n| (n << 1 ^ n >> 63) as u64, |n| Some((n >> 1) as i64 ^ -((n & 1) as i64));
    Range<usize> as (usize, usize): |range| (range.start, range.end), |(start, end)| Some(start..end);
}

macro_rules! texts {
    ($($ty:ty),*) => {$(
        impl Wire for $ty {
            fn put(&self, to: &mut Writer) {
                to.list(self.as_bytes());
            }

            fn get(from: &mut Reader<'_>) -> Option<Self> {
                str::from_utf8(from.bytes()?).ok().map(Self::from)
            }
        }
    )*};
}

texts!(String, Arc<str>);

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, to: &mut Writer) {
        to.list(self);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        from.depth = Some(from.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        let items = T::get_all(usize::get(from)?, from);
        from.depth -= 1;
        items
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, to: &mut Writer) {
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
    fn put(&self, to: &mut Writer) {
        self.0.put(to);
        self.1.put(to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        Some((A::get(from)?, B::get(from)?))
    }
}

impl<T: Wire> Wire for Arc<T> {
    fn put(&self, to: &mut Writer) {
        T::put(self, to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        T::get(from).map(Arc::new)
    }
}

impl<K: Wire + Ord + Clone, V: Wire + Clone> Wire for BTreeMap<K, V> {
    fn put(&self, to: &mut Writer) {
        Vec::from_iter(self.clone()).put(to);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        Vec::get(from).map(Self::from_iter)
    }
}

/// A constant, unless the dim is undefined, and each term's coefficient and factors.
type Polynomial = (Option<i64>, Vec<(i64, Vec<Atom>)>);

/// 0 and a definition, or the number of an earlier definition, counted from 1 as they end.
impl Wire for Dim {
    fn put(&self, to: &mut Writer) {
        if let Some(&number) = to.dims.get(self) {
            return number.put(to);
        }
        let terms = self.terms().iter().map(|term| (term.coefficient, term.factors.clone()));
        let polynomial: Polynomial =
            ((!self.is_undefined()).then(|| self.offset()), terms.collect());
        (0usize, polynomial).put(to);
        to.dims.insert(self.clone(), to.dims.len() + 1);
    }

    fn get(from: &mut Reader<'_>) -> Option<Self> {
        if let Some(earlier) = usize::get(from)?.checked_sub(1) {
            return from.dims.get(earlier).cloned();
        }
        let (constant, terms) = Polynomial::get(from)?;
        let term =
            |(times, factors): (i64, Vec<Atom>)| factors.into_iter().product::<Dim>() * times;
        let dim = terms.into_iter().map(term).sum::<Dim>() + constant;
        from.dims.push(dim.clone());
        (dim.size() <= MAX_ATOMS).then_some(dim)
    }
}

#[cfg(test)]
mod tests {
    use anyshape_core::Sym;

    use super::*;

    #[test]
    fn dims_come_back_equal_and_no_prefix_passes_for_them() {
        let [a, b] = [0, 1].map(|n| Dim::from(Sym::new(n)));
        let nested =
            Dim::select(a.le(&b) | b.equals(3), (&a * &b * -7).floor_div(&b + 1), a.max(5));
        let dims =
            vec![i64::MIN.into(), i64::MAX.into(), None.into(), &nested * &a, a.min(&b), nested];
        let mut writer = Writer::default();
        dims.put(&mut writer);
        let bytes = writer.finish();
        assert_eq!(Wire::get(&mut Reader::new(&bytes, 1)), Some(dims));
        assert!(
            (0..bytes.len())
                .all(|end| Vec::<Dim>::get(&mut Reader::new(&bytes[..end], 1)).is_none())
        );
    }
}

//! Converts between the runtime's own types and the stored types of the newest format version.
//!
//! A change to a runtime type breaks the build here, and leaves the file's layout alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyshape_core::dim::{Atom, Symbol};
use anyshape_core::limits::DIM_ATOMS;
use anyshape_core::{Cond, DType, Dim, Guard, Index, Port as Input, Sym, Tensor, TensorType};
use anyshape_program::run::{Fault, Signature};
use anyshape_program::{
    About, Block, Call, Kind, Launch, Native, Procedure, Slot, Step, Storage, Variant, View,
};
use anyshape_program::{Access, Append, RangeMap, Window};
use rustc_hash::FxHashMap;

use super::v2 as stored;
use super::wire::try_list;
use crate::image::{TargetCode, WeightEntry};
use crate::model::Interface;
use crate::state::{Binding, Bindings, Family, Keeping};
use crate::{Port, Size, ValueKind};

/// The largest dim that is loaded. A stored dim can repeat earlier ones, and so double in size
/// with every few bytes.
const MAX_ATOMS: usize = 256 * DIM_ATOMS;

/// A runtime type that has a stored form.
pub trait Convert: Sized {
    type Stored;

    fn store(&self, table: &mut DimTable) -> Self::Stored;

    /// Returns `None` if `stored` is not valid. `dims` comes from [`load_dims`].
    fn load(stored: Self::Stored, dims: &[Dim]) -> Option<Self>;
}

/// The distinct dims of a description that is being stored.
#[derive(Default)]
pub struct DimTable {
    pub polynomials: Vec<stored::Polynomial>,
    positions: FxHashMap<Dim, stored::Dim>,
}

/// Rebuilds a description's dims from its table.
pub fn load_dims(table: Vec<stored::Polynomial>) -> Option<Vec<Dim>> {
    let mut dims = Vec::with_capacity(table.len());
    for stored::Polynomial { constant, terms } in table {
        let terms = Vec::<(i64, Vec<Atom>)>::load(terms, &dims)?.into_iter();
        let terms = terms.map(|(times, factors)| factors.into_iter().product::<Dim>() * times);
        dims.push(Some(terms.sum::<Dim>() + constant).filter(|dim| dim.size() <= MAX_ATOMS)?);
    }
    Some(dims)
}

/// Implements [`Convert`] from two expressions.
macro_rules! conversions {
    ($($ty:ty as $stored:ty {
        |$value:pat_param, $table:pat_param| $store:expr,
        |$from:pat_param, $dims:pat_param| $load:expr $(,)?
    })*) => {$(
        impl Convert for $ty {
            type Stored = $stored;

            fn store(&self, $table: &mut DimTable) -> $stored {
                let $value = self;
                $store
            }

            fn load($from: $stored, $dims: &[Dim]) -> Option<Self> {
                $load
            }
        }
    )*};
}

/// Implements [`Convert`] for types that are stored as they are.
macro_rules! unchanged {
    ($($ty:ty),*) => {
        conversions! { $($ty as $ty { |value, _| value.clone(), |value, _| Some(value) })* }
    };
}

/// Implements [`Convert`] for structs whose stored form has the same name and fields.
macro_rules! same_fields {
    ($($name:ident { $($field:ident),* })*) => {
        conversions! {$(
            $name as stored::$name {
                |value, table| stored::$name { $($field: value.$field.store(table)),* },
                |from, dims| Some(Self { $($field: Convert::load(from.$field, dims)?),* }),
            }
        )*}
    };
}

/// Implements [`Convert`] for enums whose stored form has the same name and variants.
macro_rules! same_variants {
    ($($name:ident { $($variant:ident $(($($field:ident),*))?),* })*) => {
        conversions! {$(
            $name as stored::$name {
                |value, table| match value {
                    $(Self::$variant $(($($field),*))? => {
                        stored::$name::$variant $(($($field.store(table)),*))?
                    })*
                },
                |from, dims| Some(match from {
                    $(stored::$name::$variant $(($($field),*))? => {
                        Self::$variant $(($(Convert::load($field, dims)?),*))?
                    })*
                }),
            }
        )*}
    };
}

unchanged!(bool, u32, usize, i64, String, Arc<str>, Range<usize>, Vec<u8>);

same_fields! {
    Interface {
        inputs, outputs, shapes, metadata, shared_names, bindings, composite_inputs,
        composite_outputs, defaults, joined_by, provenance
    }
    Port { name, dtype, shape, kind }
    Bindings { all, signature, types, families, joint_launches, ties }
    Binding { output, input, axis, keeping }
    Family { block, strides, grows, length }
    WeightEntry { dtype, shape, range }
    TargetCode { target, kernels, objects, blocks, procedure, cubins, backend }
    Block { threads, shared_bytes, starts_early }
    Procedure { signature, inherited, guards, slots, steps, outputs, dropped_axes }
    Signature { inputs, symbols }
    Input { name, ty }
    TensorType { dtype, shape }
    Symbol { name, min, max }
    Guard { cond, origin }
    View { slot, ty }
    Launch { inputs, outputs, variants, about, append }
    Append { past, new, starts, added }
    About { number, operator, nodes, flops, bytes }
    Variant { when, schedule, kernel, dims, scratch, tasks, phases, work, faults, accesses }
    Access { buffer, maps }
    RangeMap { from, to, window }
    Window { step, before, reach }
    Native { name, signature, attributes, sizes }
    Call { kind, bodies, args, results, first_result, binds, origin }
}

same_variants! {
    Keeping { Replaced(why), InPlace(length), Paged(family) }
    Size { Fixed(size), Symbolic(text), Unknown }
    Storage { Input(position), Weight(position), CallNumber, Computed(ty), Result, Seed }
    Step { Launch(launch), Bind(slot), Call(call), Define(size) }
    Fault { Index(extent), DivisionByZero }
    Atom { Sym(sym), Index(index), Div(a, b), Min(a, b), Max(a, b), Select(cond, a, b) }
    Cond { Zero(dim), NonZero(dim), NonNegative(dim), All(parts), Any(parts) }
}

conversions! {
    DType as stored::DType { |dtype, _| dtype.name().into(), |name, _| Self::from_name(&name) }
    Slot as stored::Slot { |slot, _| slot.get() as u32, |n, _| Some(Self::new(n as usize)) }
    ValueKind as stored::ValueKind { |kind, _| store_kind(kind), |from, _| load_kind(from) }
    Sym as u32 { |sym, _| sym.get() as u32, |n, _| Some(Self::new(n as usize)) }
    Index as u32 { |index, _| index.get() as u32, |n, _| Some(Self::new(n as usize)) }
    Arc<Bindings> as stored::Bindings {
        |bindings, table| Bindings::store(bindings, table),
        |from, dims| Bindings::load(from, dims).map(Arc::new),
    }
    Tensor as stored::Tensor {
        |tensor, table| stored::Tensor {
            dtype: tensor.dtype().store(table),
            shape: tensor.shape().into(),
            bytes: tensor.as_bytes().into(),
        },
        |from, dims| Self::from_bytes(DType::load(from.dtype, dims)?, &from.shape, &from.bytes).ok(),
    }
    Kind as stored::Kind {
        |kind, table| match kind {
            Self::If(cond) => stored::Kind::If(cond.store(table)),
            Self::Loop { carried } => stored::Kind::Loop(*carried),
            Self::Native(native) => stored::Kind::Native(native.store(table)),
        },
        |from, dims| match from {
            stored::Kind::If(cond) => Cond::load(cond, dims).map(Self::If),
            stored::Kind::Loop(carried) => Some(Self::Loop { carried }),
            stored::Kind::Native(native) => Native::load(native, dims).map(Self::Native),
        },
    }
}

fn store_kind(kind: &ValueKind) -> stored::ValueKind {
    let (tag, parts) = match kind {
        ValueKind::Tensor => (0, vec![]),
        ValueKind::Strings => (1, vec![]),
        ValueKind::Sequence(item) => (2, vec![item]),
        ValueKind::Map { keys, values } => (3, vec![keys, values]),
        ValueKind::Optional(inner) => (4, vec![inner]),
    };
    stored::ValueKind { tag, parts: parts.into_iter().map(|part| store_kind(part)).collect() }
}

fn load_kind(stored: stored::ValueKind) -> Option<ValueKind> {
    let parts: Option<Vec<_>> =
        stored.parts.into_iter().map(|it| load_kind(it).map(Box::new)).collect();
    Some(match (stored.tag, &parts?[..]) {
        (0, []) => ValueKind::Tensor,
        (1, []) => ValueKind::Strings,
        (2, [item]) => ValueKind::Sequence(item.clone()),
        (3, [keys, values]) => ValueKind::Map { keys: keys.clone(), values: values.clone() },
        (4, [inner]) => ValueKind::Optional(inner.clone()),
        _ => return None,
    })
}

impl Convert for Dim {
    type Stored = stored::Dim;

    fn store(&self, table: &mut DimTable) -> stored::Dim {
        if let Some(&known) = table.positions.get(self) {
            return known;
        }
        let terms =
            self.terms().iter().map(|term| (term.coefficient, term.factors.to_vec().store(table)));
        let (constant, terms) = ((!self.is_undefined()).then(|| self.offset()), terms.collect());
        let position = stored::Dim(table.polynomials.len());
        table.polynomials.push(stored::Polynomial { constant, terms });
        table.positions.insert(self.clone(), position);
        position
    }

    fn load(stored: stored::Dim, dims: &[Dim]) -> Option<Self> {
        dims.get(stored.0).cloned()
    }
}

impl<T: Convert> Convert for Vec<T> {
    type Stored = Vec<T::Stored>;

    fn store(&self, table: &mut DimTable) -> Self::Stored {
        self.iter().map(|item| item.store(table)).collect()
    }

    #[inline(never)]
    fn load(stored: Self::Stored, dims: &[Dim]) -> Option<Self> {
        try_list(stored, |item| T::load(item, dims))
    }
}

impl<T: Convert> Convert for Option<T> {
    type Stored = Option<T::Stored>;

    fn store(&self, table: &mut DimTable) -> Self::Stored {
        self.as_ref().map(|item| item.store(table))
    }

    fn load(stored: Self::Stored, dims: &[Dim]) -> Option<Self> {
        stored.map_or(Some(None), |item| T::load(item, dims).map(Some))
    }
}

impl<A: Convert, B: Convert> Convert for (A, B) {
    type Stored = (A::Stored, B::Stored);

    fn store(&self, table: &mut DimTable) -> Self::Stored {
        (self.0.store(table), self.1.store(table))
    }

    fn load((a, b): Self::Stored, dims: &[Dim]) -> Option<Self> {
        Some((A::load(a, dims)?, B::load(b, dims)?))
    }
}

impl<T: Convert> Convert for BTreeMap<String, T> {
    type Stored = BTreeMap<String, T::Stored>;

    fn store(&self, table: &mut DimTable) -> Self::Stored {
        self.iter().map(|(key, value)| (key.clone(), value.store(table))).collect()
    }

    fn load(stored: Self::Stored, dims: &[Dim]) -> Option<Self> {
        stored.into_iter().map(|(key, value)| Some((key, T::load(value, dims)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire;
    use super::*;

    #[test]
    fn dims_round_trip_and_no_prefix_of_their_bytes_decodes() {
        let [a, b] = [0, 1].map(|n| Dim::from(Sym::new(n)));
        let nested =
            Dim::select(a.le(&b) | b.equals(3), (&a * &b * -7).floor_div(&b + 1), a.max(5));
        let dims: Vec<Dim> =
            vec![i64::MIN.into(), i64::MAX.into(), None.into(), &nested * &a, a.min(&b), nested];
        let mut table = DimTable::default();
        let bytes = wire::encode(&dims.store(&mut table), &table.polynomials);
        let read = |bytes: &[u8]| {
            let (stored, table) = wire::decode(bytes)?;
            Vec::<Dim>::load(stored, &load_dims(table)?)
        };
        assert_eq!(read(&bytes), Some(dims));
        assert!((0..bytes.len()).all(|end| read(&bytes[..end]).is_none()));
    }
}

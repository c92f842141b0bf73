//! What a model's states have in common: the parts of a row, and the axes of its rows and positions.

use std::sync::Arc;

use anyshape_core::dim::Atom;
use anyshape_core::{DType, Dim, Shape, Sym};
use anyshape_program::{Procedure, Step};

use super::{Binding, Bindings, Keeping};
use crate::account::Account;
use crate::program::Program;
use crate::{Error, ErrorKind, Result};

pub struct Schema {
    pub bindings: Arc<Bindings>,
    pub account: Arc<Account>,
    /// The hash of the model's source, by which a stored state names it.
    pub model: String,
    /// The families in order, and then each other binding.
    pub units: Vec<Unit>,
    /// The size of the batch, and every symbol of the inputs that is tied to it.
    pub batch: Option<Dim>,
    pub batch_symbols: Vec<Sym>,
    /// The inputs that callers give, and the one size of theirs that counts the new tokens.
    pub free: Vec<Free>,
    pub tokens: Option<Dim>,
}

/// A part of each row: a family of paged caches, or one other binding.
pub struct Unit {
    pub members: Vec<Binding>,
    pub dtype: DType,
    pub shape: Shape,
    /// The axis of the rows, and that of the positions.
    pub rows: Option<usize>,
    pub axis: Option<usize>,
}

/// An input that is not state.
pub struct Free {
    pub position: usize,
    pub rows: Option<usize>,
    /// Each axis that grows with a cache, as a mask's does, with the number of that cache's unit.
    pub totals: Vec<(usize, usize)>,
}

impl Schema {
    pub fn new(bindings: Arc<Bindings>, program: &Program, model: String) -> Self {
        let Bindings { all, signature, types, families, .. } = &*bindings;
        let batch = Bindings::batch(types, |input| bindings.has_input(input)).map(Dim::from);
        let rows =
            |input: usize| types[input].shape.iter().position(|size| Some(size) == batch.as_ref());
        let family = |binding: &Binding| {
            if let Keeping::Paged(family) = binding.keeping { Some(family) } else { None }
        };
        let paged = (0..families.len())
            .map(|own| Vec::from_iter(all.iter().filter(|it| family(it) == Some(own)).cloned()));
        let others = all.iter().filter(|it| family(it).is_none()).map(|it| vec![it.clone()]);
        let unit = |members: Vec<Binding>| {
            let (Binding { input, axis, .. }, ty) = (&members[0], &types[members[0].input]);
            Unit {
                dtype: ty.dtype,
                shape: ty.shape.clone(),
                rows: rows(*input),
                axis: *axis,
                members,
            }
        };
        let units: Vec<Unit> = paged.chain(others).map(unit).collect();

        let free = Vec::from_iter((0..types.len()).filter(|&input| !bindings.has_input(input)));
        let declared = (0..types.len())
            .filter_map(|input| signature.inputs[input].ty.shape.get(rows(input)?)?.as_sym());
        let (batch_symbols, account) = (declared.collect(), program.account.clone());
        let free = Vec::from_iter(free.into_iter().map(|position| Free {
            position,
            rows: rows(position),
            totals: Vec::new(),
        }));
        let mut schema =
            Self { units, batch, batch_symbols, free, tokens: None, account, model, bindings };
        schema.tokens = schema.find_tokens(program.procedure());
        for input in 0..schema.free.len() {
            let sizes = schema.bindings.types[schema.free[input].position].shape.iter().enumerate();
            schema.free[input].totals = sizes
                .filter_map(|(axis, size)| {
                    Some((axis, schema.cache_tied_to(size, program.procedure())?))
                })
                .collect();
        }
        schema
    }

    /// Each cache that grows: the number of its unit, and its length before a call.
    fn pasts(&self) -> impl Iterator<Item = (usize, &Dim)> {
        let all = self.units.iter().enumerate().filter(|(number, _)| self.grows(*number));
        all.filter_map(|(number, unit)| Some((number, &unit.shape[unit.axis?])))
    }

    /// The size that a cache grows by, or else the first after the batch that an input has.
    fn find_tokens(&self, procedure: &Procedure) -> Option<Dim> {
        let sizes = self.free.iter().flat_map(|input| &self.bindings.types[input.position].shape);
        let mut sizes =
            sizes.filter(|size| size.as_sym().is_some() && Some(*size) != self.batch.as_ref());
        let added = |(number, past): (usize, &Dim)| {
            let Unit { members, axis, .. } = &self.units[number];
            match &members[0].keeping {
                Keeping::InPlace(length) => Some(length - past),
                Keeping::Paged(_) => {
                    procedure.outputs[members[0].output].1.ty.shape.get((*axis)?).cloned()
                }
                Keeping::Replaced(_) => None,
            }
        };
        let is_added = |size: &&Dim| {
            self.pasts()
                .filter_map(added)
                .any(|added| added.mentions(|atom| Some(atom) == size.as_atom()))
        };
        sizes.clone().find(is_added).or_else(|| sizes.next()).cloned()
    }

    /// The unit of the cache whose length an input's `size` is computed from, checked against or read along.
    fn cache_tied_to(&self, size: &Dim, procedure: &Procedure) -> Option<usize> {
        let is_own = |atom: &Atom| {
            matches!(atom, Atom::Sym(_))
                && [&self.batch, &self.tokens]
                    .iter()
                    .all(|other| other.as_ref().and_then(Dim::as_atom) != Some(atom))
        };
        let shares = |ours: &Dim, theirs: &Dim| {
            ours.mentions(|atom| is_own(atom) && theirs.mentions(|other| other == atom))
        };
        let mut conds = self.bindings.ties.clone();
        guards(procedure, &mut conds);
        let is_tied = |past: &Dim| {
            shares(size, past)
                || !self.sets_length(size)
                    && conds.iter().any(|cond| shares(size, cond) && shares(past, cond))
        };
        self.pasts().find(|(_, past)| is_tied(past)).map(|(unit, _)| unit)
    }

    /// The numbers of the unit that holds the input with this name, and of the member within it.
    pub fn find(&self, input: &str) -> Result<(usize, usize)> {
        let within = |(number, unit): (usize, &Unit)| {
            Some((number, unit.members.iter().position(|it| self.bindings.name(it) == input)?))
        };
        let unknown = || Error::new(ErrorKind::Inputs, format!("the state has no input `{input}`"));
        self.units.iter().enumerate().find_map(within).ok_or_else(unknown)
    }

    pub fn name(&self, unit: usize) -> &str {
        self.bindings.name(&self.units[unit].members[0])
    }

    /// Whether calls append to the unit with this number, if it is a cache.
    pub fn grows(&self, unit: usize) -> bool {
        self.bindings.families.get(unit).is_none_or(|family| family.grows)
    }

    /// Whether `size` is a whole length that an input gives to a cache, as GroupQueryAttention takes it.
    pub fn sets_length(&self, size: &Dim) -> bool {
        let mut lengths = self.bindings.families.iter().filter_map(|family| family.length.as_ref());
        let is_it = |atom: &Atom| Some(atom) == size.as_atom();
        Some(size) != self.tokens.as_ref() && lengths.any(|length| length.mentions(is_it))
    }
}

/// Collects the guards of `procedure` and of its bodies.
fn guards(procedure: &Procedure, conds: &mut Vec<Dim>) {
    conds.extend(procedure.guards.iter().map(|guard| Dim::from(guard.cond.clone())));
    for step in &procedure.steps {
        if let Step::Call(call) = step {
            call.bodies.iter().for_each(|body| guards(body, conds));
        }
    }
}

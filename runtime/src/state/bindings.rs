//! Which outputs of a model are fed back to inputs, and how the program wants each to be kept.

use anyshape_core::dim::Atom;
use anyshape_core::{Dim, Sym, TensorType};
use anyshape_program::Procedure;
use anyshape_program::run::Signature;

/// The bindings of outputs to inputs that make up a model's state.
///
/// The program takes the inputs of the source graph. A cache that is not replaced has a last axis of size 0
/// there, so that it gives its sizes and no data. Each family follows, with a pool for each of its caches and
/// then one table, and last comes a buffer for each cache that grows in place.
///
/// A paged cache's output holds only its new positions. After the outputs of the source graph, each family has
/// an `i64[n, 2]`, for all rows or for each: how many positions stay before the new ones, and the new length.
/// Zeros are appended to reach that length, or else the first positions are dropped.
#[derive(Clone)]
pub struct Bindings {
    /// Every binding.
    pub all: Vec<Binding>,
    /// The signature of the compiled graph, without the inputs that follow those of the source graph.
    pub signature: Signature,
    /// The type of each input of the source graph.
    pub types: Vec<TensorType>,
    /// The families of paged caches.
    pub families: Vec<Family>,
    /// The numbers of the launches that treat the items of a batch apart, in order.
    pub joint_launches: Vec<usize>,
    /// Sums of two symbols: the size of an input that is looked up, and a size of the state that the lookup spans.
    /// No guard ties a mask to a cache if a Gather reads it.
    pub ties: Vec<Dim>,
}

/// An output that is fed back to an input.
#[derive(Clone)]
pub struct Binding {
    /// The output's position.
    pub output: usize,
    /// The input's position.
    pub input: usize,
    /// The axis of the positions, if it is a cache.
    pub axis: Option<usize>,
    /// How it is kept.
    pub keeping: Keeping,
}

/// How a binding is kept from call to call.
#[derive(Clone)]
pub enum Keeping {
    /// Each call gives all of it anew, for this reason.
    Replaced(String),
    /// A call appends to one buffer, after which the cache has this length.
    InPlace(Dim),
    /// It lies in blocks that rows can share, with the other caches of this family.
    Paged(usize),
}

/// Caches of one type that always grow alike, and so share their blocks and their table.
///
/// The table is `i64[rows, positions]`, and holds the element of a pool at which each position starts.
#[derive(Clone)]
pub struct Family {
    /// The positions in a block.
    pub block: usize,
    /// The elements from each index to the next within a block, along each axis of a cache.
    pub strides: Vec<usize>,
    /// Whether calls append to it. Otherwise it is set whole, as an encoder's keys are.
    pub grows: bool,
    /// Its length after a call, unless that depends on a branch.
    pub length: Option<Dim>,
}

impl Family {
    /// The most positions in a row's blocks, if its length before a call is `past` and `most` bounds each size.
    pub fn most_positions(
        &self,
        past: &Dim,
        most: impl Fn(&Dim) -> Option<usize>,
    ) -> Option<usize> {
        // A call that succeeds can leave a cache longer than any call takes, but a branch does not tell how long.
        let length = self.length.as_ref()?;
        let is_window = (length - past)
            .mentions(|atom| Some(atom) == past.as_atom() || matches!(atom, Atom::Min(..)));
        let length = most(length)?;
        let history = if is_window { super::pages::HISTORY.max(length) + self.block } else { 0 };
        Some((length + history).next_multiple_of(self.block))
    }
}

impl Bindings {
    /// Whether the input at `position` is state.
    pub fn has_input(&self, position: usize) -> bool {
        self.all.iter().any(|binding| binding.input == position)
    }

    /// The name of a binding's input.
    pub fn name(&self, binding: &Binding) -> &str {
        &self.signature.inputs[binding.input].name
    }

    /// Whether the input with this name is state.
    pub fn has_name(&self, input: &str) -> bool {
        self.all.iter().any(|binding| self.name(binding) == input)
    }

    /// Whether the output at `position` is state.
    pub fn has_output(&self, position: usize) -> bool {
        self.all.iter().any(|binding| binding.output == position)
    }

    /// The size of the batch, among inputs with these `types` of which some are state: the first axis of another
    /// input, which the state shares.
    pub fn batch(types: &[TensorType], is_state: impl Fn(usize) -> bool) -> Option<Sym> {
        let (state, free): (Vec<_>, Vec<_>) =
            types.iter().enumerate().partition(|(at, _)| is_state(*at));
        let is_shared = |size: &&Dim| state.iter().any(|(_, ty)| ty.shape.contains(size));
        let is_plain = |size: &&Dim| {
            let uses = |ty: &TensorType| {
                Vec::from_iter(
                    ty.shape
                        .iter()
                        .filter(|own| own.mentions(|atom| Some(atom) == size.as_atom()))
                        .cloned(),
                )
            };
            types.iter().map(uses).all(|uses| uses.is_empty() || uses == [(*size).clone()])
        };
        let firsts = free.iter().filter_map(|(_, ty)| ty.shape.first());
        firsts.filter(is_shared).filter(is_plain).find_map(Dim::as_sym)
    }

    /// Says how a binding is kept, and why.
    pub fn explain(&self, binding: &Binding) -> String {
        match (&binding.keeping, binding.axis) {
            (Keeping::Replaced(why), None) => format!("replaced by each call, since {why}"),
            (Keeping::Replaced(why), Some(axis)) => {
                format!("grows along axis {axis}, and is copied by each call, since {why}")
            }
            (Keeping::InPlace(_), axis) => {
                format!("in one buffer, since each call appends along axis {}", axis.unwrap_or(0))
            }
            (&Keeping::Paged(family), axis) if self.families[family].grows => {
                format!(
                    "in blocks that rows share, since each call appends along axis {}",
                    axis.unwrap_or(0)
                )
            }
            (Keeping::Paged(_), _) => {
                "in blocks that rows share, since it is set once and then only read".into()
            }
        }
    }

    /// Whether every position in these bindings exists in them and in `procedure`.
    pub(crate) fn describe(&self, procedure: &Procedure) -> bool {
        let exists = |binding: &Binding| {
            let rank = self.types.get(binding.input).map(|ty| ty.shape.len());
            let has_axis = binding.axis.is_some_and(|axis| Some(axis) < rank);
            rank.is_some()
                && binding.output < procedure.outputs.len()
                && match binding.keeping {
                    Keeping::Replaced(_) => has_axis || binding.axis.is_none(),
                    Keeping::InPlace(_) => has_axis,
                    Keeping::Paged(family) => {
                        has_axis
                            && self
                                .families
                                .get(family)
                                .is_some_and(|it| it.block > 0 && Some(it.strides.len()) == rank)
                    }
                }
        };
        let is_used = |family| {
            self.all.iter().any(|it| matches!(it.keeping, Keeping::Paged(own) if own == family))
        };
        self.signature.inputs.len() == self.types.len()
            && self.families.len() <= procedure.outputs.len()
            && self.all.iter().all(exists)
            && (0..self.families.len()).all(is_used)
    }
}

//! Keeps size expressions small by giving each large one a symbol of its own.
//!
//! A clamped slice mentions its axis's length twice, so a chain of slices doubles a size with each
//! link. Once a size outgrows [`MAX_ATOMS`], an [`Op::Define`] names it, and later sizes mention only
//! the name. The sizes of a graph then form a DAG that is linear in the graph.
//!
//! ```text
//! %5: f32[max(max(..) - 3, 0) + ..] = concat ..  =>  define size = max(max(..) - 3, 0) + ..
//!                                                    %5: f32[size] = concat ..
//! ```
//!
//! Only a node's type gets the name. Its operator keeps the expression, from which its needs are proved.

use anyshape_core::dim::Atom;
use anyshape_core::{Cond, Dim, Sym, TensorType};
use rustc_hash::FxHashMap;

use crate::NodeId;
use crate::{Graph, Op, Result};

/// A size of more atoms than this gets a symbol. A symbol hides the size's form from the prover, so
/// this leaves room for several clamps and strides in a row.
const MAX_ATOMS: usize = 24;

/// The most parts of different sizes in one concatenation. A wider one is a tree, whose inner sizes get
/// symbols, since each part's start would be a sum of all the sizes before it.
pub(crate) const MAX_SUMMED: usize = MAX_ATOMS + 1;

/// The most definitions that one proof looks through.
const MAX_EXPANSIONS: usize = 3;

/// The symbols that a graph's [`Op::Define`] nodes bind.
#[derive(Clone, Default)]
pub(crate) struct Definitions {
    by_symbol: FxHashMap<Sym, Dim>,
    by_size: FxHashMap<Dim, Sym>,
}

impl Definitions {
    pub(crate) fn insert(&mut self, sym: Sym, size: &Dim) {
        self.by_symbol.insert(sym, size.clone());
        self.by_size.insert(size.clone(), sym);
    }
}

impl Graph {
    /// An empty graph in which adding a node may define a symbol for a large size. Add all of its
    /// inputs first. Its bodies and its rebuilt copies name their large sizes too.
    pub fn naming_large_sizes() -> Self {
        Self { names_large_sizes: true, ..Self::default() }
    }

    /// Whether a concatenation of `parts` along `axis` must be a tree.
    pub(crate) fn is_too_wide(&self, axis: usize, parts: &[NodeId]) -> bool {
        let sizes = || parts.iter().map(|&part| &self[part].ty.shape[axis]).sum::<Dim>();
        self.names_large_sizes && parts.len() > MAX_SUMMED && sizes().terms().len() > MAX_SUMMED
    }

    /// `size`, or the symbol that stands for it if it is large and has one.
    fn known_name(&self, size: &Dim) -> Dim {
        match self.definitions.by_size.get(size) {
            Some(&sym) if size.size() > MAX_ATOMS => self.facts.simplify(&sym.into()),
            _ => size.clone(),
        }
    }

    /// `ty` with a symbol in place of each large size.
    pub(crate) fn with_named_sizes(&mut self, mut ty: TensorType) -> Result<TensorType> {
        for size in &mut ty.shape {
            // A guard may have equated an earlier name with a large size, so that a new one is needed.
            *size = self.known_name(size);
            if self.names_large_sizes && size.size() > MAX_ATOMS {
                *size = self.define_size("size", size)?;
            }
        }
        Ok(ty)
    }

    /// Adds a symbol called `name`, whose value is `size`.
    pub(crate) fn define_size(&mut self, name: &str, size: &Dim) -> Result<Dim> {
        let sym = self.facts.symbol(name, None);
        self.add(Op::Define(sym, size.clone()), &[])?;
        Ok(self.facts.simplify(&sym.into()))
    }

    /// Tells the prover what follows from `sym` being `size`: its range, or all of it if `size` is
    /// small, as when declared sizes have made it a constant.
    pub(crate) fn assume_definition(&mut self, sym: Sym, size: &Dim) -> Result<()> {
        let (name, (low, high)) = (Dim::from(sym), self.facts.range(size));
        let mut known = Vec::new();
        if size.size() <= MAX_ATOMS {
            known.push(name.equals(size));
        } else {
            let proved = || [1, 0].into_iter().find(|&least| self.facts.proves(&size.ge(least)));
            let low = i64::try_from(low).ok().filter(|&low| low > 0).or_else(proved);
            known.extend(low.map(|low| name.ge(low)));
            known.extend(i64::try_from(high).ok().map(|high| name.le(high)));
        }
        for cond in known {
            if !self.facts.proves(&cond) {
                self.assume(&cond)?;
            }
        }
        Ok(())
    }

    /// Whether `cond` can be proved once its latest defined symbols are replaced by their definitions.
    pub(crate) fn follows_from_definitions(&self, cond: &Cond) -> bool {
        let mut cond = cond.clone();
        for _ in 0..MAX_EXPANSIONS {
            let mut defined = Vec::new();
            cond.visit(&mut |atom| {
                if let Atom::Sym(sym) = atom {
                    defined.extend(self.definitions.by_symbol.get_key_value(sym));
                }
            });
            let latest = defined.iter().max_by_key(|(sym, _)| self.facts.position(**sym));
            let Some(&(&sym, size)) = latest.filter(|_| defined.len() <= MAX_EXPANSIONS) else {
                return false;
            };
            let expand = |atom: &Atom| (*atom == Atom::Sym(sym)).then(|| size.clone());
            cond = cond.map(&mut |dim| dim.substitute(&expand));
            if self.facts.proves(&cond) {
                return true;
            }
        }
        false
    }
}

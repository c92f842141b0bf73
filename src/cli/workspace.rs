//! Finds the most memory that a call within the declared ranges takes.

use anyshape_compiler::profiles::bound_by;
use anyshape_core::dim::{Atom, Env, Symbol};
use anyshape_core::{Cond, Dim, Facts};
use anyshape_program::Procedure;
use anyshape_runtime::unstable::{Bindings, Footprint, Keeping, thread_count};

use crate::Options;

/// How many launches are planned in the search for the exact worst case: about a second's worth.
const BUDGET: u128 = 2_000_000;

pub enum WorstCase {
    Found {
        bytes: usize,
        /// The sizes of a call that takes this much memory. Without them, the figure is an upper
        /// bound.
        at: Option<String>,
        /// Whether the figure leaves out steps whose sizes depend on data.
        partial: bool,
    },
    /// This size has no upper end.
    Open(String),
    Unreachable,
}

/// Finds the worst case. Memory is not monotonic in the sizes, so every call is planned, or if
/// there are too many, each buffer is bounded separately.
pub fn worst_case(procedure: &Procedure, state: Option<&Bindings>, options: &Options) -> WorstCase {
    let symbols = bound_by(&procedure.signature.inputs, &procedure.signature.symbols);
    // The sizes of a state's own buffers follow those of the model, and take no workspace.
    let is_of_state = |sym: usize| {
        state.is_some_and(|it| {
            it.signature
                .inputs
                .iter()
                .flat_map(|port| &port.ty.shape)
                .all(|size| size.syms_needed() <= sym)
        })
    };
    let tied: Vec<_> = (0..symbols.len())
        .map(|sym| if is_of_state(sym) { Some((1i64 << 40).into()) } else { tied(procedure, sym) })
        .collect();
    let free = || symbols.iter().zip(&tied).filter(|(_, tie)| tie.is_none()).map(|(it, _)| it);
    let choices = |symbol: &Symbol| Some(symbol.max?.abs_diff(symbol.min.unwrap_or(0)) as u128 + 1);
    // Call 0 has every size at its upper end.
    let call = |mut number: u128| {
        let mut syms = Vec::new();
        for (symbol, tie) in symbols.iter().zip(&tied) {
            let mut free = || {
                let below = number % choices(symbol)?;
                number /= choices(symbol)?;
                Some(symbol.max? - below as i64)
            };
            syms.push(tie.as_ref().map_or_else(&mut free, |size| size.eval(Env::new(&syms)))?);
        }
        Some(syms)
    };
    let (footprint, threads) = (Footprint::new(procedure), thread_count(options.threads));
    if let Some(bytes) = footprint.whole_bound(threads).filter(|_| footprint.is_partial()) {
        return WorstCase::Found { bytes, at: None, partial: false };
    }
    let cost = |number| call(number).and_then(|at| Some((footprint.bytes(&at, threads).ok()?, at)));
    let calls = free().try_fold(1u128, |calls, symbol| calls.checked_mul(choices(symbol)?));
    let worst = match calls.filter(|calls| *calls <= BUDGET / (procedure.steps.len() as u128 + 1)) {
        Some(calls) => (0..calls).filter_map(cost).max().map(|(bytes, at)| (bytes, Some(at))),
        None => footprint
            .bound(threads)
            .map(|bound| (bound, cost(0).filter(|(bytes, _)| *bytes == bound).map(|(_, at)| at))),
    };
    let Some((bytes, at)) = worst else {
        let open = free().find(|symbol| symbol.max.is_none());
        return open.map_or(WorstCase::Unreachable, |it| WorstCase::Open(it.name.to_string()));
    };
    let show = |syms: Vec<i64>| {
        let sizes = symbols
            .iter()
            .zip(syms)
            .take((0..symbols.len()).filter(|&sym| !is_of_state(sym)).count())
            .map(|(it, size)| format!("{}={size}", it.name));
        sizes.collect::<Vec<_>>().join(",")
    };
    WorstCase::Found { bytes, at: at.map(show), partial: footprint.is_partial() }
}

/// The expression in earlier symbols that a guard makes symbol number `sym` equal to.
fn tied(procedure: &Procedure, sym: usize) -> Option<Dim> {
    procedure.guards.iter().find_map(|guard| {
        let Cond::Zero(dim) = &guard.cond else { return None };
        dim.terms().iter().find_map(|term| {
            let ([Atom::Sym(own)], sign @ (1 | -1)) = (&term.factors[..], term.coefficient) else {
                return None;
            };
            let rest = Dim::from(*own) - dim * sign;
            (own.get() == sym && rest.syms_needed() <= sym).then_some(rest)
        })
    })
}

/// The most bytes of one row of state, if the declared ranges bound them.
pub fn of_state(bindings: &Bindings) -> Option<usize> {
    let mut facts = Facts::default();
    for Symbol { name, min, max } in &bindings.signature.symbols {
        let size = Dim::from(facts.symbol(name, *min));
        max.iter().for_each(|max| facts.assume(&size.le(*max)));
    }
    let most =
        |size: &Dim| usize::try_from(facts.range(size).1).ok().filter(|&most| most < 1 << 40);
    let batch = Bindings::batch(&bindings.types, |input| bindings.has_input(input)).map(Dim::from);
    bindings.all.iter().try_fold(0usize, |total, binding| {
        let ty = &bindings.types[binding.input];
        let size = |(axis, size): (usize, &Dim)| match &binding.keeping {
            _ if Some(size) == batch.as_ref() => Some(1),
            // A buffer doubles when it is full.
            Keeping::InPlace(length) if binding.axis == Some(axis) => Some(2 * most(length)?),
            &Keeping::Paged(family) if binding.axis == Some(axis) => {
                bindings.families[family].most_positions(size, most)
            }
            _ => most(size),
        };
        total.checked_add(
            ty.shape
                .iter()
                .enumerate()
                .map(size)
                .try_fold(ty.dtype.size(), |bytes, size| bytes.checked_mul(size?))?,
        )
    })
}

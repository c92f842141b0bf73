//! Finds the most memory that a call within the declared ranges takes.

use anyshape_ir::dim::{Atom, Env};
use anyshape_ir::program::Procedure;
use anyshape_ir::{Cond, Dim};
use anyshape_runtime::internal::{Footprint, thread_count};

use crate::Options;
use crate::profiles::bound_by;

/// How far below its end a size is tried, for a model that needs a multiple of something.
const NEAR: i64 = 64;

pub enum WorstCase {
    /// `partial` if it leaves out steps that depend on data.
    Found {
        bytes: usize,
        at: String,
        partial: bool,
    },
    /// This size has no upper end.
    Open(String),
    Unreachable,
}

/// Memory grows with every size but for the gaps between buffers, so the search stays near the top.
pub fn worst_case(procedure: &Procedure, options: &Options) -> WorstCase {
    let symbols = bound_by(&procedure.signature.inputs, &procedure.signature.symbols);
    let tied: Vec<_> = (0..symbols.len()).map(|sym| tied(procedure, sym)).collect();
    if let Some((open, _)) =
        symbols.iter().zip(&tied).find(|(it, tie)| it.max.is_none() && tie.is_none())
    {
        return WorstCase::Open(open.name.to_string());
    }
    let point = |lowered: &dyn Fn(usize) -> i64| {
        let mut syms = Vec::new();
        for (sym, (symbol, tie)) in symbols.iter().zip(&tied).enumerate() {
            let free = || Some((symbol.max? - lowered(sym)).max(symbol.min.unwrap_or(0)));
            syms.push(tie.as_ref().map_or_else(free, |size| size.eval(Env::new(&syms)))?);
        }
        Some(syms)
    };
    let (footprint, threads) = (Footprint::new(procedure), thread_count(options.threads));
    // Each set of sizes steps down together; with many sizes, those beyond the sixth stay on top.
    let sets = 0..1usize << symbols.len().min(6);
    let points = sets.flat_map(|set| (0..NEAR).map(move |by| (set, by)));
    let points = points
        .filter_map(|(set, by)| point(&|sym| if sym < 6 && set >> sym & 1 == 1 { by } else { 0 }));
    let points: std::collections::BTreeSet<Vec<i64>> = points.collect();
    let costs = points.into_iter().filter_map(|at| Some((footprint.bytes(&at, threads).ok()?, at)));
    costs.max().map_or(WorstCase::Unreachable, |(bytes, syms)| {
        let sizes =
            symbols.iter().zip(syms).map(|(symbol, size)| format!("{}={size}", symbol.name));
        WorstCase::Found {
            bytes,
            at: sizes.collect::<Vec<_>>().join(","),
            partial: footprint.is_partial(),
        }
    })
}

/// What a guard makes symbol number `sym` equal to, in those before it.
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

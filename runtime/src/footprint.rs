//! Computes how much memory a call needs without running it, at given sizes or in the worst case.

use anyshape_core::dim::Symbol;
use anyshape_core::{Cond, DType, Dim, Facts};
use anyshape_program::Step;
use anyshape_program::run::{DECLARED, RunError};
use anyshape_program::{Procedure, Storage, Variant};

use crate::plan::{BufferLayout, Plan, bytes_for, launches_of};
use crate::segment::{Segment, SegmentedProcedure};

/// Estimates the memory of a procedure's calls.
pub struct Footprint(SegmentedProcedure);

impl Footprint {
    /// Prepares estimates for `procedure`.
    pub fn new(procedure: &Procedure) -> Self {
        Self(SegmentedProcedure::new(procedure.clone()))
    }

    /// Whether some sizes or steps depend on data, so that [`Footprint::bytes`] leaves them out.
    pub fn is_partial(&self) -> bool {
        self.0.segments.len() > 1
    }

    /// The bytes of workspace and outputs in a call whose inputs give their symbols the values `syms`.
    pub fn bytes(&self, syms: &[i64], threads: usize) -> Result<usize, RunError> {
        let (segment, mut syms) = (&self.0.segments[0], syms.to_vec());
        segment.define_symbols(&self.0.procedure.signature, &mut syms)?;
        let plan = Plan::new(&self.0, segment, &syms, threads)?;
        Ok(plan.bytes + plan.owned_bytes)
    }

    /// An upper bound for [`Footprint::bytes`] within the declared ranges, if those bound every
    /// buffer.
    pub fn bound(&self, threads: usize) -> Option<usize> {
        self.bound_of(&self.0.segments[0], threads).map(|[workspace, owned]| workspace + owned)
    }

    /// An upper bound for a whole call, if the sizes that come from data are bounded too, as the number of
    /// packed tokens is, and it runs no body.
    pub fn whole_bound(&self, threads: usize) -> Option<usize> {
        if self.0.procedure.steps.iter().any(|step| matches!(step, Step::Call(_))) {
            return None;
        }
        let all: Vec<_> =
            self.0.segments.iter().map(|it| self.bound_of(it, threads)).collect::<Option<_>>()?;
        Some(all.iter().map(|it| it[0]).max()? + all.iter().map(|it| it[1]).sum::<usize>())
    }

    /// Upper bounds for the workspace of `segment`, and for the tensors that it allocates.
    fn bound_of(&self, segment: &Segment, threads: usize) -> Option<[usize; 2]> {
        let procedure = &self.0.procedure;
        let (worst_case_layout, facts) = (worst_case_layout(&self.0, segment)?, ranges(procedure));
        let scratch = |variant: &Variant| -> Option<usize> {
            let at = |dim: &Dim| dim.at(&[threads.into(), Dim::ZERO]);
            let when = facts.simplify_cond(&variant.when.map(&mut |dim| at(dim)));
            if when == Cond::FALSE {
                return Some(0);
            }
            let facts = facts.assuming(&when);
            let sizes = variant.scratch.iter();
            sizes.map(|(dtype, length)| most_bytes(&facts, *dtype, &[at(length)])).sum()
        };
        let mut variants = launches_of(procedure, segment).flat_map(|it| &it.variants);
        let scratch = variants.try_fold(0, |most, variant| Some(scratch(variant)?.max(most)))?;
        Some([worst_case_layout.end + threads * scratch, worst_case_layout.owned_bytes])
    }
}

/// The layout in which every buffer is as large as the declared ranges allow. Any call can use it,
/// so none needs more memory.
pub fn worst_case_layout(
    segmented: &SegmentedProcedure,
    segment: &Segment,
) -> Option<BufferLayout> {
    let procedure = &segmented.procedure;
    procedure.guards.iter().find(|guard| guard.origin.starts_with(DECLARED))?;
    let facts = ranges(procedure);
    let outputs = launches_of(procedure, segment).flat_map(|launch| &launch.outputs);
    let sizes = outputs.map(|slot| match &procedure.slots[slot.get()] {
        Storage::Computed(ty) => most_bytes(&facts, ty.dtype, &ty.shape),
        _ => Some(0),
    });
    Some(BufferLayout::new(segmented, segment, sizes.collect::<Option<_>>()?, &[]))
}

fn ranges(procedure: &Procedure) -> Facts {
    let mut facts = Facts::default();
    for Symbol { name, min, max } in &procedure.signature.symbols {
        let size = Dim::from(facts.symbol(name, *min));
        max.iter().for_each(|max| facts.assume(&size.le(*max)));
    }
    facts
}

fn most_bytes(facts: &Facts, dtype: DType, shape: &[Dim]) -> Option<usize> {
    let most = |size: &Dim| usize::try_from(facts.range(size).1.max(0)).ok();
    bytes_for(dtype, &shape.iter().map(most).collect::<Option<Vec<_>>>()?).ok()
}

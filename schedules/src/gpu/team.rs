//! Teams: GPU threads that cooperate on one row or one element, and combine their results with
//! shuffles.

use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Val, WARP};

use crate::scope::{Scope, quotient};

/// The longest row for one warp. The eight of a block then hold 32 KB of `f32`.
pub const LONGEST_FOR_WARP: i64 = 1024;

/// Loop iterations that are unrolled, so that their loads overlap.
const UNROLLED: i64 = 4;

/// Neighbouring threads: part of a warp, a warp, or the block.
#[derive(Clone, Copy)]
pub struct Team<'k> {
    /// A power of two.
    pub size: i64,
    /// The thread's number in the block.
    thread: Val<'k>,
}

impl<'k> Team<'k> {
    pub fn new(scope: &Scope<'k>, size: i64) -> Self {
        Self { size, thread: scope.builder().thread() }
    }

    /// A scope whose loops over vectors are shared by teams of this size.
    pub fn join(scope: &Scope<'k>, size: i64) -> Scope<'k> {
        Scope { team: Some(Self::new(scope, size)), ..scope.clone() }
    }

    pub fn name(self) -> &'static str {
        if self.size > WARP { "a block" } else { "a warp" }
    }

    /// The team's number in the block.
    pub fn number(self) -> Val<'k> {
        let b = self.thread.builder;
        if self.size == b.threads() {
            b.index(0)
        } else {
            quotient(self.thread, b.index(self.size))
        }
    }

    /// The thread's number in the team.
    pub fn member(self) -> Val<'k> {
        self.thread & (self.size - 1)
    }

    /// Gives each team one of `count` items. Returns the number of blocks.
    pub fn tasks(self, scope: &Scope<'k>, count: &Dim, body: impl FnOnce(Val<'k>)) -> Dim {
        let (b, teams) = (scope.builder(), scope.builder().threads() / self.size);
        b.tasks(|block| {
            let item = block * teams + self.number();
            b.when(if teams > 1 { item.lt(scope.int(count)) } else { b.constant(true) }, || {
                body(item)
            });
        });
        count.ceil_div(teams)
    }

    /// Loops over this member's share of `0..count`.
    pub fn each(self, count: Val<'k>, mut body: impl FnMut(Val<'k>)) {
        let (b, member) = (count.builder, self.member());
        if let Some(count) =
            count.as_const().map(|n| n.to_int() as i64).filter(|&n| n <= 2 * UNROLLED * self.size)
        {
            (0..count / self.size).for_each(|turn| body(member + turn * self.size));
            let rest = count % self.size;
            return b
                .when(b.constant(rest > 0) & member.lt(rest), || body(member + (count - rest)));
        }
        let groups = quotient(count, b.index(UNROLLED * self.size));
        b.range(0, groups, |group| {
            let first = group * (UNROLLED * self.size) + member;
            (0..UNROLLED).for_each(|turn| body(first + turn * self.size));
        });
        let turns = quotient(count + (self.size - 1) - member, b.index(self.size));
        b.range(groups * UNROLLED, turns, |turn| body(turn * self.size + member));
    }

    /// Room for one of `rows` rows: a buffer, and where in it row number `row` starts.
    pub fn hold(
        self,
        scope: &Scope<'k>,
        dtype: DType,
        [rows, length]: [&Dim; 2],
        row: Val<'k>,
    ) -> (Buf, Val<'k>) {
        let (teams, kernel) = (scope.builder().threads() / self.size, scope.kernel);
        match length.as_const().or((teams > 1).then_some(LONGEST_FOR_WARP)) {
            Some(each) if each * teams <= 8 * LONGEST_FOR_WARP => {
                (kernel.shared(dtype, each * teams), self.number() * each)
            }
            _ => (kernel.scratch(dtype, rows * length), row * scope.int(length)),
        }
    }

    /// Combines a scalar from each member, and gives all of them the result. The whole block must
    /// get here, or for a team within a warp, that warp.
    pub fn combine(
        self,
        scope: &Scope<'k>,
        value: Val<'k>,
        combine: impl Fn(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let butterfly = |value: Val<'k>, width: i64| {
            let distances = (0..width.ilog2()).rev().map(|level| 1i64 << level);
            distances.fold(value, |x, distance| combine(x, x.shuffle(self.thread ^ distance)))
        };
        let (in_warp, warps) = (butterfly(value, self.size.min(WARP)), self.size / WARP);
        if warps <= 1 {
            return in_warp;
        }
        butterfly(self.exchange(scope, in_warp, self.thread & (warps - 1)), warps)
    }

    /// The `value` in the last thread of the warp with this number. The whole block must get here.
    pub fn exchange(self, scope: &Scope<'k>, value: Val<'k>, warp: Val<'k>) -> Val<'k> {
        let (b, slots) = (scope.builder(), scope.kernel.shared(value.ty.dtype, self.size / WARP));
        let is_last = (self.thread & (WARP - 1)).eq(WARP - 1);
        b.store(slots, quotient(self.thread, b.index(WARP)), value, Some(is_last));
        b.barrier();
        let theirs = b.load(slots, warp, 1, None);
        // In a loop, the slots are written again.
        b.barrier();
        theirs
    }
}

//! Tests every operation, for every type and lane count, on every pair of edge values.

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Scalar};
use anyshape_loops::{Dot, Op, Role, Val};
use anyshape_targets::Cpu;

use crate::harness::{Case, Draft, LANES, check, dtypes, edges};

type Results = for<'b> fn(Val<'b>, Val<'b>) -> Vec<Val<'b>>;

fn case(cpu: Cpu, dtype: DType, lanes: u16, pairs: usize, results: Results) -> Case {
    let (draft, edges) = (Draft::new(cpu), edges(dtype));
    let left = draft.buffer(Role::Input, (0..pairs).map(|i| edges[i % 32]));
    let right = draft.buffer(Role::Input, (0..pairs).map(|i| edges[(i + i / 32 + 5) % 32]));
    let b = &draft.b;
    b.tasks(|task| {
        let offset = task * i64::from(lanes);
        let [x, y] = [left, right].map(|buf| b.load(buf, offset, lanes, None));
        for result in results(x, y) {
            b.store(draft.output(result.ty.dtype, pairs), offset, result, None);
        }
    });
    draft.calls([(vec![], 0..pairs as i64 / i64::from(lanes))])
}

fn check_all_types(pairs: usize, results: Results) {
    check(|cpu| {
        dtypes()
            .flat_map(|dtype| LANES.map(|lanes| case(cpu, dtype, lanes, pairs, results)))
            .collect()
    });
}

#[test]
fn unary() {
    check_all_types(32, |x, _| {
        Unary::ALL.iter().filter(|op| op.accepts(x.ty.dtype)).map(|&op| x.unary(op)).collect()
    });
}

#[test]
fn binary() {
    check_all_types(32 * 32, |x, y| {
        let dtype = x.ty.dtype;
        let is_legal =
            |op: &&Binary| op.accepts(dtype) && !(dtype.is_float() && **op == Binary::Rem);
        let mut results: Vec<_> =
            Binary::ALL.iter().filter(is_legal).map(|&op| x.binary(op, y)).collect();
        if dtype.is_float() {
            // The second must stay two roundings, whatever the CPU could fuse.
            results.extend([x.fma(y, -(x * y)), x * y + x]);
        }
        results
    });
}

#[test]
fn dots() {
    let x86: Results = |x, y| [Dot::Shorts, Dot::Pairs].map(|kind| x.dot(kind, y, x ^ y)).into();
    let signed: Results = |x, y| vec![x.dot(Dot::Signed, y, x ^ y)];
    let mixed: Results = |x, y| vec![x.dot(Dot::Bytes, y, x ^ y)];
    check(|cpu| {
        let all = [(Dot::Pairs, x86), (Dot::Signed, signed), (Dot::Bytes, mixed)].into_iter();
        let own = all.filter(|(kind, _)| kind.is_on(anyshape_targets::CpuSpec::of(cpu), 4));
        own.map(|(_, results)| case(cpu, DType::I32, 4, 32 * 32, results)).collect()
    });
}

#[test]
fn comparisons_and_selects() {
    check_all_types(32 * 32, |x, y| {
        let compared = Compare::ALL.iter().map(|&op| x.compare(op, y));
        let selected =
            [x.at_least(y), x.at_most(y), x.at_least(0), x.at_most(1), x.eq(0).select(y, x)];
        compared.chain(selected).collect()
    });
}

/// These take other paths than a divisor or a count that varies.
#[test]
fn integers_with_uniform_operands() {
    let results: Results = |x, y| {
        let lowest = Scalar::float(x.ty.dtype, f64::MIN).to_int() as i64;
        let divided = [0, -1, 7, -8].map(|divisor| [x / divisor, x % divisor]);
        let shifted = [x << 3, x >> 3, x << 67, x >> -1, x << y.lane(0), x >> y.lane(0)];
        divided.into_iter().flatten().chain(shifted).chain([x / lowest]).collect()
    };
    check(|cpu| {
        let lanes = [1, 4, 16];
        let ints = dtypes().filter(|dtype| dtype.is_int());
        ints.flat_map(|dtype| lanes.map(|lanes| case(cpu, dtype, lanes, 256, results))).collect()
    });
}

#[test]
fn casts() {
    check_all_types(32, |x, _| {
        let from = x.ty.dtype;
        let same_size =
            |to: &DType| to.size() == from.size() && ![from, *to].contains(&DType::Bool);
        let converted = dtypes().map(|to| x.cast(to));
        converted.chain(dtypes().filter(same_size).map(|to| x.bitcast(to))).collect()
    });
}

#[test]
fn across_lanes() {
    check_all_types(32, |x, y| {
        let (b, ty) = (x.builder, x.ty);
        let distances = (0..ty.lanes).filter(|d| d.is_power_of_two() || d + 1 == ty.lanes);
        let mut results: Vec<_> = distances.map(|d| b.op(ty, Op::Butterfly(x.id, d))).collect();
        results.extend([x.lane(0), x.lane(ty.lanes - 1), y.lane(ty.lanes / 2).splat(ty.lanes)]);
        results.extend([x.eq(1).any(), x.ne(y).any()]);
        results.extend([1, 22, 26].map(|i| b.constant(edges(ty.dtype)[i]).splat(ty.lanes)));
        results.extend(ty.dtype.is_int().then(|| b.iota(ty.dtype, ty.lanes)));
        results
    });
}

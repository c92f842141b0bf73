//! Tests of masked, gathered and scattered accesses.

use anyshape_codegen::{Backend, compile, disassemble};
use anyshape_core::DType;
use anyshape_core::scalar::{Binary, Compare};
use anyshape_loops::{Builder, Role};
use anyshape_targets::{Architecture, Cpu, CpuSpec};

use crate::harness::{Case, Draft, LANES, backends, check, dtypes, edges};

const COUNT: usize = 96;

/// An offset at which any access would crash.
const WILD: i64 = 1 << 50;

fn case(cpu: Cpu, dtype: DType, lanes: u16) -> Case {
    let (draft, mut random) = (Draft::new(cpu), fastrand::Rng::with_seed(lanes.into()));
    let data = draft.buffer(Role::Input, edges(dtype).into_iter().cycle().take(COUNT));
    // Whole vectors that are on, whole vectors that are off, and then a mix.
    let masks = draft.buffer(Role::Input, (0..COUNT).map(|i| i < 16 || (i >= 32 && random.bool())));
    // Offsets repeat within a vector, where the last lane must win.
    let offsets =
        draft.buffer(Role::Input, (0..COUNT as i64).map(|i| i / 4 * 4 + random.i64(0..4)));
    let (b, output) = (&draft.b, || draft.output(dtype, COUNT));
    b.tasks(|task| {
        let at = task * i64::from(lanes);
        let [x, mask, places] = [data, masks, offsets].map(|buf| b.load(buf, at, lanes, None));
        let (risky_at, risky_places) = (mask.any().select(at, WILD), mask.select(places, -WILD));
        for (offset, mask) in [(risky_at, Some(mask)), (places, None), (risky_places, Some(mask))] {
            b.store(output(), at, b.load(data, offset, lanes, mask), None);
            b.store(output(), offset, x, mask);
        }
    });
    draft.calls([(vec![], 0..COUNT as i64 / i64::from(lanes))])
}

#[test]
fn masks_and_offsets() {
    check(|cpu| dtypes().flat_map(|dtype| LANES.map(|lanes| case(cpu, dtype, lanes))).collect());
}

/// The edge of a row, where the lanes that are off hang over the end of the buffer.
#[test]
fn ragged_ends() {
    let case = |cpu, dtype, lanes: u16| {
        let draft = Draft::new(cpu);
        let input = draft.buffer(Role::Input, edges(dtype).into_iter().take(19));
        let (b, output) = (&draft.b, draft.output(dtype, 19));
        b.tasks(|task| {
            let at = task * i64::from(lanes);
            let mask = Some(b.first_lanes(b.dim(0) - at, lanes));
            b.store(output, at, b.load(input, at, lanes, mask), mask);
        });
        draft.calls([0, 1, 15, 16, 17, 19].map(|count| (vec![count], 0..20)))
    };
    let dtypes = [DType::F32, DType::U8, DType::I64];
    check(|cpu| dtypes.iter().flat_map(|&dtype| LANES.map(|n| case(cpu, dtype, n))).collect());
}

/// A back end may fold a load into the instruction that uses it, and SSE then needs it aligned.
#[test]
fn operands_need_no_alignment() {
    let case = |cpu, dtype, lanes: u16| {
        let draft = Draft::new(cpu);
        let input = draft.buffer(Role::Input, edges(dtype));
        let b = &draft.b;
        b.tasks(|task| {
            // Each has its own offset, since a load with two users is not merged.
            let mut offsets = 0i64..;
            let mut load = || b.load(input, task + offsets.next().unwrap(), lanes, None);
            for op in [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le] {
                let holds = load().compare(op, load());
                b.store(draft.output(dtype, 32), task, holds.cast(dtype), None);
            }
            for op in [Binary::Add, Binary::Mul, Binary::Max] {
                b.store(draft.output(dtype, 32), task, load().binary(op, load()), None);
            }
        });
        draft.calls([(vec![], 0..3)])
    };
    let dtypes = [DType::F32, DType::I32];
    check(|cpu| dtypes.iter().flat_map(|&dtype| LANES.map(|n| case(cpu, dtype, n))).collect());
}

/// LLVM merges a conversion into a masked access, and treats a constant mask apart. A mask that is
/// in a variable becomes a constant only once LLVM has optimised it.
#[test]
fn constant_masks_on_converted_elements() {
    let case = |cpu, (wide, narrow): (DType, DType), lanes: u16| {
        let draft = Draft::new(cpu);
        let [wides, narrows] = [wide, narrow].map(|dtype| draft.buffer(Role::Input, edges(dtype)));
        let (b, all) = (&draft.b, i64::from(lanes));
        b.tasks(|task| {
            let lane = b.iota(DType::I32, lanes);
            let last = lane.eq(all - 1);
            let masks = [1, 2, 3, all - 1]
                .map(|count| lane.lt(count))
                .into_iter()
                .chain([last, last | lane.eq(0)]);
            let late = b.get(b.var(lane.lt(1)));
            // Each store has a value of its own, since a conversion with two users is not merged.
            for (number, mask) in (0i64..).zip(masks.chain([late]).map(Some)) {
                for (own, offset) in [(0, task), (8, b.iota(DType::I64, lanes) * 2 + task)] {
                    let value = b.load(wides, task + (own + number), lanes, None).cast(narrow);
                    b.store(draft.output(narrow, 32), offset, value, mask);
                    let value = b.load(narrows, offset, lanes, mask).cast(wide);
                    b.store(draft.output(wide, 32), task, value, None);
                }
            }
        });
        draft.calls([(vec![], 1..2)])
    };
    use DType::{F32, F64, I16, I32, I64, U8, U16};
    let pairs = [(I32, U8), (I32, U16), (I64, I32), (I64, I16), (U16, U8), (F32, U8), (F64, F32)];
    check(|cpu| pairs.iter().flat_map(|&pair| [4, 8, 16].map(|n| case(cpu, pair, n))).collect());
}

/// This reads the assembly, so it covers the levels that this machine lacks.
#[test]
fn one_lane_of_bytes_is_stored_as_one_byte() {
    for cpu in Architecture::X86_64.levels().filter(|_| backends().contains(&Backend::Llvm)) {
        let b = Builder::new(CpuSpec::of(cpu).has_fma);
        let (input, output) =
            (b.buffer(DType::F32, Role::Input), b.buffer(DType::U8, Role::Output));
        let (zero, lanes) = (b.index(0), CpuSpec::of(cpu).lanes);
        let value = b.load(input, zero, lanes, None).cast(DType::U8);
        b.store(output, zero, value, Some(b.first_lanes(b.index(1), lanes)));
        let assembly = disassemble(&compile(Backend::Llvm, cpu, &[b.finish()]).unwrap()).unwrap();
        let words =
            |line: &'_ str| Vec::from_iter(line.split_whitespace().skip(1).map(str::to_owned));
        let is_store = |words: &Vec<String>| words.get(1).is_some_and(|it| it.starts_with('['));
        let stores: Vec<_> = assembly.lines().map(words).filter(is_store).collect();
        let is_byte = |it: &[String]| it[0].ends_with("pextrb") || it[2].ends_with(['l', 'b']);
        assert!(stores.len() == 1 && is_byte(&stores[0]), "on {cpu}:\n{assembly}");
    }
}

//! The tensor cores: `ldmatrix`, `mma` and `wgmma`, with the manual's fragment layouts.
//!
//! In those, a lane belongs to the group `lane / 4`, and has the place `lane % 4` in it. Each row of
//! a left factor and each column of a right one is 32 bytes long, whatever the type.

use super::access::{Address, number};
use super::{Action, collective, literal, named, unknown};
use crate::Result;
use crate::block::{LANES, State};
use crate::kernel::{Names, Register};
use crate::memory::SEVERAL;
use crate::types::Type;

/// The elements of a factor along the inner axis, and then zeros. `f32` holds each type exactly.
type Line = [f32; 32];
/// The rows of the result that one warp has.
const ROWS: usize = 16;
/// The bytes in a row of an 8 by 8 matrix, and in the unit that a swizzle moves.
const CHUNK: usize = 16;

#[derive(Clone, Copy)]
struct Types {
    left: Type,
    right: Type,
    sum: Type,
}

impl Types {
    fn new(sum: &str, left: &str, right: &str) -> Result<Self> {
        match (sum, left, right) {
            ("f32", "f16", "f16")
            | ("f32", "bf16", "bf16")
            | ("f32", "tf32", "tf32")
            | ("s32", "u8" | "s8", "u8" | "s8") => {
                Ok(Self { left: named(left)?, right: named(right)?, sum: named(sum)? })
            }
            _ => unknown(),
        }
    }

    fn depth(self) -> usize {
        2 * CHUNK / self.left.bytes()
    }
}

pub(super) fn decode(words: &[&str], texts: &[&str], names: &mut Names<'_>) -> Result<Action> {
    match (words, texts) {
        (["ldmatrix", "sync", "aligned", "m8n8", "x4", how @ .., "shared", "b16"], [to, from])
            if matches!(how, [] | ["trans"]) =>
        {
            load_matrices(
                sized(names.vector(to)?, 4)?,
                Address(names.address(from)?),
                !how.is_empty(),
            )
        }
        (
            ["mma", "sync", "aligned", shape, "row", "col", sum, left, right, start],
            [d, a, b, c],
        ) => {
            let types = Types::new(sum, left, right)?;
            if sum != start || *shape != format!("m16n8k{}", types.depth()) {
                return unknown();
            }
            let mut vector = |text, len| sized(names.vector(text)?, len);
            let (d, a, b, c) = (vector(d, 4)?, vector(a, 4)?, vector(b, 2)?, vector(c, 4)?);
            collective(move |state| {
                let rows = rows_in_registers(state, types.left, &a);
                let cols = lines_in_registers(state, types.right, [b[0], b[1]]);
                multiply(state, types, [&rows, &cols], Some(&c), &d);
                Ok(())
            })
        }
        (["wgmma", "mma_async", "sync", "aligned", shape, sum, left, right], _) => {
            start_product(shape, Types::new(sum, left, right)?, texts, names)
        }
        (["wgmma", "fence", "sync", "aligned"], []) => collective(|_| Ok(())),
        (["wgmma", "commit_group", "sync", "aligned"], []) => collective(|state| {
            state.warp.products.commit();
            Ok(())
        }),
        (["wgmma", "wait_group", "sync", "aligned"], [pending]) => {
            let pending = literal(pending)?;
            // A product may read its factors until now, so a write since the last barrier is a race.
            collective(move |State { warp, shared, .. }| {
                let mut chunks = warp.products.wait(pending);
                chunks.try_for_each(|address| shared.load(address, CHUNK, SEVERAL).map(drop))
            })
        }
        _ => unknown(),
    }
}

fn sized(registers: Vec<Register>, len: usize) -> Result<Vec<Register>> {
    if registers.len() == len { Ok(registers) } else { unknown() }
}

/// Lanes `8 * n` to `8 * n + 7` have the addresses of the rows of matrix `n`. A group gets one row
/// of each matrix, or one column, with two elements for each lane.
fn load_matrices(targets: Vec<Register>, from: Address, transposes: bool) -> Result<Action> {
    collective(move |state| {
        let mut rows = [0; LANES];
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = number(state.shared.load(from.at(state, lane), CHUNK, SEVERAL)?);
        }
        for (&target, rows) in targets.iter().zip(rows.chunks(8)) {
            let element = |lane: usize, n: usize| {
                let (group, place) = (lane / 4, lane % 4 * 2 + n);
                let (row, col) = if transposes { (place, group) } else { (group, place) };
                u64::from((rows[row] >> (16 * col)) as u16)
            };
            state
                .set(target, std::array::from_fn(|lane| element(lane, 0) | element(lane, 1) << 16));
        }
        Ok(())
    })
}

/// Decodes the elements of `chunk` into the first or the second half of `line`.
fn unpack(ty: Type, chunk: u128, half: usize, line: &mut Line) {
    let count = CHUNK / ty.bytes();
    for (n, element) in line[half * count..][..count].iter_mut().enumerate() {
        *element = ty.value((chunk >> (n as u32 * ty.bits())) as u64) as f32;
    }
}

/// Eight lines, one in each group. Each of the registers has half of a line, in the lanes' order.
fn lines_in_registers(state: &State<'_>, ty: Type, halves: [Register; 2]) -> [Line; 8] {
    let mut lines = [[0.0; 32]; 8];
    for (half, register) in halves.into_iter().enumerate() {
        for (line, group) in lines.iter_mut().zip(state.warp.registers[register].chunks(4)) {
            let chunk = group.iter().rev().fold(0, |all, &x| all << 32 | u128::from(x as u32));
            unpack(ty, chunk, half, line);
        }
    }
    lines
}

/// A left factor. Registers 0 and 2 have rows 0 to 7, and registers 1 and 3 the rest.
fn rows_in_registers(state: &State<'_>, ty: Type, a: &[Register]) -> Vec<Line> {
    [[a[0], a[2]], [a[1], a[3]]].map(|halves| lines_in_registers(state, ty, halves)).concat()
}

/// Sets `targets` to the product plus `starts`. Each four registers hold eight columns: two
/// neighbours in the group's row, and then the same two in the row 8 below.
fn multiply(
    state: &mut State<'_>,
    types: Types,
    [rows, cols]: [&[Line]; 2],
    starts: Option<&[Register]>,
    targets: &[Register],
) {
    let sums = |n: usize| {
        std::array::from_fn(|lane| {
            let (row, col) = (lane / 4 + n / 2 % 2 * 8, n / 4 * 8 + lane % 4 * 2 + n % 2);
            // The manual leaves the order of the sum open. One of bytes is exact in `f32`.
            let mut parts = [0.0; 8];
            for k in (0..types.depth()).step_by(8) {
                let (left, right) = (&rows[row][k..k + 8], &cols[col][k..k + 8]);
                (0..8).for_each(|n| parts[n] += left[n] * right[n]);
            }
            let product: f32 = parts.iter().sum();
            let start = starts.map_or(0, |starts| state.warp.registers[starts[n]][lane]);
            match types.sum {
                Type::F32 => (f32::from_bits(start as u32) + product).to_bits().into(),
                _ => start.wrapping_add(product as i64 as u64),
            }
        })
    };
    let sums: Vec<_> = (0..targets.len()).map(sums).collect();
    targets.iter().zip(sums).for_each(|(&target, values)| state.set(target, values));
}

/// `wgmma.mma_async`. Each warp of the four computes its own 16 rows, at once.
fn start_product(
    shape: &str,
    types: Types,
    texts: &[&str],
    names: &mut Names<'_>,
) -> Result<Action> {
    let [d, a, b, keeps @ ("0" | "1"), rest @ ..] = texts else { return unknown() };
    let (d, a, b, keeps) = (names.vector(d)?, names.vector(a)?, names.source(b)?, *keeps == "1");
    let [left_transposed, right_transposed] = match (types.left.bytes(), a.len(), rest) {
        (1, 1 | 4, []) | (4, 1 | 4, ["1", "1"]) => [false; 2],
        (2, 4, ["1", "1", right]) => [false, literal(right)? == 1],
        (2, 1, ["1", "1", left, right]) => [literal(left)? == 1, literal(right)? == 1],
        _ => return unknown(),
    };
    if shape != format!("m64n{}k{}", 2 * d.len(), types.depth()) {
        return unknown();
    }
    collective(move |state| {
        let top = state.warp.first_thread / LANES % 4 * ROWS;
        let rows = match a[..] {
            [a] => lines_in_memory(state, types.left, (a, left_transposed), top..top + ROWS)?,
            _ => rows_in_registers(state, types.left, &a),
        };
        let cols = lines_in_memory(state, types.right, (b, right_transposed), 0..2 * d.len())?;
        multiply(state, types, [&rows, &cols], keeps.then_some(&d), &d);
        Ok(())
    })
}

/// Reads some lines of the factor that a matrix descriptor names, in the manual's canonical layouts
/// for a swizzle of 128 bytes.
fn lines_in_memory(
    state: &mut State<'_>,
    ty: Type,
    (descriptor, transposed): (Register, bool),
    lines: std::ops::Range<usize>,
) -> Result<Vec<Line>> {
    let [descriptor, others @ ..] = state.warp.registers[descriptor];
    if others.iter().any(|other| *other != descriptor) {
        return Err("the lanes have different descriptors".into());
    }
    if descriptor & !0x3fff_3fff_3fff != 1 << 62 {
        return Err(format!("the layout of descriptor {descriptor:#x} is not implemented"));
    }
    let [start, leading, stride] =
        [0, 16, 32].map(|at| (descriptor >> at & 0x3fff) as usize * CHUNK);
    let mut chunk = |offset: usize| {
        let address = (start + offset) as u64;
        let address = address ^ (address >> 7 & 7) << 4;
        state.warp.products.open.push(address);
        state.shared.load(address, CHUNK, SEVERAL).map(number)
    };
    let mut all = vec![[0.0; 32]; lines.len()];
    for (first, eight) in lines.step_by(8).zip(all.chunks_mut(8)) {
        for n in 0..16 {
            if transposed {
                // A chunk has element `n` of eight lines.
                let mut across = [0.0; 32];
                let offset = first % 64 * 2 + first / 64 * leading + n % 8 * 128 + n / 8 * stride;
                unpack(ty, chunk(offset)?, 0, &mut across);
                eight.iter_mut().zip(across).for_each(|(line, element)| line[n] = element);
            } else {
                let (line, half) = (n / 2, n % 2);
                let offset = first / 8 * stride + line * 128 + half * CHUNK;
                unpack(ty, chunk(offset)?, half, &mut eight[line]);
            }
        }
    }
    Ok(all)
}

//! Tests every shape of register tile, with every row count.

use anyshape_loops::{Matrix, Prefetch, Role, Tile};
use anyshape_program::PANEL;
use anyshape_targets::{Cpu, CpuSpec, MATRIX_TILES, TileShape, Word};

use crate::harness::{Case, Draft, check};

/// The strides of `a` and along it, of `b` and between its panels, of `c` and of the prefetch.
type Strides = [i64; 6];

const PACKED: Strides = [19, 1, 32, 19 * 32, 67, 32];
const TRANSPOSED: Strides = [1, 15, 70, 33, 64, -(1 << 40)];
const BACKWARDS: Strides = [-20, -1, -32, 0, -64, 0];

#[derive(Clone, Copy, Default)]
struct Variant {
    rows: Option<i64>,
    strides: Option<Strides>,
    prefetch: bool,
    word: Option<Word>,
}

fn case(cpu: Cpu, shape: TileShape, variant: Variant) -> Case {
    let (draft, mut random) = (Draft::new(cpu), fastrand::Rng::with_seed(1));
    let (word, mut bits) = (variant.word.unwrap_or(Word::F32), fastrand::Rng::with_seed(2));
    let is_matrix = MATRIX_TILES.contains(&shape);
    let words = if is_matrix { 20_000 } else { 2400 };
    let mut integers = |role| draft.buffer(role, (0..words).map(|_| bits.i32(..)));
    // Sums of these are exact, however the CPU rounds.
    let mut half = || (f32::from(random.i8(-9..9)).to_bits() >> 16) as u16;
    let [left, right, out] = match word {
        Word::Shorts => [
            draft
                .buffer(Role::Input, (0..2 * words).map(|n| [i16::MIN, random.i16(..)][n % 3 % 2])),
            integers(Role::Input),
            integers(Role::Output),
        ],
        Word::Bytes | Word::Pairs | Word::Centered => [
            draft.buffer(Role::Input, (0..4 * words).map(|_| random.u8(..))),
            integers(Role::Input),
            integers(Role::Output),
        ],
        Word::Bf16 => [
            draft.buffer(Role::Input, (0..2 * words).map(|_| half())),
            draft.buffer(
                Role::Input,
                (0..words).map(|_| i32::from(half()) << 16 | i32::from(half())),
            ),
            draft.buffer(Role::Output, (0..words).map(|n| n as f32)),
        ],
        Word::OddBf16 => {
            // The interpreter rounds these as the CPU does, so they are of every size.
            let mut any = || match random.u8(..64) {
                0 => random.u16(..),
                1 => random.u16(..) & 0x81ff,
                _ => (((random.f32() - 0.5) * 4f32.powi(random.i32(-9..9))).to_bits() >> 16) as u16,
            };
            [
                draft.buffer(Role::Input, (0..2 * words).map(|_| any())),
                draft.buffer(
                    Role::Input,
                    (0..words).map(|_| i32::from(any()) << 16 | i32::from(any())),
                ),
                draft.buffer(Role::Output, (0..words).map(|n| n as f32 / 7.0)),
            ]
        }
        Word::F32 => [Role::Input, Role::Input, Role::Output]
            .map(|role| draft.buffer(role, (0..words).map(|_| random.f32() - 0.5))),
    };
    let b = &draft.b;
    let given = |known: Option<i64>, dim| known.map_or(b.dim(dim), |value| b.index(value)).id;
    let stride = |i: usize| given(variant.strides.map(|strides| strides[i]), 3 + i);
    let middle = |buf| b.index(4000 / b.element_type(buf).size() as i64).id;
    let matrix = |buf, i| Matrix { buf, offset: middle(buf), stride: stride(i) };
    b.tile(Tile {
        word,
        shape,
        rows: given(variant.rows, 0),
        depth: b.dim(1).id,
        accumulate: b.dim(2).ne(0).id,
        a: matrix(left, 0),
        a_step: stride(1),
        b: matrix(right, 2),
        b_panel: stride(3),
        c: matrix(out, 4),
        prefetch: variant.prefetch.then(|| {
            let Matrix { buf, offset, stride } = matrix(right, 5);
            Prefetch {
                buf,
                offset,
                stride,
                second: (i64::from(shape.cols) > PANEL).then_some(stride),
            }
        }),
    });
    let mut calls = Vec::new();
    if is_matrix {
        // Each count of rows in the last block, both sides of the fewest, and more depth than fits at once.
        let sizes = [(1, 5), (7, 9), (8, 0), (8, 4), (9, 3), (10, 8), (11, 19), (13, 263), (96, 9)];
        for ((rows, depth), accumulate) in sizes.into_iter().zip([0, 1].into_iter().cycle()) {
            let strides = [depth + 1, 1, 32, depth * 32, 67, 32];
            calls.push(([&[rows, depth, accumulate][..], &strides].concat(), 0..0));
        }
        calls.push(([&[14, 6, 1][..], &TRANSPOSED].concat(), 0..0));
        return draft.calls(calls);
    }
    for rows in 1..=shape.rows.into() {
        for (depth, strides) in
            [(0, PACKED), (1, PACKED), (4, PACKED), (19, PACKED), (6, TRANSPOSED), (9, BACKWARDS)]
        {
            let dims = |accumulate| [&[rows, depth, accumulate][..], &strides].concat();
            calls.extend([(dims(0), 0..0), (dims(1), 0..0)]);
        }
    }
    draft.calls(calls)
}

#[test]
fn every_shape_and_count_of_rows() {
    let variants = [
        Variant::default(),
        Variant { prefetch: true, ..Variant::default() },
        Variant { prefetch: true, strides: Some(PACKED), rows: None, word: None },
        Variant { prefetch: false, strides: Some(BACKWARDS), rows: Some(2), word: None },
        Variant { prefetch: true, strides: Some(PACKED), rows: Some(1), word: None },
    ];
    check(|cpu| {
        let shapes = CpuSpec::of(cpu).tiles.iter();
        shapes.flat_map(|&shape| variants.map(|variant| case(cpu, shape, variant))).collect()
    });
}

#[test]
fn every_word_that_the_cpu_has() {
    check(|cpu| {
        let words = Word::ALL[1..].iter().filter(|&&word| CpuSpec::of(cpu).multiplies(word));
        let of = |&word| {
            let variant = Variant { word: Some(word), prefetch: true, ..Variant::default() };
            CpuSpec::of(cpu).tiles_of(word).map(move |shape| case(cpu, shape, variant))
        };
        words.flat_map(of).collect()
    });
}

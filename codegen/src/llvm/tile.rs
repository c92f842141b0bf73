//! LLVM microkernels for register tiles, the inner loop of every matmul.
//!
//! A tile's row count is known only at run time, and its accumulators stay in registers only if
//! their number is fixed. So each row count has its own function, a microkernel. Strides that are
//! constants in the nest are built into it and become displacements, which frees integer registers.

use anyshape_core::{DType, Scalar};
use anyshape_loops::{Nest, Stmt, Tile, Type, Value};
use anyshape_program::PANEL;
use anyshape_targets::{CpuSpec, TileShape, Word};
use inkwell::GlobalVisibility;
use inkwell::attributes::AttributeLoc;
use inkwell::values::{FunctionValue, InstructionOpcode as Opcode};

use super::builder::{Emitted, IrBuilder, IrValue};
use crate::{Error, arch};

/// A microkernel's strides: between rows of `a`, along a row of `a`, between rows of `b`, between
/// panels of `b`, between prefetches, and to the second prefetch. The stride of `c` is not used in
/// the loop, so it is not worth specialising on.
type Strides<T> = [T; 6];

/// What a tile passes to whichever of its microkernels runs.
pub(super) struct Operands<'c> {
    pub(super) depth: IrValue<'c>,
    pub(super) accumulate: IrValue<'c>,
    pub(super) a: IrValue<'c>,
    pub(super) b: IrValue<'c>,
    pub(super) c: IrValue<'c>,
    pub(super) c_stride: IrValue<'c>,
    pub(super) prefetch: Option<IrValue<'c>>,
    pub(super) strides: Strides<Option<IrValue<'c>>>,
}

/// The parameters that determine the code of one microkernel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Microkernel {
    word: Word,
    cols: u16,
    /// Each stride's constant value: `None` if it is a parameter, and 0 if it is not used.
    strides: Strides<Option<i64>>,
    /// The element type of the buffer that it prefetches from.
    prefetches: Option<DType>,
    pub(super) rows: u16,
}

impl Microkernel {
    /// The microkernels that `nest` may call, with repeats.
    pub(super) fn called_by(nest: &Nest) -> Vec<Self> {
        let (constants, mut called) = (nest.constants(), Vec::new());
        nest.walk(|stmt| {
            if let Stmt::Tile(tile) = stmt {
                called.extend(Self::choices(nest, tile, &constants));
            }
        });
        called
    }

    /// The microkernel for each row count that `tile` can have.
    pub(super) fn choices(nest: &Nest, tile: &Tile, constants: &[Option<Scalar>]) -> Vec<Self> {
        let known = |value: Value| constants[value.get()].map(|constant| constant.to_int() as i64);
        let strides = Self::strides(tile).map(|stride| stride.map_or(Some(0), known));
        let (TileShape { rows, cols }, prefetches) =
            (tile.shape, tile.prefetch.map(|ahead| nest.buffers[ahead.buf.get()].dtype));
        (1..=rows)
            .filter(|&rows| known(tile.rows).is_none_or(|only| only == i64::from(rows)))
            .map(|rows| Self { word: tile.word, cols, strides, prefetches, rows })
            .collect()
    }

    /// The strides that `tile` uses.
    pub(super) fn strides(tile: &Tile) -> Strides<Option<Value>> {
        [
            Some(tile.a.stride),
            Some(tile.a_step),
            Some(tile.b.stride),
            (i64::from(tile.shape.cols) > PANEL).then_some(tile.b_panel),
            tile.prefetch.map(|ahead| ahead.stride),
            tile.prefetch.and_then(|ahead| ahead.second),
        ]
    }

    /// Estimates the time to compile it, in statements of a nest.
    pub(super) fn size(&self) -> usize {
        30 + usize::from(self.rows * self.cols) / 4
    }

    pub(super) fn call<'c>(
        &self,
        code: &IrBuilder<'c>,
        operands: &Operands<'c>,
    ) -> Result<(), Error> {
        let Operands { depth, accumulate, a, b, c, c_stride, prefetch, strides } = *operands;
        let mut args = vec![depth, a, b, c, c_stride, accumulate];
        args.extend(prefetch);
        args.extend(
            strides
                .iter()
                .zip(self.strides)
                .filter_map(|(given, known)| given.filter(|_| known.is_none())),
        );
        code.call(self.function(code), &args).map(drop)
    }

    fn function<'c>(&self, code: &IrBuilder<'c>) -> FunctionValue<'c> {
        let (index, pointer) = (code.ty(Type::INDEX), code.pointer_type());
        let mut params =
            vec![index, pointer, pointer, pointer, index, code.ty(Type::scalar(DType::Bool))];
        params.extend(self.prefetches.map(|_| pointer));
        params.extend(self.strides.iter().filter(|known| known.is_none()).map(|_| index));

        let strides = self.strides.map(|known| known.map_or("n".to_owned(), |n| n.to_string()));
        let kind =
            self.prefetches.map_or("tile".into(), |dtype| format!("{dtype}_prefetching_tile"));
        let name =
            format!("{kind}_of_{}_{}x{}_by_{}", self.word, self.rows, self.cols, strides.join("_"));
        let function = code.function(&name, code.signature(&params, false));
        function.as_global_value().set_visibility(GlobalVisibility::Hidden);
        function.add_attribute(AttributeLoc::Function, code.attribute("noinline"));
        function
    }

    pub(super) fn emit(&self, code: &IrBuilder<'_>, cpu: &'static CpuSpec) -> Result<(), Error> {
        let multiply_add =
            arch::of(cpu).llvm_multiply_add().expect("only then are there microkernels");
        let mut params = code.enter(self.function(code)).into_iter();
        let mut next = || params.next().expect("`function` declares what is taken here");
        let [depth, a, b, c, c_stride, accumulate] = std::array::from_fn(|_| next());
        let prefetch = self.prefetches.map(|dtype| (next(), dtype));
        let [a_stride, a_step, b_stride, b_panel, prefetch_stride, prefetch_second] =
            self.strides.map(|known| known.map_or_else(&mut next, |stride| code.scalar(stride)));

        let vector = Type { dtype: self.word.sum(), lanes: cpu.lanes };
        let (register, word) = (code.ty(vector), code.ty(Type::scalar(vector.dtype)));
        let at = |start, column: i64| code.address(start, DType::F32, code.scalar(column));
        let columns: Vec<i64> = (0..self.cols.into()).step_by(vector.lanes.into()).collect();
        let mut sums = Vec::new();
        for i in 0..i64::from(self.rows) {
            let row = step(code, c, code.scalar(i), c_stride)?;
            for &j in &columns {
                sums.push((code.local(vector)?, at(row, j)));
            }
        }

        code.branch(accumulate, |from_c| {
            sums.iter().try_for_each(|&(sum, home)| {
                let start =
                    if from_c { code.read(register, home)? } else { code.number(vector, 0) };
                code.write(sum, start)
            })
        })?;
        code.repeat(code.scalar(0i64), depth, |k| {
            if let Some((start, dtype)) = prefetch {
                let first =
                    code.address(start, dtype, code.binary(Opcode::Mul, k, prefetch_stride)?);
                prefetch_to_l2(code, first)?;
                if self.strides[5] != Some(0) {
                    prefetch_to_l2(code, code.address(first, dtype, prefetch_second))?;
                }
            }
            let (a, b) = (step(code, a, k, a_step)?, step(code, b, k, b_stride)?);
            let mut right = Vec::new();
            for &j in &columns {
                let panel = step(code, b, code.scalar(j / PANEL), b_panel)?;
                right.push(code.read(register, at(panel, j % PANEL))?);
            }
            for (i, row) in (0i64..).zip(sums.chunks(columns.len())) {
                let left = code.read(word, step(code, a, code.scalar(i), a_stride)?)?;
                let left = code.shuffle(left, vector.lanes, |_| 0)?;
                for (&(sum, _), &right) in row.iter().zip(&right) {
                    let before = code.read(register, sum)?;
                    code.write(sum, multiply_add(code, cpu, self.word, [left, right, before])?)?;
                }
            }
            Ok(())
        })?;
        for (sum, home) in sums {
            code.write(home, code.read(register, sum)?)?;
        }
        code.builder.build_return(None)?;
        Ok(())
    }
}

fn step<'c>(
    code: &IrBuilder<'c>,
    start: IrValue<'c>,
    count: IrValue<'c>,
    stride: IrValue<'c>,
) -> Emitted<'c> {
    Ok(code.address(start, DType::F32, code.binary(Opcode::Mul, count, stride)?))
}

pub(super) fn prefetch_to_l2<'c>(code: &IrBuilder<'c>, address: IrValue<'c>) -> Result<(), Error> {
    let [for_reading, second_level, of_data] = [0i32, 2, 1].map(|flag| code.scalar(flag));
    let prefetch = code.intrinsic("llvm.prefetch", &[address.get_type()])?;
    code.call(prefetch, &[address, for_reading, second_level, of_data]).map(drop)
}

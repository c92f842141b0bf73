//! The verifier's rules for GPU operations and statements.

use anyshape_core::DType;
use anyshape_program::Block;
use anyshape_targets::{Gpu, GpuSpec};

use super::Verifier;
use crate::gpu::FRAGMENT;
use crate::{
    Access, Buf, Buffer, Factors, GpuOp, GpuStmt, LeftFactor, Nest, Role, Stmt, Swizzled, Type,
    Vars, WARP, WARPGROUP, Wgmma,
};

impl Nest {
    /// As [`Nest::verify`], and also checks that `gpu` can launch it.
    pub fn verify_for_gpu(&self, gpu: Gpu) -> Result<(), String> {
        let Block { threads, shared_bytes, .. } = self.block();
        let whole = threads > 0 && i64::from(threads) % WARP == 0;
        require!(whole && threads <= Block::MOST_THREADS, "no block has {threads} threads");
        require!(
            shared_bytes <= GpuSpec::of(gpu).shared_bytes,
            "no block has {shared_bytes} bytes of shared memory"
        );
        let arguments = self.parameters().count() + self.dim_count();
        require!(arguments <= Block::MOST_ARGUMENTS, "no kernel takes {arguments} arguments");
        require!(GpuSpec::of(gpu).has_wgmma || !self.has_wgmma(), "{gpu} has no wgmma");
        let is_input =
            |buf: &Buf| self.buffers.get(buf.get()).is_some_and(|it| it.role == Role::Input);
        require!(self.weights.iter().all(is_input), "a weight is no input");
        self.check(None)
    }

    /// Whether the nest has a [`Wgmma`].
    pub fn has_wgmma(&self) -> bool {
        let mut found = false;
        self.walk(|stmt| found |= matches!(stmt, Stmt::Gpu(GpuStmt::Wgmma(_))));
        found
    }
}

impl Verifier<'_> {
    /// Gives the type of the result.
    pub(super) fn gpu_op(&self, op: GpuOp, lanes: u16) -> Result<Type, String> {
        require!(self.nest.threads > 0, "only a GPU has this operation");
        let [word, float] = [DType::U32, DType::F32].map(Type::scalar);
        let floats = || op.operands().into_iter().flatten().try_for_each(|x| self.expect(x, float));
        let converted = |a, from, dtype| {
            self.expect(a, Type { dtype: from, lanes }).map(|()| Type { dtype, lanes })
        };
        match op {
            GpuOp::Thread => Ok(Type::INDEX),
            GpuOp::Shuffle(a, source) => {
                self.expect(a, word).and(self.expect(source, Type::INDEX)).map(|()| word)
            }
            GpuOp::Widen(Factors::Bytes, _) | GpuOp::Narrow(Factors::Bytes, _) => {
                Err("bytes are no floats".into())
            }
            GpuOp::Widen(Factors::Tf32, _) => Err("a tf32 is an f32 already".into()),
            GpuOp::Widen(_, a) => converted(a, DType::U16, DType::F32),
            GpuOp::Narrow(Factors::Tf32, a) => converted(a, DType::F32, DType::U32),
            GpuOp::Narrow(_, a) => converted(a, DType::F32, DType::U16),
            GpuOp::NarrowPair(to, ..) if to.bytes() != 2 => Err("only halves come in pairs".into()),
            GpuOp::NarrowPair(..) => floats().map(|()| word),
            GpuOp::MaxNumber(..) | GpuOp::Exp2(_) => floats().map(|()| float),
            GpuOp::Join(parts) => {
                let ty = Type::scalar(self.ty(parts[0]).dtype);
                require!(matches!(lanes, 2 | 4), "{lanes} lanes cannot be joined");
                parts
                    .into_iter()
                    .try_for_each(|part| self.expect(part, ty))
                    .map(|()| Type { lanes, ..ty })
            }
            GpuOp::LoadMatrices(buf, offset, transposed) => {
                require!(self.is_shared(buf)?, "matrices come from shared memory");
                let row = Access { buf, offset, mask: None };
                let held = self.buffer(buf)?.dtype;
                let dtype = if held.size() <= 4 && !transposed { held } else { DType::U16 };
                self.access(row, Type::scalar(dtype)).map(|()| FRAGMENT)
            }
            GpuOp::Mma(factors, a, b, c) => {
                let sums = Type { dtype: factors.sum(), ..FRAGMENT };
                a.into_iter().chain(b).try_for_each(|register| self.expect(register, word))?;
                self.expect(c, sums).map(|()| sums)
            }
        }
    }

    pub(super) fn gpu_step(&self, step: GpuStmt) -> Result<(), String> {
        require!(self.nest.threads > 0, "only a GPU has this statement");
        match step {
            GpuStmt::Barrier | GpuStmt::Commit | GpuStmt::Wait(_) => Ok(()),
            GpuStmt::Wgmma(product) => self.wgmma(product),
            GpuStmt::WaitWgmma(_, sums) => self.scalars(sums, self.var(sums.get(0))?.dtype),
            GpuStmt::Copy(to, from, count) => {
                let Buffer { dtype, role } = self.buffer(from.buf)?;
                let directed = role == Role::Input && self.is_shared(to.buf)? && to.mask.is_none();
                require!(directed, "a copy is from an input to shared memory");
                let bytes = dtype.size() * usize::from(count);
                require!(matches!(bytes, 4 | 8 | 16), "no copy has {bytes} bytes");
                self.access(to, Type::scalar(dtype)).and(self.access(from, Type::scalar(dtype)))
            }
            GpuStmt::Raise(at, value) => {
                let plain = self.buffer(at.buf)?.role == Role::Scratch && at.mask.is_none();
                require!(plain, "an atomic is on scratch, without a mask");
                self.access(at, Type::INDEX).and(self.expect(value, Type::INDEX))
            }
        }
    }

    fn is_shared(&self, buf: Buf) -> Result<bool, String> {
        Ok(matches!(self.buffer(buf)?.role, Role::Shared { .. }))
    }

    fn wgmma(&self, product: Wgmma) -> Result<(), String> {
        let (Wgmma { factors, sums, left, steps, .. }, cols) = (product, product.cols());
        require!(
            i64::from(self.nest.threads) % WARPGROUP == 0,
            "the block has part of a warpgroup"
        );
        let multiple = if factors == Factors::Bytes { 16 } else { 8 };
        require!(cols.is_multiple_of(multiple) && cols <= 256, "no product has {cols} columns");
        if let LeftFactor::Registers(registers) = left {
            require!(registers.count() == 4 * usize::from(steps), "a step takes four registers");
            self.scalars(registers, DType::U32)?;
        }
        for Swizzled { buf, offset, lines, transposed } in product.shared() {
            let Buffer { dtype, role } = self.buffer(buf)?;
            let is_aligned = |start: u32| (start as usize).is_multiple_of(Swizzled::ALIGNMENT);
            let fits = matches!(role, Role::Shared { start, .. } if is_aligned(start));
            require!(fits && lines.is_multiple_of(8), "a factor is not in aligned shared memory");
            require!(dtype.size() == factors.bytes(), "{dtype} cannot hold {factors}");
            require!(!transposed || factors.bytes() == 2, "{factors} cannot be transposed");
            self.expect(offset, Type::INDEX)?;
        }
        self.scalars(sums, factors.sum())
    }

    fn scalars(&self, vars: Vars, dtype: DType) -> Result<(), String> {
        vars.iter().try_for_each(|var| {
            require!(self.var(var)? == Type::scalar(dtype), "a variable is no {dtype}");
            require!(self.is_set[var.get()], "a variable may not be set");
            Ok(())
        })
    }
}

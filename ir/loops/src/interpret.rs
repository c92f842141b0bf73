//! The interpreter of the loop IR, which runs a nest one lane at a time. Compiled code must give
//! the same bits.

use std::ops;

use anyshape_core::{DType, Scalar};
use anyshape_program::PANEL;
use anyshape_targets::{Cpu, CpuSpec};

use crate::print::Printer;
use crate::{Access, Buf, Matrix, Nest, Op, Range, Stmt, Tile, Type, Value};

/// The lanes of a value. Those beyond its type's lane count are unused.
type Lanes = [Scalar; 16];

/// Why a call ends early.
enum Stop<'n> {
    Fail(u32, i64),
    /// Compiled code would have had undefined behaviour here.
    Fault(&'n Stmt, String),
}

impl Nest {
    /// Does what a call of the compiled nest does on `cpu`, and checks every access.
    ///
    /// Gives the code and detail of the [`Stmt::Fail`] that stopped the call, if one did.
    /// An error means that the nest or its arguments are wrong.
    pub fn interpret(
        &self,
        cpu: Cpu,
        buffers: &mut [&mut [u8]],
        dims: &[i64],
        tasks: ops::Range<i64>,
    ) -> Result<Option<(u32, i64)>, String> {
        self.verify_for(cpu)?;
        if buffers.len() != self.buffers.len() {
            return Err(format!("{} buffers given for {}", buffers.len(), self.buffers.len()));
        }
        let blank = |count| vec![[Scalar::from(false); 16]; count];
        let (values, vars) = (blank(self.values.len()), blank(self.vars.len()));
        let mut machine = Machine { nest: self, cpu, buffers, dims, tasks, values, vars };
        match machine.block(&self.body) {
            Ok(()) => Ok(None),
            Err(Stop::Fail(code, detail)) => Ok(Some((code, detail))),
            Err(Stop::Fault(stmt, why)) => {
                Err(format!("`{}`: {why}", Printer::new(self).line(stmt)))
            }
        }
    }
}

/// One lane of an operation that depends on its operands alone. `read` gives a lane of those.
pub fn lane_of(
    nest: &Nest,
    op: Op,
    ty: Type,
    lane: usize,
    read: impl Fn(Value, usize) -> Scalar,
) -> Scalar {
    let at = |value| read(value, lane);
    match op {
        Op::Const(value) => value,
        Op::Iota => Scalar::int(ty.dtype, lane as i128),
        Op::Splat(a) => read(a, 0),
        Op::Extract(a, lane) => read(a, lane.into()),
        Op::Butterfly(a, distance) => read(a, lane ^ usize::from(distance)),
        Op::Any(a) => (0..nest.values[a.get()].lanes).any(|i| read(a, i.into()).is_true()).into(),
        Op::Unary(op, a) => at(a).unary(op),
        Op::Binary(op, a, b) => at(a).binary(op, at(b)).unwrap_or(Scalar::from_bits(ty.dtype, 0)),
        Op::Compare(op, a, b) => at(a).compare(op, at(b)).into(),
        Op::Select(condition, a, b) => at(if at(condition).is_true() { a } else { b }),
        Op::Fma(a, b, c) => {
            let [a, b, c] = [a, b, c].map(|value| at(value).to_f64());
            match ty.dtype {
                DType::F32 => libm::fmaf(a as f32, b as f32, c as f32).into(),
                _ => libm::fma(a, b, c).into(),
            }
        }
        Op::Dot(kind, a, b, c) => Scalar::from_bits(
            ty.dtype,
            kind.eval([a, b, c].map(|word| at(word).bits() as u32)).into(),
        ),
        Op::Cast(a) => at(a).cast(ty.dtype),
        Op::Half(a) if ty.dtype == DType::F32 => {
            Scalar::from_bits(DType::F16, at(a).bits()).cast(DType::F32)
        }
        Op::Half(a) => Scalar::from_bits(DType::U16, at(a).cast(DType::F16).bits()),
        Op::Bitcast(a) => Scalar::from_bits(ty.dtype, at(a).bits()),
        Op::Dim(_) | Op::Load(_) | Op::Get(_) | Op::Gpu(_) => unreachable!("these read a machine"),
    }
}

struct Machine<'n, 'm> {
    nest: &'n Nest,
    cpu: Cpu,
    buffers: &'n mut [&'m mut [u8]],
    dims: &'n [i64],
    tasks: ops::Range<i64>,
    values: Vec<Lanes>,
    vars: Vec<Lanes>,
}

impl<'n> Machine<'n, '_> {
    fn block(&mut self, body: &'n [Stmt]) -> Result<(), Stop<'n>> {
        for stmt in body {
            let fault = |why| Stop::Fault(stmt, why);
            match *stmt {
                Stmt::Let(value, op) => {
                    let ty = self.ty(value);
                    for lane in 0..usize::from(ty.lanes) {
                        self.values[value.get()][lane] = self.op(op, ty, lane).map_err(fault)?;
                    }
                }
                Stmt::Set(var, value) => self.vars[var.get()] = self.values[value.get()],
                Stmt::Store(access, value) => self.store(access, value).map_err(fault)?,
                Stmt::For(counter, range, ref body) => {
                    let range = match range {
                        Range::Serial(start, end) => self.index(start)..self.index(end),
                        Range::Tasks => self.tasks.clone(),
                    };
                    for index in range {
                        self.values[counter.get()][0] = index.into();
                        self.block(body)?;
                    }
                }
                Stmt::If(condition, ref then, ref otherwise) => {
                    self.block(if self.lane(condition, 0).is_true() { then } else { otherwise })?;
                }
                Stmt::Fail(code, detail) => return Err(Stop::Fail(code, self.index(detail))),
                Stmt::Poll | Stmt::Prefetch(..) => {}
                Stmt::Tile(ref tile) => self.tile(tile).map_err(fault)?,
                Stmt::Gpu(_) => unreachable!("the verifier keeps these off a CPU"),
            }
        }
        Ok(())
    }

    fn op(&self, op: Op, ty: Type, lane: usize) -> Result<Scalar, String> {
        Ok(match op {
            Op::Dim(position) => {
                (*self.dims.get(position as usize).ok_or("the call has too few dims")?).into()
            }
            Op::Load(access) => match self.touched(access, lane)? {
                Some(start) => Scalar::read(ty.dtype, &self.buffers[access.buf.get()][start..]),
                None => Scalar::from_bits(ty.dtype, 0),
            },
            Op::Get(var) => self.vars[var.get()][lane],
            _ => lane_of(self.nest, op, ty, lane, |value, lane| self.lane(value, lane)),
        })
    }

    fn store(&mut self, access: Access, value: Value) -> Result<(), String> {
        for lane in 0..usize::from(self.ty(value).lanes) {
            if let Some(start) = self.touched(access, lane)? {
                self.lane(value, lane).write(&mut self.buffers[access.buf.get()][start..]);
            }
        }
        Ok(())
    }

    fn tile(&mut self, tile: &Tile) -> Result<(), String> {
        let [rows, depth, a_step, b_panel] =
            [tile.rows, tile.depth, tile.a_step, tile.b_panel].map(|value| self.index(value));
        if !(1..=tile.shape.rows.into()).contains(&rows) || depth < 0 {
            return Err(format!("the tile has {rows} rows and depth {depth}"));
        }
        let locate = |matrix: Matrix, row: i64, within: i64| {
            let parts = 4 / self.nest.buffers[matrix.buf.get()].dtype.size() as i64;
            let words = row.wrapping_mul(self.index(matrix.stride)).wrapping_add(within);
            let first = self.index(matrix.offset).wrapping_add(words.wrapping_mul(parts));
            self.locate(matrix.buf, first, parts - 1).and(self.locate(matrix.buf, first, 0))
        };
        let read = |matrix: Matrix, row, within| {
            let bytes = &self.buffers[matrix.buf.get()][locate(matrix, row, within)?..];
            Ok::<u32, String>(bytemuck::pod_read_unaligned(&bytes[..4]))
        };
        let (word, has_fma) = (tile.word, CpuSpec::of(self.cpu).has_fma);

        let cols = i64::from(tile.shape.cols);
        let cells = || (0..rows).flat_map(|i| (0..cols).map(move |j| (i, j)));
        let places: Vec<_> =
            cells().map(|(i, j)| locate(tile.c, i, j)).collect::<Result<_, _>>()?;
        let mut sums = vec![0; places.len()];
        if self.lane(tile.accumulate, 0).is_true() {
            sums = cells().map(|(i, j)| read(tile.c, i, j)).collect::<Result<_, _>>()?;
        }
        for k in 0..depth {
            let b: Vec<_> = (0..cols)
                .map(|j| read(tile.b, k, (j / PANEL * b_panel).wrapping_add(j % PANEL)))
                .collect::<Result<_, _>>()?;
            for (i, row) in (0..).zip(sums.chunks_mut(b.len())) {
                let a = read(tile.a, i, k.wrapping_mul(a_step))?;
                row.iter_mut().zip(&b).for_each(|(sum, &b)| {
                    *sum = crate::dot::multiply_add(word, [a, b, *sum], has_fma)
                });
            }
        }
        for (start, sum) in places.into_iter().zip(sums) {
            Scalar::from(sum).write(&mut self.buffers[tile.c.buf.get()][start..]);
        }
        Ok(())
    }

    /// The first byte that one lane of an access touches, unless the lane is off.
    fn touched(&self, access: Access, lane: usize) -> Result<Option<usize>, String> {
        if access.mask.is_some_and(|mask| !self.lane(mask, lane).is_true()) {
            return Ok(None);
        }
        match self.ty(access.offset).lanes {
            1 => self.locate(access.buf, self.index(access.offset), lane as i64),
            _ => self.locate(access.buf, self.lane(access.offset, lane).bits() as i64, 0),
        }
        .map(Some)
    }

    /// The first byte of the element at `offset + further`.
    fn locate(&self, buf: Buf, offset: i64, further: i64) -> Result<usize, String> {
        let size = self.nest.buffers[buf.get()].dtype.size();
        let (offset, count) = (offset.wrapping_add(further), self.buffers[buf.get()].len() / size);
        match usize::try_from(offset) {
            Ok(offset) if offset < count => Ok(offset * size),
            _ => Err(format!("offset {offset} is outside the {count} elements of the buffer")),
        }
    }

    fn ty(&self, value: Value) -> Type {
        self.nest.values[value.get()]
    }

    fn lane(&self, value: Value, lane: usize) -> Scalar {
        self.values[value.get()][lane]
    }

    fn index(&self, value: Value) -> i64 {
        self.lane(value, 0).bits() as i64
    }
}

//! The verifier of the loop IR, which checks the invariants that the interpreter and the back ends
//! rely on.

use anyshape_core::DType;
use anyshape_core::scalar::Binary;
use anyshape_program::WIDEST_ACCESS;
use anyshape_targets::{Cpu, CpuSpec};

use super::print::Printer;
use super::{Access, Buf, Buffer, Nest, Op, Range, Role, Stmt, Tile, Type, Value, Var};

const BOOL: Type = Type::scalar(DType::Bool);

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(format!($($message)*));
        }
    };
}

mod gpu;

impl Nest {
    /// Checks types, scopes and roles. The error quotes the statement at fault.
    pub fn verify(&self) -> Result<(), String> {
        self.check(None)
    }

    /// As [`Nest::verify`], and also checks that `cpu` has the instructions.
    pub fn verify_for(&self, cpu: Cpu) -> Result<(), String> {
        require!(self.threads == 0, "the nest is for a GPU");
        self.check(Some(CpuSpec::of(cpu)))
    }

    fn check(&self, cpu: Option<&'static CpuSpec>) -> Result<(), String> {
        let elements = self.buffers.iter().map(|buffer| Type::scalar(buffer.dtype));
        elements.chain(self.vars.iter().copied()).try_for_each(supported)?;
        for buffer in &self.buffers {
            if let Role::Shared { start, .. } = buffer.role {
                require!(self.threads > 0, "only a GPU has shared memory");
                require!((start as usize).is_multiple_of(WIDEST_ACCESS), "a buffer is misaligned");
            }
        }
        let mut verifier = Verifier {
            nest: self,
            cpu,
            values: vec![Life::Unborn; self.values.len()],
            is_set: vec![false; self.vars.len()],
            has_tasks: false,
        };
        verifier.block(&self.body, true)
    }
}

fn supported(ty: Type) -> Result<(), String> {
    require!(ty.dtype.widened() == ty.dtype, "{} must be held as its bits", ty.dtype);
    require!(matches!(ty.lanes, 1 | 2 | 4 | 8 | 16), "no vector has {} lanes", ty.lanes);
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Unborn,
    Visible,
    OutOfScope,
}

struct Verifier<'n> {
    nest: &'n Nest,
    cpu: Option<&'static CpuSpec>,
    values: Vec<Life>,
    /// For each variable, whether every path to here sets it.
    is_set: Vec<bool>,
    has_tasks: bool,
}

impl Verifier<'_> {
    fn block(&mut self, body: &[Stmt], outermost: bool) -> Result<(), String> {
        for stmt in body {
            self.stmt(stmt, outermost)
                .map_err(|why| format!("`{}`: {why}", Printer::new(self.nest).line(stmt)))?;
            match stmt {
                Stmt::For(counter, _, body) => {
                    self.optional_block(body)?;
                    self.values[counter.get()] = Life::OutOfScope;
                }
                Stmt::If(_, then, otherwise) => {
                    let (then, otherwise) =
                        (self.optional_block(then)?, self.optional_block(otherwise)?);
                    self.is_set = then.iter().zip(otherwise).map(|(a, b)| a & b).collect();
                }
                _ => {}
            }
        }
        for stmt in body {
            if let Stmt::Let(value, _) = stmt {
                self.values[value.get()] = Life::OutOfScope;
            }
        }
        Ok(())
    }

    /// Checks a block that may not run, and returns which variables are set if it does.
    fn optional_block(&mut self, body: &[Stmt]) -> Result<Vec<bool>, String> {
        let before = self.is_set.clone();
        self.block(body, false)?;
        Ok(std::mem::replace(&mut self.is_set, before))
    }

    fn stmt(&mut self, stmt: &Stmt, outermost: bool) -> Result<(), String> {
        let visible = |value: &Value| self.values.get(value.get()) == Some(&Life::Visible);
        require!(stmt.operands().iter().all(visible), "an operand is not in scope");
        match *stmt {
            Stmt::Let(value, op) => {
                let ty = self.define(value)?;
                self.op(op, ty)
            }
            Stmt::Set(var, value) => {
                self.expect(value, self.var(var)?)?;
                self.is_set[var.get()] = true;
                Ok(())
            }
            Stmt::Store(access, value) => {
                self.writable(access.buf)?;
                self.access(access, self.ty(value))
            }
            Stmt::For(counter, range, _) => {
                require!(self.define(counter)? == Type::INDEX, "the counter is not an i64");
                if let Range::Serial(start, end) = range {
                    self.expect(start, Type::INDEX)?;
                    return self.expect(end, Type::INDEX);
                }
                require!(outermost, "the loop over tasks is inside another block");
                require!(!self.has_tasks, "there are two loops over tasks");
                self.has_tasks = true;
                Ok(())
            }
            Stmt::If(condition, ..) => self.expect(condition, BOOL),
            Stmt::Fail(code, detail) => {
                require!(code > 0, "code 0 means success");
                self.expect(detail, Type::INDEX)
            }
            Stmt::Prefetch(buf, offset) => {
                require!(self.nest.threads == 0, "a GPU cannot prefetch");
                self.buffer(buf)?;
                self.expect(offset, Type::INDEX)
            }
            Stmt::Poll => {
                require!(self.nest.threads == 0, "a GPU cannot poll");
                Ok(())
            }
            Stmt::Tile(ref tile) => self.tile(tile),
            Stmt::Gpu(step) => self.gpu_step(step),
        }
    }

    fn op(&self, op: Op, ty: Type) -> Result<(), String> {
        let Type { dtype, lanes } = ty;
        let all_alike = || op.operands().try_for_each(|value| self.expect(value, ty));
        let is_result = |actual: Type| {
            require!(ty == actual, "the result is {actual}, not {ty}");
            Ok(())
        };
        match op {
            Op::Const(value) => is_result(Type { dtype: value.dtype(), lanes }),
            Op::Dim(_) => is_result(Type::INDEX),
            Op::Iota => {
                require!(dtype.is_int(), "lanes are numbered with integers");
                Ok(())
            }
            Op::Splat(a) => self.expect(a, Type::scalar(dtype)),
            Op::Extract(a, lane) => {
                require!(lane < self.ty(a).lanes, "{} has no lane {lane}", self.ty(a));
                is_result(Type::scalar(self.ty(a).dtype))
            }
            Op::Butterfly(_, distance) => {
                require!(distance < lanes, "{ty} has no lane {distance}");
                all_alike()
            }
            Op::Any(a) => {
                self.expect(a, Type { dtype: DType::Bool, ..self.ty(a) })?;
                is_result(BOOL)
            }
            Op::Unary(op, _) => {
                require!(op.accepts(dtype), "{op} does not accept {dtype}");
                all_alike()
            }
            Op::Binary(op, ..) => {
                let composed =
                    dtype.is_float() && matches!(op, Binary::Rem | Binary::Min | Binary::Max);
                require!(op.accepts(dtype) && !composed, "{op} does not accept {dtype}");
                all_alike()
            }
            Op::Compare(_, a, b) => {
                self.expect(b, self.ty(a))?;
                is_result(Type { dtype: DType::Bool, ..self.ty(a) })
            }
            Op::Select(condition, a, b) => {
                self.expect(condition, Type { dtype: DType::Bool, lanes })?;
                self.expect(a, ty)?;
                self.expect(b, ty)
            }
            Op::Fma(..) => {
                require!(dtype.is_float(), "fma does not accept {dtype}");
                require!(self.cpu.is_none_or(|cpu| cpu.has_fma), "the target has no fma");
                all_alike()
            }
            Op::Dot(kind, ..) => {
                let has = |cpu| kind.is_on(cpu, lanes);
                let fits = dtype == DType::I32 && lanes >= 4 && self.nest.threads == 0;
                require!(
                    fits && self.cpu.is_none_or(has),
                    "the target has no dot of {kind} for {ty}"
                );
                all_alike()
            }
            Op::Cast(a) => is_result(Type { dtype, ..self.ty(a) }),
            Op::Half(a) => {
                let types = [self.ty(a).dtype, dtype];
                require!(
                    types.contains(&DType::F32) && types.contains(&DType::U16),
                    "it converts between f32 and u16"
                );
                require!(
                    self.cpu.is_some_and(|cpu| cpu.converts_f16 && cpu.lanes == lanes),
                    "the target cannot convert {ty}"
                );
                is_result(Type { dtype, ..self.ty(a) })
            }
            Op::Bitcast(a) => {
                let from = self.ty(a).dtype;
                let fits = from.size() == dtype.size() && ![from, dtype].contains(&DType::Bool);
                require!(fits, "the bits of {from} are no {dtype}");
                is_result(Type { dtype, ..self.ty(a) })
            }
            Op::Load(access) => self.access(access, ty),
            Op::Get(var) => {
                is_result(self.var(var)?)?;
                require!(self.is_set[var.get()], "the variable may not be set");
                Ok(())
            }
            Op::Gpu(op) => is_result(self.gpu_op(op, lanes)?),
        }
    }

    fn access(&self, access: Access, data: Type) -> Result<(), String> {
        let held = self.buffer(access.buf)?.dtype;
        require!(held == data.dtype, "the buffer holds {held}, not {}", data.dtype);
        if self.ty(access.offset) != Type::INDEX {
            self.expect(access.offset, Type { dtype: DType::I64, ..data })?;
        }
        access.mask.map_or(Ok(()), |mask| self.expect(mask, Type { dtype: DType::Bool, ..data }))
    }

    fn tile(&self, tile: &Tile) -> Result<(), String> {
        let has = |cpu: &CpuSpec| cpu.tile_covering(tile.word, tile.shape).is_some();
        let known = self.cpu.map_or_else(|| Cpu::ALL.iter().any(|&cpu| has(CpuSpec::of(cpu))), has);
        require!(known && self.nest.threads == 0, "the target has no tile of this shape");
        self.expect(tile.accumulate, BOOL)?;
        for value in [tile.rows, tile.depth, tile.a_step, tile.b_panel] {
            self.expect(value, Type::INDEX)?;
        }
        if let Some(prefetch) = tile.prefetch {
            self.buffer(prefetch.buf)?;
            prefetch.operands().try_for_each(|value| self.expect(value, Type::INDEX))?;
        }
        let word = tile.word;
        let can = self.cpu.is_none_or(|cpu| cpu.multiplies(word));
        require!(can, "the target has no tile of {word}");
        for (matrix, dtype) in [(tile.a, word.left()), (tile.b, word.right()), (tile.c, word.sum())]
        {
            let held = self.buffer(matrix.buf)?.dtype;
            require!(held == dtype, "a buffer holds {held}, not {dtype}");
            self.expect(matrix.offset, Type::INDEX)?;
            self.expect(matrix.stride, Type::INDEX)?;
        }
        self.writable(tile.c.buf)
    }

    fn define(&mut self, value: Value) -> Result<Type, String> {
        let life = self.values.get_mut(value.get()).ok_or("the value has no type")?;
        require!(*life == Life::Unborn, "the value is defined twice");
        *life = Life::Visible;
        supported(self.ty(value))?;
        Ok(self.ty(value))
    }

    fn ty(&self, value: Value) -> Type {
        self.nest.values[value.get()]
    }

    fn expect(&self, value: Value, ty: Type) -> Result<(), String> {
        require!(self.ty(value) == ty, "an operand is {}, not {ty}", self.ty(value));
        Ok(())
    }

    fn var(&self, var: Var) -> Result<Type, String> {
        Ok(*self.nest.vars.get(var.get()).ok_or("the variable is not declared")?)
    }

    fn buffer(&self, buf: Buf) -> Result<Buffer, String> {
        Ok(*self.nest.buffers.get(buf.get()).ok_or("the buffer is not declared")?)
    }

    fn writable(&self, buf: Buf) -> Result<(), String> {
        require!(self.buffer(buf)?.role != Role::Input, "an input is read only");
        Ok(())
    }
}

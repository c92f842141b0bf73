//! Prints a loop nest, in the form that [`Nest::parse`] reads.
//!
//! Values are numbered in order of appearance, so nests that compute the same print the same.
//! Constants appear where they are used. A value or a constant without a type is an `i64`.

use std::fmt::{self, Display, Formatter};

use anyshape_core::Scalar;
use rustc_hash::FxHashMap;

use crate::{
    Access, Buf, GpuOp, GpuStmt, LeftFactor, Matrix, Nest, Op, Prefetch, Range, Role, Stmt,
    Swizzled, Tile, Type, Value, Vars, Wgmma,
};

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.lanes {
            1 => write!(f, "{}", self.dtype),
            lanes => write!(f, "{}x{lanes}", self.dtype),
        }
    }
}

impl Display for Nest {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let printer = Printer::new(self);
        let buffers = self.buffers.iter().enumerate().map(|(position, buffer)| {
            let name = printer.buffer(Buf::new(position));
            match buffer.role {
                Role::Shared { start, length } => {
                    format!("{name}: {}[{length}] at {start}", buffer.dtype)
                }
                _ => format!("{name}: {}", buffer.dtype),
            }
        });
        write!(f, "nest({}) ", buffers.collect::<Vec<_>>().join(", "))?;
        if self.threads > 0 {
            write!(f, "on {} threads, {} resident", self.threads, self.resident)?;
            if self.starts_early {
                write!(f, ", starts early")?;
            }
            self.weights
                .iter()
                .try_for_each(|&buf| write!(f, ", weight {}", printer.buffer(buf)))?;
            write!(f, " ")?;
        }
        writeln!(f, "{{")?;
        printer.block(f, &self.body, 1)?;
        writeln!(f, "}}")
    }
}

/// Names the parts of one nest, which may be invalid: the verifier's messages come from here.
pub struct Printer<'n> {
    nest: &'n Nest,
    constants: Vec<Option<Scalar>>,
    numbers: FxHashMap<Value, usize>,
}

impl<'n> Printer<'n> {
    /// A printer that numbers the values of `nest` in order.
    pub fn new(nest: &'n Nest) -> Self {
        let mut numbers = FxHashMap::default();
        nest.walk(|stmt| match stmt {
            Stmt::Let(_, Op::Const(_)) => {}
            Stmt::Let(value, _) | Stmt::For(value, ..) => {
                let next = numbers.len();
                numbers.entry(*value).or_insert(next);
            }
            _ => {}
        });
        Self { nest, constants: nest.constants(), numbers }
    }

    fn block(&self, f: &mut Formatter<'_>, body: &[Stmt], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for stmt in body.iter().filter(|stmt| !matches!(stmt, Stmt::Let(_, Op::Const(_)))) {
            write!(f, "{indent}{}", self.line(stmt))?;
            if let Stmt::For(_, _, inner) | Stmt::If(_, inner, _) = stmt {
                writeln!(f, " {{")?;
                self.block(f, inner, depth + 1)?;
                if let Stmt::If(_, _, otherwise) = stmt
                    && !otherwise.is_empty()
                {
                    writeln!(f, "{indent}}} else {{")?;
                    self.block(f, otherwise, depth + 1)?;
                }
                write!(f, "{indent}}}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    /// A statement without its blocks.
    pub fn line(&self, stmt: &Stmt) -> String {
        let name = |value: &Value| self.value(*value);
        match stmt {
            Stmt::Let(value, op) => match self.nest.values.get(value.get()) {
                None | Some(&Type::INDEX) => format!("{} = {}", name(value), self.op(op)),
                Some(ty) => format!("{}: {ty} = {}", name(value), self.op(op)),
            },
            Stmt::Set(var, value) => format!("var{} = {}", var.get(), name(value)),
            Stmt::Store(at, value) => {
                format!("{} = {}{}", self.place(at), name(value), self.mask(at))
            }
            Stmt::For(counter, Range::Serial(start, end), _) => {
                format!("for {} in {}..{}", name(counter), name(start), name(end))
            }
            Stmt::For(counter, Range::Tasks, _) => format!("for {} in tasks", name(counter)),
            Stmt::If(condition, ..) => format!("if {}", name(condition)),
            Stmt::Fail(code, detail) => format!("fail {code}, {}", name(detail)),
            Stmt::Prefetch(buf, offset) => {
                format!("prefetch {}[{}]", self.buffer(*buf), name(offset))
            }
            Stmt::Poll => "poll".to_owned(),
            Stmt::Tile(tile) => self.tile(tile),
            Stmt::Gpu(GpuStmt::Barrier) => "barrier".to_owned(),
            Stmt::Gpu(GpuStmt::Copy(to, from, count)) => {
                format!(
                    "copy {count} to {} from {}{}",
                    self.place(to),
                    self.place(from),
                    self.mask(from)
                )
            }
            Stmt::Gpu(GpuStmt::Wgmma(product)) => self.wgmma(*product),
            Stmt::Gpu(GpuStmt::WaitWgmma(unfinished, sums)) => {
                format!("wait {unfinished} for {}", variables(*sums))
            }
            Stmt::Gpu(GpuStmt::Commit) => "commit".to_owned(),
            Stmt::Gpu(GpuStmt::Wait(unfinished)) => format!("wait {unfinished}"),
            Stmt::Gpu(GpuStmt::Raise(at, value)) => {
                format!("raise {} to {}", self.place(at), name(value))
            }
        }
    }

    fn op(&self, op: &Op) -> String {
        let call = |name: &str| {
            let operands: Vec<_> = op.operands().map(|value| self.value(value)).collect();
            format!("{name} {}", operands.join(", "))
        };
        match op {
            Op::Const(value) => value.to_string(),
            Op::Dim(position) => format!("dim {position}"),
            Op::Iota => "iota".to_owned(),
            Op::Splat(_) => call("splat"),
            Op::Extract(_, lane) => format!("{}, {lane}", call("extract")),
            Op::Butterfly(_, distance) => format!("{}, {distance}", call("butterfly")),
            Op::Any(_) => call("any"),
            Op::Unary(op, _) => call(op.name()),
            Op::Binary(op, ..) => call(op.name()),
            Op::Compare(op, ..) => call(op.name()),
            Op::Select(..) => call("select"),
            Op::Fma(..) => call("fma"),
            Op::Dot(kind, ..) => call(&format!("dot {kind}")),
            Op::Cast(_) => call("cast"),
            Op::Half(_) => call("half"),
            Op::Bitcast(_) => call("bitcast"),
            Op::Load(at) => format!("{}{}", self.place(at), self.mask(at)),
            Op::Get(var) => format!("var{}", var.get()),
            Op::Gpu(GpuOp::Thread) => "thread".to_owned(),
            Op::Gpu(GpuOp::Shuffle(..)) => call("shuffle"),
            Op::Gpu(GpuOp::Widen(from, _)) => call(&format!("widen {from}")),
            Op::Gpu(GpuOp::Narrow(to, _)) => call(&format!("narrow {to}")),
            Op::Gpu(GpuOp::NarrowPair(to, ..)) => call(&format!("narrow_pair {to}")),
            Op::Gpu(GpuOp::Join(_)) => call("join"),
            Op::Gpu(GpuOp::MaxNumber(..)) => call("max_number"),
            Op::Gpu(GpuOp::Exp2(_)) => call("exp2"),
            Op::Gpu(GpuOp::LoadMatrices(buf, offset, transposed)) => {
                let how = if *transposed { " transposed" } else { "" };
                format!("matrices {}[{}]{how}", self.buffer(*buf), self.value(*offset))
            }
            Op::Gpu(GpuOp::Mma(factors, ..)) => call(&format!("mma {factors}")),
        }
    }

    fn wgmma(&self, Wgmma { factors, sums, left, right, steps, accumulates }: Wgmma) -> String {
        let shared = |Swizzled { buf, offset, lines, transposed }| {
            let how = if transposed { " transposed" } else { "" };
            format!("{}[{}; {lines}]{how}", self.buffer(buf), self.value(offset))
        };
        let left = match left {
            LeftFactor::Shared(factor) => shared(factor),
            LeftFactor::Registers(registers) => variables(registers),
        };
        let sign = if accumulates { "+=" } else { "=" };
        format!(
            "wgmma {factors} {} {sign} {left} * {}, steps {steps}",
            variables(sums),
            shared(right)
        )
    }

    fn tile(&self, tile: &Tile) -> String {
        let matrix = |matrix: Matrix, step: Option<Value>| {
            let strides: Vec<_> = [matrix.stride].into_iter().chain(step).collect();
            let strides: Vec<_> = strides.into_iter().map(|stride| self.value(stride)).collect();
            let (buffer, offset) = (self.buffer(matrix.buf), self.value(matrix.offset));
            format!("{buffer}[{offset}; {}]", strides.join(", "))
        };
        let prefetch = tile.prefetch.map(|Prefetch { buf, offset, stride, second }| {
            format!(", prefetch {}", matrix(Matrix { buf, offset, stride }, second))
        });
        let word = if tile.word == anyshape_targets::Word::F32 {
            String::new()
        } else {
            format!(" of {}", tile.word)
        };
        format!(
            "tile {}{word} {} = {} * {}, rows {}, depth {}, accumulate {}{}",
            tile.shape,
            matrix(tile.c, None),
            matrix(tile.a, Some(tile.a_step)),
            matrix(tile.b, Some(tile.b_panel)),
            self.value(tile.rows),
            self.value(tile.depth),
            self.value(tile.accumulate),
            prefetch.unwrap_or_default(),
        )
    }

    fn place(&self, access: &Access) -> String {
        format!("{}[{}]", self.buffer(access.buf), self.value(access.offset))
    }

    fn mask(&self, access: &Access) -> String {
        access.mask.map(|mask| format!(" if {}", self.value(mask))).unwrap_or_default()
    }

    fn buffer(&self, buf: Buf) -> String {
        let role = match self.nest.buffers.get(buf.get()).map(|buffer| buffer.role) {
            Some(Role::Input) => "in",
            Some(Role::Output) => "out",
            Some(Role::Scratch) => "scratch",
            Some(Role::Shared { .. }) => "shared",
            None => "undeclared",
        };
        format!("{role}{}", buf.get())
    }

    fn value(&self, value: Value) -> String {
        match (self.constants.get(value.get()), self.numbers.get(&value)) {
            (Some(Some(constant)), _) => literal(*constant, self.nest.values[value.get()]),
            (_, Some(number)) => format!("v{number}"),
            _ => "undefined".to_owned(),
        }
    }
}

fn variables(vars: Vars) -> String {
    format!("var{}..=var{}", vars.get(0).get(), vars.get(vars.count() - 1).get())
}

/// A constant with all its bits: those of a NaN are in hexadecimal.
fn literal(constant: Scalar, ty: Type) -> String {
    match ty {
        Type::INDEX => constant.to_string(),
        _ if constant.to_f64().is_nan() => format!("{ty}({:#x})", constant.bits()),
        _ => format!("{ty}({constant})"),
    }
}

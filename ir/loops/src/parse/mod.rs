//! Reads a loop nest as `print.rs` writes it: one statement on each line.

mod operands;
mod tokens;

use std::str::FromStr;

use anyshape_core::scalar::{Binary, Compare, Unary};
use anyshape_core::{DType, Scalar};
use anyshape_targets::{TileShape, Word};
use rustc_hash::FxHashMap;

use crate::{
    Buffer, Dot, Factors, GpuOp, GpuStmt, LeftFactor, Nest, Op, Prefetch, Range, Role, Stmt, Tile,
    Type, Value, Wgmma,
};
use operands::parse_type;
use tokens::Line;

/// Blocks nest no deeper than this, which keeps the parser within a small stack.
const MAX_DEPTH: usize = 256;

type Result<T> = std::result::Result<T, String>;

/// The nest is verified. An error names the line.
impl FromStr for Nest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser {
            lines: text.lines(),
            number: 0,
            line: Line::new(""),
            nest: Nest::default(),
            values: FxHashMap::default(),
            constants: FxHashMap::default(),
        };
        parser.whole().map_err(|problem| format!("line {}: {problem}", parser.number))?;
        let Parser { mut nest, constants, .. } = parser;
        let mut constants = Vec::from_iter(constants);
        constants.sort_by_key(|(_, value)| *value);
        let definitions = constants
            .into_iter()
            .map(|((constant, _), value)| Stmt::Let(value, Op::Const(constant)));
        nest.body.splice(..0, definitions);
        nest.verify().map(|()| nest)
    }
}

struct Parser<'t> {
    lines: std::str::Lines<'t>,
    /// The number of the current line, from 1.
    number: usize,
    line: Line<'t>,
    nest: Nest,
    values: FxHashMap<&'t str, Value>,
    /// Each is defined at the start of the nest.
    constants: FxHashMap<(Scalar, Type), Value>,
}

impl<'t> Parser<'t> {
    /// Ends the current line, and moves to the next one that is not blank.
    fn next_line(&mut self) -> Result<()> {
        self.line.end()?;
        while self.line.peek().is_empty() {
            self.line = Line::new(self.lines.next().ok_or("the text ends too early")?);
            self.number += 1;
        }
        Ok(())
    }

    fn whole(&mut self) -> Result<()> {
        self.next_line()?;
        self.line.expect("nest (")?;
        while !self.line.eat(")") {
            self.declare_buffer()?;
            self.line.eat(",");
        }
        if self.line.peek() == "on" {
            self.nest.threads = self.line.number_after("on")?;
            self.nest.resident = self.line.number_after("threads ,")?;
            self.line.expect("resident")?;
            while self.line.eat(",") {
                if self.line.eat("weight") {
                    let weight = self.buffer()?;
                    self.nest.weights.push(weight);
                } else {
                    self.line.expect("starts early")?;
                    self.nest.starts_early = true;
                }
            }
        }
        self.nest.body = self.block(0)?;
        self.line.end()?;
        if self.lines.any(|line| !line.trim().is_empty()) {
            Err("text follows the nest".into())
        } else {
            Ok(())
        }
    }

    fn declare_buffer(&mut self) -> Result<()> {
        let number = self.nest.buffers.len().to_string();
        let role = self
            .line
            .take(&format!("buffer number {number}"), |name| name.strip_suffix(&number))?;
        self.line.expect(":")?;
        let dtype = self.line.take("an element type", DType::from_name)?;
        let role = match role {
            "in" => Role::Input,
            "out" => Role::Output,
            "scratch" => Role::Scratch,
            "shared" => Role::Shared {
                length: self.line.number_after("[")?,
                start: self.line.number_after("] at")?,
            },
            other => return Err(format!("`{other}` is not a role of a buffer")),
        };
        self.nest.buffers.push(Buffer { dtype, role });
        Ok(())
    }

    /// The statements between braces.
    fn block(&mut self, depth: usize) -> Result<Vec<Stmt>> {
        if depth > MAX_DEPTH {
            return Err(format!("blocks are nested over {MAX_DEPTH} deep"));
        }
        let mut body = Vec::new();
        self.line.expect("{")?;
        loop {
            self.next_line()?;
            if self.line.eat("}") {
                return Ok(body);
            }
            body.push(self.statement(depth + 1)?);
        }
    }

    fn statement(&mut self, depth: usize) -> Result<Stmt> {
        if self.names_buffer() {
            let mut at = self.place()?;
            let value = self.value_after("=")?;
            at.mask = self.mask()?;
            return Ok(Stmt::Store(at, value));
        } else if self.line.peek().starts_with("var") {
            let (var, value) = (self.var()?, self.value_after("=")?);
            // A variable has the type of what it is set to. The verifier checks that all of those agree.
            self.nest.vars.resize(self.nest.vars.len().max(var.get() + 1), Type::INDEX);
            self.nest.vars[var.get()] = self.nest.values[value.get()];
            return Ok(Stmt::Set(var, value));
        }
        Ok(match self.line.next() {
            "for" => {
                let name = self.line.next();
                self.line.expect("in")?;
                let range = if self.line.eat("tasks") {
                    Range::Tasks
                } else {
                    Range::Serial(self.value()?, self.value_after("..")?)
                };
                Stmt::For(self.define(name, Type::INDEX)?, range, self.block(depth)?)
            }
            "if" => {
                let (condition, then) = (self.value()?, self.block(depth)?);
                Stmt::If(
                    condition,
                    then,
                    if self.line.eat("else") { self.block(depth)? } else { Vec::new() },
                )
            }
            "fail" => Stmt::Fail(self.line.number()?, self.value_after(",")?),
            "prefetch" => self.place().map(|at| Stmt::Prefetch(at.buf, at.offset))?,
            "poll" => Stmt::Poll,
            "tile" => Stmt::Tile(self.tile()?.into()),
            name if name.starts_with('v') => {
                let ty = if self.line.eat(":") {
                    self.line.take("a type", parse_type)?
                } else {
                    Type::INDEX
                };
                self.line.expect("=")?;
                let op = self.op()?;
                Stmt::Let(self.define(name, ty)?, op)
            }
            other => Stmt::Gpu(self.gpu_statement(other)?),
        })
    }

    fn gpu_statement(&mut self, name: &str) -> Result<GpuStmt> {
        Ok(match name {
            "barrier" => GpuStmt::Barrier,
            "commit" => GpuStmt::Commit,
            "copy" => {
                let count = self.line.number()?;
                let to = self.line.expect("to").and_then(|()| self.place())?;
                GpuStmt::Copy(to, self.line.expect("from").and_then(|()| self.access())?, count)
            }
            "wait" => match (self.line.number()?, self.line.eat("for")) {
                (unfinished, true) => GpuStmt::WaitWgmma(unfinished, self.vars()?),
                (unfinished, false) => GpuStmt::Wait(unfinished),
            },
            "raise" => GpuStmt::Raise(self.place()?, self.value_after("to")?),
            "wgmma" => {
                let (factors, sums) = (self.factors()?, self.vars()?);
                let accumulates = self.line.eat("+=") || self.line.expect("=").map(|()| false)?;
                let left = if self.names_buffer() {
                    LeftFactor::Shared(self.swizzled()?)
                } else {
                    LeftFactor::Registers(self.vars()?)
                };
                let right = self.line.expect("*").and_then(|()| self.swizzled())?;
                GpuStmt::Wgmma(Wgmma {
                    factors,
                    sums,
                    left,
                    right,
                    steps: self.line.number_after(", steps")?,
                    accumulates,
                })
            }
            other => return Err(format!("there is no statement `{other}`")),
        })
    }

    fn op(&mut self) -> Result<Op> {
        if self.names_buffer() {
            return self.access().map(Op::Load);
        } else if self.line.peek().starts_with("var") {
            return self.var().map(Op::Get);
        }
        Ok(match self.line.next() {
            "dim" => Op::Dim(self.line.number()?),
            "iota" => Op::Iota,
            "splat" => Op::Splat(self.value()?),
            "extract" => Op::Extract(self.value()?, self.line.number_after(",")?),
            "butterfly" => Op::Butterfly(self.value()?, self.line.number_after(",")?),
            "any" => Op::Any(self.value()?),
            "cast" => Op::Cast(self.value()?),
            "half" => Op::Half(self.value()?),
            "bitcast" => Op::Bitcast(self.value()?),
            "select" => self.values().map(|[a, b, c]| Op::Select(a, b, c))?,
            "fma" => self.values().map(|[a, b, c]| Op::Fma(a, b, c))?,
            "dot" => {
                let kind = self.line.take("a kind of dot product", Dot::from_name)?;
                self.values().map(|[a, b, c]| Op::Dot(kind, a, b, c))?
            }
            name if let Some(op) = Unary::from_name(name) => Op::Unary(op, self.value()?),
            name if let Some(op) = Binary::from_name(name) => {
                self.values().map(|[a, b]| Op::Binary(op, a, b))?
            }
            name if let Some(op) = Compare::from_name(name) => {
                self.values().map(|[a, b]| Op::Compare(op, a, b))?
            }
            other => Op::Gpu(self.gpu_op(other)?),
        })
    }

    fn gpu_op(&mut self, name: &str) -> Result<GpuOp> {
        Ok(match name {
            "thread" => GpuOp::Thread,
            "shuffle" => GpuOp::Shuffle(self.value()?, self.value_after(",")?),
            "widen" => GpuOp::Widen(self.factors()?, self.value()?),
            "narrow" => GpuOp::Narrow(self.factors()?, self.value()?),
            "narrow_pair" => {
                GpuOp::NarrowPair(self.factors()?, self.value()?, self.value_after(",")?)
            }
            "join" => GpuOp::Join(self.values()?),
            "max_number" => GpuOp::MaxNumber(self.value()?, self.value_after(",")?),
            "exp2" => GpuOp::Exp2(self.value()?),
            "matrices" => {
                let at = self.place()?;
                GpuOp::LoadMatrices(at.buf, at.offset, self.line.eat("transposed"))
            }
            "mma" => {
                let (factors, [a, b, c, d, e, f, sums]) = (self.factors()?, self.values()?);
                GpuOp::Mma(factors, [a, b, c, d], [e, f], sums)
            }
            other => return Err(format!("there is no operation `{other}`")),
        })
    }

    fn factors(&mut self) -> Result<Factors> {
        self.line.take("a type of factors", Factors::from_name)
    }

    fn tile(&mut self) -> Result<Tile> {
        let shape = self.line.take("a shape such as `6x16`", |token| {
            let (rows, cols) = token.split_once('x')?;
            Some(TileShape { rows: rows.parse().ok()?, cols: cols.parse().ok()? })
        })?;
        let word = if self.line.eat("of") {
            self.line.take("a kind of word", Word::from_name)?
        } else {
            Word::F32
        };
        let (c, _) = self.matrix()?;
        let (a, a_step) = self.line.expect("=").and_then(|()| self.matrix())?;
        let (b, b_panel) = self.line.expect("*").and_then(|()| self.matrix())?;
        let (a_step, b_panel) = a_step.zip(b_panel).ok_or("each factor needs two strides")?;
        let (rows, depth) = (self.value_after(", rows")?, self.value_after(", depth")?);
        let accumulate = self.value_after(", accumulate")?;
        let prefetch = if self.line.eat(",") {
            let (at, second) = self.line.expect("prefetch").and_then(|()| self.matrix())?;
            Some(Prefetch { buf: at.buf, offset: at.offset, stride: at.stride, second })
        } else {
            None
        };
        Ok(Tile { word, shape, rows, depth, accumulate, a, a_step, b, b_panel, c, prefetch })
    }
}

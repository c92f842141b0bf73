//! Builds loop nests from Rust expressions.
//!
//! The builder folds constants, eliminates common subexpressions, and hoists each value to the
//! outermost block where its operands exist. So a schedule states index arithmetic where it is
//! used.

use std::cell::RefCell;

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Scalar};
use rustc_hash::FxHashMap;

use crate::{
    Access, Buf, Buffer, Nest, Op, Operand, Range, Role, Stmt, Tile, Type, Val, Value, Var,
};

/// A block that is still open.
#[derive(Default)]
struct Scope {
    body: Vec<Stmt>,
    known: FxHashMap<(Op, Type), Value>,
    is_loop: bool,
}

#[derive(Default)]
struct State {
    nest: Nest,
    scopes: Vec<Scope>,
    /// For each value, the depth of its block and, unless it is a counter, its operation.
    origins: Vec<(usize, Option<Op>)>,
}

impl State {
    fn fresh(&mut self, ty: Type, depth: usize, op: Option<Op>) -> Value {
        self.nest.values.push(ty);
        self.origins.push((depth, op));
        Value::new(self.origins.len() - 1)
    }
}

/// Builds one [`Nest`].
pub struct Builder {
    state: RefCell<State>,
    has_fma: bool,
    /// The lanes of the vectors that [`Op::Half`] may convert.
    pub f16_lanes: Option<u16>,
}

impl Builder {
    /// An empty nest. Without `has_fma`, [`Val::fma`] multiplies and then adds.
    pub fn new(has_fma: bool) -> Self {
        let state = State { scopes: vec![Scope::default()], ..State::default() };
        Self { state: RefCell::new(state), has_fma, f16_lanes: None }
    }

    /// An empty nest for a GPU block of this many threads.
    pub fn for_gpu(threads: u32) -> Self {
        let builder = Self::new(true);
        builder.set_threads(threads);
        builder.keep_resident(1);
        builder.start_early(true);
        builder
    }

    /// Sets [`Nest::threads`].
    pub fn set_threads(&self, threads: u32) {
        self.state.borrow_mut().nest.threads = threads;
    }

    /// Sets [`Nest::resident`].
    pub fn keep_resident(&self, blocks: u32) {
        self.state.borrow_mut().nest.resident = blocks;
    }

    /// Sets [`Nest::starts_early`].
    pub fn start_early(&self, starts_early: bool) {
        self.state.borrow_mut().nest.starts_early = starts_early;
    }

    /// Adds an input to [`Nest::weights`].
    pub fn mark_weight(&self, buf: Buf) {
        self.state.borrow_mut().nest.weights.push(buf);
    }

    /// Whether the nest is for a GPU.
    pub fn is_gpu(&self) -> bool {
        self.threads() > 0
    }

    /// See [`Nest::threads`].
    pub fn threads(&self) -> i64 {
        self.state.borrow().nest.threads.into()
    }

    /// Whether [`Val::fma`] rounds once.
    pub fn has_fma(&self) -> bool {
        self.has_fma
    }

    /// The finished nest, without dead values.
    pub fn finish(self) -> Nest {
        let State { mut nest, mut scopes, .. } = self.state.into_inner();
        nest.body = scopes.pop().expect("the outermost block stays open").body;
        remove_unused(&mut nest.body, &mut vec![false; nest.values.len()]);
        nest
    }

    /// Declares the next buffer.
    pub fn buffer(&self, dtype: DType, role: Role) -> Buf {
        let buffers = &mut self.state.borrow_mut().nest.buffers;
        buffers.push(Buffer { dtype, role });
        Buf::new(buffers.len() - 1)
    }

    /// Adds an operation without folding it.
    pub fn op(&self, ty: Type, op: Op) -> Val<'_> {
        let state = &mut *self.state.borrow_mut();
        let innermost = state.scopes.len() - 1;
        let outermost = op.operands().map(|value| state.origins[value.get()].0).max().unwrap_or(0);
        // A load stays where it is: outside its loop or branch, its offset may be out of bounds.
        let (depth, repeatable) = match op {
            Op::Get(_) => (innermost, false),
            Op::Gpu(op) if !op.is_pure() => (innermost, false),
            Op::Load(at) => (innermost, state.nest.buffers[at.buf.get()].role == Role::Input),
            // A CPU divides integers lane by lane, so that leaves a branch only to leave a loop.
            Op::Binary(Binary::Div | Binary::Rem, ..) if ty.lanes > 1 && ty.dtype.is_int() => {
                let in_branches = state.scopes[outermost + 1..].iter().take_while(|it| !it.is_loop);
                (outermost + in_branches.count(), true)
            }
            _ => (outermost, true),
        };
        let known = state.scopes.iter().find_map(|scope| scope.known.get(&(op, ty))).copied();
        let id = known.unwrap_or_else(|| {
            let id = state.fresh(ty, depth, Some(op));
            state.scopes[depth].body.push(Stmt::Let(id, op));
            if repeatable {
                state.scopes[depth].known.insert((op, ty), id);
            }
            id
        });
        Val { builder: self, id, ty }
    }

    /// A scalar constant.
    pub fn constant(&self, value: impl Into<Scalar>) -> Val<'_> {
        let value = value.into();
        self.op(Type::scalar(value.dtype()), Op::Const(value))
    }

    /// An `i64` constant.
    pub fn index(&self, value: i64) -> Val<'_> {
        self.constant(value)
    }

    /// The scalar 0 of a type.
    pub fn zero(&self, dtype: DType) -> Val<'_> {
        self.constant(Scalar::int(dtype, 0))
    }

    /// The type of a buffer's elements.
    pub fn element_type(&self, buf: Buf) -> DType {
        self.state.borrow().nest.buffers[buf.get()].dtype
    }

    /// An entry of the call's dims.
    pub fn dim(&self, position: usize) -> Val<'_> {
        self.op(Type::INDEX, Op::Dim(position as u32))
    }

    /// The vector `0, 1, 2, ...`.
    pub fn iota(&self, dtype: DType, lanes: u16) -> Val<'_> {
        if lanes == 1 { self.zero(dtype) } else { self.op(Type { dtype, lanes }, Op::Iota) }
    }

    /// The mask of the lanes below `count`, a scalar `i64`.
    pub fn first_lanes<'b>(&'b self, count: Val<'b>, lanes: u16) -> Val<'b> {
        self.iota(DType::I32, lanes).lt(count.max(0).min(i64::from(lanes)).cast(DType::I32))
    }

    /// The elements at `offset`, as `lanes` of them are read or written.
    pub fn access(buf: Buf, offset: Val<'_>, lanes: u16, mask: Option<Val<'_>>) -> Access {
        let mask = mask.filter(|mask| mask.as_const() != Some(true.into()));
        Access { buf, offset: offset.id, mask: mask.map(|mask| mask.splat(lanes).id) }
    }

    /// Reads `lanes` elements; see [`Access`].
    pub fn load(&self, buf: Buf, offset: Val<'_>, lanes: u16, mask: Option<Val<'_>>) -> Val<'_> {
        let dtype = self.element_type(buf);
        self.op(Type { dtype, lanes }, Op::Load(Self::access(buf, offset, lanes, mask)))
    }

    /// Writes the lanes of `value`; see [`Access`].
    pub fn store(&self, buf: Buf, offset: Val<'_>, value: Val<'_>, mask: Option<Val<'_>>) {
        self.push(Stmt::Store(Self::access(buf, offset, value.ty.lanes, mask), value.id));
    }

    /// Adds a hint that this element will be read; see [`Stmt::Prefetch`].
    pub fn prefetch(&self, buf: Buf, offset: Val<'_>) {
        self.push(Stmt::Prefetch(buf, offset.id));
    }

    /// Declares a variable and sets it here.
    pub fn var(&self, initial: Val<'_>) -> Var {
        let var = {
            let vars = &mut self.state.borrow_mut().nest.vars;
            vars.push(initial.ty);
            Var::new(vars.len() - 1)
        };
        self.set(var, initial);
        var
    }

    fn type_of(&self, var: Var) -> Type {
        self.state.borrow().nest.vars[var.get()]
    }

    /// Reads a variable.
    pub fn get(&self, var: Var) -> Val<'_> {
        self.op(self.type_of(var), Op::Get(var))
    }

    /// Assigns to a variable.
    pub fn set(&self, var: Var, value: Val<'_>) {
        self.push(Stmt::Set(var, value.splat(self.type_of(var).lanes).id));
    }

    /// Stops the kernel with an error code; see [`Stmt::Fail`].
    pub fn fail(&self, code: u32, detail: Val<'_>) {
        self.push(Stmt::Fail(code, detail.id));
    }

    /// Adds a register-tile matmul.
    pub fn tile(&self, tile: Tile) {
        self.push(Stmt::Tile(Box::new(tile)));
    }

    /// Loops over `start..end`.
    pub fn range<'b>(
        &'b self,
        start: impl Operand<'b>,
        end: impl Operand<'b>,
        body: impl FnOnce(Val<'b>),
    ) {
        let (start, end) = (start.to_val(self, DType::I64), end.to_val(self, DType::I64));
        match start.as_const().zip(end.as_const()).map(|(a, b)| b.to_int() - a.to_int()) {
            Some(..=0) => {}
            Some(1) => body(start),
            _ => self.repeat(Range::Serial(start.id, end.id), body),
        }
    }

    /// Lets a CPU's kernel be cancelled here.
    pub fn poll(&self) {
        if !self.is_gpu() {
            self.push(Stmt::Poll);
        }
    }

    /// Lets a CPU's kernel be cancelled here each time that `counter` has passed `period`, a power of two.
    pub fn poll_every(&self, period: i64, counter: Val<'_>) {
        if !self.is_gpu() {
            self.when(((counter + 1) & (period - 1)).eq(0), || self.poll());
        }
    }

    /// Loops over `0..end`, which may take so long that it must be cancellable.
    pub fn long_range<'b>(&'b self, end: Val<'b>, body: impl FnOnce(Val<'b>)) {
        const STRETCH: i64 = 1 << 16;
        if self.is_gpu() || end.as_const().is_some_and(|end| end.to_int() <= STRETCH.into()) {
            return self.range(0, end, body);
        }
        self.range(0, (end + (STRETCH - 1)) >> i64::from(STRETCH.ilog2()), |number| {
            self.when(number.gt(0), || self.poll());
            self.range(number * STRETCH, (number * STRETCH + STRETCH).min(end), body);
        });
    }

    /// Loops over the tasks of this call.
    pub fn tasks<'b>(&'b self, body: impl FnOnce(Val<'b>)) {
        self.repeat(Range::Tasks, body);
    }

    fn repeat<'b>(&'b self, range: Range, body: impl FnOnce(Val<'b>)) {
        let id = {
            let state = &mut *self.state.borrow_mut();
            state.fresh(Type::INDEX, state.scopes.len(), None)
        };
        let body = self.block(true, || body(Val { builder: self, id, ty: Type::INDEX }));
        self.push(Stmt::For(id, range, body));
    }

    /// Runs `then` if the scalar bool is set.
    pub fn when(&self, condition: Val<'_>, then: impl FnOnce()) {
        self.branch(condition, then, || {});
    }

    /// Runs `then` if the scalar bool is set, else `otherwise`.
    pub fn branch(&self, condition: Val<'_>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        match condition.as_const().map(Scalar::is_true) {
            Some(true) => then(),
            Some(false) => otherwise(),
            None => {
                let (then, otherwise) = (self.block(false, then), self.block(false, otherwise));
                self.push(Stmt::If(condition.id, then, otherwise));
            }
        }
    }

    fn block(&self, is_loop: bool, fill: impl FnOnce()) -> Vec<Stmt> {
        self.state.borrow_mut().scopes.push(Scope { is_loop, ..Scope::default() });
        fill();
        self.state.borrow_mut().scopes.pop().expect("pushed above").body
    }

    pub(super) fn definition(&self, value: Value) -> Option<Op> {
        self.state.borrow().origins[value.get()].1
    }

    pub(super) fn push(&self, stmt: Stmt) {
        self.state.borrow_mut().scopes.last_mut().expect("a block is open").body.push(stmt);
    }
}

fn remove_unused(body: &mut Vec<Stmt>, used: &mut [bool]) {
    body.reverse();
    body.retain_mut(|stmt| {
        match stmt {
            Stmt::Let(value, _) if !used[value.get()] => return false,
            Stmt::For(_, _, body) => remove_unused(body, used),
            Stmt::If(_, then, otherwise) => {
                remove_unused(then, used);
                remove_unused(otherwise, used);
            }
            _ => {}
        }
        stmt.operands().into_iter().for_each(|value| used[value.get()] = true);
        true
    });
    body.reverse();
}

//! Translates a loop nest to a Cranelift function: control flow, and operations lane by lane.

use anyshape_core::{DType, Scalar};
use anyshape_loops::{Nest, Op, Range, Stmt, Type, Value};
use anyshape_program::POLL_SYMBOL;
use anyshape_targets::CpuSpec;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I64};
use cranelift_codegen::ir::{self as clif, AbiParam, Function, InstBuilder, MemFlagsData};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use cranelift_module::Module;
use cranelift_object::ObjectModule;

use super::{packed, scalar};
use crate::Error;

/// What holds a value: one packed register, or a scalar for each lane.
pub(super) type Registers = Vec<clif::Value>;

/// The state while one kernel is emitted.
pub(super) struct Emitter<'e> {
    pub(super) builder: FunctionBuilder<'e>,
    pub(super) module: &'e mut ObjectModule,
    pub(super) cpu: &'static CpuSpec,
    pub(super) nest: &'e Nest,
    pub(super) buffers: Vec<clif::Value>,
    /// The stack slot that masked-off lanes read and write.
    pub(super) dummy_slot: Option<clif::StackSlot>,
    /// The stack slot for the arguments of a tile routine.
    pub(super) tile_args: Option<clif::StackSlot>,
    dims: clif::Value,
    tasks: (clif::Value, clif::Value),
    detail: clif::Value,
    values: Vec<Registers>,
    pub(super) definitions: Vec<Option<Op>>,
    vars: Vec<Vec<Variable>>,
}

/// Translates `nest` to a function with the kernel ABI.
pub(super) fn emit(
    module: &mut ObjectModule,
    cpu: &'static CpuSpec,
    nest: &Nest,
) -> Result<Function, Error> {
    let (mut function, mut context) = (Function::new(), FunctionBuilderContext::new());
    function.signature = module.make_signature();
    function.signature.params = vec![AbiParam::new(I64); 5];
    function.signature.returns = vec![AbiParam::new(I32)];

    let mut builder = FunctionBuilder::new(&mut function, &mut context);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let [table, dims, first, end, detail] = std::array::from_fn(|i| builder.block_params(entry)[i]);
    let buffers = (0..nest.buffers.len()).map(|i| word(&mut builder, table, i)).collect();
    let declare = |&ty: &Type| {
        let (part, count) = match packed::register(ty) {
            Some(register) => (register, 1),
            None => (scalar::register(ty.dtype), ty.lanes),
        };
        (0..count).map(|_| builder.declare_var(part)).collect()
    };
    let vars = nest.vars.iter().map(declare).collect();

    let mut emitter = Emitter {
        builder,
        module,
        cpu,
        nest,
        buffers,
        dummy_slot: None,
        tile_args: None,
        dims,
        tasks: (first, end),
        detail,
        values: vec![Registers::new(); nest.values.len()],
        definitions: vec![None; nest.values.len()],
        vars,
    };
    emitter.block(&nest.body)?;
    emitter.exit(0);
    emitter.builder.seal_all_blocks();
    emitter.builder.finalize(emitter.module.target_config());
    Ok(function)
}

/// Loads an entry from an array of 64-bit words.
fn word(builder: &mut FunctionBuilder<'_>, array: clif::Value, position: usize) -> clif::Value {
    let address = builder.ins().iadd_imm_s(array, 8 * position as i64);
    builder.ins().load(I64, MemFlagsData::trusted(), address, 0)
}

impl Emitter<'_> {
    fn block(&mut self, body: &[Stmt]) -> Result<(), Error> {
        for stmt in body {
            match *stmt {
                Stmt::Let(value, op) => {
                    self.values[value.get()] = self.op(op, self.ty(value));
                    self.definitions[value.get()] = Some(op);
                }
                Stmt::Set(var, value) => {
                    for (&var, &part) in self.vars[var.get()].iter().zip(&self.values[value.get()])
                    {
                        self.builder.def_var(var, part);
                    }
                }
                Stmt::Store(access, value) => self.store(access, value),
                Stmt::For(counter, range, ref body) => self.repeat(counter, range, body)?,
                Stmt::If(condition, ref then, ref otherwise) => {
                    let [yes, no, after] = self.blocks();
                    let condition = self.whole(condition);
                    self.builder.ins().brif(condition, yes, &[], no, &[]);
                    for (block, body) in [(yes, then), (no, otherwise)] {
                        self.builder.switch_to_block(block);
                        self.block(body)?;
                        self.builder.ins().jump(after, &[]);
                    }
                    self.builder.switch_to_block(after);
                }
                Stmt::Fail(code, detail) => {
                    let detail = self.whole(detail);
                    self.builder.ins().store(MemFlagsData::trusted(), detail, self.detail, 0);
                    self.exit(code);
                    let [unreachable] = self.blocks();
                    self.builder.switch_to_block(unreachable);
                }
                // Cranelift has no such instruction.
                Stmt::Prefetch(..) => {}
                Stmt::Poll => self.poll()?,
                Stmt::Tile(ref tile) => self.tile(tile)?,
                Stmt::Gpu(_) => unreachable!("the verifier keeps these off a CPU"),
            }
        }
        Ok(())
    }

    /// Emits a rotated loop, which tests once before it starts and then at its end. That saves a
    /// jump in each iteration.
    fn repeat(&mut self, counter: Value, range: Range, body: &[Stmt]) -> Result<(), Error> {
        let (start, end) = match range {
            Range::Serial(start, end) => (self.whole(start), self.whole(end)),
            Range::Tasks => self.tasks,
        };
        let [head, after] = self.blocks();
        let continue_at = |builder: &mut FunctionBuilder<'_>, index: clif::Value| {
            let more = builder.ins().icmp(IntCC::SignedLessThan, index, end);
            builder.ins().brif(more, head, &[index.into()], after, &[]);
        };
        let index = self.builder.append_block_param(head, I64);
        continue_at(&mut self.builder, start);
        self.builder.switch_to_block(head);
        self.values[counter.get()] = vec![index];
        self.block(body)?;
        let next = self.builder.ins().iadd_imm_s(index, 1);
        continue_at(&mut self.builder, next);
        self.builder.switch_to_block(after);
        Ok(())
    }

    fn poll(&mut self) -> Result<(), Error> {
        let mut signature = self.module.make_signature();
        signature.returns.push(clif::AbiParam::new(I32));
        let id = self.module.declare_function(
            POLL_SYMBOL,
            cranelift_module::Linkage::Import,
            &signature,
        );
        let routine =
            self.module.declare_func_in_func(id.map_err(super::failed)?, self.builder.func);
        let (call, [stop, after]) = (self.builder.ins().call(routine, &[]), self.blocks());
        let status = self.builder.inst_results(call)[0];
        self.builder.ins().brif(status, stop, &[], after, &[]);
        self.builder.switch_to_block(stop);
        self.builder.ins().return_(&[status]);
        self.builder.switch_to_block(after);
        Ok(())
    }

    fn exit(&mut self, code: u32) {
        let code = self.builder.ins().iconst(I32, i64::from(code));
        self.builder.ins().return_(&[code]);
    }

    fn op(&mut self, op: Op, ty: Type) -> Registers {
        match op {
            Op::Load(access) => self.load(access, ty),
            Op::Get(var) => self.vars[var.get()].iter().map(|&v| self.builder.use_var(v)).collect(),
            Op::Gpu(_) => unreachable!("the verifier keeps these off a CPU"),
            _ => match self.packed_op(op, ty) {
                Some(register) => vec![register],
                None => self.by_lane(ty, |emitter, lane| emitter.lane_of(op, ty.dtype, lane)),
            },
        }
    }

    fn lane_of(&mut self, op: Op, dtype: DType, lane: u16) -> clif::Value {
        let (inputs, input_dtype) = match op {
            Op::Splat(a) => return self.whole(a),
            Op::Extract(a, lane) => return self.lane(a, lane),
            Op::Butterfly(a, distance) => return self.lane(a, lane ^ distance),
            Op::Any(a) => return self.any(a),
            _ => (
                op.operands().map(|value| self.lane(value, lane)).collect::<Vec<_>>(),
                op.operands().next().map_or(dtype, |value| self.ty(value).dtype),
            ),
        };
        let right = op.operands().nth(1).and_then(|value| self.constant(value));
        let b = &mut self.builder;
        match op {
            Op::Const(value) => scalar::constant(b, value),
            Op::Dim(position) => word(b, self.dims, position as usize),
            Op::Iota => scalar::constant(b, Scalar::int(dtype, lane.into())),
            Op::Unary(op, _) => scalar::unary(b, op, dtype, inputs[0]),
            Op::Binary(op, ..) => scalar::binary(b, op, dtype, inputs[0], inputs[1], right),
            Op::Compare(op, ..) => scalar::compare(b, op, input_dtype, inputs[0], inputs[1]),
            Op::Select(..) => b.ins().select(inputs[0], inputs[1], inputs[2]),
            Op::Fma(..) => b.ins().fma(inputs[0], inputs[1], inputs[2]),
            Op::Cast(_) => scalar::cast(b, input_dtype, dtype, inputs[0]),
            Op::Bitcast(_) => scalar::bitcast(b, scalar::register(dtype), inputs[0]),
            _ => unreachable!("{op:?} is not computed from the same lane of its operands"),
        }
    }

    fn any(&mut self, mask: Value) -> clif::Value {
        let parts = self.values[mask.get()].iter().copied();
        let merged = parts.reduce(|a, b| self.builder.ins().bor(a, b)).expect("a lane at least");
        match packed::register(self.ty(mask)) {
            Some(_) => self.builder.ins().vany_true(merged),
            None => merged,
        }
    }

    /// Builds a value from its lanes.
    pub(super) fn by_lane(
        &mut self,
        ty: Type,
        mut compute: impl FnMut(&mut Self, u16) -> clif::Value,
    ) -> Registers {
        let mut lanes: Registers = (0..ty.lanes).map(|lane| compute(self, lane)).collect();
        let Some(register) = packed::register(ty) else { return lanes };
        if ty.dtype == DType::Bool {
            lanes.iter_mut().for_each(|lane| *lane = self.builder.ins().bmask(I32, *lane));
        }
        let mut vector = self.builder.ins().splat(register, lanes[0]);
        for (position, &lane) in (0u8..).zip(&lanes).filter(|(_, lane)| **lane != lanes[0]) {
            vector = self.builder.ins().insertlane(vector, lane, position);
        }
        vec![vector]
    }

    /// One lane of a value, as a scalar.
    pub(super) fn lane(&mut self, value: Value, lane: u16) -> clif::Value {
        if packed::register(self.ty(value)).is_none() {
            return self.values[value.get()][usize::from(lane)];
        }
        match self.definition(value) {
            Some(Op::Const(constant)) => return scalar::constant(&mut self.builder, constant),
            Some(Op::Splat(source)) => return self.whole(source),
            _ => {}
        }
        let vector = self.whole(value);
        let element = self.builder.ins().extractlane(vector, lane as u8);
        if self.ty(value).dtype != DType::Bool {
            return element;
        }
        let byte = self.builder.ins().ireduce(I8, element);
        self.builder.ins().band_imm_u(byte, 1)
    }

    /// The one register of a scalar or a packed vector.
    pub(super) fn whole(&self, value: Value) -> clif::Value {
        self.values[value.get()][0]
    }

    pub(super) fn ty(&self, value: Value) -> Type {
        self.nest.values[value.get()]
    }

    /// The operation that defines `value`, or `None` for a loop's counter.
    pub(super) fn definition(&self, value: Value) -> Option<Op> {
        self.definitions[value.get()]
    }

    fn constant(&self, value: Value) -> Option<Scalar> {
        if let Some(Op::Const(constant)) = self.definition(value) { Some(constant) } else { None }
    }

    pub(super) fn blocks<const N: usize>(&mut self) -> [clif::Block; N] {
        std::array::from_fn(|_| self.builder.create_block())
    }
}

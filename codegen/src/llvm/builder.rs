//! A wrapper of inkwell's builder that treats scalars and vectors alike, where inkwell has a type
//! for each.

use anyshape_core::{DType, Scalar};
use anyshape_loops::Type;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::Builder;
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::{Linkage, Module};
use inkwell::types::{AsTypeRef, BasicType, BasicTypeEnum, FunctionType, VectorType};
use inkwell::values::{AsValueRef, BasicValue, BasicValueEnum, FunctionValue, InstructionOpcode};
use inkwell::{AddressSpace, FloatPredicate, IntPredicate};

use super::failed;
use crate::Error;

/// An LLVM value. A bool is an `i1`.
pub(crate) type IrValue<'c> = BasicValueEnum<'c>;

/// The result of an instruction that was just written.
pub(crate) type Emitted<'c> = Result<IrValue<'c>, Error>;

/// A module under construction.
pub(crate) struct IrBuilder<'c> {
    pub(crate) context: &'c Context,
    pub(crate) module: Module<'c>,
    pub(crate) builder: Builder<'c>,
}

impl<'c> IrBuilder<'c> {
    pub(crate) fn ty(&self, ty: Type) -> BasicTypeEnum<'c> {
        let element: BasicTypeEnum<'c> = match (ty.dtype, ty.dtype.size()) {
            (DType::Bool, _) => self.context.bool_type().into(),
            (DType::F32, _) => self.context.f32_type().into(),
            (DType::F64, _) => self.context.f64_type().into(),
            (_, 1) => self.context.i8_type().into(),
            (_, 2) => self.context.i16_type().into(),
            (_, 4) => self.context.i32_type().into(),
            _ => self.context.i64_type().into(),
        };
        if ty.lanes == 1 { element } else { vector_of(element, ty.lanes).into() }
    }

    pub(crate) fn pointer_type(&self) -> BasicTypeEnum<'c> {
        self.context.ptr_type(AddressSpace::default()).into()
    }

    /// A constant with the given value in each lane.
    pub(crate) fn lanes(&self, lanes: u16, lane: impl Fn(u16) -> Scalar) -> IrValue<'c> {
        let element = |value: Scalar| match self.ty(Type::scalar(value.dtype())) {
            BasicTypeEnum::FloatType(ty) => ty.const_float(value.to_f64()).into(),
            ty => ty.into_int_type().const_int(value.bits(), false).into(),
        };
        let elements: Vec<IrValue<'c>> = (0..lanes).map(lane).map(element).collect();
        if lanes == 1 { elements[0] } else { VectorType::const_vector(&elements).into() }
    }

    pub(crate) fn scalar(&self, value: impl Into<Scalar>) -> IrValue<'c> {
        let value = value.into();
        self.lanes(1, |_| value)
    }

    /// An integer in every lane of `ty`.
    pub(crate) fn number(&self, ty: Type, value: i128) -> IrValue<'c> {
        self.lanes(ty.lanes, |_| Scalar::int(ty.dtype, value))
    }

    /// The function with this name, which is declared if the module does not have it yet.
    pub(crate) fn function(&self, name: &str, ty: FunctionType<'c>) -> FunctionValue<'c> {
        self.module.get_function(name).unwrap_or_else(|| {
            let function = self.module.add_function(name, ty, Some(Linkage::External));
            function.add_attribute(AttributeLoc::Function, self.attribute("nounwind"));
            // Windows may overwrite what lies below the stack pointer.
            function.add_attribute(AttributeLoc::Function, self.attribute("noredzone"));
            // Without the two vector-width attributes, LLVM splits 512-bit vectors in half.
            for (key, value) in [
                ("prefer-vector-width", "512"),
                ("min-legal-vector-width", "512"),
                ("probe-stack", "inline-asm"),
            ] {
                let attribute = self.context.create_string_attribute(key, value);
                function.add_attribute(AttributeLoc::Function, attribute);
            }
            function
        })
    }

    pub(crate) fn attribute(&self, name: &str) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), 0)
    }

    /// Starts the body of `function`, and gives its parameters.
    pub(crate) fn enter(&self, function: FunctionValue<'c>) -> Vec<IrValue<'c>> {
        self.builder.position_at_end(self.context.append_basic_block(function, "entry"));
        function.get_params()
    }

    pub(crate) fn current_block(&self) -> BasicBlock<'c> {
        self.builder.get_insert_block().expect("a function has been entered")
    }

    /// A new block after the current one.
    pub(crate) fn block(&self, name: &str) -> BasicBlock<'c> {
        self.context.insert_basic_block_after(self.current_block(), name)
    }

    /// Emits an if and its else. `arm` is called with `true` to emit the first, and `false` for the
    /// second.
    pub(crate) fn branch(
        &self,
        condition: IrValue<'c>,
        mut arm: impl FnMut(bool) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [after, no, yes] = ["after", "else", "then"].map(|name| self.block(name));
        self.builder.build_conditional_branch(condition.into_int_value(), yes, no)?;
        for (block, taken) in [(yes, true), (no, false)] {
            self.builder.position_at_end(block);
            arm(taken)?;
            self.builder.build_unconditional_branch(after)?;
        }
        self.builder.position_at_end(after);
        Ok(())
    }

    /// Emits a rotated loop, which tests once before it starts and then at its end. In that form
    /// its invariant loads are certain to run, so LLVM may hoist them.
    pub(crate) fn repeat(
        &self,
        start: IrValue<'c>,
        end: IrValue<'c>,
        body: impl FnOnce(IrValue<'c>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [after, head] = ["after", "loop"].map(|name| self.block(name));
        let continue_at = |index| {
            let more = self.compare_ints(IntPredicate::SLT, index, end)?.into_int_value();
            self.builder.build_conditional_branch(more, head, after)?;
            Ok::<_, Error>(self.current_block())
        };
        let before = continue_at(start)?;
        self.builder.position_at_end(head);
        let counter = self.builder.build_phi(self.context.i64_type(), "i")?;
        body(counter.as_basic_value())?;
        let [index, one] =
            [counter.as_basic_value(), self.scalar(1i64)].map(IrValue::into_int_value);
        let next = self.builder.build_int_nsw_add(index, one, "")?;
        counter.add_incoming(&[(&start, before), (&next, continue_at(next.into())?)]);
        self.builder.position_at_end(after);
        Ok(())
    }

    /// Emits a call, and returns its result unless the function returns nothing.
    pub(crate) fn call(
        &self,
        function: FunctionValue<'c>,
        args: &[IrValue<'c>],
    ) -> Result<Option<IrValue<'c>>, Error> {
        let args: Vec<_> = args.iter().map(|&arg| arg.into()).collect();
        Ok(self.builder.build_call(function, &args, "")?.try_as_basic_value().basic())
    }

    /// A scalar `true` that no optimisation can see through.
    pub(crate) fn opaque_true(&self) -> Emitted<'c> {
        let one = self.scalar(1u32);
        let ty = self.signature(&[one.get_type()], true);
        let copy =
            self.context.create_inline_asm(ty, "".into(), "=r,0".into(), false, false, None, false);
        let call = self.builder.build_indirect_call(ty, copy, &[one.into()], "")?;
        // `memory` with no argument is `memory(none)`. These let the call move out of loops.
        for name in ["memory", "nounwind", "willreturn"] {
            call.add_attribute(AttributeLoc::Function, self.attribute(name));
        }
        let copied = call.try_as_basic_value().basic().expect("it returns a value");
        self.compare_ints(IntPredicate::EQ, copied, one)
    }

    /// The intrinsic `name` for the types that it is overloaded on.
    pub(crate) fn intrinsic(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
    ) -> Result<FunctionValue<'c>, Error> {
        Intrinsic::find(name)
            .and_then(|intrinsic| intrinsic.get_declaration(&self.module, types))
            .ok_or_else(|| failed(format!("it has no `{name}`")))
    }

    /// Calls a function that returns a value.
    pub(crate) fn evaluate(
        &self,
        function: FunctionValue<'c>,
        args: &[IrValue<'c>],
    ) -> Emitted<'c> {
        self.call(function, args)?.ok_or_else(|| failed("a function returns nothing"))
    }

    /// Calls an intrinsic that is overloaded on the type of its first argument alone.
    pub(crate) fn apply(&self, name: &str, args: &[IrValue<'c>]) -> Emitted<'c> {
        self.evaluate(self.intrinsic(name, &[args[0].get_type()])?, args)
    }

    pub(crate) fn binary(
        &self,
        opcode: InstructionOpcode,
        a: IrValue<'c>,
        b: IrValue<'c>,
    ) -> Emitted<'c> {
        Ok(self.builder.build_binop(opcode, a, b, "")?)
    }

    pub(crate) fn convert(
        &self,
        opcode: InstructionOpcode,
        x: IrValue<'c>,
        to: Type,
    ) -> Emitted<'c> {
        Ok(self.builder.build_cast(opcode, x, self.ty(to), "")?)
    }

    pub(crate) fn compare_ints(
        &self,
        op: IntPredicate,
        a: IrValue<'c>,
        b: IrValue<'c>,
    ) -> Emitted<'c> {
        let builder = &self.builder;
        Ok(match a {
            IrValue::VectorValue(a) => {
                builder.build_int_compare(op, a, b.into_vector_value(), "")?.into()
            }
            _ => builder.build_int_compare(op, a.into_int_value(), b.into_int_value(), "")?.into(),
        })
    }

    pub(crate) fn compare_floats(
        &self,
        op: FloatPredicate,
        a: IrValue<'c>,
        b: IrValue<'c>,
    ) -> Emitted<'c> {
        let builder = &self.builder;
        Ok(match a {
            IrValue::VectorValue(a) => {
                builder.build_float_compare(op, a, b.into_vector_value(), "")?.into()
            }
            _ => builder
                .build_float_compare(op, a.into_float_value(), b.into_float_value(), "")?
                .into(),
        })
    }

    pub(crate) fn negate_float(&self, x: IrValue<'c>) -> Emitted<'c> {
        Ok(match x {
            IrValue::VectorValue(x) => self.builder.build_float_neg(x, "")?.into(),
            _ => self.builder.build_float_neg(x.into_float_value(), "")?.into(),
        })
    }

    pub(crate) fn select(
        &self,
        condition: IrValue<'c>,
        a: IrValue<'c>,
        b: IrValue<'c>,
    ) -> Emitted<'c> {
        Ok(match condition {
            IrValue::VectorValue(mask) => self.builder.build_select(mask, a, b, "")?,
            _ => self.builder.build_select(condition.into_int_value(), a, b, "")?,
        })
    }

    /// A vector as it is, and a scalar as a vector of one lane.
    pub(crate) fn as_vector(&self, x: IrValue<'c>) -> Emitted<'c> {
        if x.is_vector_value() {
            return Ok(x);
        }
        let (blank, first) = (vector_of(x.get_type(), 1).get_poison(), self.scalar(0i32));
        Ok(self.builder.build_insert_element(blank, x, first.into_int_value(), "")?.into())
    }

    pub(crate) fn extract(&self, x: IrValue<'c>, lane: u16) -> Emitted<'c> {
        let IrValue::VectorValue(vector) = x else { return Ok(x) };
        let lane = self.scalar(i32::from(lane)).into_int_value();
        Ok(self.builder.build_extract_element(vector, lane, "")?)
    }

    /// A value whose lane `i` is lane `source(i)` of `x`.
    pub(crate) fn shuffle(
        &self,
        x: IrValue<'c>,
        lanes: u16,
        source: impl Fn(u16) -> u16,
    ) -> Emitted<'c> {
        if lanes == 1 {
            return self.extract(x, source(0));
        }
        let x = self.as_vector(x)?.into_vector_value();
        let order = self.lanes(lanes, |lane| i32::from(source(lane)).into()).into_vector_value();
        Ok(self.builder.build_shuffle_vector(x, x, order, "")?.into())
    }

    /// The address `offset` elements past `base`, or one for each lane of `offset`. It is not
    /// `inbounds`: prefetches and lanes that are off may point anywhere.
    pub(crate) fn address(
        &self,
        base: IrValue<'c>,
        element: DType,
        offset: IrValue<'c>,
    ) -> IrValue<'c> {
        assert!(base.is_pointer_value());
        // SAFETY: the C API is used since inkwell cannot index by a vector. It needs a live
        // builder, type and values of one context, which `self` provides, and integer offsets,
        // which the loop IR's verifier has checked.
        unsafe {
            IrValue::new(llvm_sys::core::LLVMBuildGEP2(
                self.builder.as_mut_ptr(),
                self.ty(Type::scalar(element)).as_type_ref(),
                base.as_value_ref(),
                &mut offset.as_value_ref(),
                1,
                c"".as_ptr(),
            ))
        }
    }

    /// Reads from an address that need not be aligned.
    pub(crate) fn read(&self, ty: BasicTypeEnum<'c>, address: IrValue<'c>) -> Emitted<'c> {
        let value = self.builder.build_load(ty, address.into_pointer_value(), "")?;
        let load = value.as_instruction_value().expect("a load is an instruction");
        load.set_alignment(1).map_err(failed)?;
        Ok(value)
    }

    /// Writes to an address that need not be aligned.
    pub(crate) fn write(&self, address: IrValue<'c>, value: IrValue<'c>) -> Result<(), Error> {
        let store = self.builder.build_store(address.into_pointer_value(), value)?;
        store.set_alignment(1).map_err(failed)
    }

    /// A mutable local, for [`IrBuilder::read`] and [`IrBuilder::write`]. It becomes a register if it is
    /// declared in a function's first block.
    pub(crate) fn local(&self, ty: Type) -> Emitted<'c> {
        Ok(self.builder.build_alloca(self.ty(ty), "")?.into())
    }

    /// The type of a function that takes `params`, and returns a `u32` or nothing.
    pub(crate) fn signature(
        &self,
        params: &[BasicTypeEnum<'c>],
        has_status: bool,
    ) -> FunctionType<'c> {
        let params: Vec<_> = params.iter().map(|&param| param.into()).collect();
        if has_status {
            self.ty(Type::scalar(DType::U32)).fn_type(&params, false)
        } else {
            self.context.void_type().fn_type(&params, false)
        }
    }
}

fn vector_of(element: BasicTypeEnum<'_>, lanes: u16) -> VectorType<'_> {
    match element {
        BasicTypeEnum::FloatType(ty) => ty.vec_type(lanes.into()),
        ty => ty.into_int_type().vec_type(lanes.into()),
    }
}

//! Hopper's `wgmma`, as inline assembly, since LLVM has no intrinsic for it.

use std::fmt::Write;

use anyshape_core::DType;
use anyshape_loops::{Factors, LeftFactor, Swizzled, Type, Vars, Wgmma};
use inkwell::attributes::AttributeLoc;
use inkwell::values::InstructionOpcode as Opcode;

use super::builder::{Emitted, IrValue};
use super::failed;
use super::kernel::Emitter;
use crate::Error;

/// A descriptor counts in units of this many bytes.
const UNIT: usize = 16;

impl<'c> Emitter<'_, 'c> {
    pub(super) fn start_product(&self, product: Wgmma) -> Result<(), Error> {
        let Wgmma { factors, sums, left, right, steps, accumulates } = product;
        let mut inputs = Vec::new();
        let mut operand = |constraint, value| {
            inputs.push((constraint, value));
            format!("${}", sums.count() + inputs.len() - 1)
        };
        let types = match factors {
            Factors::Bytes => "s32.u8.s8".to_owned(),
            _ => format!("f32.{factors}.{factors}"),
        };
        let shape = format!("m64n{}k{}", product.cols(), factors.depth());
        let held: Vec<_> = (0..sums.count()).map(|n| format!("${n}")).collect();
        let mut text = "wgmma.fence.sync.aligned;\n".to_owned();
        for step in 0..steps {
            let rows = match left {
                LeftFactor::Shared(factor) => operand("l", self.descriptor(factor, step)?),
                LeftFactor::Registers(all) => {
                    let register =
                        |n| Ok(operand("r", self.variable(all, 4 * usize::from(step) + n)?));
                    format!(
                        "{{{}}}",
                        (0..4).map(register).collect::<Result<Vec<_>, Error>>()?.join(", ")
                    )
                }
            };
            let (cols, keeps) =
                (operand("l", self.descriptor(right, step)?), u8::from(accumulates || step > 0));
            _ = write!(
                text,
                "wgmma.mma_async.sync.aligned.{shape}.{types} {{{}}}, {rows}, {cols}, {keeps}",
                held.join(", ")
            );
            // Float operands each take a sign, and f16 or bf16 operands in shared memory a
            // transpose flag.
            if factors != Factors::Bytes {
                text += ", 1, 1";
            }
            for factor in product.shared().filter(|_| factors.bytes() == 2) {
                text += if factor.transposed { ", 1" } else { ", 0" };
            }
            text += ";\n";
        }
        self.assembly(text + "wgmma.commit_group.sync.aligned;", (sums, accumulates), inputs)
    }

    /// Emits `wgmma.wait_group`. The accumulators are its operands, so that no use of them moves
    /// above it.
    pub(super) fn wait_for_products(&self, unfinished: u16, sums: Vars) -> Result<(), Error> {
        self.assembly(
            format!("wgmma.wait_group.sync.aligned {unfinished};"),
            (sums, true),
            Vec::new(),
        )
    }

    fn variable(&self, vars: Vars, position: usize) -> Emitted<'c> {
        let var = vars.get(position).get();
        self.code.read(self.code.ty(self.nest.vars[var]), self.vars[var])
    }

    /// Builds a descriptor of an operand in shared memory; see the PTX manual's "Matrix Descriptor
    /// Format".
    fn descriptor(&self, factor: Swizzled, step: u16) -> Emitted<'c> {
        let (code, panel) = (self.code, usize::from(factor.lines) * Swizzled::LINE);
        let word = Type::scalar(DType::U32);
        let address =
            code.convert(Opcode::PtrToInt, self.address(factor.buf, factor.offset), word)?;
        let start = code.binary(Opcode::LShr, address, code.scalar(UNIT.ilog2()))?;
        let start = code.binary(Opcode::And, start, code.scalar(0x3fffu32))?;
        let low = ((panel / UNIT) << 16) + factor.bytes_to(step) / UNIT;
        let low = code.binary(Opcode::Add, start, code.scalar(low as u32))?;
        let (stride, swizzle) = ((Swizzled::ALIGNMENT / UNIT) << 32, 1 << 62);
        code.binary(
            Opcode::Or,
            code.convert(Opcode::ZExt, low, Type::INDEX)?,
            code.scalar((stride | swizzle) as u64),
        )
    }

    /// Emits the inline assembly `text`. Its operands are the accumulators, which it writes and may
    /// read, and then `inputs`.
    fn assembly(
        &self,
        text: String,
        (sums, reads): (Vars, bool),
        inputs: Vec<(&str, IrValue<'c>)>,
    ) -> Result<(), Error> {
        let (code, ty) = (self.code, self.nest.vars[sums.get(0).get()]);
        let mut constraints =
            vec![if ty.dtype.is_float() { "=f" } else { "=r" }.to_owned(); sums.count()];
        let mut args = Vec::new();
        for (constraint, value) in inputs {
            constraints.push(constraint.to_owned());
            args.push(value);
        }
        for position in (0..sums.count()).filter(|_| reads) {
            constraints.push(position.to_string());
            args.push(self.variable(sums, position)?);
        }
        constraints.push("~{memory}".to_owned());
        let params: Vec<_> = args.iter().map(|arg| arg.get_type().into()).collect();
        let signature = code
            .context
            .struct_type(&vec![code.ty(ty); sums.count()], false)
            .fn_type(&params, false);
        let asm = code.context.create_inline_asm(
            signature,
            text,
            constraints.join(","),
            true,
            false,
            None,
            false,
        );
        let args: Vec<_> = args.into_iter().map(Into::into).collect();
        let call = code.builder.build_indirect_call(signature, asm, &args, "")?;
        call.add_attribute(AttributeLoc::Function, code.attribute("convergent"));
        let results =
            call.try_as_basic_value().basic().ok_or_else(|| failed("assembly returns nothing"))?;
        (0..).zip(sums.iter()).try_for_each(|(position, var)| {
            code.write(
                self.vars[var.get()],
                code.builder.build_extract_value(results.into_struct_value(), position, "")?,
            )
        })
    }
}

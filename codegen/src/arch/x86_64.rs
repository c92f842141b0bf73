//! Code generation for x86-64: Cranelift's settings, the dot-product instructions, which neither
//! back end selects by itself, and the disassembler.

use std::ops::Range;

use anyshape_core::DType;
use anyshape_loops::{Dot, Type};
use anyshape_targets::{CpuSpec, Word};
use cranelift_codegen::ir::types::{I8X16, I16X8, I32X4};
use cranelift_codegen::ir::{self as clif, InstBuilder};
use cranelift_codegen::isa;
use cranelift_codegen::settings::{Configurable, SetResult};
use cranelift_frontend::FunctionBuilder;
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
use inkwell::targets::{InitializationConfig, Target};
use inkwell::values::InstructionOpcode as Opcode;

use super::{Isa, MultiplyAdd};
use crate::cranelift::bitcast;
use crate::llvm::{Emitted, IrBuilder, IrValue};

pub(super) struct X86_64;

impl Isa for X86_64 {
    fn configure_cranelift(&self, cpu: &CpuSpec, settings: &mut isa::Builder) -> SetResult<()> {
        settings.enable(cpu.baseline.name())?;
        if cpu.has_feature("avx") {
            // The presets leave this out, and without it no VEX encoding is used, not even for FMA.
            settings.enable("has_avx")?;
        }
        Ok(())
    }

    fn cranelift_load_type(&self, cpu: &CpuSpec, vector: clif::Type) -> clif::Type {
        // Cranelift 0.135 folds a float load into SSE's `cmpps`, which faults unless it is aligned.
        if cpu.has_feature("avx") { vector } else { vector.as_int() }
    }

    fn cranelift_dot(
        &self,
        b: &mut FunctionBuilder<'_>,
        kind: Dot,
        [x, y, sum]: [clif::Value; 3],
    ) -> clif::Value {
        match kind {
            // Cranelift matches this pattern to one `pmaddwd`.
            Dot::Shorts => {
                let [x, y] = [x, y].map(|words| bitcast(b, I16X8, words));
                let [x_low, y_low] = [x, y].map(|int16| b.ins().swiden_low(int16));
                let [x_high, y_high] = [x, y].map(|int16| b.ins().swiden_high(int16));
                let (low, high) = (b.ins().imul(x_low, y_low), b.ins().imul(x_high, y_high));
                let products = b.ins().iadd_pairwise(low, high);
                b.ins().iadd(products, sum)
            }
            Dot::Pairs => {
                let [unsigned, signed] = [x, y].map(|words| bitcast(b, I8X16, words));
                let products = b.ins().x86_pmaddubsw(signed, unsigned);
                let sums = bitcast(b, I16X8, sum);
                let sums = b.ins().iadd(products, sums);
                bitcast(b, I32X4, sums)
            }
            Dot::Bytes | Dot::Signed => unreachable!("the verifier refuses {kind} on 128 bits"),
        }
    }

    fn initialize_llvm(&self) {
        Target::initialize_x86(&InitializationConfig::default());
    }

    fn llvm_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        _: &CpuSpec,
        kind: Dot,
        lanes: u16,
        [a, b, sum]: [IrValue<'c>; 3],
    ) -> Emitted<'c> {
        let by_width =
            |names: [&str; 3]| intrinsic(code, names[lanes.ilog2() as usize - 2], &[a, b]);
        match kind {
            Dot::Bytes => intrinsic(code, &format!("avx512.vpdpbusd.{}", lanes * 32), &[sum, a, b]),
            Dot::Shorts => {
                let products = by_width(["sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"])?;
                code.binary(Opcode::Add, products, sum)
            }
            Dot::Pairs => {
                let names = ["ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"];
                let (products, int16) =
                    (by_width(names)?, Type { dtype: DType::I16, lanes: 2 * lanes });
                let sums = code.convert(Opcode::BitCast, sum, int16)?;
                let sums = code.binary(Opcode::Add, products, sums)?;
                code.convert(Opcode::BitCast, sums, Type { dtype: DType::I32, lanes })
            }
            Dot::Signed => unreachable!("the verifier refuses it on x86-64"),
        }
    }

    fn llvm_machine(&self, cpu: &CpuSpec) -> (&'static str, String) {
        let baseline = CpuSpec::of(cpu.baseline);
        let added = cpu.features().filter(|feature| !baseline.has_feature(feature));
        // Otherwise LLVM splits `vpdpwssd` in two to shorten a latency that a register tile hides.
        let features = added.fold("+fast-dpwssd".to_owned(), |all, it| format!("{all},+{it}"));
        (cpu.baseline.name(), features)
    }

    fn has_masked_access(&self) -> bool {
        true
    }

    fn llvm_multiply_add(&self) -> Option<MultiplyAdd> {
        Some(multiply_add)
    }

    fn disassemble(&self, code: &[u8]) -> Vec<(Range<u64>, String)> {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_space_after_operand_separator(true);
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_rip_relative_addresses(true);
        let lines = Decoder::new(64, code, DecoderOptions::NONE).into_iter().map(|instruction| {
            let mut text = String::new();
            formatter.format(&instruction, &mut text);
            (instruction.ip()..instruction.next_ip(), text)
        });
        lines.collect()
    }
}

fn multiply_add<'c>(
    code: &IrBuilder<'c>,
    cpu: &CpuSpec,
    word: Word,
    [a, b, sum]: [IrValue<'c>; 3],
) -> Emitted<'c> {
    let dot = |kind, operands| X86_64.llvm_dot(code, cpu, kind, cpu.lanes, operands);
    let widest = |name: &str| intrinsic(code, &format!("{name}.{}", cpu.lanes * 32), &[sum, a, b]);
    match word {
        Word::F32 if cpu.has_fma => code.apply("llvm.fma", &[a, b, sum]),
        Word::F32 => code.binary(Opcode::FAdd, code.binary(Opcode::FMul, a, b)?, sum),
        Word::Shorts if cpu.multiplies(Word::Bytes) => widest("avx512.vpdpwssd"),
        Word::Shorts => dot(Dot::Shorts, [a, b, sum]),
        Word::Bytes => dot(Dot::Bytes, [a, b, sum]),
        Word::Pairs => {
            let words = Type { dtype: DType::I32, lanes: cpu.lanes };
            let pairs = dot(Dot::Pairs, [a, b, code.number(words, 0)])?;
            dot(Dot::Shorts, [pairs, code.number(words, 0x1_0001), sum])
        }
        Word::Bf16 => widest("avx512bf16.dpbf16ps"),
        _ => unreachable!("the verifier refuses tiles of {word} on x86-64"),
    }
}

/// Calls `llvm.x86.NAME`, after bitcasting each operand to the type of its parameter.
fn intrinsic<'c>(code: &IrBuilder<'c>, name: &str, operands: &[IrValue<'c>]) -> Emitted<'c> {
    let function = code.intrinsic(&format!("llvm.x86.{name}"), &[])?;
    let args = operands.iter().zip(function.get_param_iter());
    let args = args.map(|(&bits, param)| code.builder.build_bit_cast(bits, param.get_type(), ""));
    let result = code.call(function, &args.collect::<Result<Vec<_>, _>>()?)?;
    Ok(result.expect("it has a result"))
}

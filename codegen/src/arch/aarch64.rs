//! Code generation for AArch64: Cranelift's and LLVM's settings, the dot-product instructions, and the
//! disassembler.

use std::ops::Range;

use anyshape_core::DType;
use anyshape_loops::{Dot, Type};
use anyshape_targets::CpuSpec;
use cranelift_codegen::ir::types::I8X16;
use cranelift_codegen::ir::{self as clif, InstBuilder};
use cranelift_codegen::isa;
use cranelift_codegen::settings::{Configurable, SetResult};
use cranelift_frontend::FunctionBuilder;
use disarm64::{InsnDisplay, decoder};
use inkwell::targets::{InitializationConfig, Target};
use inkwell::values::InstructionOpcode as Opcode;

use super::{Isa, MultiplyAdd};
use crate::cranelift::bitcast;
use crate::llvm::{Emitted, IrBuilder, IrValue};

pub(super) struct Aarch64;

impl Isa for Aarch64 {
    fn configure_cranelift(&self, cpu: &CpuSpec, settings: &mut isa::Builder) -> SetResult<()> {
        let mut used = ["dotprod", "i8mm"].into_iter().filter(|it| cpu.has_feature(it));
        used.try_for_each(|feature| settings.enable(&format!("has_{feature}")))
    }

    fn cranelift_load_type(&self, _: &CpuSpec, vector: clif::Type) -> clif::Type {
        vector
    }

    /// Cranelift matches this pattern to one `sdot` or `usdot` where the CPU has it.
    fn cranelift_dot(
        &self,
        b: &mut FunctionBuilder<'_>,
        kind: Dot,
        [x, y, sum]: [clif::Value; 3],
    ) -> clif::Value {
        let [x, y] = [x, y].map(|words| bitcast(b, I8X16, words));
        let halves = |b: &mut FunctionBuilder<'_>, x, is_signed| match is_signed {
            true => [b.ins().swiden_low(x), b.ins().swiden_high(x)],
            false => [b.ins().uwiden_low(x), b.ins().uwiden_high(x)],
        };
        let (x, y) = (halves(b, x, kind == Dot::Signed), halves(b, y, true));
        let [low, high] = [0, 1].map(|half| {
            let products = b.ins().imul(x[half], y[half]);
            let [low, high] = halves(b, products, true);
            b.ins().iadd_pairwise(low, high)
        });
        let products = b.ins().iadd_pairwise(low, high);
        b.ins().iadd(products, sum)
    }

    fn initialize_llvm(&self) {
        Target::initialize_aarch64(&InitializationConfig::default());
    }

    fn llvm_dot<'c>(
        &self,
        code: &IrBuilder<'c>,
        cpu: &CpuSpec,
        kind: Dot,
        lanes: u16,
        [a, b, sum]: [IrValue<'c>; 3],
    ) -> Emitted<'c> {
        let bytes = Type { dtype: DType::I8, lanes: 4 * lanes };
        let (a, b) =
            (code.convert(Opcode::BitCast, a, bytes)?, code.convert(Opcode::BitCast, b, bytes)?);
        let neon = |name: &str, types: &[_], args: &[_]| {
            code.evaluate(code.intrinsic(&format!("llvm.aarch64.neon.{name}"), types)?, args)
        };
        let words = sum.get_type();
        if cpu.has_feature("dotprod") {
            let name = if kind == Dot::Signed { "sdot" } else { "usdot" };
            return neon(name, &[words, code.ty(bytes)], &[sum, a, b]);
        }
        let products = code.ty(Type { dtype: DType::I16, lanes: 2 * lanes });
        let pairs = |first: u16| {
            let half = |x| code.shuffle(x, 2 * lanes, |lane| first + lane);
            neon(
                "saddlp",
                &[words, products],
                &[neon("smull", &[products], &[half(a)?, half(b)?])?],
            )
        };
        code.binary(Opcode::Add, neon("addp", &[words], &[pairs(0)?, pairs(2 * lanes)?])?, sum)
    }

    fn llvm_machine(&self, cpu: &CpuSpec) -> (&'static str, String) {
        // macOS reserves x18.
        let mut features = "+reserve-x18".to_owned();
        if cpu.extends.is_none() {
            features += ",+fix-cortex-a53-835769";
        }
        ("generic", cpu.features().fold(features, |all, it| format!("{all},+{it}")))
    }

    fn has_masked_access(&self) -> bool {
        false
    }

    fn llvm_multiply_add(&self) -> Option<MultiplyAdd> {
        None
    }

    fn disassemble(&self, code: &[u8]) -> Vec<(Range<u64>, String)> {
        let words = (0..).step_by(4).zip(code.as_chunks().0);
        let line = |(at, &bytes): (u64, &[u8; 4])| {
            let word = u32::from_le_bytes(bytes);
            let text = decoder::decode(word).map(|it| it.display_at(at).to_string());
            let text = text.unwrap_or_else(|| format!(".word {word:#010x}"));
            (at..at + 4, text.split_whitespace().collect::<Vec<_>>().join(" "))
        };
        words.map(line).collect()
    }
}

use anyshape_core::DType::*;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, op, text};

#[test]
fn functions_agree_with_the_standard_library() {
    type Function = fn(f64) -> f64;
    let functions: [(&str, Function); 27] = [
        ("Abs", f64::abs),
        ("Acos", f64::acos),
        ("Acosh", f64::acosh),
        ("Asin", f64::asin),
        ("Asinh", f64::asinh),
        ("Atan", f64::atan),
        ("Atanh", f64::atanh),
        ("Ceil", f64::ceil),
        ("Cos", f64::cos),
        ("Cosh", f64::cosh),
        ("Exp", f64::exp),
        ("Expm1", f64::exp_m1),
        ("Floor", f64::floor),
        ("Log", f64::ln),
        ("Log1p", f64::ln_1p),
        ("Neg", |x| -x),
        ("Reciprocal", f64::recip),
        ("Round", f64::round_ties_even),
        ("Sigmoid", |x| 1.0 / (1.0 + (-x).exp())),
        ("Sin", f64::sin),
        ("Sinh", f64::sinh),
        ("Softplus", |x| x.exp().ln_1p()),
        ("Softsign", |x| x / (1.0 + x.abs())),
        ("Sqrt", f64::sqrt),
        ("Tan", f64::tan),
        ("Tanh", f64::tanh),
        ("Mish", |x| x * x.exp().ln_1p().tanh()),
    ];
    let points = [-2.5, -0.5, 0.0, 0.25, 1.5, f64::NAN];
    for (name, function) in functions {
        for dtype in ["f16", "f32", "f64"] {
            op(name, 29)
                .check(&[&text(dtype, &[6], points)], &[&text(dtype, &[6], points.map(function))]);
        }
    }
}

#[test]
fn activations() {
    let x = "f32[4] -2 -0.5 0 3";
    op("Relu", 14).check(&[x], &["f32[4] 0 0 0 3"]).check(&["i32[2] -1 4"], &["i32[2] 0 4"]);
    op("LeakyRelu", 16).check(&[x], &["f32[4] -0.02 -0.005 0 3"]);
    op("PRelu", 16).check(&["f32[2,2] -1 -2 3 -4", "f32[2] 10 100"], &["f32[2,2] -10 -200 3 -400"]);
    op("Elu", 22).with("alpha", 2.0).check(&[x], &["f32[4] -1.729329 -0.786939 0 3"]);
    op("Celu", 12).with("alpha", 2.0).check(&[x], &["f32[4] -1.264241 -0.442398 0 3"]);
    op("Selu", 22).check(&[x], &["f32[4] -1.520166 -0.691758 0 3.152103"]);
    op("HardSigmoid", 22).check(&[x], &["f32[4] 0.1 0.4 0.5 1"]);
    op("HardSwish", 22).check(&[x], &["f32[4] -0.333333 -0.208333 0 3"]);
    op("ThresholdedRelu", 22).with("alpha", -1.0).check(&[x], &["f32[4] 0 -0.5 0 3"]);
    op("Shrink", 9).with("bias", 1.0).check(&[x], &["f32[4] -1 0 0 2"]);
    op("Swish", 24).check(&[x], &["f32[4] -0.238406 -0.18877 0 2.857722"]);
    op("Gelu", 20).check(&[x], &["f32[4] -0.0455003 -0.154269 0 2.99595"]);
    op("Gelu", 20)
        .with("approximate", "tanh")
        .check(&[x], &["f32[4] -0.0454023 -0.154286 0 2.996363"]);
    op("Gelu", 20).with("approximate", "cubic").refuses(&[x], "no approximation `cubic`");
    op("SwiGLU", 28).check(&["f32[2] -2 3", "f32[2] 2 -1"], &["f32[2] -0.476812 -2.857722"]);
    op("GeGLU", 29).check(&["f32[2] -2 3", "f32[2] 2 -1"], &["f32[2] -0.0910005 -2.99595"]);
    op("Softplus", 22).check(&["f32[3] 200 -30 -inf"], &["f32[3] 200 9.357623e-14 0"]);
}

#[test]
fn integer_division_and_remainders_of_every_sign() {
    for (dtype, count) in [("i8", 8), ("i32", 8), ("i64", 8)] {
        let tensor = |values: [i64; 8]| text(dtype, &[count], values);
        let (a, b) = (tensor([7, -7, 7, -7, 6, -6, 0, -1]), tensor([2, 2, -2, -2, -3, 3, -5, 9]));
        op("Div", 14).check(&[&a, &b], &[&tensor([3, -3, -3, 3, -2, -2, 0, 0])]);
        op("Mod", 13).check(&[&a, &b], &[&tensor([1, 1, -1, -1, 0, 0, 0, 8])]);
        op("Mod", 13).with("fmod", 1).check(&[&a, &b], &[&tensor([1, -1, 1, -1, 0, 0, 0, -1])]);
    }
    op("Mod", 13).check(&["u8[2] 250 3", "u8[2] 200 7"], &["u8[2] 50 3"]);
    op("Mod", 28)
        .check(&["f32[4] -5.5 5.5 -1 1", "f32[4] 2 -2 inf 0"], &["f32[4] 0.5 -0.5 inf nan"]);
    op("Div", 14).check(&["i32[1] -2147483648", "i32[1] -1"], &["i32[1] -2147483648"]);
    for name in ["Div", "Mod"] {
        op(name, 14).refuses(&["i32[2] 1 2", "i32[2] 1 0"], "division by zero");
    }
}

#[test]
fn arithmetic_on_sizes_rounds_as_on_data() {
    for divisor in [-4i64, -1, 3] {
        let program = Program::new(
            Writer::new(17)
                .input("x", F32, "n")
                .ints("five", &[5])
                .ints("d", &[divisor])
                .op("Shape", "x", "n")
                .op("Sub", "n, five", "a")
                .op("Div", "a, d", "div")
                .op("Mod", "a, d", "mod")
                .node("Mod", "a, d", "fmod", &[("fmod", 1.into())])
                .output("div, mod, fmod"),
        );
        for n in 0..11 {
            let a = n - 5;
            let floored = a - (a as f64 / divisor as f64).floor() as i64 * divisor;
            let [div, rest, fmod] =
                [a / divisor, floored, a % divisor].map(|x| format!("i64[1] {x}"));
            program.check(&[&format!("f32[{n}]")], &[&div, &rest, &fmod]);
        }
    }
}

#[test]
fn a_size_that_turns_out_to_be_one_broadcasts() {
    type Function = fn(i64, i64) -> i64;
    let functions: [(&str, Function); 4] =
        [("Add", |a, b| a + b), ("Sub", |a, b| a - b), ("Mul", |a, b| a * b), ("Max", i64::max)];
    for (name, function) in functions {
        let model = Writer::new(17).input("a", I32, "p, q").input("b", I32, "r, s");
        let program = Program::new(model.op(name, "a, b", "y").output("y"));
        for [p, q, r, s] in
            [[2, 3, 2, 3], [2, 3, 1, 3], [1, 3, 2, 1], [1, 1, 2, 2], [0, 2, 1, 2], [1, 1, 3, 0]]
        {
            let (rows, cols) = (if p == 1 { r } else { p }, if q == 1 { s } else { q });
            let values = (0..rows * cols).map(|at| {
                let (i, j) = (at / cols, at % cols);
                function((i % p * q + j % q) as i64, (i % r * s + j % s) as i64)
            });
            let want = text("i32", &[rows, cols], values);
            program.check(&[&format!("i32[{p},{q}]"), &format!("i32[{r},{s}]")], &[&want]);
        }
        program.refuses(&["i32[2,3]", "i32[3,3]"], "node `y`");
        program.refuses(&["i32[2,0]", "i32[2,3]"], "node `y`");
    }
    op("Where", 16).check(&["bool[2,1] 1 0", "f32[1,2] 1 2", "f32[1] 9"], &["f32[2,2] 1 2 9 9"]);
}

#[test]
fn comparisons_and_nan() {
    let operands = ["f32[4] 1 2 3 nan", "f32[1] 2"];
    op("Equal", 19).check(&operands, &["bool[4] 0 1 0 0"]);
    op("Less", 13).check(&operands, &["bool[4] 1 0 0 0"]);
    op("LessOrEqual", 16).check(&operands, &["bool[4] 1 1 0 0"]);
    op("Greater", 13).check(&operands, &["bool[4] 0 0 1 0"]);
    op("GreaterOrEqual", 16).check(&operands, &["bool[4] 0 1 1 0"]);
    op("Min", 13).check(&operands, &["f32[4] 1 2 2 nan"]);
    op("Less", 13).check(&["u64[1] 18446744073709551615", "u64[1] 1"], &["bool[1] 0"]);
    let odd = ["f32[4] -inf 0 inf nan"];
    op("IsNaN", 20).check(&odd, &["bool[4] 0 0 0 1"]);
    op("IsInf", 20).check(&odd, &["bool[4] 1 0 1 0"]);
    op("IsInf", 20).with("detect_negative", 0).check(&odd, &["bool[4] 0 0 1 0"]);
    op("Sign", 13).check(&odd, &["f32[4] -1 0 1 nan"]).check(&["u8[2] 0 200"], &["u8[2] 0 1"]);
}

#[test]
fn logic_and_bits() {
    let flags = ["bool[4] 0 0 1 1", "bool[4] 0 1 0 1"];
    op("And", 7).check(&flags, &["bool[4] 0 0 0 1"]);
    op("Or", 7).check(&flags, &["bool[4] 0 1 1 1"]);
    op("Xor", 7).check(&flags, &["bool[4] 0 1 1 0"]);
    op("BitwiseXor", 18).check(&["i16[2] 12 -1", "i16[2] 10 1"], &["i16[2] 6 -2"]);
    op("BitwiseNot", 18).check(&["u8[2] 0 15"], &["u8[2] 255 240"]);
    let shifts = ["i8[5] 64 -8 -8 -8 5", "i8[5] 1 1 8 -1 9"];
    op("BitShift", 28).with("direction", "LEFT").check(&shifts, &["i8[5] -128 -16 0 0 0"]);
    op("BitShift", 28).with("direction", "RIGHT").check(&shifts, &["i8[5] 32 -4 -1 -1 0"]);
    op("BitShift", 11)
        .with("direction", "RIGHT")
        .check(&["u8[2] 255 255", "u8[2] 7 8"], &["u8[2] 1 0"]);
    op("BitCast", 26).with("to", I32).check(&["f32[1] 1"], &["i32[1] 1065353216"]);
}

#[test]
fn casts() {
    op("Cast", 21).with("to", I32).check(&["f32[3] -1.9 1.9 0.4"], &["i32[3] -1 1 0"]);
    op("Cast", 21).with("to", Bool).check(&["f32[3] -0 0.1 nan"], &["bool[3] 0 1 1"]);
    op("Cast", 21).with("to", I8).check(&["i64[2] 200 -129"], &["i8[2] -56 127"]);
    op("Cast", 21).with("to", I32).check(&["i64[1] 4294967297"], &["i32[1] 1"]);
    op("Cast", 21).with("to", F16).check(&["f32[2] 1e6 0.5"], &["f16[2] inf 0.5"]);
    op("CastLike", 21).check(&["u8[2] 1 255", "f64[0]"], &["f64[2] 1 255"]);
    op("Cast", 21).with("to", 14).refuses(&["f32[1]"], "complex64 is not supported");
}

#[test]
fn powers_of_mixed_types() {
    op("Pow", 15).check(&["f32[2] -2 4", "i64[2] 3 -1"], &["f32[2] -8 0.25"]);
    op("Pow", 15).check(&["i32[2] 9 2", "f32[2] 0.5 10"], &["i32[2] 3 1024"]);
    op("Pow", 15).check(&["i64[1] 3", "i32[1] 39"], &["i64[1] 4052555153018976267"]);
    // 2049 is odd, which an `f16` cannot tell.
    op("Pow", 15).check(&["f16[1] -1", "i32[1] 2049"], &["f16[1] -1"]);
}

#[test]
fn clipping_in_each_opset() {
    let x = "f32[4] -3 0 3 nan";
    op("Clip", 7).with("min", -1.0).check(&[x], &["f32[4] -1 0 3 nan"]);
    op("Clip", 13).check(&[x, "", "f32[] 1"], &["f32[4] -3 0 1 nan"]).check(&[x], &[x]);
    op("Clip", 13).check(&["i8[2] -3 9", "i8[] 5", "i8[] 2"], &["i8[2] 2 2"]);
}

#[test]
fn any_number_of_operands() {
    op("Sum", 13).check(&["f32[2] 1 2"], &["f32[2] 1 2"]);
    op("Sum", 13)
        .check(&["f32[2] 1 2", "f32[] 10", "f32[2,1] 100 200"], &["f32[2,2] 111 112 211 212"]);
    op("Mean", 13).check(&["f16[1] 60000", "f16[1] 40000"], &["f16[1] 50000"]);
    op("Add", 14).refuses(&["f32[1]", "i32[1]"], "in Add(f32[1], i32[1])");
    op("Add", 14).refuses(&["f32[1]"], "input 1 is missing");
}

#[test]
fn classical_machine_learning() {
    op("ai.onnx.ml.Binarizer", 1).with("threshold", 1.0).check(&["f32[3]"], &["f32[3] 0 0 1"]);
    op("ai.onnx.ml.ArrayFeatureExtractor", 1)
        .check(&["f32[2,3]", "i64[2] 2 0"], &["f32[2,2] 2 0 5 3"]);
}

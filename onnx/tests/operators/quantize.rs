use anyshape_core::{DType, Tensor};
use anyshape_onnx::write::Writer;

use crate::harness::{op, text};

#[test]
fn quantising_rounds_to_even_and_saturates() {
    let (quantize, x) = (op("QuantizeLinear", 21), "f32[2, 3] 1 3 -5 1000 -1000 0");
    quantize.check(&[x, "f32[] 2"], &["u8[2, 3] 0 2 0 255 0 0"]);
    quantize.check(&[x, "f32[] 2", "i8[] 1"], &["i8[2, 3] 1 3 -1 127 -128 1"]);
    let wide = quantize.with("output_dtype", DType::I16);
    wide.check(&[x, "f32[3] 1 2 5"], &["i16[2, 3] 1 2 -1 1000 -500 0"]);
    wide.with("block_size", 2).check(&[x, "f32[2, 2] 1 5 10 1"], &["i16[2, 3] 1 3 -1 100 -100 0"]);
    let dynamic = op("DynamicQuantizeLinear", 11);
    dynamic.check(&["f32[3] -10 1 500"], &["u8[3] 0 5 255", "f32[] 2", "u8[] 5"]);
    dynamic.check(&["f32[0]"], &["u8[0]", "f32[] 1", "u8[] 0"]);
}

#[test]
fn dequantising_does_not_wrap() {
    let (dequantize, x) = (op("DequantizeLinear", 21), "u8[2, 2] 0 255 1 2");
    dequantize.check(&[x, "f16[] 0.5", "u8[] 255"], &["f16[2, 2] -127.5 0 -127 -126.5"]);
    dequantize.refuses(&[x, "f32[3] 1 2 3"], "equal or 1");
    dequantize.with("axis", 0).check(&[x, "f32[2] 1 10", "u8[2] 1 2"], &["f32[2, 2] -1 254 -10 0"]);
}

#[test]
fn integer_products_take_zero_points_by_row_and_column() {
    let (a, b) = ("u8[2, 2] 255 0 3 4", "i8[2, 2] -128 1 2 3");
    op("MatMulInteger", 10).check(&[a, b, "u8[2] 0 4", "i8[2] 0 1"], &["i32[2, 2] -32640 0 128 0"]);
    let operands = [a, "f32[] 0.5", "u8[] 0", b, "f32[2] 1 2", "i8[] 0", "f32[] 2", "u8[] 100"];
    op("QLinearMatMul", 21).check(&operands, &["u8[2, 2] 0 228 6 108"]);
    // Padding stands for the zero point, and so adds nothing.
    let (x, w) = ("u8[1, 1, 2] 11 12", "u8[2, 1, 2] 2 3 0 9");
    op("ConvInteger", 10)
        .with("pads", [1, 0])
        .check(&[x, w, "u8[] 10", "u8[2] 1 4"], &["i32[1, 2, 2] 2 5 5 6"]);
    let operands =
        [x, "f32[] 1", "u8[] 10", w, "f32[2] 1 3", "u8[2] 1 4", "f32[] 1", "u8[] 7", "i32[2] 1 -2"];
    op("QLinearConv", 10).with("pads", [1, 0]).check(&operands, &["u8[1, 2, 2] 10 13 16 19"]);
}

#[test]
fn packed_weights_start_at_the_low_bits() {
    let product =
        op("com.microsoft.MatMulNBits", 1).with("K", 3).with("N", 1).with("block_size", 2);
    let (x, codes, scales) = ("f32[1, 3] 1 10 100", "u8[1, 2, 1] 169 255", "f32[2] 1 2");
    product.check(&[x, codes, scales], &["f32[1, 1] 1421"]);
    product.check(&[x, codes, scales, "u8[1] 224", "", "f32[1] 0.5"], &["f32[1, 1] 309.5"]);
}

#[test]
fn a_product_with_packed_codes_fixes_a_symbolic_length() {
    let codes = Tensor::new(&[1, 1, 8], &[0x99u8; 8]).unwrap();
    let sizes = [("K", 16.into()), ("N", 1.into()), ("block_size", 16.into())];
    let writer = Writer::new(21)
        .input("x", DType::F32, "n, k")
        .constant("codes", &codes)
        .constant("scales", &Tensor::new(&[1], &[2f32]).unwrap())
        .node("com.microsoft.MatMulNBits", "x, codes, scales", "y", &sizes);
    let model = anyshape::Options::new().load_bytes(&writer.output("y").bytes()).unwrap();
    let run = |k| model.run([("x", Tensor::new(&[1, k], &vec![1f32; k]).unwrap())]);
    assert_eq!(run(16).unwrap()["y"].as_slice::<f32>().unwrap(), [32.0]);
    assert!(run(8).unwrap_err().to_string().contains("16"));
}

#[test]
fn gguf_blocks_are_decoded() {
    let check = |format, header: &[i32], codes: Vec<i32>, value: &dyn Fn(i32) -> i32| {
        let bytes = [header, &codes].concat();
        let case = op("DequantizePacked", 29).with("format", format).with("shape", [32]);
        case.check(
            &[&text("u8", &[bytes.len()], &bytes)],
            &[&text("f32", &[32], (0..32).map(value))],
        );
    };
    // The codes count up through the first half of a block and down through the second.
    let (nibbles, code) = (|| (0..16).map(|k| k + 16 * (15 - k)).collect(), |k: i32| k.min(31 - k));
    // The bytes 0 and 64 are the half 2, and 0 and 60 are 1.
    check("gguf:q4_0", &[0, 64], nibbles(), &|k| 2 * (code(k) - 8));
    check("gguf:q4_1", &[0, 64, 0, 60], nibbles(), &|k| 2 * code(k) + 1);
    check("gguf:q5_0", &[0, 64, 0, 2, 0, 0], nibbles(), &|k| {
        2 * (code(k) - 16 * i32::from(k != 9))
    });
    check("gguf:q8_0", &[0, 64], (0..32).map(|k| 255 - k).collect(), &|k| -2 * (k + 1));
    check("gguf:q8_1", &[0, 64, 9, 9], (0..32).collect(), &|k| 2 * k);
    check("gguf:mxfp4", &[129], vec![0xf3; 16], &|k| if k < 16 { 6 } else { -24 });
}

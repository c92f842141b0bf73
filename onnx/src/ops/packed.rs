//! Weights that are block-quantised to a few bits: GGUF's formats, and MatMulNBits.

use anyshape_graph::Blockwise;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("DequantizePacked", 29, dequantize)
        .note("The formats with blocks of 32: `q4_0`, `q4_1`, `q5_0`, `q5_1`, `q8_0`, `q8_1`, `iq4_nl` and `mxfp4`."),
    one("MatMulNBits", 1, matmul).domain(MICROSOFT).note("The weights stay packed. `accuracy_level` 4 rounds each block of the input to int8, and the others compute in `f32`."),
];

/// The elements in one block of a GGUF format.
const BLOCK: i64 = 32;

/// The values of the 4-bit indices in GGUF's IQ4_NL and MXFP4 formats.
const IQ4_NL: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const MXFP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Extracts `count` bit fields of `width` bits from each row of `bytes`. `place` gives a field's
/// byte and its lowest bit there.
fn fields(
    g: &mut Graph,
    bytes: NodeId,
    count: &Dim,
    width: i64,
    place: impl Fn(&Dim) -> [Dim; 2],
) -> Result<NodeId> {
    let [rows, _] = g.sizes(bytes)?;
    Ok(g.compute(&[rows, count.clone()], |s, i| {
        let [byte, bit] = place(&i[1]);
        let shifted =
            [s.load(bytes, [i[0].clone(), byte]).cast(DType::I32), Expr::Dim(bit).cast(DType::I32)];
        Expr::map(
            Binary::And,
            [Expr::map(Binary::Shr, shifted), Expr::Const(((1i32 << width) - 1).into())],
        )
    })?)
}

/// Fields that follow each other from the low bits of byte `start` up.
fn in_order(g: &mut Graph, bytes: NodeId, start: i64, count: &Dim, width: i64) -> Result<NodeId> {
    fields(g, bytes, count, width, |k| {
        [k.floor_div(8 / width) + start, k.modulo(8 / width) * width]
    })
}

fn dequantize(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let format = n.required("format", Node::string)?;
    let size: i64 = match format {
        "gguf:mxfp4" => 17,
        "gguf:q4_0" | "gguf:iq4_nl" => 18,
        "gguf:q4_1" => 20,
        "gguf:q5_0" => 22,
        "gguf:q5_1" => 24,
        "gguf:q8_0" => 34,
        "gguf:q8_1" => 36,
        other => unsupported!("the format `{other}` is not supported"),
    };
    let shape: Vec<Dim> =
        n.required("shape", Node::ints)?.iter().map(|&size| size.into()).collect();
    ensure!(
        shape.last().is_some_and(|last| last.modulo(BLOCK) == 0),
        "its rows must be whole blocks"
    );
    let bytes =
        g.reshape(n.input(0)?, &[shape.iter().product::<Dim>().floor_div(BLOCK), size.into()])?;
    ensure!(g.dtype(bytes) == DType::U8, "it needs bytes");
    let byte = |g: &mut Graph, at: i64| g.part(bytes, 1, &at.into(), &Dim::ONE).map(t);
    let half = |g: &mut Graph, at| -> Result<_> {
        let bits = byte(g, at)?.cast(DType::U16)
            | byte(g, at + 1)?.cast(DType::U16).with(Binary::Shl, 8.0);
        Ok(bits.map(Elementwise::Bitcast(DType::F16)).cast(DType::F32))
    };
    // A block ends with 16 bytes whose low nibbles are its first 16 weights.
    let low =
        fields(g, bytes, &BLOCK.into(), 4, |k| [k.modulo(16) + (size - 16), k.floor_div(16) * 4])?;
    let decoded = |g: &mut Graph, table: &[i8]| -> Result<_> {
        let table = g.constant(Tensor::new(&[16], table)?);
        Ok(t(g.gather(table, 0, low)?))
    };
    let quantized = match &format["gguf:".len()..] {
        "q4_0" => t(low) - 8.0,
        "q4_1" => t(low),
        "q5_0" => t(in_order(g, bytes, 2, &BLOCK.into(), 1)?) * 16.0 + low - 16.0,
        "q5_1" => t(in_order(g, bytes, 4, &BLOCK.into(), 1)?) * 16.0 + low,
        "iq4_nl" => decoded(g, &IQ4_NL)?,
        "mxfp4" => decoded(g, &MXFP4_DOUBLED)?,
        _ => t(g.part(bytes, 1, &(size - BLOCK).into(), &BLOCK.into())?).cast(DType::I8),
    };
    let quantized = quantized.cast(DType::F32);
    let y = match format {
        "gguf:mxfp4" => {
            quantized * t(2.0).with(Elementwise::Pow, byte(g, 0)?.cast(DType::F32) - 128.0)
        }
        "gguf:q4_1" | "gguf:q5_1" => quantized * half(g, 0)? + half(g, 2)?,
        _ => quantized * half(g, 0)?,
    };
    let y = g.eval(y.cast(n.dtype("output_dtype")?.unwrap_or(DType::F32)))?;
    Ok(g.reshape(y, &shape)?)
}

fn matmul(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, bytes, scales] = n.inputs()?;
    let [depth, cols, block] =
        ["K", "N", "block_size"].map(|name| n.required(name, Node::int).map(Dim::from));
    let (depth, cols, block, width) = (depth?, cols?, block?, n.int("bits").unwrap_or(4));
    if ![2, 4, 8].contains(&width) || n.flag("weight_prepacked") || n.optional(4)?.is_some() {
        unsupported!("only plain weights of 2, 4 or 8 bits, without `g_idx`, are supported");
    }
    g.need(block.ge(1), "`block_size` must be positive")?;
    let blocks = depth.ceil_div(&block);
    let unpack = |g: &mut Graph, bytes, count: &Dim| {
        ensure!(g.dtype(bytes) == DType::U8, "its packed operands must be bytes");
        let rows = g.reshape(bytes, &[cols.clone(), (count * width).ceil_div(8)])?;
        in_order(g, rows, 0, count, width)
    };
    let per_block = [cols.clone(), blocks.clone()];
    let zeros = match n.optional(3)? {
        Some(zeros) if g.dtype(zeros).is_float() => zeros,
        Some(zeros) => {
            let zeros = unpack(g, zeros, &blocks)?;
            g.cast(zeros, DType::U8)?
        }
        None => g.fill((1u8 << (width - 1)).into(), &per_block)?,
    };
    let quantized = unpack(g, bytes, &(&blocks * &block))?;
    let parts = [
        g.part(quantized, 1, &Dim::ZERO, &depth)?,
        g.reshape(scales, &per_block)?,
        g.reshape(zeros, &per_block)?,
    ];
    let [quantized, scales, zeros] = parts.map(|part| g.transpose(part, &[1, 0]));
    let format = Blockwise { bits: width as usize, block: block.as_const().unwrap_or(1) as usize };
    let as_int8 = n.int("accuracy_level") == Some(4);
    let y = t(g.quantized_matmul(x, [quantized?, scales?, zeros?], format, as_int8)?);
    Ok(g.eval(n.optional(5)?.map_or(y.clone(), |bias| y + bias))?)
}

//! Weights that are block-quantised to a few bits: GGUF's formats, and MatMulNBits.

use anyshape_graph::Blockwise;

use super::blocks::quantized_matmul;
use super::common::vector;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    one("DequantizePacked", 29, dequantize)
        .note("The formats with blocks of 32: `q4_0`, `q4_1`, `q5_0`, `q5_1`, `q8_0`, `q8_1`, `iq4_nl` and `mxfp4`."),
    one("GatherPacked", 1, gather).domain(MICROSOFT).note("The formats F32, F16, BF16, Q4_0, Q5_0, Q8_0 and IQ4_NL."),
    one("MatMulBnb4", 1, bnb4).domain(MICROSOFT).note("The weights are dequantised at load."),
    one("MatMulNBits", 1, matmul).domain(MICROSOFT).note("The weights stay packed, unless `g_idx` makes groups of unequal sizes. `accuracy_level` 4 rounds each block of the input to int8, and the others compute in `f32`."),
];

/// The elements in one block of a GGUF format.
const BLOCK: i64 = 32;

/// The values of the 4-bit indices in GGUF's IQ4_NL and MXFP4 formats.
const IQ4_NL: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const MXFP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The values of bitsandbytes' 4-bit NormalFloat, which are quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// Twelve times the magnitudes of bitsandbytes' 4-bit float, whose highest bit is the sign.
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// Field number `position` of a stream of `bits`-bit fields, low bits first, as `i32`. `byte` loads
/// one of the stream's `length` bytes.
pub fn bit_field(byte: impl Fn(Dim) -> Expr, position: &Dim, bits: i64, length: &Dim) -> Expr {
    let int = |value: i64| Expr::Const((value as i32).into());
    let (word, shift) = if 8 % bits == 0 {
        (byte(position.floor_div(8 / bits)).cast(DType::I32), position.modulo(8 / bits) * bits)
    } else {
        let first = (position * bits).floor_div(8);
        let [low, high] =
            [first.clone(), (first + 1).min(length - 1)].map(|at| byte(at).cast(DType::I32));
        (low + high * int(256), (position * bits).modulo(8))
    };
    let shifted = Expr::map(Binary::Shr, [word, Expr::Dim(shift).cast(DType::I32)]);
    Expr::map(Binary::And, [shifted, int((1 << bits) - 1)])
}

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
    let shape: Vec<Dim> =
        n.required("shape", Node::ints)?.iter().map(|&size| size.into()).collect();
    let dtype = n.dtype("output_dtype")?.unwrap_or(DType::F32);
    decode(g, n.input(0)?, n.required("format", Node::string)?, &shape, dtype)
}

/// Gathers packed rows, and decodes only those. An index outside the table takes the first row.
fn gather(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let ([table, at], width) = (n.inputs()?, n.required("K", Node::int)?);
    let ([rows, _], at) = (g.sizes(table)?, t(g.indices(at)?));
    let at = g.eval((at.ge(0.0) & at.lt(&rows)).select(&at, 0.0))?;
    let (bytes, shape) = (g.gather(table, 0, at)?, [g.shape(at), vec![width.into()]].concat());
    let dtype = n.dtype("output_dtype")?.unwrap_or(DType::BF16);
    let format = match n.required("packed_type", Node::int)? {
        0 => return from_bytes(g, bytes, DType::F32, &shape, dtype),
        1 => return from_bytes(g, bytes, DType::F16, &shape, dtype),
        30 => return from_bytes(g, bytes, DType::BF16, &shape, dtype),
        2 => "gguf:q4_0",
        6 => "gguf:q5_0",
        8 => "gguf:q8_0",
        20 => "gguf:iq4_nl",
        other => unsupported!("the `packed_type` {other} is not supported"),
    };
    decode(g, bytes, format, &shape, dtype)
}

/// Little-endian `bytes` as floats of the type `stored` in `shape`, cast to `dtype`.
fn from_bytes(
    g: &mut Graph,
    bytes: NodeId,
    stored: DType,
    shape: &[Dim],
    dtype: DType,
) -> Result<NodeId> {
    ensure!(g.dtype(bytes) == DType::U8, "it needs bytes");
    let word = if stored.size() == 4 { DType::U32 } else { DType::U16 };
    let (bytes, mut bits) =
        (g.reshape(bytes, &[shape.iter().product(), stored.size().into()])?, t(0.0));
    for at in 0..stored.size() {
        let byte = t(g.part(bytes, 1, &at.into(), &Dim::ONE)?).cast(word);
        bits = byte.with(Binary::Shl, 8.0 * at as f64) | bits;
    }
    let y = g.eval(bits.map(Elementwise::Bitcast(stored)).cast(dtype))?;
    Ok(g.reshape(y, shape)?)
}

/// The weights in `shape` that `bytes` hold in a GGUF `format`.
fn decode(
    g: &mut Graph,
    bytes: NodeId,
    format: &str,
    shape: &[Dim],
    dtype: DType,
) -> Result<NodeId> {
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
    ensure!(
        shape.last().is_some_and(|last| last.modulo(BLOCK) == 0),
        "its rows must be whole blocks"
    );
    let bytes = g.reshape(bytes, &[shape.iter().product::<Dim>().floor_div(BLOCK), size.into()])?;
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
    let y = g.eval(y.cast(dtype))?;
    Ok(g.reshape(y, shape)?)
}

fn matmul(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [mut x, bytes, scales] = n.inputs()?;
    let [depth, cols, block] =
        ["K", "N", "block_size"].map(|name| n.required(name, Node::int).map(Dim::from));
    let (depth, cols, block, width) = (depth?, cols?, block?, n.int("bits").unwrap_or(4));
    if ![2, 4, 8].contains(&width) || n.flag("weight_prepacked") {
        unsupported!("only plain weights of 2, 4 or 8 bits are supported");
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
    let mut parts = [
        g.part(quantized, 1, &Dim::ZERO, &depth)?,
        g.reshape(scales, &per_block)?,
        g.reshape(zeros, &per_block)?,
    ];
    let mut block = block.as_const().unwrap_or(1) as usize;
    if let Some(groups) = n.optional(4)? {
        let groups = g.indices(groups)?;
        let groups = g.part(groups, 0, &Dim::ZERO, &depth)?;
        if let Some(order) = order_by_group(g, n.input(4)?, &depth, block) {
            let (order, last) = (vector(g, &order)?, g.axis(-1, g.rank(x))?);
            g.need(g.shape(x)[last].equals(&depth), "its input does not fit its weights")?;
            (x, parts[0]) = (g.gather(x, last, order)?, g.gather(parts[0], 1, order)?);
        } else {
            (parts[1], parts[2], block) =
                (g.gather(parts[1], 1, groups)?, g.gather(parts[2], 1, groups)?, 1);
        }
    }
    let [quantized, scales, zeros] = parts.map(|part| g.transpose(part, &[1, 0]));
    let format = Blockwise { bits: width as usize, block };
    let as_int8 = n.int("accuracy_level") == Some(4) && n.optional(4)?.is_none();
    let y = t(quantized_matmul(g, x, [quantized?, scales?, zeros?], format, as_int8)?);
    Ok(g.eval(n.optional(5)?.map_or(y.clone(), |bias| y + bias))?)
}

/// The order of the first `depth` rows that makes each of their `groups` one block, if `groups` is a
/// constant and there is such an order. GPTQ's activation order always has one.
fn order_by_group(g: &Graph, groups: NodeId, depth: &Dim, block: usize) -> Option<Vec<i64>> {
    let (groups, mut order) = (g.as_tensor(groups)?, Vec::from_iter(0..depth.as_const()?));
    let group = |row: i64| groups.get(row as usize).to_int();
    order.sort_by_key(|&row| group(row));
    order
        .iter()
        .enumerate()
        .all(|(place, &row)| group(row) == (place / block) as i128)
        .then_some(order)
}

fn bnb4(g: &mut Graph, n: &Node) -> Result<NodeId> {
    let [x, bytes, scales] = n.inputs()?;
    let [depth, cols, block] =
        ["K", "N", "block_size"].map(|name| n.required(name, Node::int).map(Dim::from));
    let (depth, cols, block) = (depth?, cols?, block?);
    g.need(block.ge(1), "`block_size` must be positive")?;
    ensure!(g.dtype(bytes) == DType::U8, "its weights must be u8");
    let levels = match n.required("quant_type", Node::int)? {
        0 => vector(
            g,
            [1.0, -1.0].map(|sign| FP4_TWELFTHS.map(|it| sign * it / 12.0)).as_flattened(),
        )?,
        1 => vector(g, &NF4)?,
        other => invalid!("there is no `quant_type` {other}"),
    };
    let (count, dtype) = (&cols * &depth, g.dtype(x));
    let (bytes, scales) =
        (g.reshape(bytes, &[count.ceil_div(2)])?, g.reshape(scales, &[count.ceil_div(&block)])?);
    let weights = g.compute(std::slice::from_ref(&count), |s, i| {
        // The first weight of a byte is its high nibble.
        let shift = Expr::Dim(-i[0].modulo(2) * 4 + 4).cast(DType::U8);
        let nibble = Expr::map(Binary::Shr, [s.load(bytes, [i[0].floor_div(2)]), shift]);
        let nibble = Expr::map(Binary::And, [nibble, Expr::Const(15u8.into())]).cast(DType::I64);
        let level = s.lookup(nibble, &16.into(), false, |level| s.load(levels, [level]));
        (level * s.load(scales, [i[0].floor_div(&block)]).cast(DType::F32)).cast(dtype)
    })?;
    let weights = g.reshape(weights, &[cols, depth])?;
    let weights =
        g.transpose(weights, if n.int("transB") == Some(0) { &[0, 1] } else { &[1, 0] })?;
    Ok(g.matmul(x, weights)?)
}

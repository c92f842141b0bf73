//! Random-model steps that add matmuls.

use anyshape_core::DType;

use super::maker::{Maker, Value};
use super::size::{ONE, Size, count, replaced};
use super::{elementwise, images};

/// Adds a matmul of two matrices, or of batches of them.
pub fn product(m: &mut Maker, a: &Value, b: &Value) -> Value {
    let (y, last) = (m.op("MatMul", &[a, b]), a.rank().max(b.rank()) - 1);
    let (rows, cols) = (a.shape[a.rank() - 2], b.shape[b.rank() - 1]);
    let shape = [&y.shape[..last - 1], &[rows, cols]].concat();
    m.expect_elements(&shape);
    m.expect_work(count(&shape) * a.shape[a.rank() - 1]);
    y.shaped(shape)
}

/// `x` times weights, perhaps with a bias.
pub fn project(m: &mut Maker, x: &Value, cols: Size) -> Value {
    let depth = x.shape[x.rank() - 1];
    let weights = m.weights(x.dtype, &[depth, cols], depth);
    let y = product(m, x, &weights);
    if m.one_in(3) {
        return y;
    }
    let bias = m.fresh(x.dtype, &[cols]);
    m.either("Add", &y, &bias)
}

/// What exporters put after a product.
pub fn epilogue(m: &mut Maker, mut y: Value) -> Option<Value> {
    for _ in 0..m.random.u8(..3) {
        y = m.any(&[elementwise::binary, elementwise::activation])(m, y)?;
    }
    Some(y)
}

pub fn matmul(m: &mut Maker, x: Value) -> Option<Value> {
    let x = if x.dtype == DType::I32 && m.random.bool() { x } else { m.float(x) };
    let [ref batch @ .., rows, depth] = x.shape[..] else { return None };
    let (width, size) = (m.width(), m.size());
    let y = match m.random.u8(..10) {
        _ if x.dtype.is_int() => {
            let weights = m.fresh(x.dtype, &[depth, size]);
            product(m, &x, &weights)
        }
        0 | 1 if batch.is_empty() => {
            let (flips, bias) = (m.random.bool(), m.fresh(x.dtype, &[size]));
            let weights =
                m.weights(x.dtype, &if flips { [size, depth] } else { [depth, size] }, depth);
            let [alpha, beta] = ["alpha", "beta"].map(|it| (it, m.any(&[1.0, 0.5]).into()));
            let attributes = [alpha, beta, ("transB", i64::from(flips).into())];
            m.expect_work(rows * depth * size);
            m.node("Gemm", &[&x, &weights, &bias], &attributes).shaped([rows, size])
        }
        2 => {
            let left = m.weights(x.dtype, &[size, rows], rows);
            product(m, &left, &x)
        }
        3 | 4 => {
            let batch: Vec<Size> = batch.iter().map(|&it| m.any(&[it, it, ONE])).collect();
            let right = if m.random.bool() {
                m.weights(x.dtype, &[&batch[..], &[depth, size]].concat(), depth)
            } else {
                let stored = m.weights(x.dtype, &[&batch[..], &[size, depth]].concat(), depth);
                m.flipped(&stored)
            };
            product(m, &x, &right)
        }
        5 => {
            let other = m.flipped(&x);
            let square = product(m, &x, &other);
            m.with("Div", &square, depth.most().max(1) as f64)
        }
        6 => {
            let weights = m.weights(x.dtype, &[size, depth], depth);
            let equation = [("equation", "...ik,jk->...ji".into())];
            m.expect_work(count(&x.shape) * size);
            m.node("Einsum", &[&x, &weights], &equation).shaped([batch, &[size, rows]].concat())
        }
        _ => project(m, &x, width),
    };
    epilogue(m, y)
}

/// Projections of one value that are cut into heads.
pub fn siblings(m: &mut Maker, x: Value) -> Option<Value> {
    let x = Some(m.float(x)).filter(|x| x.rank() > 1)?;
    let (size, mut parts) = (m.any(&[1, 3, 8, 16]), Vec::new());
    for _ in 0..m.random.u8(2..4) {
        let heads = m.random.i64(1..4);
        let y = project(m, &x, (heads * size).into());
        let shape = [&x.shape[..x.rank() - 1], &[heads.into(), size.into()]].concat();
        parts.push(m.reshape(&y, &shape)?);
    }
    let last = parts.pop();
    m.values.extend(parts);
    last
}

/// An int8 tensor with its scale and zero point.
pub struct Quantized(pub [Value; 3]);

impl Quantized {
    pub fn of(m: &mut Maker, x: &Value) -> Self {
        let dtype = m.any(&[DType::U8, DType::U8, DType::I8]);
        let middle = if dtype == DType::U8 { 128.0 } else { 0.0 };
        let (scale, zero) = (m.any(&[0.02, 0.03125, 0.007]), middle + m.any(&[0.0, -9.0, 30.0]));
        let (scale, zero) = (m.number(DType::F32, scale), m.number(dtype, zero));
        Self([m.op("QuantizeLinear", &[x, &scale, &zero]).typed(dtype), scale, zero])
    }

    /// Weights for sums of `depth` products, perhaps with a scale for each place along `axis`.
    pub fn weights(m: &mut Maker, shape: &[Size], axis: usize, depth: Size) -> Self {
        let (dtype, low) = m.any(&[(DType::I8, -128.0), (DType::I8, -128.0), (DType::U8, 0.0)]);
        let each = if shape[axis] != ONE && m.random.bool() { &shape[axis..=axis] } else { &[] };
        let (scale, spread) = (0.01 / (depth.most() as f64).sqrt(), m.any(&[0.0, 8.0]));
        Self([
            m.uniform(dtype, shape, true, low..=low + 255.0),
            m.uniform(DType::F32, each, true, scale..=2.0 * scale),
            m.uniform(dtype, each, true, low + 127.0 - spread..=low + 128.0),
        ])
    }

    pub fn floats(&self, m: &mut Maker, axis: usize) -> Value {
        let y = m.node("DequantizeLinear", &self.0.each_ref(), &[("axis", (axis as i64).into())]);
        y.typed(DType::F32).shaped(&self.0[0].shape[..])
    }
}

pub fn quantized(m: &mut Maker, x: Value) -> Option<Value> {
    let x = m.cast(&x, DType::F32);
    if x.rank() > 2 && x.shape[1].fixed().is_some() && m.one_in(3) {
        return images::quantized_conv(m, x);
    }
    let (depth, cols) = (*x.shape.get(1..)?.last()?, m.width());
    let shape = replaced(&x.shape, x.rank() - 1, cols);
    depth.fixed().filter(|&depth| depth > 0)?;
    m.expect_work(count(&shape) * depth);
    if m.one_in(3) {
        return packed(m, &x, depth.most(), cols.most()).map(|y| y.shaped(shape));
    }
    let mut weights = Quantized::weights(m, &[depth, cols], 1, depth);
    let y = if m.one_in(3) && count(&x.shape).least() > 0 {
        // On AVX2, ONNX Runtime's MatMulInteger saturates with signed weights of more bits.
        if weights.0[0].dtype == DType::I8 {
            weights.0[0] = m.uniform(DType::I8, &[depth, cols], true, -64.0..=63.0);
        }
        let [codes, scale, zero] = m.node_of("DynamicQuantizeLinear", &[&x], &[]);
        let [bytes, own_scale, own_zero] = &weights.0;
        let sums = m.op("MatMulInteger", &[&codes, bytes, &zero, own_zero]);
        let sums = m.cast(&sums.typed(DType::I32).shaped(shape), DType::F32);
        let scale = m.either("Mul", &scale.shaped([]), own_scale);
        m.either("Mul", &sums, &scale)
    } else {
        let (left, right) = (Quantized::of(m, &x).floats(m, 0), weights.floats(m, 1));
        product(m, &left, &right)
    };
    let y = epilogue(m, y)?;
    Some(if m.one_in(3) { Quantized::of(m, &y).floats(m, 0) } else { y })
}

/// Adds a matmul with block-quantised weights of a few bits.
fn packed(m: &mut Maker, x: &Value, depth: i64, cols: i64) -> Option<Value> {
    let (bits, block) = (m.any(&[2, 4, 4, 8]), m.any(&[16, 32]));
    let (blocks, scale) =
        ((depth + block - 1) / block, 2.0 / (depth as f64).sqrt() / 2f64.powi(bits));
    let bits = i64::from(bits);
    let codes =
        m.uniform(DType::U8, &[cols, blocks, block * bits / 8].map(Size::from), true, 0.0..=255.0);
    let scales = m.uniform(DType::F32, &[cols, blocks].map(Size::from), true, -scale..=scale);
    let zeros = match m.random.bool() {
        true => m.uniform(
            DType::U8,
            &[cols, (blocks * bits + 7) / 8].map(Size::from),
            true,
            0.0..=255.0,
        ),
        false => m.absent(),
    };
    let sizes = [("K", depth), ("N", cols), ("bits", bits), ("block_size", block)];
    let sizes = sizes.map(|(name, size)| (name, size.into()));
    Some(m.node("com.microsoft.MatMulNBits", &[x, &codes, &scales, &zeros], &sizes))
}

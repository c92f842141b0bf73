//! Random-model steps on images, `[batch, channels, image..]`.

use anyshape_core::DType;
use anyshape_onnx::write::Attribute;

use super::maker::{Maker, Value};
use super::products::{Quantized, epilogue};
use super::size::{Size, count, replaced};

/// `x` as floats, and its channels, if it is an image.
fn image(m: &mut Maker, x: Value) -> Option<(Value, i64)> {
    let channels = x.shape.get(1)?.fixed().filter(|&channels| channels > 0 && x.rank() > 2)?;
    (count(&x.shape[2..]).least() > 0).then(|| (m.float(x), channels))
}

#[derive(Default)]
struct Window {
    kernel: Vec<i64>,
    strides: Vec<i64>,
    dilations: Vec<i64>,
    /// The padding at the start of each axis, and then at the end of each.
    pads: Vec<i64>,
}

impl Window {
    /// A random window that fits the image of `x` in every call, and always overlaps it.
    fn over(m: &mut Maker, x: &Value, may_dilate: bool) -> Self {
        let (mut window, mut ends) = (Self::default(), Vec::new());
        let (usual, is_plain) = (m.any(&[1, 3, 3, 3, 2, 5]), m.random.bool());
        for size in &x.shape[2..] {
            let kernel = if is_plain { usual } else { m.any(&[usual, 1, 2, 3]) };
            let [stride, dilation] = [3, 6].map(|odds| 1 + i64::from(!is_plain && m.one_in(odds)));
            let dilation = if may_dilate { dilation } else { 1 };
            let reach = (kernel - 1) * dilation;
            let before = if is_plain { reach / 2 } else { m.random.i64(0..=reach) };
            let after = if is_plain { reach / 2 } else { m.random.i64(0..=reach) };
            window.kernel.push(kernel);
            window.strides.push(stride);
            window.dilations.push(dilation);
            window.pads.push(before);
            ends.push(after.max(reach + 1 - before - size.least()));
        }
        window.pads.extend(ends);
        window
    }

    /// The result's image, where `size` gets a size, the reach, the stride and all the padding.
    fn sizes(&self, x: &Value, size: impl Fn(i64, [i64; 3]) -> i64) -> Vec<Size> {
        let axes = self.kernel.len();
        let along = |n: usize| {
            let reach = (self.kernel[n] - 1) * self.dilations[n];
            x.shape[n + 2]
                .map(|it| size(it, [reach, self.strides[n], self.pads[n] + self.pads[n + axes]]))
        };
        (0..axes).map(along).collect()
    }

    fn places(&self, x: &Value) -> Vec<Size> {
        self.sizes(x, |size, [reach, stride, pads]| (size + pads - reach - 1) / stride + 1)
    }

    fn attributes(&self, more: (&'static str, i64)) -> Vec<(&'static str, Attribute)> {
        let Self { kernel, strides, dilations, pads } = self;
        let lists = [
            ("kernel_shape", kernel),
            ("strides", strides),
            ("dilations", dilations),
            ("pads", pads),
        ];
        let lists = lists.into_iter().map(|(name, list)| (name, list[..].into()));
        lists.chain([(more.0, more.1.into())]).collect()
    }

    fn filters(&self, sizes: [i64; 2]) -> Vec<Size> {
        sizes.iter().chain(&self.kernel).map(|&size| size.into()).collect()
    }
}

pub fn conv(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, channels) = image(m, x)?;
    let (window, halves) = (Window::over(m, &x, true), 2 - channels % 2);
    let groups = m.any(&[1, 1, 1, 1, channels, channels, halves]);
    m.has_fast_path = true;
    let each = if groups == 1 { m.any(&[1, 3, 8, 16, 32, 33]) } else { m.any(&[1, 1, 1, 2]) };
    let depth = count(&window.filters([1, channels / groups]));
    let (operator, filters, sizes) = if m.one_in(6) {
        let grown =
            |size: i64, [reach, stride, pads]: [i64; 3]| (size - 1) * stride + reach + 1 - pads;
        ("ConvTranspose", [channels, each], window.sizes(&x, grown))
    } else {
        ("Conv", [groups * each, channels / groups], window.places(&x))
    };
    sizes.iter().all(|size| size.least() > 0).then_some(())?;
    let shape = [&[x.shape[0], (groups * each).into()], &sizes[..]].concat();
    m.expect_work(count(&shape) * depth);
    m.expect_elements(&shape);
    let weights = m.weights(x.dtype, &window.filters(filters), depth);
    let bias = if m.one_in(3) { m.absent() } else { m.fresh(x.dtype, &shape[1..2]) };
    let y = m.node(operator, &[&x, &weights, &bias], &window.attributes(("group", groups)));
    epilogue(m, y.shaped(shape))
}

/// Adds a convolution with enough input and output channels for Winograd.
pub fn wide_conv(m: &mut Maker, x: Value) -> Option<Value> {
    let (mut x, _) = image(m, x).filter(|(x, _)| x.rank() == 4 && x.dtype == DType::F32)?;
    m.has_fast_path = true;
    for (kernel, filters) in [(1, m.any(&[32, 33])), (3, m.any(&[32, 35]))] {
        let (pads, ones) = (vec![kernel / 2; 4], vec![1; 2]);
        let window =
            Window { kernel: vec![kernel; 2], strides: ones.clone(), dilations: ones, pads };
        let shape = window.filters([filters, x.shape[1].most()]);
        let weights = m.weights(x.dtype, &shape, count(&shape[1..]));
        let y = m.node("Conv", &[&x, &weights], &window.attributes(("group", 1)));
        x = epilogue(m, y.shaped(replaced(&x.shape, 1, filters)))?;
    }
    Some(x)
}

pub fn quantized_conv(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, channels) = image(m, x)?;
    let (window, filters) = (Window::over(m, &x, true), m.any(&[1, 3, 8, 17]));
    let shape = [&[x.shape[0], filters.into()], &window.places(&x)[..]].concat();
    let depth = count(&window.filters([1, channels]));
    m.expect_work(count(&shape) * depth);
    let weights =
        Quantized::weights(m, &window.filters([filters, channels]), 0, depth).floats(m, 0);
    let x = Quantized::of(m, &x).floats(m, 0);
    Some(m.node("Conv", &[&x, &weights], &window.attributes(("group", 1))).shaped(shape))
}

pub fn pool(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, _) = image(m, x)?;
    let (operator, flag) =
        m.any(&[("MaxPool", "storage_order"), ("AveragePool", "count_include_pad")]);
    if m.one_in(4) {
        let y = m.op(&format!("Global{operator}"), &[&x]);
        let y = y.shaped([&x.shape[..2], &vec![1.into(); x.rank() - 2]].concat());
        return Some(if m.random.bool() { m.either("Mul", &x, &y) } else { y });
    }
    let window = Window::over(m, &x, false);
    let attributes = window.attributes((flag, m.random.i64(0..2)));
    Some(m.node(operator, &[&x], &attributes).shaped([&x.shape[..2], &window.places(&x)].concat()))
}

pub fn norm(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, channels) = image(m, x)?;
    let [gain, shift, mean] = [(); 3].map(|()| m.fresh(x.dtype, &x.shape[1..2]));
    let (epsilon, groups) = (("epsilon", 0.01.into()), m.any(&[1, 2 - channels % 2, channels]));
    let y = match m.random.u8(..4) {
        0 => m.node("InstanceNormalization", &[&x, &gain, &shift], &[epsilon]),
        1 => m.node(
            "GroupNormalization",
            &[&x, &gain, &shift],
            &[epsilon, ("num_groups", groups.into())],
        ),
        2 => {
            // As PyTorch exports a group norm.
            let rest = count(&x.shape[1..]).map(|it| it / groups);
            let rows = m.reshape(&x, &[x.shape[0], groups.into(), rest])?;
            let [one, zero] =
                [1.0, 0.0].map(|it| m.uniform(x.dtype, &[groups.into()], true, it..=it));
            let rows = m.node("InstanceNormalization", &[&rows, &one, &zero], &[epsilon]);
            let shape = m.op("Shape", &[&x]);
            m.node("Reshape", &[&rows, &shape], &[("allowzero", 1.into())])
        }
        _ => {
            let variance = m.uniform(x.dtype, &x.shape[1..2], true, 0.5..=2.0);
            m.node("BatchNormalization", &[&x, &gain, &shift, &mean, &variance], &[epsilon])
        }
    };
    Some(y.shaped(x.shape))
}

pub fn resize(m: &mut Maker, x: Value) -> Option<Value> {
    let (x, channels) = image(m, x).filter(|(x, _)| x.rank() == 4)?;
    let doubled = [x.shape[0], x.shape[1], x.shape[2] * 2, x.shape[3] * 2];
    if channels % 4 == 0 && m.random.bool() {
        let attributes = [("blocksize", 2.into()), ("mode", m.any(&["DCR", "CRD"]).into())];
        return Some(m.node("DepthToSpace", &[&x], &attributes).shaped(replaced(
            &doubled,
            1,
            channels / 4,
        )));
    }
    let scales = m.constant(&anyshape_core::Tensor::new(&[4], &[1f32, 1.0, 2.0, 2.0]).unwrap());
    let (mode, places) = m.any(&[
        ("nearest", "asymmetric"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("cubic", "half_pixel"),
    ]);
    let attributes = [("mode", mode.into()), ("coordinate_transformation_mode", places.into())];
    let (x, region) = (m.cast(&x, DType::F32), m.absent());
    Some(m.node("Resize", &[&x, &region, &scales], &attributes).shaped(doubled))
}

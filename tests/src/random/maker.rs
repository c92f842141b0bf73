//! The builder of a random model, with the helpers that every step uses.

use std::ops::RangeInclusive;

use anyshape_core::{DType, Scalar, Tensor};
use anyshape_onnx::write::{Attribute, Writer};
use fastrand::Rng;

use super::size::{CALLS, ONE, Size, count, in_call};
use super::{Call, Case, EDGES, Step};

/// The most elements of a value in most models, and in the few that cross the edges of tasks.
const BUDGETS: [i64; 2] = [3_000, 24_000];

/// Sizes on either side of the boundaries of tasks, of blocks of keys, and of the blocks of a long
/// sum.
const LARGE: &[i64] = &[95, 96, 97, 127, 129, 200, 511, 513, 600];

const MAX_RANK: usize = 5;

pub type Attributes<'a> = &'a [(&'a str, Attribute)];

#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Size>,
}

impl Value {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn shaped(self, shape: impl Into<Vec<Size>>) -> Self {
        Self { shape: shape.into(), ..self }
    }

    pub fn typed(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

#[derive(Clone)]
pub struct Maker {
    pub random: Rng,
    pub nodes: usize,
    /// Whether the model has a convolution or an attention, whose fast paths must be tested with
    /// outliers.
    pub has_fast_path: bool,
    /// The model, and then the subgraphs that are open. Inputs and constants go to the first.
    pub(super) graphs: Vec<Writer>,
    /// The results of the steps in scope.
    pub(super) values: Vec<Value>,
    /// Every name that a node reads.
    pub(super) read: Vec<String>,
    pub(super) budget: i64,
    pub(super) is_too_large: bool,
    /// The sizes that have names. The first three are those that steps choose from.
    pub(super) symbols: Vec<Size>,
    pub(super) inputs: Vec<[Tensor; CALLS]>,
    pub(super) names: usize,
}

impl Maker {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_large = random.u8(..12) == 0;
        let mut any = |sizes: &[i64]| sizes[random.usize(..sizes.len())];
        let long = any(if is_large { LARGE } else { &EDGES[10..] });
        // Like a batch, a length and a width.
        let mut symbols = vec![
            Size([any(&[0, 1]), 1, any(&[2, 3]), any(&[1, 2])]),
            Size([any(&[0, 1, 2, 3]), any(&[1, 1, 2]), any(&EDGES[3..12]), long]),
            Size([any(&[0, 1, 4, 9]), any(&EDGES[1..19]), any(&EDGES[1..10]), any(&EDGES[1..6])]),
        ];
        // It must vary, even where 0 is made 1.
        symbols[2].0[0] += 2 * i64::from(symbols[2].map(|it| it.max(1)).fixed().is_some());
        let mut maker = Self {
            random,
            nodes: 0,
            has_fast_path: false,
            graphs: vec![Writer::new(23).opset("com.microsoft", 1)],
            values: Vec::new(),
            read: Vec::new(),
            budget: BUDGETS[usize::from(is_large)],
            is_too_large: false,
            symbols,
            inputs: Vec::new(),
            names: 0,
        };
        let first = maker.first_input();
        maker.values.push(first);
        maker
    }

    fn first_input(&mut self) -> Value {
        let is_image = self.one_in(3);
        if is_image {
            // A window needs something to cover.
            self.symbols[1..].iter_mut().for_each(|size| *size = size.map(|it| it.max(1)));
        }
        let [batch, length, other] = [0, 1, 2].map(|n| self.symbols[n]);
        loop {
            let (width, channels) = (self.width(), self.any(&[1, 3, 4, 6, 8, 16, 17, 32]).into());
            let shape = match (is_image, self.random.u8(..5)) {
                (true, 0 | 1) => vec![batch, channels, length, other],
                (true, 2 | 3) => vec![batch, channels, other, length],
                (true, _) => vec![batch, channels, length],
                (_, 0 | 1) => vec![batch, length, width],
                (_, 2) => vec![batch, length, other],
                _ => (0..self.random.usize(1..=4)).map(|_| self.size()).collect(),
            };
            if count(&shape).most() <= self.budget {
                let dtype = if self.one_in(10) { DType::F16 } else { DType::F32 };
                return self.input(dtype, &shape);
            }
        }
    }

    /// Applies one of `steps`, mostly to the latest value. After `None`, the caller must undo it.
    pub fn step(&mut self, steps: &[(usize, Step)]) -> Option<Value> {
        let mut lot = self.random.usize(..steps.iter().map(|(weight, _)| weight).sum::<usize>());
        let (_, step) = steps
            .iter()
            .find(|(weight, _)| lot.checked_sub(*weight).map(|rest| lot = rest).is_none())?;
        let back = if self.one_in(5) { self.random.usize(..self.values.len()) } else { 0 };
        let y = step(self, self.values[self.values.len() - 1 - back].clone())?;
        self.expect_elements(&y.shape);
        let fits = !self.is_too_large && (1..=MAX_RANK).contains(&y.rank());
        fits.then(|| self.values.push(y.clone())).map(|()| y)
    }

    /// The outputs are the values that nothing reads, and sometimes one that something does.
    /// One call may get many NaN and infinities, and one more may get a few outliers.
    pub fn finish(mut self) -> Case {
        if self.one_in(3) {
            let x = self.inputs[0][2].clone();
            let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0];
            let element = |at| if self.one_in(30) { self.any(&special).into() } else { x.get(at) };
            self.inputs[0][2] = Tensor::from_fn(x.dtype(), x.shape(), element).unwrap();
        }
        let outliers =
            (self.has_fast_path || self.one_in(4)).then(|| self.with_outliers(CALLS - 1));
        let extra = self.one_in(3).then(|| self.random.usize(1..self.values.len()));
        let mut outputs: Vec<&Value> = Vec::new();
        for (position, value) in self.values.iter().enumerate().skip(1) {
            let is_wanted = !self.read.contains(&value.name) || extra == Some(position);
            if is_wanted && outputs.iter().all(|other| other.name != value.name) {
                outputs.push(value);
            }
        }
        let model = outputs.iter().fold(self.graphs.remove(0), |model, y| model.output(&y.name));
        let call = |call: usize| Call {
            inputs: self.inputs.iter().map(|each| each[call].clone()).collect(),
            shapes: outputs.iter().map(|y| in_call(&y.shape, call)).collect(),
        };
        let last = outliers.map(|inputs| Call { inputs, ..call(CALLS - 1) });
        Case { onnx: model.bytes(), calls: (0..CALLS).map(call).chain(last).collect() }
    }

    /// The inputs of `call`, with a few floats replaced by NaN, an infinity or a huge value.
    fn with_outliers(&mut self, call: usize) -> Vec<Tensor> {
        let mut inputs: Vec<Tensor> = self.inputs.iter().map(|each| each[call].clone()).collect();
        let has_floats = |&n: &usize| inputs[n].dtype().is_float() && !inputs[n].is_empty();
        let floats: Vec<usize> = (0..inputs.len()).filter(has_floats).collect();
        for _ in 0..if floats.is_empty() { 0 } else { self.random.usize(1..=3) } {
            let x = &mut inputs[self.any(&floats)];
            let huge = if x.dtype() == DType::F16 { [6e4; 4] } else { [3e38, 1e30, 1e12, 1e6] };
            let size = self.any(&[&huge[..], &[f64::NAN, f64::INFINITY]].concat());
            // The last elements are the keys that masks hide.
            let among = self.any(&[x.len(), x.len().div_ceil(8)]);
            let (place, value) = (x.len() - self.random.usize(1..=among), self.any(&[size, -size]));
            let element = |at| if at == place { value.into() } else { x.get(at) };
            *x = Tensor::from_fn(x.dtype(), x.shape(), element).unwrap();
        }
        inputs
    }

    /// Refuses the step if a value of this shape would take too long to interpret.
    pub fn expect_elements(&mut self, shape: &[Size]) {
        self.is_too_large |= count(shape).most() > self.budget;
    }

    /// Refuses the step if this many multiplications would take too long to interpret.
    pub fn expect_work(&mut self, work: Size) {
        self.is_too_large |= work.most() > 300 * self.budget;
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    pub fn any<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    pub fn width(&mut self) -> Size {
        self.any(&EDGES[1..]).into()
    }

    pub fn size(&mut self) -> Size {
        if self.random.bool() { self.symbols[self.random.usize(..3)] } else { self.width() }
    }

    pub fn axis(&mut self, x: &Value) -> usize {
        self.random.usize(..x.rank())
    }

    /// `axis` of `x` as an attribute, counted at random from the start or the end.
    pub fn spelled(&mut self, x: &Value, axis: usize) -> i64 {
        axis as i64 - if self.random.bool() { x.rank() as i64 } else { 0 }
    }

    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    /// Changes the model, or with `is_local`, the innermost subgraph.
    pub fn write(&mut self, is_local: bool, change: impl FnOnce(Writer) -> Writer) {
        let position = if is_local { self.graphs.len() - 1 } else { 0 };
        self.graphs[position] = change(std::mem::take(&mut self.graphs[position]));
    }

    /// Adds a node. Its results have the first argument's type, and the shape that all broadcast to.
    pub fn node_of<const N: usize>(
        &mut self,
        operator: &str,
        args: &[&Value],
        attributes: Attributes<'_>,
    ) -> [Value; N] {
        let rank = args.iter().map(|arg| arg.rank()).max().unwrap_or(0);
        let mut shape = vec![ONE; rank];
        for arg in args {
            for (all, &own) in shape.iter_mut().rev().zip(arg.shape.iter().rev()) {
                *all = all.zip(own, |all, own| if all == 1 { own } else { all });
            }
        }
        let inputs: Vec<String> = args.iter().map(|arg| arg.name.clone()).collect();
        let outputs = [(); N].map(|()| self.name());
        self.write(true, |it| it.node(operator, &inputs.join(","), &outputs.join(","), attributes));
        self.nodes += 1;
        self.read.extend(inputs);
        outputs.map(|name| Value { name, dtype: args[0].dtype, shape: shape.clone() })
    }

    pub fn node(&mut self, operator: &str, args: &[&Value], attributes: Attributes<'_>) -> Value {
        let [y] = self.node_of(operator, args, attributes);
        y
    }

    pub fn op(&mut self, operator: &str, args: &[&Value]) -> Value {
        self.node(operator, args, &[])
    }

    /// An operator whose two arguments may come in either order.
    pub fn either(&mut self, operator: &str, a: &Value, b: &Value) -> Value {
        let args = if self.random.bool() { [a, b] } else { [b, a] };
        self.op(operator, &args)
    }

    /// `operator` of `x` and a number.
    pub fn with(&mut self, operator: &str, x: &Value, number: f64) -> Value {
        let number = self.number(x.dtype, number);
        match operator {
            "Add" | "Mul" => self.either(operator, x, &number),
            _ => self.op(operator, &[x, &number]),
        }
    }

    pub fn cast(&mut self, x: &Value, dtype: DType) -> Value {
        if x.dtype == dtype {
            return x.clone();
        }
        self.node("Cast", &[x], &[("to", dtype.into())]).typed(dtype)
    }

    /// `x` as some type of float.
    pub fn float(&mut self, x: Value) -> Value {
        if x.dtype.is_float() { x } else { self.cast(&x, DType::F32) }
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Value {
        let (name, shape) = (self.name(), tensor.shape().iter().map(|&n| (n as i64).into()));
        self.write(false, |model| model.constant(&name, tensor));
        Value { name, dtype: tensor.dtype(), shape: shape.collect() }
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Value {
        self.constant(&Tensor::scalar(Scalar::float(dtype, value)))
    }

    pub fn ints(&mut self, values: &[i64]) -> Value {
        self.constant(&Tensor::new(&[values.len()], values).unwrap())
    }

    /// An operand that is left out.
    pub fn absent(&self) -> Value {
        Value { name: String::new(), dtype: DType::F32, shape: Vec::new() }
    }

    /// A new input, or if `is_constant` and the shape allows, a constant. `element` gets the call.
    pub fn tensor(
        &mut self,
        dtype: DType,
        shape: &[Size],
        is_constant: bool,
        mut element: impl FnMut(&mut Rng, usize) -> Scalar,
    ) -> Value {
        let is_constant = is_constant && shape.iter().all(|size| size.fixed().is_some());
        // A step that is refused anyway must not take long first.
        self.is_too_large |= count(shape).most() > self.budget * if is_constant { 4 } else { 1 };
        if self.is_too_large {
            return self.absent().typed(dtype).shaped(shape);
        }
        let random = &mut self.random;
        let mut make = |call| {
            Tensor::from_fn(dtype, &in_call(shape, call), |_| element(random, call)).unwrap()
        };
        if is_constant {
            let tensor = make(0);
            return self.constant(&tensor);
        }
        self.inputs.push(std::array::from_fn(make));
        let sizes: Vec<String> = shape.iter().map(|&size| self.declared(size)).collect();
        let name = self.name();
        self.write(false, |model| model.input(&name, dtype, &sizes.join(",")));
        Value { name, dtype, shape: shape.to_vec() }
    }

    fn declared(&mut self, size: Size) -> String {
        if size.fixed().is_none() && !self.symbols.contains(&size) {
            self.symbols.push(size);
        }
        let position = self.symbols.iter().position(|&known| known == size);
        position.map_or_else(|| size.0[0].to_string(), |position| format!("n{position}"))
    }

    /// Floats in this range, which are sometimes coarse enough to tie, or integers in it.
    pub fn uniform(
        &mut self,
        dtype: DType,
        shape: &[Size],
        is_constant: bool,
        range: RangeInclusive<f64>,
    ) -> Value {
        let (low, high) = range.into_inner();
        let steps = self.any(&[16.0, 1e9, 1e9, 1e9]);
        let steps = if dtype.is_float() { steps } else { high - low };
        self.tensor(dtype, shape, is_constant, |random, _| {
            (low + (random.f64() * steps).round() * ((high - low) / steps)).into()
        })
    }

    pub fn input(&mut self, dtype: DType, shape: &[Size]) -> Value {
        self.uniform(dtype, shape, false, usual(dtype))
    }

    /// A new random operand, which is usually a constant.
    pub fn fresh(&mut self, dtype: DType, shape: &[Size]) -> Value {
        let is_constant = !self.one_in(4);
        self.uniform(dtype, shape, is_constant, usual(dtype))
    }

    /// Weights with which a sum of `depth` products is about as large as its terms.
    pub fn weights(&mut self, dtype: DType, shape: &[Size], depth: Size) -> Value {
        let (is_constant, most) = (!self.one_in(6), 1.5 / (depth.most().max(1) as f64).sqrt());
        self.uniform(dtype, shape, is_constant, -most..=most)
    }

    /// A value of the type of `x` that broadcasts to it: an earlier one, or a new one.
    pub fn partner(&mut self, x: &Value) -> Value {
        let fits = |y: &&Value| y.dtype == x.dtype && y.shape == x.shape;
        let earlier: Vec<Value> = self.values.iter().filter(fits).cloned().collect();
        if !earlier.is_empty() && self.one_in(3) {
            return self.any(&earlier);
        }
        let mut shape = x.shape[self.random.usize(..=x.rank())..].to_vec();
        for size in &mut shape {
            match self.random.u8(..16) {
                0..=3 => *size = ONE,
                // Whether it is broadcast is known only at run time.
                4 if size.fixed().is_none() => size.0[self.random.usize(..CALLS)] = 1,
                _ => {}
            }
        }
        self.fresh(x.dtype, &shape)
    }

    /// One size of `x` as a vector, in one of the ways that exporters write it.
    pub fn size_of(&mut self, x: &Value, axis: usize) -> Value {
        let size = if self.one_in(3) {
            let (shape, at) = (self.op("Shape", &[x]), self.spelled(x, axis));
            let at = self.ints(&[at]);
            self.op("Gather", &[&shape, &at])
        } else {
            let axis = axis as i64;
            self.node("Shape", &[x], &[("start", axis.into()), ("end", (axis + 1).into())])
        };
        size.typed(DType::I64).shaped([ONE])
    }

    /// `shape` as a vector. Each size is fixed, or one of `x`, or the product of two of those.
    pub fn sizes(&mut self, x: &Value, shape: &[Size]) -> Option<Value> {
        let mut parts = Vec::new();
        for run in shape.chunk_by(|a, b| a.fixed().and(b.fixed()).is_some()) {
            let axis = |size: Size| x.shape.iter().position(|&own| own == size);
            parts.push(
                match (run.iter().map(|it| it.fixed()).collect::<Option<Vec<_>>>(), run[0]) {
                    (Some(fixed), _) => self.ints(&fixed),
                    (_, size) if let Some(axis) = axis(size) => self.size_of(x, axis),
                    (_, size) => {
                        let first = x.shape.windows(2).position(|pair| count(pair) == size)?;
                        let factors = [first, first + 1].map(|axis| self.size_of(x, axis));
                        self.op("Mul", &factors.each_ref())
                    }
                },
            );
        }
        let joined = match &parts[..] {
            [only] => only.clone(),
            _ => self.node("Concat", &parts.iter().collect::<Vec<_>>(), &[("axis", 0.into())]),
        };
        Some(joined.shaped([Size::from(shape.len() as i64)]))
    }

    /// `0, 1, ..` up to a size of `x`.
    pub fn positions(&mut self, x: &Value, axis: usize) -> Value {
        let size = self.size_of(x, axis);
        let limit = self.op("Squeeze", &[&size]);
        let [start, step] = [0.0, 1.0].map(|it| self.number(DType::I64, it));
        self.op("Range", &[&start, &limit, &step]).shaped([x.shape[axis]])
    }

    pub fn reshape(&mut self, x: &Value, shape: &[Size]) -> Option<Value> {
        // 0 copies a size, and -1 is what remains, unless the others have no elements.
        let copies = |axis: usize| x.shape.get(axis) == Some(&shape[axis]);
        let code = |axis: usize| shape[axis].fixed().unwrap_or(if copies(axis) { 0 } else { -1 });
        let codes: Vec<i64> = (0..shape.len()).map(code).collect();
        let stated: Vec<Size> =
            shape.iter().zip(&codes).filter(|(_, code)| **code >= 0).map(|(it, _)| *it).collect();
        let is_known = match shape.len() - stated.len() {
            0 => true,
            unknown => unknown == 1 && count(&stated).least() > 0,
        };
        let y = if is_known && !shape.contains(&0.into()) && !self.one_in(4) {
            let codes = self.ints(&codes);
            self.op("Reshape", &[x, &codes])
        } else {
            let sizes = self.sizes(x, shape)?;
            self.node("Reshape", &[x, &sizes], &[("allowzero", 1.into())])
        };
        Some(y.shaped(shape))
    }

    pub fn transpose(&mut self, x: &Value, order: &[usize]) -> Value {
        let perm: Vec<i64> = order.iter().map(|&axis| axis as i64).collect();
        let shape: Vec<Size> = order.iter().map(|&axis| x.shape[axis]).collect();
        self.node("Transpose", &[x], &[("perm", perm[..].into())]).shaped(shape)
    }

    /// `x` with its last two axes swapped.
    pub fn flipped(&mut self, x: &Value) -> Value {
        let mut order: Vec<usize> = (0..x.rank()).collect();
        order.swap(x.rank() - 2, x.rank() - 1);
        self.transpose(x, &order)
    }

    pub fn unsqueeze(&mut self, x: &Value, axis: usize) -> Value {
        let axes = self.ints(&[axis as i64]);
        self.op("Unsqueeze", &[x, &axes])
            .shaped([&x.shape[..axis], &[ONE], &x.shape[axis..]].concat())
    }
}

fn usual(dtype: DType) -> RangeInclusive<f64> {
    match dtype {
        DType::Bool => 0.0..=1.0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 0.0..=9.0,
        _ if dtype.is_int() => -9.0..=9.0,
        _ => -2.0..=2.0,
    }
}

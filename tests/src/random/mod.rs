//! Random ONNX models over symbolic sizes, biased towards what gets rewritten and fused.
//!
//! The calls are chosen first, and a size is the list of its values in them. So a model is valid for
//! its calls by plain arithmetic, which shares nothing with the compiler's algebra of dims.

mod attention;
mod control;
mod elementwise;
mod images;
mod maker;
mod movement;
mod products;
mod reductions;
mod sequences;
mod size;
mod sizes;

use anyshape_core::Tensor;
use anyshape_graph::Graph;
use anyshape_onnx::{OnnxFile, Options};

use maker::{Maker, Value};

/// 0, 1, and either side of the edges of vectors, register tiles and panels.
pub const EDGES: &[i64] =
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 31, 32, 33, 63, 64, 65];

/// The fewest and the most nodes of a model.
const NODES: [usize; 2] = [5, 50];

/// Adds the nodes for one idiom, or gives `None` if it does not suit the value.
type Step = fn(&mut Maker, Value) -> Option<Value>;

/// Every step, with its relative probability.
const STEPS: &[(usize, Step)] = &[
    (5, elementwise::binary),
    (4, elementwise::activation),
    (2, elementwise::gelu),
    (2, elementwise::choice),
    (3, elementwise::cast),
    (2, elementwise::integer),
    (1, elementwise::sizes_as_values),
    (4, movement::transpose),
    (5, movement::reshape),
    (3, movement::slice),
    (2, movement::pad),
    (3, movement::concat),
    (1, movement::split),
    (2, movement::repeat),
    (3, movement::gather),
    (1, movement::scatter),
    (1, movement::compact),
    (4, reductions::reduce),
    (2, reductions::softmax),
    (3, reductions::norm),
    (2, reductions::order),
    (6, products::matmul),
    (1, products::siblings),
    (7, products::quantized),
    (5, attention::attention),
    (12, images::conv),
    (4, images::wide_conv),
    (5, images::pool),
    (3, images::norm),
    (2, images::resize),
    (2, control::branch),
    (2, control::repeat),
    (4, sizes::chain),
    (1, sizes::squeeze),
    (1, sizes::total),
    (3, sequences::split),
    (1, sequences::fill),
];

/// A model, and calls for which it is valid.
pub struct Case {
    /// The contents of the ONNX file.
    pub onnx: Vec<u8>,
    /// The calls. Their tensors are in the order of the model's inputs and outputs.
    pub calls: Vec<Call>,
}

/// One call of a model.
pub struct Call {
    /// The call's inputs.
    pub inputs: Vec<Tensor>,
    /// The shapes that its outputs must have.
    pub shapes: Vec<Vec<usize>>,
}

impl Call {
    /// Whether its inputs have no NaN, infinity or outlier.
    pub fn is_ordinary(&self) -> bool {
        self.inputs.iter().flat_map(Tensor::scalars).all(|it| it.to_f64().abs() < 1e4)
    }
}

impl Case {
    /// Generates a case. The same seed gives the same case.
    pub fn new(seed: u64) -> Self {
        let mut maker = Maker::new(seed);
        // Most models are small, since a fault needs few nodes and a compile takes long.
        let [first, second] = [(); 2].map(|()| maker.random.usize(NODES[0]..NODES[1]));
        while maker.nodes < first.min(second) {
            let before = maker.clone();
            if maker.step(STEPS).is_none() || maker.nodes > NODES[1] {
                maker = Maker { random: maker.random, ..before };
            }
        }
        maker.finish()
    }

    /// The model as the importer reads it.
    pub fn graph(&self) -> Graph {
        let imported =
            OnnxFile::from_bytes(&self.onnx).and_then(|it| it.import(&Options::default()));
        imported.unwrap_or_else(|error| panic!("a valid model is refused: {error}"))
    }
}

//! Recovers from a wrong shape annotation at a partition's boundary.
//!
//! ONNX Runtime gives an intermediate value the sizes that the exporter noted for it, and those go
//! stale when a model's inputs are made dynamic afterwards. A partition is compiled for them. When a
//! call contradicts one, the partition is compiled again with that size left open.

use std::sync::{Arc, Mutex, PoisonError};

use anyshape::{Model, ModelFile, Options, Size, Tensor, ValueKind};

pub struct Hinted {
    file: ModelFile,
    /// The latest model, and its options.
    latest: Mutex<(Arc<Model>, Options)>,
}

impl Hinted {
    pub fn new(file: ModelFile, model: Arc<Model>, options: Options) -> Self {
        Self { file, latest: Mutex::new((model, options)) }
    }

    /// A model whose inputs admit these tensors.
    pub fn model_for(&self, inputs: &[(String, Tensor)]) -> Arc<Model> {
        let (model, options) = &mut *self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let mut opened = None::<Options>;
        for port in model.inputs().iter().filter(|port| *port.kind() == ValueKind::Tensor) {
            let given = inputs.iter().find(|(name, _)| name == port.name());
            let Some((sizes, (_, given))) = port.shape().zip(given) else { continue };
            let pairs = || sizes.iter().zip(given.shape());
            let is_wrong =
                |(size, given): (&Size, &usize)| matches!(size, Size::Fixed(it) if it != given);
            if pairs().any(is_wrong) {
                let open = |pair| if is_wrong(pair) { Size::Unknown } else { pair.0.clone() };
                let so_far = opened.unwrap_or_else(|| options.clone());
                opened = Some(so_far.shape(port.name(), pairs().map(open)));
            }
        }
        // If no program takes such sizes, the call's own error says why.
        if let Some(opened) = opened
            && let Ok(wider) = self.file.load(&opened)
        {
            (*model, *options) = (wider.into(), opened);
        }
        model.clone()
    }
}

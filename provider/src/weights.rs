//! Gives a partition its weights. One that is still as the model's file has it is mapped from
//! there, so that only its packed form stays in memory once ONNX Runtime has freed its own.

use std::collections::HashMap;
use std::path::Path;

use anyshape::Result;
use anyshape_onnx::{Contents, Files, OnnxFile};

/// The model as its files have it, before ONNX Runtime's optimisations.
pub struct Original {
    pub model: OnnxFile,
    /// Several subgraphs may use one name.
    weights: HashMap<String, Vec<Contents>>,
}

impl Original {
    /// Maps the model at `path`. `None` if we cannot read it, as with ONNX Runtime's own format.
    pub fn open(path: &Path) -> Option<Self> {
        let model = OnnxFile::from_files(Files::open(path, true).ok()?).ok()?;
        let mut weights = HashMap::<_, Vec<_>>::new();
        for (name, contents) in model.mapped_weights() {
            weights.entry(name.to_owned()).or_default().push(contents);
        }
        Some(Self { model, weights })
    }
}

/// A large initializer, in ONNX Runtime's memory.
pub struct Weight<'g> {
    pub name: String,
    pub bytes: &'g [u8],
}

impl Weight<'_> {
    /// The same bytes, in memory that outlives ONNX Runtime's graph. They are compared with the
    /// file's, since an optimisation or the session's options may have replaced them.
    pub fn keep(&self, original: Option<&Original>) -> Result<Contents> {
        let mut named = original.and_then(|it| it.weights.get(&self.name)).into_iter().flatten();
        let is_same = |stored: &&Contents| {
            let is_same = ***stored == *self.bytes;
            stored.release_pages();
            is_same
        };
        named.find(is_same).cloned().map_or_else(|| Ok(Contents::new(self.bytes)?), Ok)
    }
}

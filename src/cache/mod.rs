//! The disk cache of compiled programs. An entry is an artifact, named by a hash of all that it
//! was made from.
//!
//! Nothing is locked: files appear whole by a rename, and a damaged one fails its checksums.

mod digest;
mod folder;

use std::fs::File;
use std::hash::Hash;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use anyshape_codegen as codegen;
use anyshape_ir::graph::{Graph, Op};
use anyshape_runtime::internal::{Artifact, Residence};
pub use digest::Stamp;
pub use folder::{ENDING, Folder};

use crate::source::Source;
use crate::{Backend, Options};

/// Where one model's program is or will be.
pub struct Lookup<'o> {
    folder: Folder,
    options: &'o Options,
    /// The model's name, for `cache list`.
    label: String,
    /// Of everything but the back end.
    key: blake3::Hasher,
    /// The files that were hashed.
    read: Vec<(PathBuf, Stamp)>,
}

fn give_up(folder: &Path, error: &io::Error) {
    static WARNING: Once = Once::new();
    let folder = folder.display();
    WARNING.call_once(|| {
        crate::options::warn(&format!("cannot use the cache in `{folder}`: {error}"))
    });
}

impl<'o> Lookup<'o> {
    /// `None` if there is no cache.
    fn new(label: String, options: &'o Options) -> Option<Self> {
        let folder = Folder::locate().filter(|_| !options.no_cache)?;
        let target =
            options.choose_target().ok().filter(|&target| target != crate::Target::CudaSim)?;
        folder.create().inspect_err(|error| give_up(folder.path(), error)).ok()?;
        let mut key = blake3::Hasher::new();
        key.update(digest::of_compiler(&folder)?.as_bytes());
        let (cpu, llvm) = (options.host_cpu().ok()?, std::env::var_os("ANYSHAPE_LLVM"));
        (target, cpu, llvm, options.of_program()).hash(&mut digest::Feed(&mut key));
        // A tensor hashes only its first values.
        options.import.constants.values().for_each(|value| _ = key.update(value.as_bytes()));
        Some(Self { folder, options, label, key, read: Vec::new() })
    }

    /// `stamp` is that of `path` before `source` was read from it.
    pub fn of_file(
        path: &Path,
        stamp: Stamp,
        source: &Source,
        options: &'o Options,
    ) -> Option<Self> {
        let mut lookup = Self::new(label(path), options)?;
        lookup.read.push((path.to_owned(), stamp));
        if let Source::Onnx(model) = source {
            for file in model.data_files() {
                let file = path.parent()?.join(file);
                lookup.read.push((file.clone(), Stamp::of(&file).ok()?));
            }
        }
        for (path, stamp) in &lookup.read {
            lookup.key.update(digest::of_file(&lookup.folder, path, stamp).ok()?.as_bytes());
        }
        Some(lookup)
    }

    pub fn of_bytes(model: &[u8], options: &'o Options) -> Option<Self> {
        let mut lookup = Self::new("bytes".into(), options)?;
        lookup.key.update(digest::of_bytes(model).as_bytes());
        Some(lookup)
    }

    /// The same for a model that imports to `graph`.
    pub fn and(mut self, graph: &Graph) -> Self {
        self.key.update(graph.outline().to_string().as_bytes());
        let mut pending = vec![graph];
        while let Some(graph) = pending.pop() {
            for id in graph.ids() {
                match &graph[id].op {
                    // The files have been hashed.
                    Op::Constant(tensor) if !tensor.is_mapped() => {
                        _ = self.key.update(tensor.as_bytes())
                    }
                    Op::Control(control) => pending.extend(&control.bodies),
                    _ => {}
                }
            }
        }
        self
    }

    fn path(&self, backend: codegen::Backend) -> PathBuf {
        let key = self.key.clone().update(format!("{backend:?}").as_bytes()).finalize();
        self.folder.path().join(format!("{}-{}.{ENDING}", self.label, &key.to_hex()[..40]))
    }

    /// The program, if it is there and whole.
    pub fn find(&self) -> Option<Artifact> {
        let read = |backend| {
            let file = File::open(self.path(backend)).ok().filter(folder::is_ours)?;
            // Huge pages make calls faster than a mapped file's would.
            let artifact = Artifact::read(&file, Residence::Copied).ok()?;
            // The oldest entries go first. Failure only makes this one go sooner.
            let _ = file.set_modified(SystemTime::now());
            Some(artifact)
        };
        // Opening libLLVM can take longer than all the rest, so it waits for a miss.
        let best = (self.options.backend != Backend::Cranelift).then_some(codegen::Backend::Llvm);
        best.and_then(read).or_else(|| {
            self.options.choose_backend().ok().filter(|&found| Some(found) != best).and_then(read)
        })
    }

    pub fn store(&self, artifact: &Artifact) {
        let unchanged =
            |(path, stamp): &(PathBuf, Stamp)| Stamp::of(path).is_ok_and(|now| now == *stamp);
        if let Ok(backend) = self.options.choose_backend()
            && self.read.iter().all(unchanged)
            && let Err(error) = self.folder.add(&self.path(backend), artifact)
        {
            give_up(self.folder.path(), &error);
        }
    }
}

/// The file's name, in characters that are safe in another. Half of all models are `model.onnx`,
/// so there the folder's name is used.
fn label(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_default();
    let own = path.file_stem().filter(|stem| *stem != "model");
    let name = own.or_else(|| path.parent()?.file_name()).unwrap_or_default().to_string_lossy();
    name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(40).collect()
}

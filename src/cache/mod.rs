//! The disk cache of compiled programs. An entry is an artifact, named by a hash of everything that
//! determines it.
//!
//! Nothing is locked: a file appears atomically by a rename, and a damaged one fails its checksums.

mod digest;
mod folder;

use std::fs::File;
use std::hash::Hash;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use anyshape_compiler as compiler;
use anyshape_graph::Graph;
use anyshape_onnx::Files;
use anyshape_runtime::unstable::{Artifact, TargetExt};
pub use digest::{of_graph as digest_of_graph, of_model as digest};
pub use folder::{ENDING, Folder};

use crate::Options;
use crate::source::Source;

/// The cache entry for one model and its options, which may not exist yet.
pub struct Lookup {
    folder: Folder,
    /// [`Options::cache`] and [`Options::share_weights`].
    is_asked: Option<bool>,
    share_weights: bool,
    /// The model's name, for `cache list`.
    label: String,
    /// The hash of everything that determines the program, except the back end.
    key: blake3::Hasher,
    /// `None` once they are confirmed.
    files: Option<Files>,
}

fn give_up(folder: &Path, error: &io::Error) {
    static WARNING: Once = Once::new();
    let folder = folder.display();
    WARNING.call_once(|| {
        anyshape_compiler::warn(&format!("cannot use the cache in `{folder}`: {error}"))
    });
}

impl Lookup {
    /// Computes the key. `None` if there is no cache, or `source` must not be stored in it.
    pub fn new(source: &Source, options: &Options) -> Option<Self> {
        let files = source.files();
        // Weights that are only in memory may have just been decrypted.
        let is_on_disk =
            files.is_some_and(|it| it.are_named) && options.import.constants.is_empty();
        let folder = Folder::locate().filter(|_| options.cache.unwrap_or(is_on_disk))?;
        let target = options.choose_target().ok().filter(|target| target.simulated().is_none())?;
        folder.create().inspect_err(|error| give_up(folder.path(), error)).ok()?;
        let mut key = blake3::Hasher::new();
        key.update(digest::of_compiler(&folder)?.as_bytes());
        let (cpu, llvm) = (options.host_cpu().ok()?, std::env::var_os("ANYSHAPE_LLVM"));
        (target, cpu, llvm, options.of_program()).hash(&mut digest::KeyHasher(&mut key));
        // A tensor's `Hash` covers only its first values, so add all of them.
        options.import.constants.values().for_each(|value| _ = key.update(value.as_bytes()));
        files.iter().for_each(|files| _ = key.update(digest(files).as_bytes()));
        let label =
            files.map_or("built".into(), |it| it.path.as_deref().map_or("bytes".into(), label));
        let lookup = Self {
            folder,
            is_asked: options.cache,
            share_weights: options.share_weights,
            label,
            key,
            files: files.cloned(),
        };
        Some(if let Source::Graph(graph, None) = source { lookup.and(graph) } else { lookup })
    }

    /// Adds the imported `graph` to the key, for a model whose files do not determine it.
    pub fn and(mut self, graph: &Graph) -> Self {
        self.key.update(digest_of_graph(graph).as_bytes());
        self
    }

    /// The entry for the program that a call compiles with these further `import` options. Where
    /// they hold values from the call, it is cached only on request.
    pub fn with_import(mut self, import: &anyshape_onnx::Options) -> Option<Self> {
        ("for a call", import).hash(&mut digest::KeyHasher(&mut self.key));
        import.constants.values().for_each(|value| _ = self.key.update(value.as_bytes()));
        self.is_asked.unwrap_or(import.constants.is_empty()).then_some(self)
    }

    fn path(&self, backend: compiler::Backend) -> PathBuf {
        let key = self.key.clone().update(format!("{backend:?}").as_bytes()).finalize();
        self.folder.entry(&self.label, &key, ENDING)
    }

    /// Reads the entry of a back end, if it exists and is undamaged.
    pub fn find(&self, backend: compiler::Backend) -> Option<Artifact> {
        // Windows sets a file's time only if it was opened for writing.
        let file = File::options().read(true).write(cfg!(windows)).open(self.path(backend));
        let file = file.ok().filter(folder::is_ours)?;
        let artifact = Artifact::read(&file, self.share_weights).ok()?;
        // Mark the entry as recently used. If that fails, it is only evicted sooner.
        let _ = file.set_modified(SystemTime::now());
        Some(artifact)
    }

    /// An empty file that says that a compile in the background has begun.
    fn marker(&self) -> PathBuf {
        self.folder.entry(&self.label, &self.key.finalize(), folder::BEGUN_ENDING)
    }

    /// The entry, unless a mapped file changed during the compile, which would mislead other processes. The
    /// files are not read after this, so they may change once the load has ended.
    pub fn confirmed(mut self) -> Option<Self> {
        self.files.take().is_none_or(|files| digest::is_unchanged(&files)).then_some(self)
    }

    pub fn begin(&self) {
        if let Err(error) = self.folder.write(&self.marker(), |_| Ok(())) {
            give_up(self.folder.path(), &error);
        }
    }

    /// Whether a compile began in the background, and has not stored LLVM's code.
    pub fn was_begun(&self) -> bool {
        self.marker().exists()
    }

    pub fn store(&self, artifact: &Artifact, backend: compiler::Backend) {
        let add = || {
            if let Err(error) = self.folder.add(&self.path(backend), artifact) {
                give_up(self.folder.path(), &error);
            }
            if backend == compiler::Backend::Llvm {
                let _ = std::fs::remove_file(self.marker());
            }
        };
        // An exit would leave a large partial file.
        anyshape_core::exit::delayed(add);
    }
}

/// A label for the model at `path`, in characters that are safe in a file name. Many models are
/// called `model.onnx`, so for those it is the folder's name.
fn label(path: &Path) -> String {
    let own = path.file_stem().filter(|stem| *stem != "model");
    let name = own.or_else(|| path.parent()?.file_name()).unwrap_or_default().to_string_lossy();
    name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).take(40).collect()
}

//! Loading a model: from an artifact, from the cache, or by compiling it.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyshape_onnx as onnx;
use anyshape_runtime::unstable::{
    Artifact, Compiler, Interface, ModelInternals, OptionsExt, StatsExt,
};

use crate::cache::Lookup;
use crate::error::Explain;
use crate::jit::Jit;
use crate::replace::{self, Input};
use crate::source::Source;
use crate::{Error, ErrorKind, Options, Result, Stats, compile};

/// A compiled model. It may be called from many threads at once, with [`run`] and the other call
/// methods. No change to its files reaches it once it is loaded.
///
/// One compile serves every size. A call compiles only where an ONNX file leaves open what the code
/// depends on: an input has no declared rank, an input's values decide a rank or axes, axes that
/// share a name differ, or an initializer is replaced. Those programs are kept too.
///
/// [`run`]: anyshape_runtime::Model::run
pub struct Model {
    linked: anyshape_runtime::Model,
    /// The compiled program, or the reason why nothing can be compiled before a call.
    artifact: Result<Arc<Artifact>>,
    /// The files that the model was compiled from, which saving it must not replace.
    pub(crate) read: Vec<Input>,
}

impl Model {
    /// Compiles an ONNX or `.any` file, or loads an artifact, with the default [`Options`].
    ///
    /// An artifact holds machine code. Trust one only as you would a shared library.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().load(path)
    }

    /// As [`Model::load`], for the contents of such a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Options::new().load_bytes(bytes)
    }

    /// Writes the model as an artifact. An earlier file at `path` stays whole if this fails.
    /// [`Options::compile`] can add code for other machines.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        replace::spare(&self.read, path.as_ref())?;
        compile::write(self.artifact()?, path.as_ref())
    }

    /// The contents of the file that [`Model::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        compile::storable(self.artifact()?)?
            .write(&mut bytes)
            .map_err(|error| Error::new(ErrorKind::Memory, error))?;
        Ok(bytes)
    }

    /// The compiled program, for this workspace's own tests.
    #[doc(hidden)]
    pub fn artifact(&self) -> Result<&Artifact> {
        self.artifact.as_deref().map_err(Error::clone)
    }

    pub(crate) fn new(source: Source, options: &Options) -> Result<Self> {
        anyshape_compiler::cancellable(|| Self::cached(source, options))
    }

    /// Links an artifact that the user gave.
    pub(crate) fn linked(artifact: Arc<Artifact>, options: &Options) -> Result<Self> {
        if options.changes_program() {
            let problem =
                "an artifact is compiled already, and takes only threads, a target and operators";
            return Err(Error::new(ErrorKind::Options, problem));
        }
        // SAFETY: `link` needs the compiler's output. The artifact's checksums hold, and whoever loads
        // one trusts it like a shared library.
        let linked = unsafe { options.linking().link(&artifact) }?.into_model();
        Ok(Self { linked, artifact: Ok(artifact), read: options.files_read() })
    }

    fn cached(source: Source, options: &Options) -> Result<Self> {
        // A missing GPU is reported before the compile, not after.
        let _open = crate::self_test::check_device(options)?;
        Self::unchecked(source, options)
    }

    /// Compiles or loads `source` without the known-answer test of the GPU.
    pub(crate) fn unchecked(source: Source, options: &Options) -> Result<Self> {
        let lookup = Lookup::new(&source, options);
        // A closure cannot be hashed for the cache key, but the graph that it builds can.
        let imported = source.uses_registered().then(|| source.import(&options.import));
        let lookup = match &imported {
            Some(imported) => {
                lookup.zip(imported.as_ref().ok()).map(|(it, (graph, _))| it.and(graph))
            }
            None => lookup,
        };
        let (artifact, loading) = match lookup.as_ref().and_then(Lookup::find) {
            Some(artifact) => (artifact, Stats::default()),
            None => match imported.unwrap_or_else(|| source.import(&options.import)) {
                Ok(imported) => {
                    let host = [options.host_processor()?];
                    let artifact =
                        compile::artifact(&source, imported, &host, options, &|_: &str| {})?;
                    lookup.inspect(|lookup| lookup.store(&artifact));
                    let kernels = artifact.image.targets[0].kernels;
                    (artifact, Stats::of_compile(kernels))
                }
                Err(lack @ (onnx::Error::NeedsShape { .. } | onnx::Error::NeedsValue { .. }))
                    if options.settings.bindings.is_empty() =>
                {
                    return Self::waiting(source, compile::with_advice(lack), options);
                }
                Err(error) => return Err(error.explain()),
            },
        };
        Self::resumed(source, artifact.into(), loading, options)
    }

    /// The model for which `source` and `options` gave `artifact`.
    pub(crate) fn resumed(
        source: Source,
        artifact: Arc<Artifact>,
        loading: Stats,
        options: &Options,
    ) -> Result<Self> {
        let read = [source.paths(), options.files_read()].concat();
        let options = &counting(options);
        let Interface { shared_names, defaults, bindings, .. } = &artifact.interface;
        // A second program would not fit a state.
        let may_compile = bindings.is_none() && shared_names.len() + defaults.len() > 0;
        let compiler = may_compile.then(|| jit(source, options));
        // SAFETY: the artifact was just compiled, or was read from this user's private cache.
        let linked = unsafe { options.linking().link(&artifact) }?;
        let parts = ModelInternals { compiler, loading, ..linked };
        Ok(Self { linked: parts.into_model(), artifact: Ok(artifact), read })
    }

    /// A model that is compiled at its first call, since the importer needs that call's inputs.
    fn waiting(source: Source, lack: Error, options: &Options) -> Result<Self> {
        // A missing back end can be reported now.
        options.choose_backend()?;
        let (interface, loading) = (source.interface(&options.import), Stats::default());
        let read = [source.paths(), options.files_read()].concat();
        let parts = ModelInternals {
            interface,
            program: None,
            compiler: Some(jit(source, &counting(options))),
            loading,
        };
        Ok(Self { linked: parts.into_model(), artifact: Err(lack), read })
    }
}

/// `options` with one call counter for all of a model's programs, so that no program repeats
/// another's random numbers.
fn counting(options: &Options) -> Options {
    Options { calls: Some(Arc::default()), ..options.clone() }
}

fn jit(source: Source, options: &Options) -> Box<dyn Compiler> {
    Box::new(Jit::new(source, options.clone()))
}

/// The call methods are those of the runtime's model.
impl Deref for Model {
    type Target = anyshape_runtime::Model;

    fn deref(&self) -> &Self::Target {
        &self.linked
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.linked.fmt(f)
    }
}

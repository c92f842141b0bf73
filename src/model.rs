//! Loading a model: from an artifact, from the cache, or by compiling it.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyshape_onnx as onnx;
use anyshape_runtime::unstable::Account;
use anyshape_runtime::unstable::ModelExt;
use anyshape_runtime::unstable::Program;
use anyshape_runtime::unstable::{Artifact, Compiler, Interface, ModelInternals};

use crate::background;
use crate::cache::Lookup;
use crate::error::Explain;
use crate::jit::Jit;
use crate::replace::{self, Input};
use crate::source::Source;
use crate::tiers::Tiers;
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
    tiers: Result<Tiers>,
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

    /// Waits until this model, and every other that the process has loaded so far, runs its final code. It also
    /// moves the model's memory to huge pages, which the system otherwise does over some minutes.
    ///
    /// With [`Backend::Auto`](crate::Backend::Auto), a model that was not in the cache starts on Cranelift's
    /// code, while LLVM compiles in the background. Only the speed changes, so call this before you measure it.
    pub fn wait_until_optimized(&self) -> Result<()> {
        background::wait()?;
        self.linked.internals().program.iter().for_each(|program| program.use_huge_pages());
        self.tiers.iter().try_for_each(|tiers| {
            tiers.last().map(|it| it.image.weights.memory.use_huge_pages(true))
        })
    }

    /// Waits for the final program, for this workspace's own crates.
    #[doc(hidden)]
    pub fn artifact(&self) -> Result<&Artifact> {
        self.tiers.as_ref().map_err(Error::clone)?.last()
    }

    /// As [`Model::artifact`], with the code that was ready first.
    #[doc(hidden)]
    pub fn first_artifact(&self) -> Result<&Artifact> {
        self.tiers.as_ref().map(Tiers::first).map_err(Error::clone)
    }

    pub(crate) fn new(source: Source, options: &Options) -> Result<Self> {
        options.loading(|| Self::cached(source, options))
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
        let (tiers, linked) = unsafe { Tiers::link(artifact, options) }?;
        Ok(Self { linked: linked.into_model(), tiers: Ok(tiers), read: options.files_read() })
    }

    fn cached(source: Source, options: &Options) -> Result<Self> {
        // A missing GPU is reported before the compile, not after.
        let _open = crate::self_test::check_device(options)?;
        Self::unchecked(source, options)
    }

    /// Compiles or loads `source` without the known-answer test of the GPU.
    pub(crate) fn unchecked(source: Source, options: &Options) -> Result<Self> {
        let options = &with_account(options);
        let lookup = Lookup::new(&source, options);
        // A closure cannot be hashed for the cache key, but the graph that it builds can.
        let imported = source.uses_registered().then(|| source.import(&options.import));
        let lookup = match &imported {
            Some(imported) => {
                lookup.zip(imported.as_ref().ok()).map(|(it, (graph, _))| it.and(graph))
            }
            None => lookup,
        };
        let linked = match Tiers::find(lookup.as_ref(), options)? {
            Some(found) => found,
            None => match imported.unwrap_or_else(|| source.import(&options.import)) {
                Ok(imported) => Tiers::compile(lookup, options, |backend| {
                    compile::imported(
                        &source,
                        imported,
                        &[options.host_processor()?],
                        backend,
                        options,
                        &|_: &str| {},
                    )
                })?,
                Err(lack @ (onnx::Error::NeedsShape { .. } | onnx::Error::NeedsValue { .. }))
                    if options.settings.bindings.is_empty() =>
                {
                    return Self::waiting(source, compile::with_advice(lack), options);
                }
                Err(error) => return Err(error.explain()),
            },
        };
        Ok(Self::assembled(source, linked, options))
    }

    /// The model for which `source` and `options` gave `artifact`.
    pub(crate) fn resumed(
        source: Source,
        artifact: Arc<Artifact>,
        options: &Options,
    ) -> Result<Self> {
        let options = &with_account(options);
        // SAFETY: the artifact's checksums hold, and whoever loads one trusts it like a shared library.
        Ok(Self::assembled(source, unsafe { Tiers::link(artifact, options) }?, options))
    }

    fn assembled(
        source: Source,
        (tiers, linked): (Tiers, ModelInternals),
        options: &Options,
    ) -> Self {
        let read = [source.paths(), options.files_read()].concat();
        let Interface { shared_names, defaults, bindings, .. } = &linked.interface;
        // A second program would not fit a state.
        let may_compile = bindings.is_none() && shared_names.len() + defaults.len() > 0;
        let parts = ModelInternals {
            compiler: may_compile.then(|| jit(source, options, linked.program.as_ref())),
            ..linked
        };
        Self { linked: parts.into_model(), tiers: Ok(tiers), read }
    }

    /// A model that is compiled at its first call, since the importer needs that call's inputs.
    fn waiting(source: Source, lack: Error, options: &Options) -> Result<Self> {
        // A missing back end can be reported now.
        if !options.is_tiered() {
            options.choose_backend()?;
        }
        let (interface, loading) = (source.interface(&options.import), Stats::default());
        let read = [source.paths(), options.files_read()].concat();
        let parts = ModelInternals {
            interface,
            program: None,
            compiler: Some(jit(source, options, None)),
            loading,
        };
        Ok(Self { linked: parts.into_model(), tiers: Err(lack), read })
    }
}

/// `options` with one account for all of a model's programs.
fn with_account(options: &Options) -> Options {
    let limit = Some(options.memory_limit).filter(|&bytes| bytes > 0);
    Options { account: Some(Account::new(limit)), ..options.clone() }
}

fn jit(source: Source, options: &Options, first: Option<&Arc<Program>>) -> Box<dyn Compiler> {
    let known_weights =
        first.filter(|it| !it.is_on_device()).map_or(Vec::new(), |it| it.weights().to_vec());
    Box::new(Jit::new(source, Options { known_weights, ..options.clone() }))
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

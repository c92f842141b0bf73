//! Tiered compilation. A model starts on Cranelift's code, and LLVM's replaces it once that is ready.
//!
//! Both give the same bits and read the same weights, so a caller sees only the speed change.

use std::sync::{Arc, OnceLock};

use anyshape_compiler::{self as compiler, Compiled, cancellable};
use anyshape_runtime::unstable::{Artifact, Image, ModelInternals, OptionsExt, StatsExt};

use crate::cache::Lookup;
use crate::{Backend, Canceller, ErrorKind, Options, Result, Stats, background};

/// A linked program's artifact, whose final code may still be compiling.
pub struct Tiers {
    first: Arc<Artifact>,
    /// LLVM's code, or why there is none. `None` if the first code is final.
    second: Option<Arc<OnceLock<Result<Option<Artifact>>>>>,
    job: Job,
}

/// When this is dropped, it stops a compile whose result nothing would keep.
pub struct Job(Option<Canceller>);

impl Tiers {
    /// Links an artifact whose code is final.
    ///
    /// # Safety
    ///
    /// It must be the compiler's unchanged output.
    pub unsafe fn link(
        artifact: Arc<Artifact>,
        options: &Options,
    ) -> Result<(Self, ModelInternals)> {
        // SAFETY: the caller vouches for the artifact.
        let linked = unsafe { options.linking().link(&artifact) }?;
        Ok((Self { first: artifact, second: None, job: Job(None) }, linked))
    }

    /// Links the entry of the disk cache, if there is one.
    pub fn find(
        lookup: Option<&Lookup>,
        options: &Options,
    ) -> Result<Option<(Self, ModelInternals)>> {
        let Some(lookup) = lookup else { return Ok(None) };
        // Opening libLLVM can take longer than the whole load, so look for LLVM's entry first.
        let wants_llvm = options.backend != Backend::Cranelift;
        let mut found = lookup.find(if wants_llvm {
            compiler::Backend::Llvm
        } else {
            compiler::Backend::Cranelift
        });
        if found.is_none() && wants_llvm && (!options.is_tiered() || lookup.was_begun()) {
            // This process may be compiling it now.
            background::wait()?;
            found = lookup.find(options.choose_backend()?);
        }
        // SAFETY: the artifact was read from this user's private cache.
        found.map(|artifact| unsafe { Self::link(artifact.into(), options) }).transpose()
    }

    /// Links what `compile` gives for a back end, and sees to the final code and to the cache.
    pub fn compile(
        lookup: Option<Lookup>,
        options: &Options,
        compile: impl FnOnce(compiler::Backend) -> Result<Compiled>,
    ) -> Result<(Self, ModelInternals)> {
        // If a process was killed before its final code was stored, this one might too, so it compiles that now.
        let is_tiered = options.is_tiered() && !lookup.as_ref().is_some_and(Lookup::was_begun);
        let backend =
            if is_tiered { compiler::Backend::Cranelift } else { options.choose_backend()? };
        let Compiled { artifact, regenerate, .. } = compile(backend)?;
        let lookup = lookup.and_then(Lookup::confirmed);
        let (loading, first) =
            (Stats::of_compile(artifact.image.targets[0].kernels), Arc::new(artifact));
        // SAFETY: the artifact was just compiled.
        let (mut tiers, linked) = unsafe { Self::link(first.clone(), options) }?;
        let linked = ModelInternals { loading, ..linked };
        let (Some(program), true) = (&linked.program, is_tiered) else {
            lookup.inspect(|lookup| lookup.store(&first, backend));
            return Ok((tiers, linked));
        };

        // The job must not keep the model, or the libraries of its operators, alive.
        let (program, canceller) = (Arc::downgrade(program), Canceller::new());
        match &lookup {
            Some(lookup) => lookup.begin(),
            None => tiers.job.0 = Some(canceller.clone()),
        }
        let second = tiers.second.insert(Arc::default()).clone();
        let optimize = move || {
            anyshape_core::cancel::checkpoint();
            let (backend, mut faster) = (Options::new().choose_backend()?, None);
            if backend == compiler::Backend::Llvm {
                let image = Image {
                    targets: vec![regenerate(backend)?],
                    weights: first.image.weights.clone(),
                    simulated: None,
                };
                if let Some(program) = program.upgrade() {
                    // SAFETY: the code was just compiled, from the first program's graph and for its weights.
                    unsafe { program.hand_over(&image.targets[0]) }?;
                }
                faster = Some(Artifact { interface: first.interface.clone(), image });
            }
            lookup.inspect(|lookup| lookup.store(faster.as_ref().unwrap_or(&first), backend));
            Ok(faster)
        };
        background::submit(tiers.job.0.is_none(), move || {
            if let Err(error) = second.get_or_init(|| canceller.watch(|| cancellable(optimize)))
                && error.kind() != ErrorKind::Cancelled
            {
                compiler::warn(&format!("keeping Cranelift's code, which is slower: {error}"));
            }
        });
        Ok((tiers, linked))
    }

    /// Lets go of the artifact, and with it of the weights that the program does not use.
    pub fn into_job(self) -> Job {
        self.job
    }

    /// The artifact that was linked first. Its interface and its weights are final.
    pub fn first(&self) -> &Artifact {
        &self.first
    }

    /// Waits for the artifact with the final code.
    pub fn last(&self) -> Result<&Artifact> {
        let Some(second) = &self.second else { return Ok(&self.first) };
        if second.get().is_none() {
            background::wait()?;
        }
        match second.get() {
            Some(Ok(faster)) => Ok(faster.as_ref().unwrap_or(&self.first)),
            Some(Err(error)) => Err(error.clone()),
            None => Err(crate::Error::bug("LLVM's compile panicked")),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.iter().for_each(Canceller::cancel);
    }
}

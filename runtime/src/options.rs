//! [`Options`], which load an artifact and choose its threads, memory limit and target.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;

use crate::Tensor;
use crate::account::Account;
use crate::artifact::Artifact;
use crate::model::ModelInternals;
use crate::unstable::OptionsExt;
use crate::{Cpu, Model, Operators, Result, Stats, Target};

/// Choices for loading an artifact.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) threads: Option<usize>,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) cpu: Option<Cpu>,
    pub(crate) target: Option<Target>,
    pub(crate) device: usize,
    pub(crate) operators: Operators,
    share_weights: bool,
    pub(crate) seed: Option<u64>,
    pub(crate) account: Option<Arc<Account>>,
    pub(crate) known_weights: Vec<Tensor>,
}

// Only the compiler sets `account` and `known_weights`, so a user's options hold nothing that a panic could
// leave half changed.
impl UnwindSafe for Options {}
impl RefUnwindSafe for Options {}

impl Options {
    /// The defaults: the best code that this machine runs, and every core.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs each call on at most this many threads, the caller's included. 0 is one for each core.
    /// Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads), ..self }
    }

    /// Refuses a call on the CPU whose intermediate values and outputs, with the weights and states, would take
    /// more than this many bytes. 0 is what the machine has, or the process's cgroup if that is less.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: (bytes > 0).then_some(bytes), ..self }
    }

    /// Uses no instructions beyond those of `cpu`, so that different machines give the same bits.
    pub fn target_cpu(self, cpu: Cpu) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    /// Maps an artifact's weights instead of copying them, so that processes share one copy.
    ///
    /// The file must then not be written or truncated while the model lives. That would change its
    /// results or crash the process. Renaming another file over it is safe.
    pub fn share_weights(self, share_weights: bool) -> Self {
        Self { share_weights, ..self }
    }

    /// Makes the random operators that have no seed of their own give the same numbers in every run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Chooses between the CPU and a GPU. Without this, an artifact that has code for both uses the CPU.
    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Runs code for a GPU on the device with this number, counted from 0 among those that
    /// `CUDA_VISIBLE_DEVICES` leaves.
    pub fn device(self, device: usize) -> Self {
        Self { device, ..self }
    }

    /// Supplies the native operators that an artifact names. The model keeps those that it uses.
    pub fn operators(self, operators: Operators) -> Self {
        Self { operators, ..self }
    }

    /// Loads an artifact file, after verifying its checksums.
    ///
    /// Calling the model runs the machine code in the file. Checksums detect damage but not
    /// forgery, so trust the file as you would a shared library.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        self.load_trusted(&Artifact::open(path.as_ref(), self.share_weights)?)
    }

    /// Loads an artifact from memory. The bytes are copied, and trusted as in [`Options::load`].
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        self.load_trusted(&Artifact::from_bytes(bytes)?)
    }

    fn load_trusted(&self, artifact: &Artifact) -> Result<Model> {
        // SAFETY: `link` needs the compiler's unchanged output. The checksums rule out damage. No
        // check rules out forgery, so `load` and `load_bytes` tell their callers to trust the file.
        // The program is reachable only through the `Model`.
        Ok(unsafe { self.link(artifact) }?.into_model())
    }
}

impl OptionsExt for Options {
    fn sharing(self, account: Option<Arc<Account>>, known_weights: Vec<Tensor>) -> Self {
        Self { account, known_weights, ..self }
    }

    fn operators_mut(&mut self) -> &mut Operators {
        &mut self.operators
    }

    unsafe fn link(&self, Artifact { interface, image }: &Artifact) -> Result<ModelInternals> {
        // SAFETY: the caller vouches for the image. Only a program with state bindings updates an
        // input, and `State::step` gives it tensors that nothing else shares.
        let program = Some(Arc::new(unsafe { image.link(self)? }));
        Ok(ModelInternals {
            interface: interface.clone(),
            program,
            compiler: None,
            loading: Stats::default(),
        })
    }
}

//! Native operators, which users write in C or Rust: registering them, and finding those that a
//! program calls.
//!
//! An operator in this process uses the same C interface as one from a shared library.

mod host;
mod session;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::unstable::OperatorsExt;
use anyshape_core::{Recycler, Tensor, TensorType};
use anyshape_plugin::{Operator, abi};
use anyshape_program::run::RunError;
use anyshape_program::{Attributes, Call, Kind, Native, NativeCall, Procedure, Step};
use libloading::Library;

use crate::{Error, ErrorKind, Result};
use host::RegisteredOperator;

/// A set of native operators, by name. Clones share them. A library stays loaded while any set or
/// model has one of its operators.
#[derive(Clone, Default)]
pub struct Operators(BTreeMap<String, Arc<RegisteredOperator>>);

impl Operators {
    /// Makes an empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the operators of a shared library, which runs its code. If this fails, it adds none.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let failed = |problem: String| {
            let message = format!("cannot load operators from `{}`: {problem}", path.display());
            Error::new(ErrorKind::File, message)
        };
        // The system would search its own folders for a bare name.
        let file = path.canonicalize().map_err(|error| failed(error.to_string()))?;
        if !file.is_file() {
            return Err(failed("it is not a file".into()));
        }
        // SAFETY: opening a library runs its initialisers. This method's documentation tells the
        // caller that it runs the library's code.
        let library = unsafe { anyshape_core::os::open_library(&file) }
            .map_err(|error| failed(error.to_string()))?;
        let register = entry_point(&library).map_err(failed)?;
        // SAFETY: the entry point needs the host's table and a registry, which `collect` passes.
        // `collect` also keeps the library loaded.
        let register = |host, registry| unsafe { register(host, registry) };
        self.adopt(host::collect(Some(library.into()), register).map_err(failed)?)
    }

    /// Adds an operator that is part of this program.
    pub fn add(&mut self, operator: Operator) -> Result<()> {
        // SAFETY: `register` needs the host's table and a registry, which `collect` passes.
        let register = |host, registry| unsafe {
            anyshape_plugin::register(host, registry, || vec![operator])
        };
        let collected = host::collect(None, register);
        self.adopt(collected.map_err(|problem| Error::new(ErrorKind::Options, problem))?)
    }

    /// The operators' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    fn get(&self, name: &str) -> Result<&RegisteredOperator, String> {
        self.0.get(name).map(Arc::as_ref).ok_or_else(|| "it is not registered".into())
    }

    fn adopt(
        &mut self,
        operators: impl IntoIterator<Item: Into<Arc<RegisteredOperator>>>,
    ) -> Result<()> {
        let mut all = self.0.clone();
        for operator in operators.into_iter().map(Into::into) {
            let earlier = all.insert(operator.name.clone(), operator.clone());
            if earlier.is_some_and(|earlier| !Arc::ptr_eq(&earlier, &operator)) {
                return Err(Self::twice(&operator.name));
            }
        }
        self.0 = all;
        Ok(())
    }

    /// The operators that `procedure` calls. Each must have the signature that it had at compile
    /// time.
    pub(crate) fn needed_by(&self, procedure: &Procedure) -> Result<Self> {
        let mut needed = Self::new();
        for (call, native) in native_calls(procedure) {
            let Native { name, signature, attributes, .. } = native;
            let unfit = |problem: String| {
                Error::new(ErrorKind::Options, format!("node `{}` {problem}", call.origin))
            };
            let operator = self.0.get(name).ok_or_else(|| {
                unfit(format!(
                    "needs the native operator `{name}`: load its library, as with --ops"
                ))
            })?;
            let types: Vec<TensorType> = call.args.iter().map(|arg| arg.ty.clone()).collect();
            let stated = operator
                .signature(&types, attributes)
                .map_err(|why| unfit(format!("cannot use `{name}`: {why}")))?;
            if !stated
                .split_whitespace()
                .flat_map(str::chars)
                .eq(signature.split_whitespace().flat_map(str::chars))
            {
                return Err(unfit(format!(
                    "needs `{name}` to have the signature `{signature}`, not `{stated}`"
                )));
            }
            needed.0.insert(name.clone(), operator.clone());
        }
        Ok(needed)
    }
}

impl OperatorsExt for Operators {
    fn twice(name: &str) -> Error {
        Error::new(ErrorKind::Options, format!("the operator `{name}` is registered twice"))
    }

    fn share(&mut self, other: &Self, name: &str) -> Result<()> {
        self.adopt(other.0.get(name).cloned())
    }

    fn fixed_signatures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.values().filter_map(|it| Some((&*it.name, it.signature.as_deref()?)))
    }

    fn signature(
        &self,
        name: &str,
        types: &[TensorType],
        attributes: &Attributes,
    ) -> Result<String, String> {
        self.get(name)?.signature(types, attributes)
    }

    fn run(
        &self,
        native: &Native,
        call: NativeCall<'_>,
        context: NativeContext<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        let run =
            || self.get(&native.name).and_then(|operator| operator.run(native, call, context));
        // Restore the floating-point mode afterwards, in case the operator changes it.
        let results = anyshape_core::float_mode::standard(run);
        results.map_err(|problem| call.failure(format!("{}: {problem}", native.name)))
    }
}

impl std::fmt::Debug for Operators {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

/// The resources that a model provides to one call of a native operator.
#[derive(Clone, Copy)]
pub struct NativeContext<'a> {
    /// The most threads that the operator may use.
    pub threads: usize,
    /// The counter for random numbers, from [`crate::call_numbers::CallNumbers::next_run`].
    pub call_number: i64,
    /// The allocator for outputs and scratch.
    pub memory: &'a Arc<Recycler>,
}

/// Every call of a user's native operator in `procedure` and its bodies.
pub fn native_calls(procedure: &Procedure) -> Vec<(&Call, &Native)> {
    let mut found = Vec::new();
    for step in &procedure.steps {
        match step {
            Step::Call(call @ Call { kind: Kind::Native(native), .. }) => {
                let is_built_in = anyshape_program::host::find(&native.name).is_some();
                found.extend((!is_built_in).then_some((call, native)));
            }
            Step::Call(call) => found.extend(call.bodies.iter().flat_map(native_calls)),
            _ => {}
        }
    }
    found
}

fn entry_point(library: &Library) -> Result<abi::Register, String> {
    // SAFETY: `get` needs the symbol's true type before it is called. The header gives the entry
    // point this type, and ONNX Runtime's symbol is only looked up.
    let find =
        |name: &str| unsafe { library.get::<abi::Register>(name.as_bytes()) }.map(|found| *found);
    find(abi::ENTRY_POINT).map_err(|_| match find("RegisterCustomOps") {
        Ok(_) => "it was built for ONNX Runtime's plugin interface, which anyshape does not have; \
                  `anyshape new-op` starts a library for anyshape's"
            .to_owned(),
        Err(_) => format!("it has no entry point `{}`", abi::ENTRY_POINT),
    })
}

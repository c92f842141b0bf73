//! The operators that users add to ONNX's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyshape_core::TensorType;
use anyshape_graph::Defined;
use anyshape_onnx::Definition;
use anyshape_plugin::Operator;
use anyshape_runtime::unstable::OperatorsExt;

use crate::Kernel;
use crate::{Error, ErrorKind, Node, Result, Values, document, replace, source};

/// Operators of your own, for [`Options::operators`](crate::Options::operators) and
/// [`Graph::call`](crate::Graph::call). Each goes by its ONNX domain and name, as in
/// `com.example.Swish`.
///
/// ```
/// let mut operators = anyshape::Operators::new();
/// operators.define("com.example.Swish", |node| {
///     let [x] = node.inputs();
///     &x * (&x * node.float("beta").unwrap_or(1.0)).sigmoid()
/// })?;
/// let options = anyshape::Options::new().operators(operators);
/// # Ok::<(), anyshape::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Operators {
    /// The definition of every operator, native or not.
    pub(crate) definitions: BTreeMap<String, Definition>,
    pub(crate) natives: anyshape_runtime::Operators,
    /// The files that operators were loaded from.
    pub(crate) files: Vec<PathBuf>,
}

impl Operators {
    /// An empty set of operators.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operator that `build` writes with the builder, once for each node that uses it.
    /// It is compiled with the rest of the model, and an artifact holds it.
    pub fn define<T: Values>(
        &mut self,
        name: &str,
        build: impl Fn(&Node) -> T + Send + Sync + 'static,
    ) -> Result<()> {
        let definition: Definition =
            Arc::new(move |g, args, attributes| Node::expand(g, args, attributes, &build));
        self.insert([(name.to_owned(), definition)])
    }

    /// Adds an operator that launches a hand-written kernel. It is compiled with the rest of the model, and an
    /// artifact holds it. **Experimental**, as [`Kernel`] is.
    pub fn add_kernel(&mut self, name: &str, kernel: Kernel) -> Result<()> {
        self.insert([(name.to_owned(), kernel.definition())])
    }

    /// Adds a native operator that is part of this program.
    pub fn add(&mut self, operator: Operator) -> Result<()> {
        self.with_natives(|natives| natives.add(operator))
    }

    /// Adds the operators of a `.any` file, or of a shared library, which runs its code.
    /// If this fails, it adds none.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if source::holds_text(path) {
            return self.load_text(path, &document::contents(path)?);
        }
        self.with_natives(|natives| natives.load(path))?;
        self.files.push(replace::resolved(path));
        Ok(())
    }

    /// Whether [`Operators::load`] reads `path` as a `.any` file, and not as a shared library.
    pub fn is_text_file(path: impl AsRef<Path>) -> bool {
        source::holds_text(path.as_ref())
    }

    /// Adds the operators in the `contents` of a `.any` file. Errors name it as `path`.
    pub fn load_text(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        let file: Arc<str> = format!("`{}`", path.display()).into();
        let unreadable =
            |error| Error::new(ErrorKind::File, format!("cannot read {file}: {error}"));
        let all = Defined::parse_all(str::from_utf8(contents).map_err(unreadable)?);
        let all = all.map_err(|error| Error::new(ErrorKind::File, format!("{file}, {error}")))?;
        self.insert(all.into_iter().map(|defined| {
            let (name, file) = (defined.name.clone(), file.clone());
            let definition: Definition = Arc::new(move |g, args, attributes| {
                defined.add_to(g, args, attributes).map_err(|error| format!("{file}, {error}"))
            });
            (name, definition)
        }))?;
        self.files.push(replace::resolved(path));
        Ok(())
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.definitions.keys().map(String::as_str)
    }

    fn with_natives(
        &mut self,
        add: impl FnOnce(&mut anyshape_runtime::Operators) -> Result<()>,
    ) -> Result<()> {
        let mut new = anyshape_runtime::Operators::new();
        add(&mut new)?;
        for (name, text) in new.fixed_signatures() {
            anyshape_graph::check_signature(text).map_err(|error| {
                let problem =
                    format!("the signature `{text}` of `{name}` cannot be read: {}", error.message);
                Error::new(ErrorKind::Options, problem)
            })?;
        }
        self.insert(new.names().map(|name| {
            let (natives, own) = (new.clone(), name.to_owned());
            let definition: Definition = Arc::new(move |g, args, attributes| {
                let types: Vec<TensorType> = args.iter().map(|&arg| g.ty(arg)).collect();
                let signature = natives.signature(&own, &types, attributes)?;
                g.call_native(&own, &signature, attributes.clone(), args)
                    .map_err(|error| error.message)
            });
            (name.to_owned(), definition)
        }))?;
        new.names().try_for_each(|name| self.natives.share(&new, name))
    }

    fn insert(&mut self, new: impl IntoIterator<Item = (String, Definition)>) -> Result<()> {
        let mut all = self.definitions.clone();
        for (name, definition) in new {
            if anyshape_onnx::has_operator(&name) {
                let problem = format!("cannot register `{name}`: it is built in");
                return Err(Error::new(ErrorKind::Options, problem));
            } else if all.insert(name.clone(), definition).is_some() {
                return Err(anyshape_runtime::Operators::twice(&name));
            }
        }
        self.definitions = all;
        Ok(())
    }
}

impl std::fmt::Debug for Operators {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

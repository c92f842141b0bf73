//! A decoded ONNX file: opening it, and reading what it declares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyshape_core::foreign;
use anyshape_graph::{Graph, NodeId};
use anyshape_program::Attributes;
use anyshape_program::values::ValueKind;
use prost::bytes::Bytes;
use prost::{DecodeError, Message};

use crate::error::Error;
use crate::files::{Contents, Files};
use crate::ports::Declared;
use crate::tensor::Storage;
use crate::{data_files, proto};

/// A decoded ONNX model. Its weights stay in the contents of its files, which clones share.
#[derive(Clone)]
pub struct OnnxFile {
    pub(crate) graph: proto::Graph,
    pub(crate) opsets: Vec<proto::Opset>,
    pub(crate) registered: BTreeMap<String, Definition>,
    files: Files,
    ir_version: i64,
    functions: Vec<proto::Function>,
    metadata: BTreeMap<String, String>,
}

/// Adds one use of an operator to a graph and gives its outputs, or says what is wrong.
pub type Definition =
    Arc<dyn Fn(&mut Graph, &[NodeId], &Attributes) -> Result<Vec<NodeId>, String> + Send + Sync>;

impl OnnxFile {
    /// Reads the file and its external data into memory, and decodes them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::from_files(Files::open(path.as_ref(), false)?)
    }

    /// Decodes a copy of a model that has no external data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::from_files(Files::from_bytes(bytes).map_err(|it| Error::Invalid(it.to_string()))?)
    }

    /// Decodes the model in `files`. If it has a path, its external data is read too.
    pub fn from_files(files: Files) -> Result<Self, Error> {
        let path = files.name.clone();
        Self::decode(files).map_err(|problem| match path {
            Some(path) => Error::File { path, problem },
            None => Error::Invalid(format!("cannot read the model: {problem}")),
        })
    }

    fn decode(mut files: Files) -> Result<Self, String> {
        let bytes = Bytes::from_owner(files.model.clone());
        let mut model =
            proto::Model::decode(bytes.clone()).map_err(|e| describe_non_model(&bytes, Some(e)))?;
        let graph = model.graph.take().ok_or_else(|| describe_non_model(&bytes, None))?;
        files.read_data(data_files::named(&graph, &model.functions));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let number = |n: i64| if n == 0 { String::new() } else { n.to_string() };
        let fields = [
            ("producer_name", model.producer_name),
            ("producer_version", model.producer_version),
            ("domain", model.domain),
            ("model_version", number(model.model_version)),
            ("doc_string", text(&model.doc_string)),
            ("graph_name", graph.name.clone()),
            ("graph_doc_string", text(&graph.doc_string)),
            ("ir_version", number(model.ir_version)),
            ("opset", number(proto::version(&model.opset_import, "").unwrap_or(0))),
        ];
        let own = model.metadata_props.into_iter().map(|entry| (entry.key, text(&entry.value)));
        let mut metadata: BTreeMap<String, String> = own.collect();
        for (key, value) in fields {
            if metadata.contains_key(key) {
                metadata.insert(format!("ModelProto.{key}"), value);
            } else if !value.is_empty() {
                metadata.insert(key.to_owned(), value);
            }
        }
        let (opsets, functions) = (model.opset_import, model.functions);
        let (ir_version, registered) = (model.ir_version, BTreeMap::new());
        Ok(Self { graph, opsets, files, ir_version, registered, functions, metadata })
    }

    /// Adds the user's operators, each under its domain and name. They take priority over the
    /// built-in ones.
    pub fn with_operators(self, registered: BTreeMap<String, Definition>) -> Self {
        Self { registered, ..self }
    }

    /// Whether some node uses an operator from [`Self::with_operators`].
    pub fn uses_registered(&self) -> bool {
        fn any(model: &OnnxFile, nodes: &[proto::Node]) -> bool {
            let within = |node: &proto::Node| node.subgraphs().any(|body| any(model, &body.node));
            nodes.iter().any(|node| model.registers(node) || within(node))
        }
        any(self, &self.graph.node)
            || self.functions.iter().any(|function| any(self, &function.node))
    }

    pub(crate) fn registers(&self, node: &proto::Node) -> bool {
        !self.registered.is_empty() && self.registered.contains_key(&node.operator())
    }

    /// The model's `metadata_props`, and those of these that are set: `producer_name`,
    /// `producer_version`, `domain`, `model_version`, `doc_string`, `graph_name`,
    /// `graph_doc_string`, `ir_version` and `opset`. Where a property has such a name, the field is
    /// under `ModelProto.` and that name, even if it is not set.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The inputs that have no initializer, in order.
    pub fn inputs(&self) -> Vec<Declared> {
        self.fed_inputs().map(Declared::of).collect()
    }

    /// The tensor inputs that have an initializer, which a call may replace. Before version 4 of ONNX's
    /// format every initializer had to be an input, so there none may be.
    pub fn inputs_with_defaults(&self) -> Vec<Declared> {
        let initialized: BTreeSet<&str> = self.graph.initializer_names().collect();
        let all = self.graph.input.iter().filter(|it| initialized.contains(it.name.as_str()));
        all.map(Declared::of)
            .filter(|it| self.ir_version >= 4 && it.kind == ValueKind::Tensor)
            .collect()
    }

    /// The outputs, in order. Their shapes are only the exporter's hints.
    pub fn outputs(&self) -> Vec<Declared> {
        self.graph.output.iter().map(Declared::of).collect()
    }

    /// The main graph's message.
    pub fn graph(&self) -> &proto::Graph {
        &self.graph
    }

    /// The files that it was read from.
    pub fn files(&self) -> &Files {
        &self.files
    }

    pub(crate) fn storage(&self) -> Storage<'_> {
        Storage(Some(&self.files))
    }

    /// The external data of one of its tensors, given as a serialised `TensorProto`.
    pub fn external_data(&self, tensor: &[u8]) -> Result<&[u8], Error> {
        let stored = proto::Tensor::decode(tensor).map_err(|it| Error::Invalid(it.to_string()))?;
        self.storage().external_bytes(&stored)
    }

    /// The names of the initializers and of the outputs of Constant nodes, in all its graphs.
    pub fn initializer_names(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for graph in self.graphs() {
            names.extend(graph.initializer_names());
            // Other engines make an initializer of each Constant.
            let constants = graph.node.iter().filter(|node| node.op_type == "Constant");
            names.extend(constants.flat_map(|node| &node.output).map(String::as_str));
        }
        names
    }

    /// The name and the bytes of each initializer and Constant that lies in a mapped file.
    pub fn mapped_weights(&self) -> Vec<(&str, Contents)> {
        let mut weights = Vec::new();
        for graph in self.graphs() {
            weights.extend(graph.initializer.iter().map(|stored| (&stored.name, stored)));
            let constants = graph.node.iter().filter(|node| node.op_type == "Constant");
            weights.extend(
                constants.filter_map(|node| {
                    node.output.first().zip(node.attribute.first()?.t.as_deref())
                }),
            );
        }
        let weights = weights.into_iter();
        weights.filter_map(|(name, it)| Some((&**name, self.storage().mapped(it)?))).collect()
    }

    /// The main graph and every subgraph.
    fn graphs(&self) -> Vec<&proto::Graph> {
        let mut graphs = vec![&self.graph];
        graphs.extend(self.functions.iter().flat_map(|it| &it.node).flat_map(|it| it.subgraphs()));
        let mut next = 0;
        while let Some(graph) = graphs.get(next).copied() {
            graphs.extend(graph.node.iter().flat_map(|node| node.subgraphs()));
            next += 1;
        }
        graphs
    }

    /// Fails if a name has two definitions, between which readers would choose differently.
    pub(crate) fn require_distinct_names(&self) -> Result<(), Error> {
        for graph in self.graphs() {
            let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
            let computed: BTreeSet<&str> = computed.filter(|name| !name.is_empty()).collect();
            // An initializer may share its name with an input, whose default it is.
            let inputs = graph.input.iter().map(|input| input.name.as_str());
            for given in [graph.initializer_names().collect::<Vec<_>>(), inputs.collect()] {
                let given = given.into_iter().filter(|name| !name.is_empty());
                let also_computed = given.clone().find(|name| computed.contains(name));
                if let Some(name) = proto::repeated(given).or(also_computed) {
                    return Err(Error::Invalid(format!("the value `{name}` is defined twice")));
                }
            }
        }
        let mut seen = BTreeSet::new();
        match self
            .functions
            .iter()
            .find(|f| !seen.insert((&f.name, proto::domain(&f.domain), &f.overload)))
        {
            Some(f) => Err(Error::Invalid(format!("the function `{}` is defined twice", f.name))),
            None => Ok(()),
        }
    }

    pub(crate) fn fed_inputs(&self) -> impl Iterator<Item = &proto::ValueInfo> {
        let initialized: BTreeSet<&str> = self.graph.initializer_names().collect();
        self.graph.input.iter().filter(move |input| !initialized.contains(input.name.as_str()))
    }

    /// The model's own function that `node` calls.
    pub fn function(&self, node: &proto::Node) -> Option<&proto::Function> {
        let wanted = (&node.op_type, proto::domain(&node.domain), &node.overload);
        self.functions.iter().find(|f| (&f.name, proto::domain(&f.domain), &f.overload) == wanted)
    }

    pub(crate) fn defines(&self, name: &str) -> bool {
        let computed = self.graph.node.iter().flat_map(|node| &node.output);
        let named = computed.chain(self.graph.input.iter().map(|input| &input.name));
        named.map(String::as_str).chain(self.graph.initializer_names()).any(|known| known == name)
    }
}

impl std::fmt::Debug for OnnxFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OnnxFile").field("metadata", &self.metadata).finish_non_exhaustive()
    }
}

/// Describes `bytes` that do not decode as a model, naming their format if it is known.
fn describe_non_model(bytes: &[u8], error: Option<DecodeError>) -> String {
    match (foreign::identify(bytes), bytes) {
        (Some(other), _) => format!("it is not an ONNX model: {other}"),
        _ if error.is_some_and(|error| error.to_string().contains("recursion limit")) => {
            "its subgraphs nest more than 30 deep".into()
        }
        // A model opens with its IR version.
        (_, [8, ..]) => "it is not an ONNX model, or it is cut short or damaged".into(),
        _ => "it is not an ONNX model".into(),
    }
}

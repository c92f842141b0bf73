//! Writes and loads EPContext nodes, which hold a compiled partition or name the file that does.
//!
//! The contents are an artifact. The node's inputs and outputs are in the artifact's order.

use std::path::{Path, PathBuf};

use anyshape::{Error, ErrorKind, Model, Options, Port, Result};
use anyshape_onnx::proto;
use prost::Message;

use crate::NAME;
use crate::settings::ContextOutput;

const CONTENTS: &str = "ep_cache_context";

/// The `source` of an EPContext node that only wraps a node of one of the user's anyshape operators.
/// ONNX Runtime refuses a model with an operator that it has no schema for.
const WRAPPER: &[u8] = b"anyshape.operator";

fn attribute<'n>(node: &'n proto::Node, name: &str) -> Option<&'n proto::Attribute> {
    node.attribute.iter().find(|it| it.name == name)
}

fn string<'n>(node: &'n proto::Node, name: &str) -> &'n [u8] {
    attribute(node, name).and_then(|it| it.s.as_deref()).unwrap_or_default()
}

fn is_from(node: &proto::Node, source: &[u8]) -> bool {
    node.operator() == "com.microsoft.EPContext" && string(node, "source") == source
}

/// Whether `node` is a partition that we compiled.
pub fn is_ours(node: &proto::Node) -> bool {
    is_from(node, NAME.to_bytes())
}

/// If `node` is a [wrapper](WRAPPER), gives it the operator and the attributes of the node within.
pub fn unwrap_operator(node: &mut proto::Node) -> Result<()> {
    if is_from(node, WRAPPER) {
        let inner = proto::Node::decode(string(node, CONTENTS));
        let inner = inner.map_err(|error| Error::new(ErrorKind::Model, error))?;
        (node.op_type, node.domain, node.attribute) =
            (inner.op_type, inner.domain, inner.attribute);
    }
    Ok(())
}

/// Loads the partition in `node`, which belongs to the model at `model_path`.
pub fn load(node: &proto::Node, model_path: Option<&Path>, options: &Options) -> Result<Model> {
    let unfit = |why: String| Error::new(ErrorKind::File, format!("node `{}`: {why}", node.name));
    let model = if attribute(node, "embed_mode").is_none_or(|it| it.i != Some(0)) {
        options.load_bytes(string(node, CONTENTS))?
    } else {
        let location = String::from_utf8_lossy(string(node, CONTENTS));
        let lost = || unfit(format!("its code is in `{location}`, so load the model from a path"));
        let found = model_path.ok_or_else(lost)?.canonicalize();
        let found = found.and_then(|model| anyshape_onnx::resolve_data_file(&model, &location));
        options.load(found.map_err(|why| unfit(format!("cannot read `{location}`: {why}")))?)?
    };
    if (model.inputs().len(), model.outputs().len()) != (node.input.len(), node.output.len()) {
        return Err(unfit("its code has other inputs or outputs than it has".into()));
    }
    Ok(model)
}

/// The EPContext node that replaces the fused node `name`, which is the session's partition `number`.
pub fn store(
    model: &Model,
    (name, number): (&str, usize),
    output: &ContextOutput,
    model_path: Option<&Path>,
) -> Result<proto::Node> {
    let contents = if output.is_embedded {
        model.to_bytes()?
    } else {
        let problem = "the code needs a place: set `ep.context_file_path`, or embed it";
        let beside = output.model.as_deref().or(model_path);
        let beside = beside.ok_or_else(|| Error::new(ErrorKind::Options, problem))?;
        let stem = beside.file_stem().unwrap_or_default().to_string_lossy();
        let file = PathBuf::from(format!("{stem}_{number}.anyshape"));
        model.save(beside.with_file_name(&file))?;
        file.into_os_string().into_encoded_bytes()
    };
    let named = |name: &str| proto::Attribute { name: name.into(), ..Default::default() };
    let text = |name, bytes: Vec<u8>| proto::Attribute { s: Some(bytes), ..named(name) };
    let names = |ports: &[Port]| ports.iter().map(|port| port.name().to_owned()).collect();
    Ok(proto::Node {
        input: names(model.inputs()),
        output: names(model.outputs()),
        name: name.to_owned(),
        op_type: "EPContext".into(),
        domain: "com.microsoft".into(),
        attribute: vec![
            proto::Attribute { i: Some(output.is_embedded.into()), ..named("embed_mode") },
            text(CONTENTS, contents),
            text("source", NAME.to_bytes().to_vec()),
            text("ep_sdk_version", env!("CARGO_PKG_VERSION").into()),
            text("partition_name", format!("{}{name}", output.node_prefix).into()),
        ],
        ..Default::default()
    })
}

//! Copies the graph that ONNX Runtime offers into ONNX's own messages, and extracts partitions of it
//! as models.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyshape::{DType, ModelFile, Options, Result, ValueKind};
use anyshape_onnx::{Files, proto};
use prost::Message;

use crate::ort::{self, STRING, Value, ValueInfo};
use crate::weights::{Original, Weight};
use crate::{NAME, precompiled};

/// A smaller initializer is stored in the partition's own message.
const MIN_EXTERNAL: usize = 4096;

/// The first version of ONNX's format in which an initializer need not be an input.
const IR_VERSION: i64 = 4;

/// A graph that is on offer. Its nodes are known by their positions in a topological order.
#[derive(Default)]
pub struct Offered<'g> {
    pub handles: Vec<ort::Node<'g>>,
    /// Each node at any depth has a name of its own.
    pub nodes: Vec<proto::Node>,
    pub outputs: Vec<String>,
    /// Why some nodes could not be read.
    pub unreadable: BTreeMap<usize, String>,
    /// For the name of a node at any depth, the node of this graph that it is or lies in.
    pub owners: HashMap<String, usize>,
    opsets: Vec<proto::Opset>,
    /// The inputs, if this is the main graph.
    checked: Vec<String>,
    types: HashMap<String, Option<proto::Type>>,
    constants: HashMap<String, proto::Tensor>,
    /// A large initializer is external data, whose location is its position here.
    weights: Vec<Weight<'g>>,
}

/// The values that cross a partition's boundary.
#[derive(Default)]
pub struct Boundary<'o> {
    pub inputs: Vec<&'o str>,
    pub outputs: Vec<&'o str>,
}

fn inline_tensor(value: Value<'_>) -> Result<proto::Tensor> {
    let (data_type, dims) = value.ty()?;
    let mut tensor = proto::Tensor { data_type, dims: dims.to_vec(), ..Default::default() };
    match data_type {
        STRING => tensor.string_data = value.strings()?,
        _ => tensor.raw_data = Some(value.bytes()?.to_vec().into()),
    }
    Ok(tensor)
}

fn declared(values: Vec<Option<ValueInfo<'_>>>) -> Result<Vec<proto::ValueInfo>> {
    let each = |it: ValueInfo<'_>| Ok(proto::ValueInfo { name: it.name()?, ty: it.ty() });
    values.into_iter().flatten().map(each).collect()
}

impl<'g> Offered<'g> {
    pub fn read(graph: ort::Graph<'g>) -> Result<Self> {
        let outputs = declared(graph.outputs()?)?.into_iter().map(|it| it.name).collect();
        let mut offered = Self { outputs, opsets: graph.opsets()?, ..Self::default() };
        if graph.parent()?.is_none() {
            offered.checked = declared(graph.inputs()?)?.into_iter().map(|it| it.name).collect();
        }
        for (position, handle) in graph.nodes()?.into_iter().enumerate() {
            let mut node = offered.named(handle)?;
            let values = [handle.inputs()?, handle.captures()?, handle.outputs()?].concat();
            let noted = values.into_iter().flatten().try_for_each(|value| offered.note(value));
            if let Err(error) = noted.and_then(|()| offered.add_attributes(handle, &mut node)) {
                // Its operands still order the partitions.
                node.input.extend(declared(handle.captures()?)?.into_iter().map(|it| it.name));
                offered.unreadable.insert(position, error.to_string());
            }
            offered.handles.push(handle);
            offered.nodes.push(node);
        }
        Ok(offered)
    }

    /// Records the type of a value, and its elements if it is constant.
    fn note(&mut self, value: ValueInfo<'g>) -> Result<()> {
        let name = value.name()?;
        if !self.types.contains_key(&name) {
            if let Some(tensor) = self.initializer(value)? {
                self.constants.insert(name.clone(), tensor);
            }
            self.types.insert(name, value.ty());
        }
        Ok(())
    }

    fn initializer(&mut self, value: ValueInfo<'g>) -> Result<Option<proto::Tensor>> {
        let Some(constant) = value.constant()? else { return Ok(None) };
        let (name, (data_type, dims)) = (value.name()?, constant.ty()?);
        if data_type == STRING || constant.bytes()?.len() < MIN_EXTERNAL {
            return Ok(Some(proto::Tensor { name, ..inline_tensor(constant)? }));
        }
        let location = self.weights.len().to_string().into_bytes();
        self.weights.push(Weight { name: name.clone(), bytes: constant.bytes()? });
        Ok(Some(proto::Tensor {
            name,
            data_type,
            dims: dims.to_vec(),
            external_data: vec![proto::Entry { key: "location".into(), value: location }],
            data_location: 1,
            ..Default::default()
        }))
    }

    fn named(&mut self, handle: ort::Node<'g>) -> Result<proto::Node> {
        let mut node = handle.outline()?;
        node.name = node.label();
        while self.owners.contains_key(&node.name) {
            node.name = format!("{}#{}", node.name, self.owners.len());
        }
        self.owners.insert(node.name.clone(), self.nodes.len());
        Ok(node)
    }

    fn add_attributes(&mut self, handle: ort::Node<'g>, node: &mut proto::Node) -> Result<()> {
        let all = handle.attributes()?.into_iter().map(|it| it.read(inline_tensor));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        let mut subgraphs = handle.subgraphs()?;
        // ONNX Runtime keeps attributes in a hash table, and the cache needs one order.
        subgraphs.sort_by(|a, b| a.0.cmp(&b.0));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        for (name, graph) in subgraphs {
            let g = Some(self.subgraph(graph)?.into());
            all.push(proto::Attribute { name, g, kind: 5, ..Default::default() });
        }
        node.attribute = all;
        precompiled::unwrap_operator(node)
    }

    fn subgraph(&mut self, graph: ort::Graph<'g>) -> Result<proto::Graph> {
        let (input, output) = (declared(graph.inputs()?)?, declared(graph.outputs()?)?);
        let mut body = proto::Graph { input, output, ..Default::default() };
        let mut own = BTreeMap::new();
        for value in graph.initializers()?.into_iter().flatten() {
            if !value.is_from_outer_scope()? {
                own.insert(value.name()?, value);
            }
        }
        for value in own.into_values() {
            body.initializer.extend(self.initializer(value)?);
        }
        // Before version 4 of ONNX's format, each initializer is an input too.
        body.input.retain(|input| body.initializer.iter().all(|it| it.name != input.name));
        for handle in graph.nodes()? {
            let mut node = self.named(handle)?;
            self.add_attributes(handle, &mut node)?;
            body.node.push(node);
        }
        Ok(body)
    }

    /// The values that `members` take from the rest of the graph, and those that they give to it.
    pub fn boundary(&self, members: &[usize]) -> Boundary<'_> {
        let others = (0..self.nodes.len()).filter(|n| members.binary_search(n).is_err());
        let wanted = others.flat_map(|n| anyshape_onnx::reads(&self.nodes[n]));
        let wanted: HashSet<&str> = wanted.chain(self.outputs.iter().map(String::as_str)).collect();
        let (mut boundary, mut known) = (Boundary::default(), HashSet::new());
        for node in members.iter().map(|&n| &self.nodes[n]) {
            let reads = anyshape_onnx::reads(node).into_iter();
            let free = reads.filter(|&name| !self.constants.contains_key(name));
            boundary.inputs.extend(free.filter(|&name| known.insert(name)));
            let computed = node.output.iter().map(String::as_str);
            known.extend(computed.clone());
            boundary.outputs.extend(computed.filter(|name| wanted.contains(name)));
        }
        boundary
    }

    /// Why the value `name` cannot be an input of a partition, if it cannot.
    pub fn cannot_enter(&self, name: &str) -> Option<String> {
        let ty = self.types.get(name).and_then(Option::as_ref);
        let why = match ty.map(anyshape_onnx::kind_of) {
            None | Some(Ok((_, None))) => "its type is unknown".into(),
            Some(Err(why)) => why,
            Some(Ok((ValueKind::Sequence(item), _))) if matches!(*item, ValueKind::Map { .. }) => {
                "it is a sequence of maps".into()
            }
            Some(Ok((_, Some(tensor)))) => match DType::from_onnx_number(tensor.elem_type.into()) {
                Some(dtype) if dtype.bits() < 8 => "it has several elements in each byte".into(),
                _ => return None,
            },
        };
        Some(format!("`{name}` cannot enter or leave a partition: {why}"))
    }

    /// Why the value `name` cannot be an output of a partition, if it cannot.
    pub fn cannot_leave(&self, name: &str) -> Option<String> {
        let other = || {
            format!("`{name}` is not a tensor, and a provider can give ONNX Runtime no other value")
        };
        self.cannot_enter(name).or_else(|| self.tensor_type(name).is_none().then(other))
    }

    /// Whether one of these values has a fixed size that ONNX Runtime does not check in a call, as it
    /// does those of the model's inputs.
    pub fn has_hinted_sizes(&self, values: &[&str]) -> bool {
        let unchecked = values.iter().filter(|&name| self.checked.iter().all(|it| it != name));
        let shapes = unchecked.filter_map(|name| self.tensor_type(name)?.shape.as_ref());
        shapes.flat_map(|shape| &shape.dim).any(|size| size.value.is_some())
    }

    fn tensor_type(&self, name: &str) -> Option<&proto::TensorType> {
        self.types.get(name)?.as_ref()?.tensor.as_ref()
    }

    /// The names of the sizes of these values.
    pub fn size_names<'s>(&'s self, values: &[&str]) -> Vec<&'s str> {
        let shapes = values.iter().filter_map(|name| self.tensor_type(name)?.shape.as_ref());
        shapes.flat_map(|shape| &shape.dim).filter_map(|size| size.name.as_deref()).collect()
    }

    fn graph(
        &self,
        members: &[usize],
        Boundary { inputs, outputs }: &Boundary<'_>,
    ) -> proto::Graph {
        let input = |&name: &&str| proto::ValueInfo {
            name: name.to_owned(),
            ty: self.types.get(name).cloned().flatten(),
        };
        // An output's shape is only a hint, and the compiler infers the true one.
        let output = |name: &&str| {
            let mut value = input(name);
            value.ty.iter_mut().flat_map(|ty| &mut ty.tensor).for_each(|it| it.shape = None);
            value
        };
        let (nodes, mut seen) = (members.iter().map(|&n| &self.nodes[n]), HashSet::new());
        let reads = nodes.clone().flat_map(anyshape_onnx::reads).filter(|&name| seen.insert(name));
        proto::Graph {
            node: nodes.cloned().collect(),
            initializer: reads.filter_map(|name| self.constants.get(name)).cloned().collect(),
            input: inputs.iter().map(input).collect(),
            output: outputs.iter().map(output).collect(),
            ..Default::default()
        }
    }

    fn files(&self, graph: proto::Graph) -> Result<Files> {
        let (ir_version, graph, opset_import) = (IR_VERSION, Some(graph), self.opsets.clone());
        let model = proto::Model { ir_version, graph, opset_import, ..Default::default() };
        Ok(Files::from_bytes(&model.encode_to_vec())?)
    }

    /// Each node that anyshape lacks, as far as its operator, attributes and constants tell.
    pub fn unsupported(&self, options: &Options) -> Result<Vec<(usize, String)>> {
        let mut graph = self.graph(&Vec::from_iter(0..self.nodes.len()), &Boundary::default());
        let computed = self.nodes.iter().flat_map(|node| &node.output);
        graph.output.extend(computed.map(|it| proto::ValueInfo { name: it.clone(), ty: None }));
        let found = ModelFile::of_files(self.files(graph)?, options)?.unsupported(options, false);
        let owned = found.into_iter().filter_map(|it| {
            let owner = *self.owners.get(&it.node)?;
            let is_nested = self.nodes[owner].name != it.node;
            let nested = format!("it holds {} `{}`: {}", it.operator, it.node, it.reason);
            let is_fused = it.operator.as_bytes().starts_with(NAME.to_bytes());
            let nested = if is_fused { "its bodies are partitioned apart".into() } else { nested };
            Some((owner, if is_nested { nested } else { it.reason }))
        });
        Ok(owned.collect())
    }

    /// The partition of `members` as a model that needs nothing more from ONNX Runtime.
    pub fn extract(
        &self,
        members: &[usize],
        boundary: &Boundary<'_>,
        original: Option<&Original>,
    ) -> Result<Files> {
        let (graph, mut data) = (self.graph(members, boundary), BTreeMap::new());
        let mut pending = vec![&graph];
        while let Some(graph) = pending.pop() {
            pending.extend(graph.node.iter().flat_map(proto::Node::subgraphs));
            for entry in graph.initializer.iter().flat_map(|stored| &stored.external_data) {
                let location = String::from_utf8_lossy(&entry.value).into_owned();
                let position: usize = location.parse().expect("`initializer` wrote a number");
                data.insert(location, Ok(self.weights[position].keep(original)?));
            }
        }
        // The cache holds a partition only if its model is on a disk already.
        let whole = original.map(|it| it.model.files());
        let (path, are_named) = whole.map_or((None, false), |it| (it.path.clone(), it.are_named));
        Ok(Files { data, path, are_named, ..self.files(graph)? })
    }
}

//! Reads the graph that ONNX Runtime offers, and makes new nodes for it.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyshape::{Error, ErrorKind, Result};
use anyshape_onnx::proto;
use ort_sys::OrtOpAttrType::{self, *};
use ort_sys::{OrtGraph, OrtNode, OrtOpAttr, OrtValueInfo};

use super::value::read_type;
use super::{Value, c_string, receive, text};

/// A main graph or a subgraph.
#[derive(Clone, Copy)]
pub struct Graph<'g>(*const OrtGraph, PhantomData<&'g ()>);

#[derive(Clone, Copy)]
pub struct Node<'g>(pub(super) *const OrtNode, PhantomData<&'g ()>);

/// A named value of a graph.
#[derive(Clone, Copy)]
pub struct ValueInfo<'g>(*const OrtValueInfo, PhantomData<&'g ()>);

/// An attribute that is not a subgraph.
#[derive(Clone, Copy)]
pub struct Attribute<'g>(*const OrtOpAttr, PhantomData<&'g ()>);

/// Wraps a list of values, in which null stands for an operand that is left out.
fn values<'g>(all: Vec<*const OrtValueInfo>) -> Vec<Option<ValueInfo<'g>>> {
    all.into_iter().map(|it| (!it.is_null()).then_some(ValueInfo(it, PhantomData))).collect()
}

impl<'g> Graph<'g> {
    /// # Safety
    ///
    /// `graph` must be alive for `'g`.
    pub unsafe fn new(graph: *const OrtGraph) -> Self {
        Self(graph, PhantomData)
    }

    pub fn name(self) -> Result<String> {
        get!(Graph_GetName(self.0)).map(text)
    }

    /// The model's file, unless it came from memory.
    pub fn model_path(self) -> Result<Option<PathBuf>> {
        let start = get!(Graph_GetModelPath(self.0))?;
        // SAFETY: a path from ONNX Runtime ends in a NUL. Its characters have 16 bits on Windows.
        let units = (0..).map(|at| if start.is_null() { 0 } else { unsafe { *start.add(at) } });
        let units = Vec::from_iter(units.take_while(|&unit| unit != 0));
        let path: std::ffi::OsString = cfg_select! {
            windows => { std::os::windows::ffi::OsStringExt::from_wide(&units) }
            _ => { std::os::unix::ffi::OsStringExt::from_vec(units.iter().map(|it| it.to_ne_bytes()[0]).collect()) }
        };
        Ok((!path.is_empty()).then(|| path.into()))
    }

    /// The version of each domain, sorted by domain.
    pub fn opsets(self) -> Result<Vec<proto::Opset>> {
        let count = get!(Graph_GetNumOperatorSets(self.0))?;
        let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
        call!(Graph_GetOperatorSets(self.0, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
        let mut all: Vec<_> = domains.into_iter().map(text).zip(versions).collect();
        all.sort();
        Ok(all.into_iter().map(|(domain, version)| proto::Opset { domain, version }).collect())
    }

    /// The node whose subgraph this is.
    pub fn parent(self) -> Result<Option<Node<'g>>> {
        let node = get!(Graph_GetParentNode(self.0))?;
        Ok((!node.is_null()).then_some(Node(node, PhantomData)))
    }

    /// The nodes, in a topological order.
    pub fn nodes(self) -> Result<Vec<Node<'g>>> {
        let nodes = list!(Graph_GetNumNodes, Graph_GetNodes(self.0))?;
        Ok(nodes.into_iter().map(|node| Node(node, PhantomData)).collect())
    }

    pub fn inputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Graph_GetNumInputs, Graph_GetInputs(self.0)).map(values)
    }

    pub fn outputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Graph_GetNumOutputs, Graph_GetOutputs(self.0)).map(values)
    }

    pub fn initializers(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Graph_GetNumInitializers, Graph_GetInitializers(self.0)).map(values)
    }
}

impl<'g> Node<'g> {
    /// # Safety
    ///
    /// `node` must be alive for `'g`.
    pub unsafe fn new(node: *const OrtNode) -> Self {
        Self(node, PhantomData)
    }

    /// The node as ONNX's message, without its attributes.
    pub fn outline(self) -> Result<proto::Node> {
        let names = |all: Vec<Option<ValueInfo<'_>>>| -> Result<Vec<String>> {
            all.into_iter().map(|it| it.map_or(Ok(String::new()), ValueInfo::name)).collect()
        };
        Ok(proto::Node {
            input: names(self.inputs()?)?,
            output: names(self.outputs()?)?,
            name: get!(Node_GetName(self.0)).map(text)?,
            op_type: get!(Node_GetOperatorType(self.0)).map(text)?,
            domain: get!(Node_GetDomain(self.0)).map(text)?,
            ..Default::default()
        })
    }

    /// The provider that has the node already, or an empty string.
    pub fn provider(self) -> Result<String> {
        get!(Node_GetEpName(self.0)).map(text)
    }

    pub fn inputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Node_GetNumInputs, Node_GetInputs(self.0)).map(values)
    }

    /// The values that its subgraphs take from around it.
    pub fn captures(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs(self.0)).map(values)
    }

    pub fn outputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        list!(Node_GetNumOutputs, Node_GetOutputs(self.0)).map(values)
    }

    pub fn attributes(self) -> Result<Vec<Attribute<'g>>> {
        let mut all = Vec::new();
        for it in list!(Node_GetNumAttributes, Node_GetAttributes(self.0))? {
            let attribute = Attribute(it, PhantomData);
            all.extend((attribute.kind()? != ORT_OP_ATTR_GRAPH).then_some(attribute));
        }
        Ok(all)
    }

    /// Each subgraph, with the name of its attribute.
    pub fn subgraphs(self) -> Result<Vec<(String, Graph<'g>)>> {
        let count = get!(Node_GetNumSubgraphs(self.0))?;
        let (mut graphs, mut names) = (vec![null(); count], vec![null(); count]);
        if count > 0 {
            call!(Node_GetSubgraphs(self.0, graphs.as_mut_ptr(), count, names.as_mut_ptr()))?;
        }
        let graphs = graphs.into_iter().map(|graph| Graph(graph, PhantomData));
        Ok(names.into_iter().map(text).zip(graphs).collect())
    }
}

impl<'g> ValueInfo<'g> {
    pub fn name(self) -> Result<String> {
        get!(GetValueInfoName(self.0)).map(text)
    }

    /// Its type, if ONNX Runtime has inferred one that ONNX's messages here can hold.
    pub fn ty(self) -> Option<proto::Type> {
        let info = get!(GetValueInfoTypeInfo(self.0)).ok().filter(|info| !info.is_null())?;
        read_type(info).ok()
    }

    pub fn is_from_outer_scope(self) -> Result<bool> {
        get!(ValueInfo_IsFromOuterScope(self.0))
    }

    /// Its value, if it is an initializer that no call can replace.
    pub fn constant(self) -> Result<Option<Value<'g>>> {
        if !get!(ValueInfo_IsConstantInitializer(self.0))? {
            return Ok(None);
        }
        let value = get!(ValueInfo_GetInitializerValue(self.0))?;
        Ok((!value.is_null()).then_some(Value(value, PhantomData)))
    }
}

impl Attribute<'_> {
    fn kind(self) -> Result<OrtOpAttrType> {
        get!(OpAttr_GetType(self.0))
    }

    fn contents(self, kind: OrtOpAttrType) -> Result<Vec<u8>> {
        let mut len = 0;
        // Asking for the length fails, since there is no room.
        let _ = call!(ReadOpAttr(self.0, kind, null_mut(), 0, &mut len));
        let mut words = vec![0u64; len / 8 + 1];
        call!(ReadOpAttr(self.0, kind, words.as_mut_ptr().cast(), len, &mut len))?;
        // SAFETY: the words hold at least `len` initialised bytes.
        Ok(unsafe { super::slice(words.as_ptr().cast(), len) }.to_vec())
    }

    /// The attribute as ONNX's message. `tensor` converts its value if that is a tensor.
    pub fn read(
        self,
        tensor: impl FnOnce(Value<'_>) -> Result<proto::Tensor>,
    ) -> Result<proto::Attribute> {
        let (name, kind) = (get!(OpAttr_GetName(self.0)).map(text)?, self.kind()?);
        let mut it = proto::Attribute { name, ..Default::default() };
        let raw = if kind == ORT_OP_ATTR_TENSOR { Vec::new() } else { self.contents(kind)? };
        let mut floats = raw.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
        let mut ints = raw.as_chunks().0.iter().map(|&bytes| i64::from_ne_bytes(bytes));
        // The numbers are those of `AttributeProto.AttributeType`.
        match kind {
            ORT_OP_ATTR_FLOAT => (it.kind, it.f) = (1, floats.next()),
            ORT_OP_ATTR_INT => (it.kind, it.i) = (2, ints.next()),
            ORT_OP_ATTR_STRING => (it.kind, it.s) = (3, Some(raw)),
            ORT_OP_ATTR_TENSOR => {
                let value = get!(OpAttr_GetTensorAttributeAsOrtValue(self.0))?;
                let stored = tensor(Value(value, PhantomData));
                invoke!(ReleaseValue(value));
                (it.kind, it.t) = (4, Some(stored?.into()));
            }
            ORT_OP_ATTR_FLOATS => (it.kind, it.floats) = (6, floats.collect()),
            ORT_OP_ATTR_INTS => (it.kind, it.ints) = (7, ints.collect()),
            ORT_OP_ATTR_STRINGS => {
                let each = raw.split_inclusive(|&byte| byte == 0);
                (it.kind, it.strings) = (8, each.map(|it| it[..it.len() - 1].to_vec()).collect());
            }
            _ => {
                return Err(Error::new(ErrorKind::Unsupported, "an attribute has an unknown type"));
            }
        }
        Ok(it)
    }
}

/// A node that we made, until ONNX Runtime takes it.
pub struct NewNode(*mut OrtNode);

impl NewNode {
    /// Copies `node`, whose attributes must be integers or strings.
    pub fn new(node: &proto::Node) -> Result<Self> {
        let attribute = |it: &proto::Attribute| {
            let (start, len, kind) = match (&it.i, it.s.as_deref().unwrap_or_default()) {
                (Some(int), _) => (std::ptr::from_ref(int).cast(), 1, ORT_OP_ATTR_INT),
                (None, bytes) => (bytes.as_ptr().cast(), bytes.len(), ORT_OP_ATTR_STRING),
            };
            let too_long = |_| Error::new(ErrorKind::Options, "an attribute cannot hold over 2 GB");
            let (name, len) = (c_string(&it.name), len.try_into().map_err(too_long)?);
            get!(CreateOpAttr(name.as_ptr(), start, len, kind))
        };
        let mut attributes = node.attribute.iter().map(attribute).collect::<Result<Vec<_>>>()?;
        let [operator, domain, name] =
            [&node.op_type, &node.domain, &node.name].map(|it| c_string(it));
        let names = [&node.input, &node.output]
            .map(|all| Vec::from_iter(all.iter().map(|it| c_string(it))));
        let [inputs, outputs] =
            names.each_ref().map(|all| Vec::from_iter(all.iter().map(|it| CStr::as_ptr(it))));
        let editor = invoke!(GetModelEditorApi());
        // SAFETY: a build that loads plugins has the editor's table. Each array is passed with its
        // length. The call releases each attribute that it takes, and sets its pointer to null.
        let made = receive(|out| unsafe {
            ((*editor).CreateNode)(
                operator.as_ptr(),
                domain.as_ptr(),
                name.as_ptr(),
                inputs.as_ptr(),
                inputs.len(),
                outputs.as_ptr(),
                outputs.len(),
                attributes.as_mut_ptr(),
                attributes.len(),
                out,
            )
        });
        attributes.into_iter().for_each(|it| invoke!(ReleaseOpAttr(it)));
        made.map(Self)
    }

    pub fn into_raw(self) -> *mut OrtNode {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for NewNode {
    fn drop(&mut self) {
        invoke!(ReleaseNode(self.0));
    }
}

//! Imports the nodes of one graph or function, and keeps its values by name.

use std::cell::Cell;
use std::rc::Rc;

use anyshape_core::{Cond, Scalar};
use anyshape_graph::{Graph, NodeId};
use rustc_hash::FxHashMap;

use crate::body::Inner;
use crate::branch::{Outcome, either};
use crate::error::{Problem, Result, ensure};
use crate::node::Node;
use crate::{Error, Model, Unsupported, ops, order, proto};

/// How deep functions and subgraphs may nest. It also stops a function that calls itself.
const MAX_DEPTH: usize = 48;

/// Functions that each call the next twice make a small file unfold without end.
const MAX_NODES: usize = 1 << 20;

/// How many Ifs in a row may each double what follows them.
const MAX_FORKS: usize = 6;

/// What a name stands for. An optional that holds something is that thing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Tensor(NodeId),
    Sequence(Vec<NodeId>),
    /// An operand that is left out, or an empty optional.
    Absent,
}

impl Value {
    pub fn tensors(&self) -> &[NodeId] {
        match self {
            Value::Tensor(x) => std::slice::from_ref(x),
            Value::Sequence(items) => items,
            Value::Absent => &[],
        }
    }
}

/// Attributes, under the names by which they are asked for.
pub type Attributes<'m> = Vec<(&'m str, &'m proto::Attribute)>;

#[derive(Clone)]
enum Slot<'m> {
    Ready(Value),
    /// Initializers are read when first used.
    Stored(&'m proto::Tensor),
    Sparse(&'m proto::SparseTensor),
}

#[derive(Clone)]
pub struct Scope<'m> {
    pub model: &'m Model,
    /// How many symbols the model's inputs bind. Later ones depend on data.
    pub input_symbols: usize,
    values: FxHashMap<&'m str, Slot<'m>>,
    opsets: &'m [proto::Opset],
    /// Within a function, the attributes of the call.
    arguments: Rc<Attributes<'m>>,
    /// Within a function, the names of the calling nodes.
    prefix: String,
    /// The number of the current iteration, for each loop around it.
    pub iterations: Vec<NodeId>,
    depth: usize,
    forks: usize,
    /// How many nodes all scopes together have imported.
    imported: Rc<Cell<usize>>,
}

impl<'m> Scope<'m> {
    /// The scope of the main graph, whose inputs `g` has.
    pub fn new(model: &'m Model, g: &Graph) -> Self {
        let mut scope = Self {
            model,
            input_symbols: g.facts().symbols().len(),
            values: FxHashMap::default(),
            opsets: &model.opsets,
            arguments: Rc::default(),
            prefix: String::new(),
            iterations: Vec::new(),
            depth: 0,
            forks: 0,
            imported: Rc::default(),
        };
        scope.add_initializers(&model.graph);
        scope
    }

    /// A scope one level in, with no values.
    fn nested(&self) -> Result<Self> {
        ensure!(self.depth < MAX_DEPTH, "functions and subgraphs nest more than {MAX_DEPTH} deep");
        let (arguments, prefix) = (self.arguments.clone(), self.prefix.clone());
        Ok(Self {
            values: FxHashMap::default(),
            arguments,
            prefix,
            iterations: self.iterations.clone(),
            depth: self.depth + 1,
            imported: self.imported.clone(),
            ..*self
        })
    }

    /// A scope one level in, for a body that reads these values from around it.
    pub fn within(&self, inner: &mut Inner, free: &[(&'m str, Value)]) -> Result<Self> {
        let mut scope = self.nested()?;
        scope.iterations = inner.capture_all(&self.iterations)?;
        for (name, value) in free {
            scope.define(name, inner.capture_value(value)?);
        }
        Ok(scope)
    }

    /// The same scope, in iteration `number` of a loop.
    pub fn in_iteration(mut self, number: NodeId) -> Self {
        self.iterations.push(number);
        self
    }

    /// A number that no other node of the unfolded model has.
    pub fn node_number(&self) -> usize {
        self.imported.get()
    }

    fn add_initializers(&mut self, graph: &'m proto::Graph) {
        let dense = graph.initializer.iter().map(|t| (t.name.as_str(), Slot::Stored(t)));
        let sparse = graph.sparse_initializer.iter().map(|t| (&*t.values.name, Slot::Sparse(t)));
        self.values.extend(dense.chain(sparse));
    }

    pub fn define(&mut self, name: &'m str, value: Value) {
        self.values.insert(name, Slot::Ready(value));
    }

    pub fn get(&self, g: &mut Graph, name: &str) -> Result<Value> {
        let tensor = match self.values.get(name) {
            _ if name.is_empty() => return Ok(Value::Absent),
            Some(Slot::Ready(value)) => return Ok(value.clone()),
            Some(Slot::Stored(stored)) => self.model.storage().tensor(stored)?,
            Some(Slot::Sparse(sparse)) => self.model.storage().dense(sparse)?,
            None => return Err(Problem::Invalid(format!("nothing computes the value `{name}`"))),
        };
        Ok(Value::Tensor(g.constant(tensor)))
    }

    pub fn values(&self, g: &mut Graph, names: &[&'m str]) -> Result<Vec<(&'m str, Value)>> {
        names.iter().map(|&name| Ok((name, self.get(g, name)?))).collect()
    }

    /// Adds to `g` those of `nodes` that `outputs` need, and gives the outputs' values.
    pub fn run(
        &mut self,
        g: &mut Graph,
        nodes: &'m [proto::Node],
        outputs: &[&'m str],
    ) -> Result<Vec<Value>> {
        self.run_in_order(g, &order::needed(nodes, outputs)?, outputs)
    }

    fn run_in_order(
        &mut self,
        g: &mut Graph,
        mut nodes: &[&'m proto::Node],
        outputs: &[&'m str],
    ) -> Result<Vec<Value>> {
        while let [node, rest @ ..] = nodes {
            match self.node(g, node) {
                Err(Problem::Fork(cond)) => match self.fork(g, &cond, nodes, outputs)? {
                    Some(values) => return Ok(values),
                    None => continue,
                },
                values => node.output.iter().zip(values?).for_each(|(n, v)| self.define(n, v)),
            }
            nodes = rest;
        }
        outputs.iter().map(|name| self.get(g, name)).collect()
    }

    /// Imports `nodes` once for each branch of the first, an If. Where that cannot be done, it
    /// guards the condition and fixes it in this scope, and the caller goes on.
    fn fork(
        &mut self,
        g: &mut Graph,
        cond: &Cond,
        nodes: &[&'m proto::Node],
        outputs: &[&'m str],
    ) -> Result<Option<Vec<Value>>> {
        let flag = nodes[0].input[0].as_str();
        let value = self.get(g, flag)?.tensors()[0];
        let (dtype, shape) = (g.dtype(value), g.shape(value));
        let decide = |g: &mut Graph, scope: &mut Self, taken: bool| {
            scope.define(flag, Value::Tensor(g.fill(Scalar::int(dtype, taken.into()), &shape)?));
            Result::<_>::Ok(())
        };
        let import = |g: &mut Graph, mut scope: Self, taken| {
            scope.forks += 1;
            decide(g, &mut scope, taken)?;
            scope.run_in_order(g, nodes, outputs)
        };
        let reads = |_| order::unknown_names(nodes.iter().copied(), outputs, []);
        let outcome = if self.forks < MAX_FORKS {
            either(g, self, cond, &reads, &import)?
        } else {
            Outcome::Apart
        };
        let taken = match outcome {
            Outcome::Joined(values) => return Ok(Some(values)),
            Outcome::Only(taken) => taken,
            Outcome::Apart if g.as_dims(value).is_none() => {
                return Err(Problem::NeedsValue { value, node: g.origin().to_string() });
            }
            // An output has one rank, so only the sizes that take the first branch are served.
            Outcome::Apart => g.require(cond.clone()).map(|()| true)?,
        };
        decide(g, self, taken).map(|()| None)
    }

    /// Adds a subgraph's nodes to `g` itself, and gives its outputs. `iteration` is its number, if
    /// it is one of the copies of a loop's body.
    pub fn inline(
        &self,
        g: &mut Graph,
        body: &'m proto::Graph,
        inputs: Vec<Value>,
        iteration: Option<i64>,
    ) -> Result<Vec<Value>> {
        let mut scope = self.nested()?;
        scope.iterations.extend(iteration.map(|number| g.scalar(number.into())));
        for (name, value) in self.values(g, &order::free_names(body))? {
            scope.define(name, value);
        }
        scope.run_body(g, body, inputs)
    }

    /// Imports a subgraph whose free names this scope has.
    pub fn run_body(
        mut self,
        g: &mut Graph,
        body: &'m proto::Graph,
        inputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let (taken, given) = (body.input.len(), inputs.len());
        ensure!(taken == given, "its subgraph takes {taken} inputs, but is given {given}");
        self.add_initializers(body);
        body.input.iter().zip(inputs).for_each(|(input, value)| self.define(&input.name, value));
        let origin = g.origin().clone();
        let outputs = self.run(g, &body.node, &body.output_names());
        g.set_origin(origin);
        outputs
    }

    fn node(&self, g: &mut Graph, proto: &'m proto::Node) -> Result<Vec<Value>> {
        if self.imported.replace(self.imported.get() + 1) >= MAX_NODES {
            let problem = format!("the model unfolds into more than {MAX_NODES} nodes");
            return Err(Error::Invalid(problem).into());
        }
        let name = format!("{}{}", self.prefix, proto.label());
        g.set_origin(name.as_str());
        let attributes = self.attributes(proto);
        let mut node = Node { proto, name, opset: 0, inputs: Vec::new(), attributes, scope: self };
        let mut import = || {
            for name in &proto.input {
                node.inputs.push(self.get(g, name)?);
            }
            let values =
                match (ops::find(proto, self.opsets, self.model), self.model.function(proto)) {
                    (Ok((operator, opset)), _) => {
                        // The survey could not see the attributes that a function's call gives.
                        if !self.arguments.is_empty() {
                            let attributes = node.attributes.iter().copied();
                            operator
                                .check(opset, &proto.input, attributes)
                                .map_err(Problem::Unsupported)?;
                        }
                        node.opset = opset;
                        operator.import(g, &node)?
                    }
                    (Err(_), Some(function)) => self.call(g, function, &node)?,
                    (Err(reason), None) => return Err(Problem::Unsupported(reason)),
                };
            let missing = (values.len()..proto.output.len()).find(|&output| node.wants(output));
            ensure!(
                missing.is_none(),
                "it has {} outputs, not {}",
                values.len(),
                proto.output.len()
            );
            Ok(values)
        };
        import().map_err(|problem| blame(g, &node, problem))
    }

    /// A node's attributes, with references to those of a function's call followed.
    fn attributes(&self, node: &'m proto::Node) -> Attributes<'m> {
        let resolved = |attribute: &'m proto::Attribute| match attribute.ref_attr_name.as_str() {
            "" => Some(attribute),
            wanted => self.arguments.iter().find(|(name, _)| *name == wanted).map(|found| found.1),
        };
        node.attribute.iter().filter_map(|a| Some((a.name.as_str(), resolved(a)?))).collect()
    }

    fn call(
        &self,
        g: &mut Graph,
        function: &'m proto::Function,
        node: &Node<'_, 'm>,
    ) -> Result<Vec<Value>> {
        let taken = function.input.len();
        ensure!(node.inputs.len() <= taken, "the function takes only {taken} inputs");
        let twice = proto::repeated(node.attributes.iter().map(|(name, _)| *name));
        twice.map_or(Ok(()), |name| {
            Err(Problem::Invalid(format!("it has the attribute `{name}` twice")))
        })?;
        let defaults = function.attribute_proto.iter().map(|a| (a.name.as_str(), a));
        let mut scope = self.nested()?;
        scope.arguments = Rc::new(node.attributes.iter().copied().chain(defaults).collect());
        scope.prefix = format!("{}/", node.name);
        scope.opsets = &function.opset_import;
        for (position, name) in function.input.iter().enumerate() {
            scope.define(name, node.value(position).clone());
        }
        // An output that the caller leaves out is not computed.
        let wanted = |(position, name): (usize, &'m String)| {
            if node.wants(position) { name.as_str() } else { "" }
        };
        let outputs: Vec<&str> = function.output.iter().enumerate().map(wanted).collect();
        scope.run(g, &function.node, &outputs)
    }
}

/// Puts a problem down to `node`.
fn blame(g: &Graph, node: &Node, problem: Problem) -> Problem {
    let (operator, name) = (node.proto.operator(), node.name.clone());
    let show = |value: &Value| match value {
        Value::Tensor(id) => g.names().show(&g.ty(*id)).to_string(),
        Value::Sequence(items) => format!("a sequence of {}", items.len()),
        Value::Absent => "none".to_owned(),
    };
    Problem::Whole(match problem {
        Problem::Invalid(problem) => {
            let operands = node.inputs.iter().map(show).collect::<Vec<_>>().join(", ");
            Error::Node { node: name, operator, operands, problem }
        }
        Problem::Unsupported(reason) | Problem::Varies(reason) => {
            Error::Unsupported(vec![Unsupported { operator, count: 1, reason, node: name }])
        }
        other => return other,
    })
}

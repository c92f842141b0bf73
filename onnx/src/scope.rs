//! Imports the nodes of one graph, subgraph or function in order, and keeps their values by name.

use std::cell::Cell;
use std::rc::Rc;

use anyshape_core::{Cond, Scalar};
use anyshape_graph::{Graph, NodeId};
use rustc_hash::FxHashMap;

use crate::body::BodyBuilder;
use crate::branch::{self, Outcome};
use crate::error::{Error, Problem, Result, ensure};
use crate::onnx_file::OnnxFile;
use crate::strings::Strings;
use crate::value::Value;
use crate::{order, proto, tensor};

/// Imports one arm of a branch in its nested scope. The flag is true for the `then` arm.
type Arm<'a, S> = dyn Fn(&mut Graph, S, bool) -> Result<Vec<Value>> + 'a;

/// How deep functions and subgraphs may nest. It also stops a function that calls itself.
const MAX_DEPTH: usize = 48;

/// The most nodes after functions are inlined. Functions that each call the next twice make a small
/// file grow exponentially.
const MAX_NODES: usize = 1 << 20;

/// How many nodes in a row may each duplicate the nodes that follow them.
const MAX_FORKS: usize = 6;

/// About the most nodes that forks at operators other than If may add. A Squeeze forks for each
/// symbolic axis, so the copies multiply.
const MAX_FORKED_NODES: usize = 2048;

/// A node's attributes by name, with references to a function's attributes resolved.
pub type Attributes<'m> = Vec<(&'m str, &'m proto::Attribute)>;

/// Adds one node to the graph under the given name, and returns its outputs. It is a callback, so
/// that operators can import their subgraphs in a scope while scopes know no operator.
pub type ImportNode =
    for<'m> fn(&mut Graph, &Scope<'m>, &'m proto::Node, String) -> Result<Vec<Value>>;

#[derive(Clone)]
enum Slot<'m> {
    Ready(Value),
    /// Initializers are read when first used.
    Stored(&'m proto::Tensor),
    Sparse(&'m proto::SparseTensor),
}

#[derive(Clone)]
pub struct Scope<'m> {
    pub model: &'m OnnxFile,
    /// How many symbols the model's inputs bind. Later ones depend on data.
    pub input_symbols: usize,
    /// Whether the model's outputs are fed back to its inputs as state.
    pub binds_state: bool,
    values: FxHashMap<&'m str, Slot<'m>>,
    pub opsets: &'m [proto::Opset],
    /// Within a function, the attributes of the call.
    arguments: Rc<Attributes<'m>>,
    /// Within a function, the names of the calling nodes.
    prefix: String,
    /// The number of the current iteration, for each loop around it.
    pub iterations: Vec<NodeId>,
    depth: usize,
    forks: usize,
    /// The outcomes of the forks that the current node has asked for, by their numbers.
    decided: Vec<(usize, bool)>,
    /// Whether the nodes that it runs give the model's outputs, and all of those are tensors.
    pub gives_outputs: bool,
    /// How many nodes all scopes together have imported.
    imported: Rc<Cell<usize>>,
    import_node: ImportNode,
}

impl<'m> Scope<'m> {
    /// The scope of the main graph, whose inputs `g` has.
    pub fn new(model: &'m OnnxFile, g: &Graph, import_node: ImportNode) -> Self {
        let mut scope = Self {
            model,
            binds_state: false,
            input_symbols: g.facts().symbols().len(),
            values: FxHashMap::default(),
            opsets: &model.opsets,
            arguments: Rc::default(),
            prefix: String::new(),
            iterations: Vec::new(),
            depth: 0,
            forks: 0,
            decided: Vec::new(),
            gives_outputs: true,
            imported: Rc::default(),
            import_node,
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
            decided: Vec::new(),
            gives_outputs: false,
            imported: self.imported.clone(),
            ..*self
        })
    }

    /// A scope one level in, for a body that reads these values from around it.
    pub fn within(&self, inner: &mut BodyBuilder, free: &[(&'m str, Value)]) -> Result<Self> {
        let mut scope = self.nested()?;
        scope.iterations = inner.capture_all(&self.iterations)?;
        for (name, value) in free {
            scope.define(name, inner.capture_value(value)?);
        }
        Ok(scope)
    }

    /// This scope within iteration `number` of a loop.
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
            Some(Slot::Stored(stored)) if stored.data_type == tensor::STRING => {
                let all = tensor::strings(stored)?;
                return Ok(Strings::constant(g, all.shape(), all.as_slice())?.into());
            }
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
                Err(Problem::Fork(number, cond)) => {
                    match self.fork(g, (number, &cond), nodes, outputs)? {
                        Some(values) => return Ok(values),
                        None => continue,
                    }
                }
                values => node.output.iter().zip(values?).for_each(|(n, v)| self.define(n, v)),
            }
            self.decided.clear();
            nodes = rest;
        }
        outputs.iter().map(|name| self.get(g, name)).collect()
    }

    /// Imports both arms of a branch on `cond`, each in a nested scope with the names that it `reads`.
    pub fn either(
        &self,
        g: &mut Graph,
        cond: &Cond,
        are_outputs: bool,
        reads: &dyn Fn(bool) -> Vec<&'m str>,
        arm: &Arm<Self>,
    ) -> Result<Outcome> {
        branch::either(
            g,
            cond,
            are_outputs,
            &|g, taken| self.values(g, &reads(taken)),
            &|inner, free, taken| {
                let scope = self.within(inner, free)?;
                arm(inner.graph(), scope, taken)
            },
        )
    }

    /// The outcome of the current node's fork `number`, if the node is being imported again after it.
    pub fn outcome(&self, number: usize) -> Option<bool> {
        self.decided.iter().find(|(own, _)| *own == number).map(|(_, taken)| *taken)
    }

    /// Whether `cond` holds, on which the ranks of the current node's results depend. If that is not
    /// known, the error makes this scope import the node again for each outcome. `number` tells the
    /// questions of one node apart.
    pub fn decide(&self, g: &Graph, number: usize, cond: &Cond) -> Result<bool> {
        let cond = g.facts().simplify_cond(cond);
        self.outcome(number).or(cond.as_const()).ok_or(Problem::Fork(number, cond))
    }

    /// Imports `nodes` once where `cond` holds and once where it does not, since it decides a rank at
    /// the first of them. Where that cannot be done, it guards the condition and fixes it in this
    /// scope, and the caller goes on.
    fn fork(
        &mut self,
        g: &mut Graph,
        (number, cond): (usize, &Cond),
        nodes: &[&'m proto::Node],
        outputs: &[&'m str],
    ) -> Result<Option<Vec<Value>>> {
        // Later Ifs on an If's condition are decided with it.
        let flag = nodes[0].input.first().filter(|_| nodes[0].op_type == "If");
        let value = flag.map(|flag| self.get(g, flag)).transpose()?.map(|it| it.tensors()[0]);
        let (ty, earlier) = (value.map(|value| g.ty(value)), self.decided.clone());
        let decide = |g: &mut Graph, scope: &mut Self, taken: bool| {
            scope.decided = [&earlier[..], &[(number, taken)]].concat();
            if let Some((flag, ty)) = flag.zip(ty.as_ref()) {
                let known = g.fill(Scalar::int(ty.dtype, taken.into()), &ty.shape)?;
                scope.define(flag, Value::Tensor(known));
            }
            Result::<_>::Ok(())
        };
        let import = |g: &mut Graph, mut scope: Self, taken| {
            (scope.forks, scope.gives_outputs) = (scope.forks + 1, self.gives_outputs);
            decide(g, &mut scope, taken)?;
            scope.run_in_order(g, nodes, outputs)
        };
        let reads = |_| order::unknown_names(nodes.iter().copied(), outputs, []);
        let is_small = flag.is_some() || nodes.len() << self.forks <= MAX_FORKED_NODES;
        let outcome = if self.forks < MAX_FORKS && is_small {
            self.either(g, cond, self.gives_outputs, &reads, &import)?
        } else {
            Outcome::Apart
        };
        let taken = match outcome {
            Outcome::Joined(values) => return Ok(Some(values)),
            Outcome::Only(taken) => taken,
            Outcome::Apart if let Some(value) = value.filter(|&it| g.as_dims(it).is_none()) => {
                return Err(Problem::NeedsValue { value, node: g.origin().to_string() });
            }
            // The result of a body has one rank, so only the sizes that satisfy `cond` are served.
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
        (self.import_node)(g, self, proto, format!("{}{}", self.prefix, proto.label()))
    }

    /// A node's attributes, with references to those of a function's call followed.
    pub fn attributes(&self, node: &'m proto::Node) -> Attributes<'m> {
        let resolved = |attribute: &'m proto::Attribute| match attribute.ref_attr_name.as_str() {
            "" => Some(attribute),
            wanted => self.arguments.iter().find(|(name, _)| *name == wanted).map(|found| found.1),
        };
        node.attribute.iter().filter_map(|a| Some((a.name.as_str(), resolved(a)?))).collect()
    }

    /// The scope for the body of `function`, when the node `caller` calls it with these attributes.
    pub fn for_call(
        &self,
        function: &'m proto::Function,
        caller: &str,
        attributes: &Attributes<'m>,
    ) -> Result<Self> {
        let defaults = function.attribute_proto.iter().map(|a| (a.name.as_str(), a));
        let mut scope = self.nested()?;
        scope.arguments = Rc::new(attributes.iter().copied().chain(defaults).collect());
        scope.prefix = format!("{caller}/");
        scope.opsets = &function.opset_import;
        Ok(scope)
    }

    /// Whether this is the body of a function that has attributes.
    pub fn has_arguments(&self) -> bool {
        !self.arguments.is_empty()
    }
}

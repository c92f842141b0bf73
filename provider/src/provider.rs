//! Decides which nodes of a session's graphs anyshape takes.
//!
//! A partition is compiled before it is claimed, since ONNX Runtime cannot take one back. If the
//! compile fails, the nodes at fault go to ONNX Runtime and the graph is cut again.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyshape::{Error, ErrorKind, Model, ModelFile, Port, Result};
use anyshape_runtime::unstable::thread_count;

use crate::hints::Hinted;
use crate::kernel::Kernel;
use crate::offered::Offered;
use crate::ort::abi::Claims;
use crate::ort::{self, Logger, NewNode, SessionOptions};
use crate::partition::{self, Stage};
use crate::report::{self, Report};
use crate::settings::Settings;
use crate::weights::Original;
use crate::{NAME, precompiled};

/// Why each of the nodes that stay with ONNX Runtime does, by its position.
type Reasons = BTreeMap<usize, String>;

/// A claimed partition.
struct Partition {
    /// An error here is the user's to correct, and ends the session. ONNX Runtime would only log it
    /// if it came before the claim.
    model: Result<Arc<Model>>,
    /// The graph's names for the model's inputs and outputs.
    inputs: Vec<String>,
    outputs: Vec<String>,
    nodes: Vec<String>,
    hinted: Option<Hinted>,
}

/// The provider of one session.
pub struct Provider {
    settings: Settings,
    logger: Logger,
    model_path: Option<PathBuf>,
    /// The model's own files, which are mapped when they are first needed.
    original: OnceLock<Option<Arc<Original>>>,
    report: Report,
    /// The partitions of the graph that was offered last, until ONNX Runtime asks for their kernels.
    claimed: Vec<Partition>,
    /// How many kernels it has asked for.
    kernels: usize,
    /// Whether ONNX Runtime runs some of the nodes of that graph.
    is_mixed: bool,
}

impl Provider {
    pub fn new(options: &SessionOptions, logger: Logger) -> Result<Self> {
        let settings = Settings::new(options)?;
        settings.host.iter().for_each(|host| host.start_session());
        if options.threads.is_none() {
            logger
                .warn("cannot read the session's thread count; set the provider option `threads`");
        }
        let (model_path, original, report, claimed, kernels, is_mixed) = Default::default();
        Ok(Self { settings, logger, model_path, original, report, claimed, kernels, is_mixed })
    }

    /// Compiles and claims what it can of `graph`. Subgraphs are offered before their parents.
    pub fn claim(&mut self, graph: ort::Graph<'_>, claims: &Claims) -> Result<()> {
        (self.claimed, self.model_path) = (Vec::new(), graph.model_path()?);
        let (offered, parent) = (Offered::read(graph)?, graph.parent()?);
        let title = match parent.map(ort::Node::outline).transpose()? {
            Some(parent) => format!("`{}` of `{}`", graph.name()?, parent.label()),
            None => String::new(),
        };
        let mut reasons = self.known_reasons(&offered)?;
        let mut is_offered_again = false;
        for (n, node) in offered.handles.iter().enumerate() {
            let owner = node.provider()?;
            is_offered_again |= owner.as_bytes() == NAME.to_bytes();
            reasons.extend((!owner.is_empty()).then(|| (n, format!("{owner} has it"))));
        }
        // A subgraph that we support whole is compiled with its If or Loop.
        if let Some(parent) = parent
            && reasons.is_empty()
            && !self.loses_captures(parent)?
        {
            self.report.of_graph(&title).clear();
            return Ok(());
        }
        let original = self.original();
        let is_call = |node| original.as_ref().is_some_and(|it| it.model.function(node).is_some());
        // ONNX Runtime only wants to know which functions to keep, and offers the inlined graph next.
        if self.settings.inlines_first && reasons.keys().any(|&n| is_call(&offered.nodes[n])) {
            return Ok(());
        }
        let stages = self.partition(&offered, original.as_deref(), &mut reasons, claims)?;
        self.is_mixed = parent.is_some() || stages.iter().any(|stage| !stage.is_ours);
        let paragraph = self.report.of_graph(&title);
        if !is_offered_again {
            paragraph.clear();
        }
        for stage in stages.iter().filter(|stage| stage.is_ours || !is_offered_again) {
            let nodes = stage.members.iter().map(|n| (&offered.nodes[*n], reasons.get(n)));
            *paragraph +=
                &report::stage(if stage.is_ours { "anyshape" } else { "ONNX Runtime" }, nodes);
        }
        if parent.is_none() && !is_offered_again {
            self.warn_of_unknown_sizes(&offered);
        }
        if parent.is_none() {
            // The kernels hold what they need of the files.
            self.original.take();
            self.publish_report();
        }
        Ok(())
    }

    fn original(&self) -> Option<Arc<Original>> {
        self.original
            .get_or_init(|| Original::open(self.model_path.as_deref()?).map(Arc::new))
            .clone()
    }

    /// Whether `parent` cannot be in a partition, since this release would not pass it a model's input
    /// that only subgraphs read. Its own graph is not on offer yet, so the model's file must tell.
    fn loses_captures(&self, parent: ort::Node<'_>) -> Result<bool> {
        let Some(original) = (!ort::fuses_captures()).then(|| self.original()).flatten() else {
            return Ok(false);
        };
        let (graph, outputs) = (original.model.graph(), parent.outline()?.output);
        let is_unread = |name: &String| graph.node.iter().all(|node| !node.input.contains(name));
        let mut hidden = original.model.inputs().into_iter().map(|it| it.name).filter(is_unread);
        let parent = graph.node.iter().find(|node| node.output == outputs);
        Ok(parent
            .map(anyshape_onnx::reads)
            .is_some_and(|reads| hidden.any(|it| reads.contains(&&*it))))
    }

    /// The nodes that are known to stay with ONNX Runtime before anything is compiled.
    fn known_reasons(&self, offered: &Offered<'_>) -> Result<Reasons> {
        // A node may have several reasons, and the first is kept.
        let mut reasons =
            Reasons::from_iter(offered.unsupported(&self.settings.options)?.into_iter().rev());
        reasons.extend(offered.unreadable.clone());
        let refused = self.settings.host.iter().flat_map(|host| host.refused());
        reasons.extend(refused.filter_map(|(name, why)| Some((*offered.owners.get(&name)?, why))));
        let mut pending = Vec::from_iter(&offered.nodes);
        while let Some(node) = pending.pop() {
            pending.extend(node.subgraphs().flat_map(|body| &body.node));
            if let Some(name) =
                self.settings.excluded.iter().find(|&it| [&node.op_type, &node.name].contains(&it))
            {
                reasons.insert(offered.owners[&node.name], format!("`exclude` lists `{name}`"));
            }
        }
        Ok(reasons)
    }

    /// Claims the precompiled nodes, and then the partitions that compile. Returns the stages of both
    /// engines, and adds to `reasons`.
    fn partition(
        &mut self,
        offered: &Offered<'_>,
        original: Option<&Original>,
        reasons: &mut Reasons,
        claims: &Claims,
    ) -> Result<Vec<Stage>> {
        let (producers, mut compiled) = (partition::producers(&offered.nodes), HashMap::new());
        let stages = loop {
            let stages = partition::stages(&producers, |n| !reasons.contains_key(&n));
            let ours = || stages.iter().filter(|stage| stage.is_ours).map(|stage| &stage.members);
            let mut refused = Vec::from_iter(ours().flat_map(|it| self.refusals(offered, it)));
            for (number, members) in ours().enumerate() {
                if refused.is_empty() && !compiled.contains_key(members) {
                    match self.compile(offered, (self.kernels + number, members), original) {
                        Ok(partition) => _ = compiled.insert(members.clone(), partition),
                        Err(at_fault) => refused = at_fault,
                    }
                }
            }
            if refused.is_empty() {
                break stages;
            }
            reasons.extend(refused);
        };
        let mut all = Vec::new();
        for Stage { is_ours, members } in stages {
            if let Some(partition) = compiled.remove(&members).filter(|_| is_ours) {
                claims.fuse(members.iter().map(|&n| offered.handles[n]))?;
                self.claimed.push(partition);
            }
            let is_ready = |&n: &usize| precompiled::is_ours(&offered.nodes[n]);
            for run in members.chunk_by(|a, b| !is_ready(a) && !is_ready(b)) {
                if is_ready(&run[0]) {
                    claims.fuse([offered.handles[run[0]]].into_iter())?;
                    self.claimed.push(self.precompiled(&offered.nodes[run[0]]));
                    reasons.remove(&run[0]);
                }
                all.push(Stage { is_ours: is_ours || is_ready(&run[0]), members: run.to_vec() });
            }
        }
        Ok(all)
    }

    /// The nodes that keep `members` from being a partition, for its boundary or its size.
    fn refusals(&self, offered: &Offered<'_>, members: &[usize]) -> Vec<(usize, String)> {
        let (boundary, least) = (offered.boundary(members), self.settings.min_nodes);
        let mut refused = Vec::new();
        let is_operand = |name: &str| {
            members.iter().any(|&n| offered.nodes[n].input.iter().any(|it| it == name))
        };
        let lost = |name: &str| {
            let why = "which ONNX Runtime passes to a partition only from 1.27 on";
            (!ort::fuses_captures() && !is_operand(name))
                .then(|| format!("only subgraphs read `{name}`, {why}"))
        };
        let entering = boundary
            .inputs
            .iter()
            .map(|name| (name, offered.cannot_enter(name).or_else(|| lost(name))));
        let leaving = boundary.outputs.iter().map(|name| (name, offered.cannot_leave(name)));
        for (name, why) in entering.chain(leaving) {
            let Some(why) = why else { continue };
            let touches = |&&n: &&usize| {
                let node = &offered.nodes[n];
                node.output.iter().any(|it| it == name) || anyshape_onnx::reads(node).contains(name)
            };
            refused.extend(members.iter().filter(touches).map(|&n| (n, why.clone())));
        }
        // The nodes in subgraphs count too.
        let size = offered.owners.values().filter(|n| members.binary_search(n).is_ok()).count();
        let why = match size {
            _ if !refused.is_empty() => return refused,
            _ if boundary.outputs.is_empty() => "nothing uses its results".to_owned(),
            size if size < least => format!("a partition of {size} is under `min_nodes`, {least}"),
            _ => return refused,
        };
        members.iter().map(|&n| (n, why.clone())).collect()
    }

    /// Compiles the partition with this number and these members, or gives the nodes at fault.
    fn compile(
        &self,
        offered: &Offered<'_>,
        (number, members): (usize, &[usize]),
        original: Option<&Original>,
    ) -> Result<Partition, Vec<(usize, String)>> {
        let boundary = offered.boundary(members);
        let options = self.settings.for_partition(number, &offered.size_names(&boundary.inputs));
        let mut file = None;
        let model = ort::contained(|| {
            let files = offered.extract(members, &boundary, original)?;
            let model =
                file.insert(ModelFile::of_files(files.clone(), &options)?).load(&options)?;
            files.contents().for_each(|contents| contents.release_pages());
            if self.settings.context.is_some() {
                let waits = |why| format!("it cannot be compiled before its first call: {why}");
                model
                    .first_artifact()
                    .map_err(|why| Error::new(ErrorKind::Unsupported, waits(why)))?;
            }
            Ok(Arc::new(model))
        });
        if let Err(error) = &model
            && !matches!(
                error.kind(),
                ErrorKind::Options | ErrorKind::Device | ErrorKind::Cancelled
            )
        {
            let named = ort::contained(|| Ok(file.map(|file| file.failing_nodes(&options))));
            let named = named.ok().flatten().unwrap_or_default();
            let at_fault =
                Vec::from_iter(named.iter().filter_map(|it| offered.owners.get(it).copied()));
            let at_fault = if at_fault.is_empty() { members } else { &at_fault };
            let (count, all) = (at_fault.len(), members.len());
            self.logger.warn(&format!("{count} of {all} nodes are left to ONNX Runtime: {error}"));
            return Err(at_fault
                .iter()
                .map(|&n| (n, format!("the compile failed: {error}")))
                .collect());
        }
        let names = |ports: fn(&Model) -> &[Port], given: &[&str]| match &model {
            Ok(model) => ports(model).iter().map(|port| port.name().to_owned()).collect(),
            Err(_) => given.iter().map(|&name| name.to_owned()).collect(),
        };
        let inputs = names(|model| model.inputs(), &boundary.inputs);
        let outputs = names(|model| model.outputs(), &boundary.outputs);
        let nodes = members.iter().map(|&n| offered.nodes[n].name.clone()).collect();
        let hinted =
            file.zip(model.clone().ok()).filter(|_| offered.has_hinted_sizes(&boundary.inputs));
        let hinted = hinted.map(|(file, model)| Hinted::new(file, model, options));
        Ok(Partition { model, inputs, outputs, nodes, hinted })
    }

    fn precompiled(&self, node: &anyshape_onnx::proto::Node) -> Partition {
        let model = if self.settings.trusts_precompiled {
            let options = self.settings.for_partition(self.kernels + self.claimed.len(), &[]);
            precompiled::load(node, self.model_path.as_deref(), &options).map(Arc::new)
        } else {
            let advice = "if you trust it, set the provider option `trust_precompiled` to 1";
            Err(Error::new(ErrorKind::Options, format!("the model holds machine code; {advice}")))
        };
        let (inputs, outputs) = (node.input.clone(), node.output.clone());
        Partition { model, inputs, outputs, nodes: vec![node.name.clone()], hinted: None }
    }

    fn warn_of_unknown_sizes(&self, offered: &Offered<'_>) {
        let values = Vec::from_iter(offered.nodes.iter().flat_map(anyshape_onnx::reads));
        let known = offered.size_names(&values);
        for name in self.settings.size_names().filter(|name| !known.contains(&name.as_str())) {
            self.logger.warn(&format!("the options name the size `{name}`, which the model lacks"));
        }
    }

    fn publish_report(&self) {
        let text = self.report.to_string();
        self.logger.info(&format!("what runs where:\n{text}"));
        let write = |path: &PathBuf| match path.to_str() {
            Some("-") => std::io::stdout().write_all(text.as_bytes()),
            _ => std::fs::write(path, &text),
        };
        if let Some(path) = &self.settings.report
            && let Err(error) = write(path)
        {
            self.logger.warn(&format!("cannot write the report `{}`: {error}", path.display()));
        }
        self.settings.host.iter().for_each(|host| host.set_report(text.clone()));
    }

    /// The kernel of a node that ONNX Runtime has fused, and its EPContext node if one is wanted.
    pub fn kernel(&mut self, fused: ort::Node<'_>) -> Result<(Kernel, Option<NewNode>)> {
        // ONNX Runtime orders a fused node's inputs and outputs as it likes.
        let node = fused.outline()?;
        let position = |names: &[String], name: &String| names.iter().position(|it| it == name);
        let is_this = |it: &Partition| node.output.iter().any(|name| it.outputs.contains(name));
        let found = self.claimed.iter().position(is_this);
        let found =
            found.ok_or_else(|| Error::bug("ONNX Runtime fused nodes that we did not claim"))?;
        let Partition { model, inputs, outputs, nodes, hinted } = self.claimed.swap_remove(found);
        let (model, number) = (model?, self.kernels);
        let inputs = inputs.iter().map(|name| {
            let missing = || Error::bug(format!("the fused node lacks the input `{name}`"));
            position(&node.input, name).ok_or_else(missing)
        });
        let threads = thread_count(Some(self.settings.threads).filter(|&count| count > 0));
        let kernel = Kernel {
            model: model.clone(),
            hinted,
            host: self.settings.host.clone().map(|host| (host, nodes)),
            inputs: inputs.collect::<Result<_>>()?,
            outputs: outputs.iter().map(|name| position(&node.output, name)).collect(),
            displaced_threads: (self.is_mixed && self.settings.pool_spins && threads > 1)
                .then_some(threads),
        };
        let stored = self.settings.context.as_ref().map(|output| {
            let path = self.model_path.as_deref();
            NewNode::new(&precompiled::store(&model, (&node.name, number), output, path)?)
        });
        self.settings.host.iter().for_each(|host| host.add(model.clone()));
        self.kernels += 1;
        Ok((kernel, stored.transpose()?))
    }
}

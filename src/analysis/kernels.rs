//! Lists a program's kernels, each with the source nodes that it computes.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_core::dim::Names;
use anyshape_program::{Launch, Procedure, Step, Storage};

use super::network::Network;
use crate::Result;
use crate::source::Source;

/// A launch, and the procedure that it is a step of.
pub struct Kernel<'p> {
    pub procedure: &'p Procedure,
    pub launch: &'p Launch,
    /// The names of the source nodes that it computes.
    pub nodes: Vec<String>,
}

/// A program's kernels, in order.
pub struct Kernels<'p> {
    pub all: Vec<Kernel<'p>>,
    /// The source nodes that no kernel computes: constants, arithmetic on sizes, control flow and
    /// operators that run on the host.
    pub elsewhere: Vec<String>,
}

impl Kernel<'_> {
    pub fn names(&self) -> Names<'_> {
        Names(&self.procedure.signature.symbols)
    }

    /// The types of its results. It is empty for a kernel that updates an input.
    pub fn result(&self) -> String {
        let types =
            self.launch.outputs.iter().filter_map(|slot| match &self.procedure.slots[slot.get()] {
                Storage::Computed(ty) => Some(self.names().show(ty).to_string()),
                _ => None,
            });
        types.collect::<Vec<_>>().join(", ")
    }

    /// The launch's number, operator and result type.
    pub fn title(&self) -> String {
        let about = &self.launch.about;
        format!("#{} {} {}", about.number, about.operator, self.result()).trim_end().to_owned()
    }
}

impl<'p> Kernels<'p> {
    /// The launches of `procedure` and of its bodies. With the `source`, the nodes that a rewrite
    /// replaced are named too.
    pub fn of(procedure: &'p Procedure, source: Option<&Source>) -> Result<Self> {
        let mut kernels = Self { all: Vec::new(), elsewhere: Vec::new() };
        kernels.add(procedure);
        if let Some(source) = source {
            kernels.complete(&Network::of(source)?);
        }
        Ok(kernels)
    }

    fn add(&mut self, procedure: &'p Procedure) {
        for step in &procedure.steps {
            match step {
                Step::Launch(launch) => {
                    // A node that merges several has all their names.
                    let names = launch.about.nodes.iter().flat_map(|names| names.split(", "));
                    self.all.push(Kernel {
                        procedure,
                        launch,
                        nodes: names.map(str::to_owned).collect(),
                    });
                }
                Step::Call(call) => {
                    self.elsewhere
                        .extend((!call.origin.is_empty()).then(|| call.origin.to_string()));
                    call.bodies.iter().for_each(|body| self.add(body));
                }
                Step::Bind(_) | Step::Define(_) => {}
            }
        }
    }

    /// Attributes each node that no kernel names. A rewrite keeps the name of the last node that it
    /// replaces, so the others belong to the first kernel that reads their results.
    fn complete(&mut self, network: &Network) {
        let mut named = BTreeMap::new();
        for (position, kernel) in self.all.iter().enumerate().rev() {
            named.extend(kernel.nodes.iter().map(|name| (name.clone(), position)));
        }
        let mut data: BTreeSet<&String> = network.inputs.iter().collect();
        for node in &network.nodes {
            let reads_sizes = matches!(&*node.operator, "Shape" | "Size");
            if named.contains_key(&node.name)
                || !reads_sizes && node.reads.iter().any(|it| data.contains(it))
            {
                data.extend(&node.writes);
            }
        }
        let (mut readers, mut found) = (BTreeMap::<&String, usize>::new(), Vec::new());
        let calls = BTreeSet::from_iter(self.elsewhere.clone());
        for node in network.nodes.iter().rev().filter(|node| !calls.contains(&node.name)) {
            // The nodes of a function that a model calls are named after the call.
            let inner = format!("{}/", node.name);
            let within =
                named.range(inner.clone()..).next().filter(|(name, _)| name.starts_with(&inner));
            let own = named.get(&node.name).or(within.map(|(_, kernel)| kernel));
            let results = node.writes.iter().filter(|value| data.contains(value));
            let kernel = own.or(results.filter_map(|value| readers.get(value)).min()).copied();
            for (value, kernel) in node.reads.iter().flat_map(|value| Some(value).zip(kernel)) {
                readers
                    .entry(value)
                    .and_modify(|first| *first = kernel.min(*first))
                    .or_insert(kernel);
            }
            // A node of a graph may have no name but its number.
            let is_named = !node.name.starts_with('%') || !node.writes.contains(&node.name);
            found.extend(
                (is_named && !named.contains_key(&node.name)).then_some((&node.name, kernel)),
            );
        }
        let mut seen = BTreeSet::new();
        for (name, kernel) in found.into_iter().rev().filter(|(name, _)| seen.insert(*name)) {
            kernel
                .map_or(&mut self.elsewhere, |kernel| &mut self.all[kernel].nodes)
                .push(name.clone());
        }
        let order: BTreeMap<&String, usize> =
            network.nodes.iter().map(|it| &it.name).zip(0..).collect();
        for kernel in &mut self.all {
            kernel.nodes.sort_by_key(|name| order.get(name).copied().unwrap_or(usize::MAX));
        }
    }
}

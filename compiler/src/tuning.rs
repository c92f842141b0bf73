//! The tuning file: the fastest cache blocking for each kind of kernel and range of sizes.

use anyshape_core::{Cond, Dim};
use anyshape_graph::Template;
use anyshape_graph::{Graph, Group};
pub use anyshape_schedules::{Blocks, candidates};
use serde::{Deserialize, Serialize};

use crate::Processor;

/// The contents of a tuning file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tuning {
    /// The CPU level that the tuning was measured at. Code for another level ignores it.
    pub cpu: String,
    /// The schedules that beat the default.
    pub choices: Vec<Choice>,
}

/// The cache blocking for one kind of kernel, over a range of problem sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    /// The kind of kernel, as [`kind`] names it.
    pub kernel: String,
    /// The least arithmetic, in operations, of a launch that this choice applies to.
    pub min_flops: i64,
    /// The most arithmetic of a launch that this choice applies to. `None` is unbounded.
    pub max_flops: Option<i64>,
    /// The rows of a block.
    pub rows: u16,
    /// The length of a block along the inner axis.
    pub depth: u16,
    /// The columns of a block.
    pub width: u16,
}

/// Names a group's kind of kernel: its anchor operator, and the row lengths of its input and
/// result. Equal layers of a model share a kind, and it does not depend on the names of sizes.
pub fn kind(graph: &Graph, group: &Group) -> String {
    let node = &graph[group.head()];
    let row = |id| {
        let length = graph.shape(id).last().and_then(Dim::as_const);
        length.map_or("?".into(), |length| length.to_string())
    };
    let before = node.args.first().map(|&arg| row(arg)).unwrap_or_default();
    format!("{} {} {before} -> {}", node.op.name(), graph.dtype(group.head()), row(group.head()))
}

impl Choice {
    /// The choice of `blocks` for this kind of kernel and range of operations.
    pub fn new(kernel: &str, (min_flops, max_flops): (i64, Option<i64>), blocks: Blocks) -> Self {
        let Blocks { rows, depth, width } = blocks;
        Self { kernel: kernel.into(), min_flops, max_flops, rows, depth, width }
    }
}

impl Tuning {
    /// Whether this tuning was measured on `processor`.
    pub fn is_for(&self, processor: Processor) -> bool {
        matches!(processor, Processor::Cpu(cpu) if cpu.name() == self.cpu)
    }

    /// The tuned cache blockings for `group`, each with the condition on sizes under which it
    /// applies.
    pub fn choices_for(&self, graph: &Graph, group: &Group) -> Vec<(Cond, Blocks)> {
        if self.choices.is_empty() || !group.template(graph).is_some_and(Template::has_epilogue) {
            return Vec::new();
        }
        let (kind, flops) = (kind(graph, group), group.about(graph, 0).flops);
        let variant = |&Choice { min_flops, max_flops, rows, depth, width, .. }: &Choice| {
            let within = flops.ge(min_flops) & max_flops.map_or(Cond::TRUE, |most| flops.le(most));
            let when = graph.facts().simplify_cond(&within);
            (when != Cond::FALSE).then_some((when, Blocks { rows, depth, width }))
        };
        self.choices.iter().filter(|choice| choice.kernel == kind).filter_map(variant).collect()
    }
}

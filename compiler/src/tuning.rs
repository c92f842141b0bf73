//! The tuning file: for a kind of kernel and a range of sizes, the blocks that were fastest.

use anyshape_core::{Cond, Dim};
use anyshape_graph::{Graph, Group};
pub use anyshape_schedules::{Blocks, candidates};
use serde::{Deserialize, Serialize};

use crate::Processor;

/// The contents of a tuning file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tuning {
    /// The level that it was measured at. Code for another does not use it.
    pub cpu: String,
    /// The schedules that beat the default.
    pub choices: Vec<Choice>,
}

/// The cache blocking for one kind of kernel, over a range of problem sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    /// As [`kind`] gives it.
    pub kernel: String,
    /// The fewest operations of a launch that it is for.
    pub min_flops: i64,
    /// The most operations of a launch that it is for. `None` is no upper end.
    pub max_flops: Option<i64>,
    /// The rows of a block.
    pub rows: u16,
    /// The length of a block along the inner axis.
    pub depth: u16,
    /// The columns of a block.
    pub width: u16,
}

/// The operator that picks a group's schedule, and how long a row is before and after it. The layers
/// of a model share this, and it does not depend on the names of sizes.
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
    /// Whether it was measured on `processor`.
    pub fn is_for(&self, processor: Processor) -> bool {
        matches!(processor, Processor::Cpu(cpu) if cpu.name() == self.cpu)
    }

    /// The blocks for `group`, each with the sizes that they are for.
    pub fn choices_for(&self, graph: &Graph, group: &Group) -> Vec<(Cond, Blocks)> {
        if self.choices.is_empty() || !graph[group.head()].op.is_anchor() {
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

//! Lets a failing graph be shrunk to the few nodes that cause the failure.

pub use anyshape::analysis::Shrink;
use anyshape_core::Tensor;
use anyshape_graph::{Graph, NodeId, Op};

/// A graph, and one call of it.
#[derive(Clone)]
pub struct Example {
    /// The graph to compile.
    pub graph: Graph,
    /// The call's inputs.
    pub inputs: Vec<Tensor>,
}

impl Shrink for Example {
    type Value = NodeId;

    fn outputs(&self) -> Vec<NodeId> {
        self.graph.outputs().iter().map(|(_, id)| *id).collect()
    }

    fn computed(&self) -> Vec<NodeId> {
        let (graph, uses) = (&self.graph, self.graph.use_counts());
        let has_value =
            |id: &NodeId| !matches!(graph[*id].op, Op::Input(_) | Op::Define(..) | Op::Control(_));
        graph.ids().filter(|id| uses[id.get()] > 0).filter(has_value).collect()
    }

    fn part(&self, outputs: &[NodeId], cut: Option<NodeId>) -> Option<Self> {
        let (mut graph, mut inputs) =
            (self.graph.with_outputs(outputs.to_vec()), self.inputs.clone());
        if let Some(cut) = cut {
            inputs.extend(graph.with_outputs([cut]).interpret(&inputs).ok()?);
            let (ty, name) = (graph.ty(cut), format!("cut{}", graph.len()));
            let mut input = None;
            let replace = |new: &mut Graph, id, _: &[NodeId]| {
                let input = *input.get_or_insert_with(|| new.input(&name, ty.clone()));
                Ok((id == cut).then_some(input))
            };
            graph = graph.rebuild(replace).ok()?;
        }
        let part = Self { graph: graph.tidied().ok()?, inputs }.without_idle_inputs()?;
        part.graph.interpret(&part.inputs).is_ok().then_some(part)
    }
}

impl Example {
    /// By way of the text, which also shows that it can be written. An input that nothing reads
    /// stays only if it gives a size its value.
    fn without_idle_inputs(mut self) -> Option<Self> {
        let (mut text, uses) = (self.graph.text().to_string(), self.graph.use_counts());
        for (position, (port, id)) in self.graph.inputs().iter().enumerate().rev() {
            let declaration = format!("= input {}", port.name);
            let lines = text.lines().filter(|line| !line.ends_with(&declaration));
            let shorter: String = lines.flat_map(|line| [line, "\n"]).collect();
            let mut fewer = self.inputs.clone();
            fewer.remove(position);
            if uses[id.get()] == 0
                && Graph::parse(&shorter).is_ok_and(|it| it.inputs().len() == fewer.len())
            {
                (text, self.inputs) = (shorter, fewer);
            }
        }
        Some(Self { graph: Graph::parse(&text).ok()?, ..self })
    }
}

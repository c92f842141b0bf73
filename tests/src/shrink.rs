//! Shrinks a failing graph to the few nodes that cause the failure.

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

impl Example {
    /// A smaller example that `fails` too. It ends at the first node that is wrong, and has an
    /// input in place of each node that it can do without.
    pub fn shrunk(mut self, mut fails: impl FnMut(&Example) -> bool) -> Self {
        let mut size = usize::MAX;
        while std::mem::replace(&mut size, self.graph.len()) > self.graph.len() {
            self = self.repeatedly(&mut fails, |it, n| {
                let mut outputs = it.outputs();
                (n < outputs.len() && outputs.len() > 1).then(|| outputs.remove(n))?;
                Some(it.part(&outputs, None))
            });
            let ends = self.computed().into_iter().filter_map(|id| self.part(&[id], None));
            self = ends.into_iter().find(&mut fails).unwrap_or(self);
            self = self.repeatedly(&mut fails, |it, n| {
                let cut = it.computed().into_iter().nth_back(n)?;
                Some(it.part(&it.outputs(), Some(cut)))
            });
        }
        self
    }

    /// Applies each change that keeps the example failing. `change` receives the change's number,
    /// and returns `None` after the last.
    fn repeatedly(
        mut self,
        fails: &mut impl FnMut(&Example) -> bool,
        change: impl Fn(&Self, usize) -> Option<Option<Self>>,
    ) -> Self {
        let mut number = 0;
        while let Some(changed) = change(&self, number) {
            let size = |it: &Self| it.computed().len() + it.outputs().len();
            match changed.filter(|it| size(it) < size(&self) && fails(it)) {
                Some(smaller) => self = smaller,
                None => number += 1,
            }
        }
        self
    }

    fn outputs(&self) -> Vec<NodeId> {
        self.graph.outputs().iter().map(|(_, id)| *id).collect()
    }

    fn computed(&self) -> Vec<NodeId> {
        let (graph, uses) = (&self.graph, self.graph.use_counts());
        let has_value =
            |id: &NodeId| !matches!(graph[*id].op, Op::Input(_) | Op::Define(..) | Op::Control(_));
        graph.ids().filter(|id| uses[id.get()] > 0).filter(has_value).collect()
    }

    /// The subgraph that `outputs` need, with the node `cut` replaced by an input that has its
    /// value.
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

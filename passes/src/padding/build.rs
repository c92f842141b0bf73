//! Builds the packed graph from a [`Plan`].

use anyshape_core::scalar::Binary;
use anyshape_core::{DType, Dim, Scalar};
use anyshape_graph::{Carried, Graph, Layout, NodeId, Op, Packing, Result, Term, Tokens, t};

use super::demand::{Form, Plan};
use super::proofs::{Drops, INPUT_LIMIT};
use super::rows::Picks;
use super::{Batch, per_token};

struct Builder<'a> {
    batch: &'a Batch<'a>,
    plan: &'a Plan,
    /// The copy of each node, in its own [`Form`].
    copies: Vec<Option<NodeId>>,
    /// For each attention whose mask a score could beat, `bool[batch]`: whether an item's might.
    doubts: Vec<NodeId>,
}

pub fn build(batch: &Batch<'_>, plan: &Plan) -> Result<Graph> {
    let (graph, mut new) = (batch.graph, batch.graph.empty_like());
    let mut builder = Builder { batch, plan, copies: vec![None; graph.len()], doubts: Vec::new() };
    for id in graph.ids().filter(|&id| matches!(graph[id].op, Op::Input(_) | Op::Define(..))) {
        builder.copies[id.get()] = Some(new.add(graph[id].op.clone(), &[])?);
    }
    let outputs =
        match plan.0.iter().flatten().any(|form| matches!(form.drops, Some(Drops::UpTo(_)))) {
            true => builder.with_retry(&mut new)?,
            false => builder.add_all(&mut new, None)?,
        };
    graph.outputs().iter().zip(outputs).for_each(|((name, _), id)| new.output(name, id));
    new.tidied()
}

/// Whether any element of each item of `flags` is set, as `bool[batch]`.
fn any_in_item(g: &mut Graph, flags: NodeId, batch: &Dim) -> Result<NodeId> {
    let first =
        g.shape(flags).first().and_then(|size| size.exactly_over(batch)).unwrap_or(Dim::ONE);
    let rest = first * g.shape(flags).iter().skip(1).product::<Dim>();
    let rows = g.reshape(flags, &[batch.clone(), rest])?;
    let any = g.reduce(Binary::Or, rows, &[1])?;
    g.flat(any)
}

fn any_of(g: &mut Graph, flags: &[NodeId]) -> Result<NodeId> {
    g.eval(flags[1..].iter().fold(t(flags[0]), |any, &flag| any | flag))
}

impl Builder<'_> {
    /// Runs the model in a loop. If a score may have beaten its mask, a second iteration treats that item as
    /// irregular. The other items get the same bits again.
    fn with_retry(&mut self, g: &mut Graph) -> Result<Vec<NodeId>> {
        let graph = self.batch.graph;
        let mut initial = vec![g.fill(false.into(), &self.batch.sizes[..1])?];
        for &(_, id) in graph.outputs() {
            initial.push(g.fill(Scalar::int(graph.dtype(id), 0), &graph.shape(id))?);
        }
        let mut body = g.body(&true.into());
        let (_, carried) = Carried::new(g, &initial).declare(&mut body.graph);
        for (_, id) in graph.inputs() {
            self.copies[id.get()] = Some(body.capture(g, self.copy(*id))?);
        }
        let inner = &mut body.graph;
        let outputs = self.add_all(inner, Some(carried[0]))?;
        let doubted = any_of(inner, &self.doubts)?;
        let again = inner.reduce(Binary::Or, doubted, &[0])?;
        let again = inner.only(again)?;
        [again, doubted].into_iter().chain(outputs).for_each(|id| inner.output("", id));
        let (limit, start) = (g.scalar(2i64.into()), g.scalar(true.into()));
        Ok(g.repeat(limit, start, &initial, body)?.split_off(1))
    }

    fn copy(&self, id: NodeId) -> NodeId {
        self.copies[id.get()].expect("arguments come first")
    }

    /// Adds every node, and gives the outputs. The items of `doubted` are irregular.
    fn add_all(&mut self, g: &mut Graph, doubted: Option<NodeId>) -> Result<Vec<NodeId>> {
        let (graph, plan) = (self.batch.graph, self.plan);
        let needed = || graph.ids().filter_map(|id| Some((id, plan.0[id.get()].as_ref()?)));
        // What needs no tokens comes first, since the tokens are found from it.
        for (id, form) in needed() {
            let args: Option<Vec<_>> =
                graph[id].args.iter().map(|arg| self.copies[arg.get()]).collect();
            let is_whole = form.packed.is_none() && form.args.iter().all(Option::is_none);
            if let Some(args) = args.filter(|_| {
                is_whole && !self.batch.is_heavy[id.get()] && self.copies[id.get()].is_none()
            }) {
                g.set_origin(graph[id].origin.clone());
                self.copies[id.get()] = Some(g.add(graph[id].op.clone(), &args)?);
            }
        }
        g.set_origin("the packing of tokens");
        let (kept, irregular) = self.kept(g, doubted)?;
        let tokens = Tokens::new(g, kept)?;
        for (id, form) in needed() {
            if self.copies[id.get()].is_none() {
                g.set_origin(graph[id].origin.clone());
                self.copies[id.get()] = Some(self.add(g, tokens, id, form)?);
            }
        }
        for doubt in &mut self.doubts {
            *doubt = g.eval(t(*doubt) & !t(irregular))?;
        }
        graph.outputs().iter().map(|&(_, id)| self.whole(g, tokens, id)).collect()
    }

    /// Which positions are kept, as `bool[batch, seq]`, and which items are irregular.
    fn kept(&self, g: &mut Graph, doubted: Option<NodeId>) -> Result<(NodeId, NodeId)> {
        let (graph, sizes) = (self.batch.graph, &self.batch.sizes);
        let mut all_say = |is_real: bool| {
            let mut terms = Vec::<Term>::new();
            for mask in &self.batch.masks {
                let flat = g.reshape(self.copy(mask.node), sizes)?;
                terms.push(
                    t(flat).equals(Scalar::int(g.dtype(flat), (is_real == mask.marks_real).into())),
                );
            }
            g.eval(terms.into_iter().reduce(|all, term| all & term).expect("there is a mask"))
        };
        let (real, padding) = (all_say(true)?, all_say(false)?);
        let (neither, has_real) = (g.eval(!(t(real) | padding))?, any_in_item(g, real, &sizes[0])?);
        let mut flags = vec![any_in_item(g, neither, &sizes[0])?, g.eval(!t(has_real))?];
        flags.extend(doubted);
        for id in graph.ids().filter(|id| self.plan.0[id.get()].is_some()) {
            if self.batch.is_checked(id) {
                let is_large = g.eval(
                    !t(self.copy(id))
                        .cast(DType::F32)
                        .map(anyshape_core::scalar::Unary::Abs)
                        .le(INPUT_LIMIT),
                )?;
                flags.push(any_in_item(g, is_large, &sizes[0])?);
            }
            let Form { picks: Some((position, picks)), args, .. } = self.plan.of(id) else {
                continue;
            };
            match (picks, &args[*position]) {
                _ if self.plan.of(graph[id].args[*position]).packed.is_none() => {}
                (Picks::Window(start, count), _) => {
                    let picked = g.part(padding, 1, start, &(*count).into())?;
                    flags.push(any_in_item(g, picked, &sizes[0])?);
                }
                (Picks::ByData, layout) => {
                    flags.push(self.picks_padding(
                        g,
                        id,
                        (*position, layout.as_ref().expect("it is packed")),
                        padding,
                    )?);
                }
            }
        }
        let irregular = any_of(g, &flags)?;
        let column = g.unsqueeze(irregular, &[1])?;
        Ok((g.eval(t(real) | column)?, irregular))
    }

    /// For each item, whether `id` picks one of its padded positions. It runs `id` on item numbers.
    fn picks_padding(
        &self,
        g: &mut Graph,
        id: NodeId,
        (position, layout): (usize, &Layout),
        padding: NodeId,
    ) -> Result<NodeId> {
        let (node, sizes) = (&self.batch.graph[id], &self.batch.sizes);
        let (shape, items) =
            (self.batch.graph.shape(node.args[position]), g.positions(padding, 0)?);
        let split = layout.split(&shape, sizes).ok_or_else(|| g.error("has no tokens there"))?;
        let marks = g.eval(t(padding).select(items, &sizes[0]))?;
        let marks = per_token(g, marks, &split.layout, split.shape.len())?;
        let marks = g.broadcast(marks, &split.shape)?;
        let marks = g.reshape(marks, &shape)?;
        let args = Vec::from_iter(
            node.args
                .iter()
                .enumerate()
                .map(|(at, &arg)| if at == position { marks } else { self.copy(arg) }),
        );
        g.set_origin(node.origin.clone());
        let picked = g.add(node.op.clone(), &args)?;
        let picked = g.flat(picked)?;
        let (none, set) =
            (g.fill(false.into(), &[&sizes[0] + 1])?, g.fill(true.into(), &g.shape(picked))?);
        let flags = g.put(none, picked, set)?;
        g.part(flags, 0, &Dim::ZERO, &sizes[0])
    }

    /// The value of `id` at every position. Without a fill, no user reads a padded one.
    fn whole(&self, g: &mut Graph, tokens: Tokens, id: NodeId) -> Result<NodeId> {
        let (Form { packed, fill, .. }, ty) = (self.plan.of(id), self.batch.graph.ty(id));
        let Some(layout) = packed else { return Ok(self.copy(id)) };
        tokens.spread(
            g,
            self.copy(id),
            (&ty.shape, layout),
            fill.unwrap_or(Scalar::int(ty.dtype, 0)),
        )
    }

    /// The value of `id` at the kept tokens.
    fn packed(&self, g: &mut Graph, tokens: Tokens, id: NodeId, layout: &Layout) -> Result<NodeId> {
        let (x, shape) = (self.copy(id), self.batch.graph.shape(id));
        if self.plan.of(id).packed.as_ref() == Some(layout) {
            return Ok(x);
        }
        let (x, packed) = (self.whole(g, tokens, id)?, tokens.packed_shape(g, &shape, layout)?);
        match g[x].op {
            Op::Fill(value, _) => g.fill(value, &packed),
            // Only what differs between tokens is gathered.
            Op::Broadcast(_) => {
                let source = g[x].args[0];
                let mut small =
                    [vec![Dim::ONE; shape.len() - g.rank(source)], g.shape(source)].concat();
                if layout.places().all(|place| small[place.axis] == 1) {
                    return g.broadcast(source, &packed);
                }
                layout.places().for_each(|place| small[place.axis] = shape[place.axis].clone());
                let small = g.broadcast(source, &small)?;
                let rows = tokens.gather(g, small, layout)?;
                g.broadcast(rows, &packed)
            }
            _ => tokens.gather(g, x, layout),
        }
    }

    fn add(&mut self, g: &mut Graph, tokens: Tokens, id: NodeId, form: &Form) -> Result<NodeId> {
        let (graph, node) = (self.batch.graph, &self.batch.graph[id]);
        let mut args = Vec::new();
        for (&arg, layout) in node.args.iter().zip(&form.args) {
            args.push(match (layout, self.plan.of(arg)) {
                (Some(layout), _) if !form.spreads => self.packed(g, tokens, arg, layout)?,
                // The order of a sum follows the positions, so an item's tokens go where they would be alone.
                (_, Form { packed: Some(layout), fill: Some(fill), .. })
                    if node.op == Op::Reduce(Binary::Add, vec![layout.seq.axis])
                        && fill.to_f64() == 0.0
                        && self.batch.is_plain(arg, layout) =>
                {
                    let aligned = tokens.left_aligned(g)?;
                    self.whole(g, aligned, arg)?
                }
                _ => self.whole(g, tokens, arg)?,
            });
        }
        let shape = |g: &Graph, layout| tokens.packed_shape(g, &graph.shape(id), layout);
        let op = match (node.op.clone(), &form.packed) {
            (Op::Attention { score, nan_to_zero, int16, .. }, packed) if form.drops.is_some() => {
                if let Some(Drops::UpTo(limit)) = form.drops {
                    let doubt = self.has_long_query(g, tokens, (id, args[0]), limit)?;
                    self.doubts.push(doubt);
                }
                args.extend(tokens.arguments());
                let packing =
                    Packing { scores: graph.scores_shape(id), has_queries: packed.is_some() };
                Op::Attention { score, nan_to_zero, int16, packing: Some(packing) }
            }
            (Op::Compute(expr, shape), Some(layout)) => {
                return tokens.compute(g, (&expr, &shape), &args, layout, &form.args);
            }
            (Op::Reshape(_), Some(layout)) => Op::Reshape(shape(g, layout)?),
            (Op::Broadcast(_), Some(layout)) => Op::Broadcast(shape(g, layout)?),
            (Op::Slice { starts, steps, .. }, Some(layout)) => {
                Op::Slice { starts, steps, shape: shape(g, layout)? }
            }
            (Op::Pad { before, .. }, Some(layout)) => Op::Pad { before, shape: shape(g, layout)? },
            (op, _) => op,
        };
        g.add(op, &args)
    }

    /// For each item, whether one of its `queries` for `attention` is longer than `limit`.
    fn has_long_query(
        &self,
        g: &mut Graph,
        tokens: Tokens,
        (attention, queries): (NodeId, NodeId),
        limit: f64,
    ) -> Result<NodeId> {
        let (wide, last) = (g.widen(queries)?, g.rank(queries) - 1);
        let squares = g.eval(t(wide) * wide)?;
        let squares = g.reduce(Binary::Add, squares, &[last])?;
        let mut flags = g.eval(!t(squares).le(limit * limit))?;
        if let Some(layout) = &self.plan.of(attention).packed {
            let shape =
                anyshape_graph::replaced(&self.batch.graph.shape(attention), last, Dim::ONE);
            flags = tokens.spread(g, flags, (&shape, layout), false.into())?;
        }
        any_in_item(g, flags, &self.batch.sizes[0])
    }
}

//! Prints graphs in the text form.

use std::fmt::{self, Display, Formatter};

use anyshape_core::dim::Names;
use anyshape_core::{Cond, Dim, Sym, Tensor};
use anyshape_program::{Kind, Native};

use crate::Filtering;
use crate::{Conv, Expr, Graph, NodeId, Op, Physical, Saturation};

/// Dumps leave out the elements of constants larger than this.
const SHOWN: usize = 32;

/// Displays a graph in the text form.
#[derive(Clone, Copy)]
pub struct Print<'g> {
    graph: &'g Graph,
    elide: bool,
    indent: usize,
}

impl Graph {
    /// The whole graph as text that [`Graph::parse`] reads back.
    pub fn text(&self) -> Print<'_> {
        Print { graph: self, elide: false, indent: 0 }
    }

    /// The graph as text, without the elements of large constants.
    pub fn outline(&self) -> Print<'_> {
        Print { elide: true, ..self.text() }
    }
}

fn join<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn name(name: &str) -> String {
    if Names::is_plain(name) { name.to_owned() } else { format!("{name:?}") }
}

fn origin(origin: &str) -> String {
    if origin.is_empty() { String::new() } else { format!(" @{origin:?}") }
}

fn call(Native { name: operator, signature, attributes, .. }: &Native) -> String {
    let attribute = |(own, value): (&String, &Tensor)| {
        let text = value.as_slice().ok().and_then(|bytes| str::from_utf8(bytes).ok());
        if let Some(source) = text.filter(|it| it.contains('\n') && value.shape().len() == 1) {
            return format!("{} = {source:?}", name(own));
        }
        format!("{} = {}{:?} [{}]", name(own), value.dtype(), value.shape(), join(value.scalars()))
    };
    let listed = join(attributes.iter().map(attribute));
    let with = if listed.is_empty() { listed } else { format!(" with ({listed})") };
    format!("operator {operator:?} signature {signature:?}{with}")
}

/// The first version of the text form that can hold `graph`.
fn version(graph: &Graph) -> u32 {
    let of_node = |id| match &graph[id].op {
        Op::Seed | Op::Demote(_) | Op::QuantizedMatMul { .. } | Op::Define(..) => 2,
        Op::Control(control) if (0..control.results.len()).any(|at| control.joins(at)) => 2,
        Op::Control(control) => control.bodies.iter().map(version).fold(1, u32::max),
        _ => 1,
    };
    graph.ids().map(of_node).fold(if graph.dropped_axes.is_empty() { 1 } else { 2 }, u32::max)
}

impl Display for Print<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let graph = self.graph;
        if self.indent == 0 {
            writeln!(f, "anyshape {}", version(graph))?;
        }
        self.inputs(f)?;
        let mut bound = graph.bound_at_start();
        self.guards(f, 0..=bound)?;
        for id in graph.ids().filter(|&id| !matches!(graph[id].op, Op::Input(_))) {
            self.node(f, id)?;
            let binds = graph[id].op.binds();
            self.guards(f, bound + 1..=bound + binds.len())?;
            bound += binds.len();
        }
        self.outputs(f)
    }
}

impl Print<'_> {
    pub(crate) fn indented(self, more: usize) -> Self {
        Print { indent: self.indent + more, ..self }
    }

    fn line(&self, f: &mut Formatter<'_>, text: impl Display) -> fmt::Result {
        writeln!(f, "{:1$}{text}", "", self.indent)
    }

    pub(crate) fn inputs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (port, id) in &self.graph.inputs {
            let ty = self.graph.names().show(&port.ty);
            self.line(f, format_args!("%{}: {ty} = input {}", id.get(), name(&port.name)))?;
        }
        Ok(())
    }

    /// Prints the guards that can be checked once the number of bound symbols is in this range.
    pub(crate) fn guards(
        &self,
        f: &mut Formatter<'_>,
        due: std::ops::RangeInclusive<usize>,
    ) -> fmt::Result {
        for guard in self.graph.guards.iter().filter(|g| due.contains(&self.graph.due(&g.cond))) {
            let cond = self.graph.names().show(&guard.cond);
            self.line(f, format_args!("require {cond}{}", origin(&guard.origin)))?;
        }
        Ok(())
    }

    pub(crate) fn outputs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (position, (port, id)) in self.graph.outputs.iter().enumerate() {
            let count = self.graph.axes_dropped_from(position);
            let dropping =
                count.map(|count| format!(" dropping {}", self.graph.names().show(count)));
            let (port, dropping) = (name(port), dropping.unwrap_or_default());
            self.line(f, format_args!("output {port} = %{}{dropping}", id.get()))?;
        }
        Ok(())
    }

    pub(crate) fn node(&self, f: &mut Formatter<'_>, id: NodeId) -> fmt::Result {
        let (node, names) = (&self.graph[id], self.graph.names());
        if let Op::Define(sym, size) = &node.op {
            let (sym, origin) = (Dim::from(*sym), origin(&node.origin));
            let (sym, size) = (names.show(&sym), names.show(size));
            return self.line(f, format_args!("define {sym} = {size}{origin}"));
        }
        let args = join(node.args.iter().map(|arg| format!("%{}", arg.get())));
        let mut words = vec![node.op.name().to_owned(), args, self.attributes(id)];
        words.retain(|word| !word.is_empty());
        let (words, origin) = (words.join(" "), origin(&node.origin));
        let Op::Control(control) = &node.op else {
            return self
                .line(f, format!("%{}: {} = {words}{origin}", id.get(), names.show(&node.ty)));
        };
        if control.bodies.is_empty() {
            return self.line(f, format_args!("%{} = {words}{origin}", id.get()));
        }
        self.line(f, format_args!("%{} = {words} {{", id.get()))?;
        for (position, graph) in control.bodies.iter().enumerate() {
            if position > 0 {
                self.line(f, "} else {")?;
            }
            Print { graph, indent: self.indent + 2, ..*self }.fmt(f)?;
        }
        let results = join(control.results.iter().map(|ty| names.show(ty)));
        self.line(f, format_args!("}} -> ({results}){origin}"))
    }

    fn attributes(&self, id: NodeId) -> String {
        let (node, names) = (&self.graph[id], self.graph.names());
        let rank = node.ty.shape.len();
        let slides = |Conv { strides, dilations, before, groups, .. }: &Conv| {
            let before = names.show(before);
            format!("strides {strides:?} dilations {dilations:?} before {before} groups {groups}")
        };
        match &node.op {
            Op::Constant(tensor) if self.elide && tensor.len() > SHOWN => "...".into(),
            Op::Constant(tensor) => format!("[{}]", join(tensor.scalars())),
            Op::Input(n) | Op::Weight(n, _) | Op::Result(n) => n.to_string(),
            Op::Fill(value, _) => value.to_string(),
            Op::Dims(values, _) => names.show(values).to_string(),
            Op::Reduce(op, axes) => format!("with {op} axes {axes:?}"),
            Op::Mean(axes) | Op::Transpose(axes) => format!("axes {axes:?}"),
            Op::Slice { starts, steps, .. } => {
                format!("starts {} steps {}", names.show(starts), names.show(steps))
            }
            Op::Pad { before, .. } => format!("before {}", names.show(before)),
            Op::Concat(axis) | Op::Gather(axis) | Op::Physical(Physical::RoundInt16(axis)) => {
                format!("axis {axis}")
            }
            Op::Update { axis, start } => format!("axis {axis} start {}", names.show(start)),
            Op::Compute(expr, _) => format!("as {}", self.expr(expr, rank)),
            Op::Conv(conv) | Op::Physical(Physical::Depthwise(conv)) => slides(conv),
            Op::Physical(Physical::Winograd(op)) => {
                let sizes: [fn(Filtering) -> usize; 3] =
                    [|it| it.kernel, |it| it.taps, |it| it.tile];
                let [kernel, taps, tile] =
                    sizes.map(|size| names.show(&op.shape(size)).to_string());
                format!("{} kernel {kernel} taps {taps} tile {tile}", slides(&op.conv))
            }
            Op::Norm { epsilon, .. } => format!("epsilon {epsilon}"),
            Op::Attention { score, nan_to_zero, int16, packing } => {
                let flag = if *nan_to_zero { "nan_to_zero " } else { "" };
                let packed =
                    packing.as_ref().map(|it| format!("packed from {} ", names.show(&it.scores)));
                let rounds = if *int16 { "int16 " } else { "" };
                format!(
                    "{}{rounds}{flag}score {}",
                    packed.unwrap_or_default(),
                    self.expr(score, rank)
                )
            }
            Op::Scatter(Some(op)) | Op::Scan(op) => format!("with {op}"),
            Op::Physical(Physical::OuterScan(op, axis)) => format!("with {op} axis {axis}"),
            Op::Sort { descending } | Op::Physical(Physical::TopK { descending, .. }) => {
                if *descending {
                    "descending".into()
                } else {
                    String::new()
                }
            }
            Op::Bind(sym) => format!("as {}", names.show(&Dim::from(Sym::clone(sym)))),
            Op::Control(control) => match &control.kind {
                Kind::If(cond) => format!("when {}", names.show::<Cond>(cond)),
                Kind::Loop { carried } => format!("carrying {carried}"),
                Kind::Native(native) => call(native),
            },
            Op::Physical(Physical::BlockMatMul { format, .. }) => {
                format!("bits {} block {}", format.bits, format.block)
            }
            Op::QuantizedMatMul { format, int8_activations } => {
                let flag = if *int8_activations { " int8_activations" } else { "" };
                format!("bits {} block {}{flag}", format.bits, format.block)
            }
            Op::Physical(Physical::PackedMatMul { saturation, .. })
                if *saturation != Saturation::Common =>
            {
                saturation.to_string()
            }
            Op::CallNumber
            | Op::Seed
            | Op::Define(..)
            | Op::Map(_)
            | Op::Demote(_)
            | Op::Reshape(_)
            | Op::Broadcast(_)
            | Op::MatMul
            | Op::Physical(Physical::PackedMatMul { .. })
            | Op::Softmax
            | Op::Kth
            | Op::Scatter(None) => String::new(),
        }
    }

    fn expr(&self, expr: &Expr, depth: usize) -> String {
        use crate::Elementwise::{Bitcast, Cast};
        let names = self.graph.names();
        let parts = |parts: &[Expr]| join(parts.iter().map(|part| self.expr(part, depth)));
        let inner = |extent: &Dim, body: &Expr| {
            format!("i{depth} < {}: {}", names.show(extent), self.expr(body, depth + 1))
        };
        match expr {
            Expr::Const(value) => format!("{}({value})", value.dtype()),
            Expr::Dim(dim) => format!("dim({})", names.show(dim)),
            Expr::Load(arg, index) => format!("${arg}{}", names.show(index)),
            Expr::Map(op @ (Cast(to) | Bitcast(to)), args) => {
                format!("{}({}, {to})", op.name(), parts(args))
            }
            Expr::Map(op, args) => format!("{}({})", op.name(), parts(args)),
            Expr::If(cond, arms) => format!("if({}, {})", names.show(cond), parts(&arms[..])),
            Expr::Reduce(op, extent, body) => format!("reduce({op}, {})", inner(extent, body)),
            Expr::Lookup { value, extent, wrap, body } => {
                let word = if *wrap { "lookup_wrapped" } else { "lookup" };
                format!("{word}({}, {})", self.expr(value, depth), inner(extent, body))
            }
        }
    }
}

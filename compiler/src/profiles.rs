//! Shape profiles: the declared ranges of sizes, and the sizes that get specialised kernels.

use std::collections::BTreeMap;

use anyshape_core::dim::Symbol;
use anyshape_core::{Cond, Dim, Facts, Guard, Port, Sym};
use anyshape_graph::Graph;
use anyshape_loops::{Nest, Op, Stmt};
use anyshape_program::Variant;
use anyshape_program::run::DECLARED;
use anyshape_runtime::{Error, ErrorKind, Result};

use crate::tuning::Tuning;

/// The input shapes of one call. A shape without a name is for the input at its position.
pub type Sample = Vec<(Option<String>, Vec<usize>)>;

/// What the user declares about sizes, by their names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ShapeOptions {
    /// The least and the greatest value of each size.
    pub ranges: BTreeMap<String, [i64; 2]>,
    /// Sets of sizes that get specialised kernels.
    pub signatures: Vec<BTreeMap<String, usize>>,
    /// Calls whose sizes get specialised kernels.
    pub samples: Vec<Sample>,
    /// The schedules that `anyshape tune` chose.
    pub tuning: Tuning,
}

/// [`ShapeOptions`] in the symbols of one graph.
#[derive(Default)]
pub struct ShapeProfile {
    /// A guard for each end of each declared range.
    pub ranges: Vec<Guard>,
    signatures: Vec<Cond>,
    pub(crate) tuning: Tuning,
}

impl ShapeProfile {
    /// A profile that has only a tuning.
    pub fn tuned(tuning: Tuning) -> Self {
        Self { tuning, ..Self::default() }
    }

    /// The signatures at which `graph`, which may be a body, can run, each with what is known there.
    pub fn signatures_within(&self, graph: &Graph) -> Vec<(Cond, Facts)> {
        let facts = graph.facts();
        let possible = self.signatures.iter().filter(|it| facts.simplify_cond(it) != Cond::FALSE);
        possible.map(|signature| (signature.clone(), facts.assuming(signature))).collect()
    }
}

fn refusal(problem: String) -> Error {
    Error::new(ErrorKind::Options, problem)
}

/// The symbol called `name`, or else the only one that starts with it.
pub fn find_symbol(symbols: &[Symbol], name: &str) -> Result<Sym> {
    Symbol::find(symbols, name).ok_or_else(|| {
        let names: Vec<String> = symbols.iter().map(|it| format!("`{}`", it.name)).collect();
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        refusal(format!("`{name}` is not one of the model's sizes; it has {names}"))
    })
}

/// The symbols that the shapes of these inputs bind.
pub fn bound_by<'s, 'p>(
    inputs: impl IntoIterator<Item = &'p Port>,
    symbols: &'s [Symbol],
) -> &'s [Symbol] {
    let declared = inputs.into_iter().flat_map(|port| &port.ty.shape);
    &symbols[..declared.map(Dim::syms_needed).max().unwrap_or(0)]
}

/// The size of an input's axis that is called `name`.
fn size_of_input(graph: &Graph, name: &str) -> Result<Dim> {
    let symbols = bound_by(graph.inputs().iter().map(|(port, _)| port), graph.facts().symbols());
    find_symbol(symbols, name).map(Dim::from)
}

impl ShapeOptions {
    /// These options without specialisation or tuning.
    pub fn only_ranges(self) -> Self {
        Self { ranges: self.ranges, ..Self::default() }
    }

    /// Adds a guard for each declared range to `graph`, so that its dims can be simplified with
    /// them.
    pub fn apply(&self, mut graph: Graph) -> Result<(Graph, ShapeProfile)> {
        let mut ranges = Vec::new();
        for (name, &[least, most]) in &self.ranges {
            let size = size_of_input(&graph, name)?;
            let name = graph.names().show(&size).to_string();
            let (text, conds) = match most {
                i64::MAX => (format!("{name}={least}.."), vec![size.ge(least)]),
                _ if most == least => (format!("{name}={least}"), vec![size.equals(least)]),
                _ => (format!("{name}={least}..{most}"), vec![size.ge(least), size.le(most)]),
            };
            graph.set_origin(format!("{DECLARED} {text}"));
            for cond in conds {
                ranges.push(Guard { cond: cond.clone(), origin: graph.origin().clone() });
                graph.require(cond).map_err(|_| refusal(format!("the model accepts no {text}")))?;
            }
        }
        if !ranges.is_empty() {
            let unfit = |error| refusal(format!("the declared sizes do not fit: {error}"));
            graph = graph.tidied().map_err(unfit)?;
        }
        let signatures = self.signatures(&graph)?;
        Ok((graph, ShapeProfile { ranges, signatures, tuning: self.tuning.clone() }))
    }

    /// Each signature as a condition on the symbols of `graph`.
    fn signatures(&self, graph: &Graph) -> Result<Vec<Cond>> {
        let mut all: Vec<Vec<(Dim, usize)>> = Vec::new();
        for signature in &self.signatures {
            let size = |(name, &value): (&String, _)| Ok((size_of_input(graph, name)?, value));
            all.push(signature.iter().map(size).collect::<Result<_>>()?);
        }
        for sample in &self.samples {
            let mut sizes = Vec::new();
            for (position, (name, shape)) in sample.iter().enumerate() {
                let mut ports = graph.inputs().iter().map(|(port, _)| port);
                let port = match name {
                    Some(name) => ports.find(|port| port.name == *name),
                    None => ports.nth(position),
                };
                let port =
                    port.filter(|port| port.ty.shape.len() == shape.len()).ok_or_else(|| {
                        let name = name.clone().unwrap_or(format!("input_{position}"));
                        refusal(format!("the sample `{name}`, of shape {shape:?}, fits no input"))
                    })?;
                sizes.extend(port.ty.shape.iter().cloned().zip(shape.iter().copied()));
            }
            all.push(sizes);
        }
        let mut conds = Vec::new();
        for sizes in all {
            let mut facts = graph.facts().clone();
            for (size, value) in &sizes {
                if facts.proves(&size.differs(*value)) {
                    let size = graph.names().show(size);
                    let why = format!("the model and its ranges rule out {size} = {value}");
                    return Err(refusal(format!("cannot specialise for a signature: {why}")));
                }
                facts.assume(&size.equals(*value));
            }
            let cond = Cond::all(sizes.iter().map(|(size, value)| size.equals(*value)));
            conds.extend((!conds.contains(&cond)).then_some(cond));
        }
        Ok(conds)
    }
}

/// The variants of `general` that can run where `signature` holds, with constants for the dims that
/// `facts` fix. `facts` assume the signature. The loop nests are otherwise unchanged, so they give
/// the same bits.
pub fn specialised(
    general: &[(Nest, Variant)],
    (signature, facts): &(Cond, Facts),
) -> Vec<(Nest, Variant)> {
    let (mut special, mut gains) = (Vec::new(), false);
    for (nest, variant) in general {
        let applies = facts.simplify_cond(&variant.when).as_const();
        if applies != Some(false) {
            let values: Vec<_> = variant.dims.iter().map(|dim| constant(dim, facts)).collect();
            gains |= values.iter().any(Option::is_some);
            let mut nest = nest.clone();
            fix_dims(&mut nest.body, &values);
            let when = signature.clone() & variant.when.clone();
            let schedule = format!("{}; specialised", variant.schedule);
            special.push((nest, Variant { when, schedule, ..variant.clone() }));
        }
        if applies == Some(true) {
            break;
        }
    }
    if gains { special } else { Vec::new() }
}

/// A dim that counts threads or phases is known only where the program runs.
fn constant(dim: &Dim, facts: &Facts) -> Option<i64> {
    (!dim.has_indices()).then(|| facts.simplify(dim).as_const()).flatten()
}

fn fix_dims(block: &mut [Stmt], values: &[Option<i64>]) {
    for stmt in block {
        match stmt {
            Stmt::Let(_, op) => {
                if let Op::Dim(number) = *op
                    && let Some(value) = values[number as usize]
                {
                    *op = Op::Const(value.into());
                }
            }
            Stmt::For(.., body) => fix_dims(body, values),
            Stmt::If(_, then, otherwise) => {
                fix_dims(then, values);
                fix_dims(otherwise, values);
            }
            _ => {}
        }
    }
}

//! `anyshape check`: describes a model's inputs, outputs and conditions without running it.

use std::collections::{BTreeMap, BTreeSet};

use anyshape_compiler::bind_state;
use anyshape_compiler::{Backend, Padding};
use anyshape_core::dim::{Atom, Names};
use anyshape_core::{Cond, Dim, Facts, Guard};
use anyshape_graph::{Graph, Op};
use anyshape_onnx::{self as onnx, Unsupported};
use anyshape_program::run::DECLARED;
use anyshape_runtime::unstable::Interface;
use anyshape_runtime::unstable::{Artifact, native_calls};
use clap::Args;
use serde_json::{Value, json};

use super::args::ModelArgs;
use super::workspace::{self, WorstCase};
use super::{in_bytes, say, usage};
use crate::analysis::network::Network;
use crate::compile::{self, with_advice};
use crate::model_file::{Kind, ModelFile};
use crate::source::Source;
use crate::{Error, Options, Port, Result, Size};

#[derive(Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// List each value with its type, its symbolic shape and its node, for --expose
    #[arg(long)]
    values: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Default)]
struct Report {
    ports: [Vec<Port>; 2],
    /// The conditions on sizes, each with the node that needs it.
    conditions: Vec<(String, String)>,
    /// The data-dependent sizes, each with the node that gives its value.
    from_data: Vec<(String, String)>,
    unsupported: Vec<Unsupported>,
    /// Why the model is compiled only when it is called.
    note: Option<String>,
    /// What an artifact has code for.
    targets: Vec<String>,
    /// The native operators that an artifact needs, each with a signature.
    natives: BTreeSet<(String, String)>,
    /// Whether padding is computed, if there is a mask.
    padding: Padding,
    /// Each bound input, and how it is kept.
    state: Vec<(String, String)>,
    /// The most bytes of state for each row, if ranges are declared.
    state_bytes: Option<usize>,
    /// What an artifact was compiled by and from.
    provenance: BTreeMap<String, String>,
    /// The most memory that a call takes, if ranges are declared.
    workspace: Option<WorstCase>,
    /// If they are asked for, the name, the type and the node of each value that is a tensor.
    values: Option<Vec<[String; 3]>>,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (options, mut report) = (self.model.options()?, Report::default());
        let refusal = match ModelFile::open(&self.model.model, &options)?.0 {
            Kind::Artifact(_) if self.values => {
                return Err(usage("an artifact does not know its values: give the model"));
            }
            Kind::Artifact(artifact) => report.of_artifact(&artifact, &options).err(),
            Kind::Source(source) => report
                .of_source(&source, &options)
                .and_then(
                    |()| if self.values { report.list_values(&source, &options) } else { Ok(()) },
                )
                .err(),
        };
        if self.json {
            say(format_args!("{:#}", report.json(refusal.as_ref())))?;
        } else {
            report.print()?;
        }
        refusal.map_or(Ok(()), Err)
    }
}

/// Whether `cond` follows from `known`, of which `sizes` knows only which symbols are not negative.
fn always_holds(cond: &Cond, [sizes, known]: [&Facts; 2]) -> bool {
    // Counting each size from its least value shows `2*n*n > n` for `n >= 1`, which ranges alone do not.
    let from_least = |atom: &Atom| {
        let Atom::Sym(sym) = atom else { return None };
        sizes.symbols()[sym.get()].min?;
        Some(Dim::from(*sym) + known.symbols()[sym.get()].min?)
    };
    known.proves(cond) || sizes.proves(&cond.map(&mut |dim| dim.substitute(&from_least)))
}

impl Report {
    fn of_artifact(&mut self, artifact: &Artifact, options: &Options) -> Result<()> {
        let Artifact { interface, image } = artifact;
        self.ports = interface.ports();
        self.targets = image.targets.iter().map(|machine| machine.target.clone()).collect();
        let on_cpu = image.target() == crate::Target::Cpu;
        let procedure =
            &if on_cpu { image.best(&options.linking())? } else { &image.targets[0] }.procedure;
        let natives = native_calls(procedure).into_iter();
        self.natives = natives.map(|(_, it)| (it.name.clone(), it.signature.clone())).collect();
        self.provenance.clone_from(&interface.provenance);
        self.describe_state(interface, &procedure.guards);
        self.list(&procedure.guards, Names(&procedure.signature.symbols));
        if procedure.guards.iter().any(|guard| guard.origin.starts_with(DECLARED)) {
            self.workspace =
                Some(workspace::worst_case(procedure, interface.bindings.as_deref(), options));
        }
        Ok(())
    }

    fn of_source(&mut self, source: &Source, options: &Options) -> Result<()> {
        let interface = source.interface(&options.import);
        self.ports = interface.ports();
        let graph = match source.import(&options.import) {
            Ok((graph, _)) => graph,
            Err(error @ (onnx::Error::NeedsShape { .. } | onnx::Error::NeedsValue { .. })) => {
                self.note = Some(format!("{}; or else the first call tells", with_advice(error)));
                return Ok(());
            }
            Err(error) => {
                if let onnx::Error::Unsupported(all) = &error {
                    self.unsupported.clone_from(all);
                }
                return Err(with_advice(error));
            }
        };
        let (declared, profile) = options.settings.shapes.apply(graph.clone())?;
        self.list(&profile.ranges, declared.names());
        self.infer(&declared);
        let is_for_gpu = options.first_processor()?.gpu().is_some();
        let (_, interface) =
            bind_state(declared, interface, &options.settings.bindings, is_for_gpu)?;
        self.describe_state(&interface, &profile.ranges);
        self.ports = interface.ports();
        let optimized = compile::optimize(graph, options, &|_: &str| {})?;
        self.padding = optimized.padding.clone();
        if !profile.ranges.is_empty() {
            let (processor, first) =
                (options.first_processor()?, options.is_tiered().then_some(Backend::Cranelift));
            let of = |backend| {
                let lowered = optimized.lower(processor, backend);
                lowered.map(|it| {
                    workspace::worst_case(&it.procedure, interface.bindings.as_deref(), options)
                })
            };
            let bytes = |worst: &WorstCase| {
                if let WorstCase::Found { bytes, .. } = worst { *bytes } else { 0 }
            };
            let all = first.into_iter().chain([options.choose_backend()?]).map(of);
            self.workspace = all.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(bytes);
        }
        Ok(())
    }

    fn describe_state(&mut self, interface: &Interface, guards: &[Guard]) {
        let Some(bindings) = &interface.bindings else { return };
        let mut all = Vec::from_iter(&bindings.all);
        all.sort_by_key(|binding| binding.input);
        self.state = all
            .into_iter()
            .map(|it| (bindings.name(it).to_owned(), bindings.explain(it)))
            .collect();
        if guards.iter().any(|guard| guard.origin.starts_with(DECLARED)) {
            self.state_bytes = workspace::of_state(bindings);
        }
    }

    fn list_values(&mut self, source: &Source, options: &Options) -> Result<()> {
        let network = Network::of(source)?;
        let types = network.types((source, options), None)?;
        let all =
            network.nodes.iter().flat_map(|node| node.writes.iter().map(move |name| (name, node)));
        let typed = all.filter_map(|(name, node)| {
            Some([name.clone(), types.get(name)?.text.clone(), node.name.clone()])
        });
        self.values = Some(typed.collect());
        Ok(())
    }

    /// Lists the guards, but for those that hold for all sizes that pass the earlier ones.
    fn list(&mut self, guards: &[Guard], names: Names<'_>) {
        let mut known = Facts::default();
        for symbol in names.0 {
            known.symbol(&symbol.name, symbol.min.filter(|least| *least >= 0).map(|_| 0));
        }
        let sizes = known.clone();
        for guard in guards.iter().filter(|guard| guard.cond.as_const().is_none()) {
            let cond = names.show(&guard.cond).to_string();
            let is_implied =
                !guard.origin.starts_with(DECLARED) && always_holds(&guard.cond, [&sizes, &known]);
            if !is_implied && self.conditions.iter().all(|(listed, _)| *listed != cond) {
                self.conditions.push((cond, guard.origin.to_string()));
            }
            known.assume(&guard.cond);
        }
    }

    fn infer(&mut self, graph: &Graph) {
        self.list(graph.guards(), graph.names());
        for id in graph.ids().filter(|&id| !matches!(graph[id].op, Op::Define(..))) {
            let name = |sym: usize| graph.facts().symbols()[sym].name.to_string();
            self.from_data
                .extend(graph[id].op.binds().map(|sym| (name(sym), graph[id].origin.to_string())));
        }
    }

    fn print(&self) -> Result<()> {
        let ports = |ports: &[Port]| ports.iter().map(Port::to_string).collect();
        let placed = |pairs: &[(String, String)]| {
            let line = |(text, node): &(String, String)| match node {
                _ if node.is_empty() => text.clone(),
                _ if node.starts_with(DECLARED) => format!("{text}  (declared)"),
                _ => format!("{text}  (node `{node}`)"),
            };
            pairs.iter().map(line).collect()
        };
        let workspace = |worst: &WorstCase| match worst {
            WorstCase::Open(name) => format!("unbounded: `{name}` has no declared range"),
            WorstCase::Unreachable => "unknown: no call within the ranges can be planned".into(),
            WorstCase::Found { bytes, at, partial } => {
                let rest = if *partial { ", and more in steps that depend on data" } else { "" };
                match at {
                    Some(at) => {
                        format!("{} for each concurrent call, at {at}{rest}", in_bytes(*bytes))
                    }
                    None => format!("at most {} for each concurrent call{rest}", in_bytes(*bytes)),
                }
            }
        };
        let values = self.values.iter().flatten();
        let mut ways = Vec::new();
        self.state.iter().for_each(|(_, how)| ways.extend((!ways.contains(&how)).then_some(how)));
        let kept = |way: &String| match &Vec::from_iter(
            self.state.iter().filter(|(_, how)| how == way),
        )[..]
        {
            all @ [(first, _), _, .., (last, _)] => {
                vec![format!("{first}, {last} and {} others: {way}", all.len() - 2)]
            }
            all => all.iter().map(|(name, _)| format!("{name}: {way}")).collect(),
        };
        let origin = ["version", "source", "options"].map(|key| {
            self.provenance
                .get(key)
                .filter(|it| !it.is_empty())
                .map(|value| format!("{key}: {value}"))
        });
        let sections: [(&str, Vec<String>); 13] = [
            ("inputs", ports(&self.ports[0])),
            ("outputs", ports(&self.ports[1])),
            (
                "values",
                values.map(|[name, ty, node]| format!("{name}: {ty}  (node `{node}`)")).collect(),
            ),
            ("sizes that come from data", placed(&self.from_data)),
            ("conditions", placed(&self.conditions)),
            ("padding", self.padding.lines()),
            ("state", ways.into_iter().flat_map(kept).collect()),
            (
                "worst-case state",
                self.state_bytes
                    .iter()
                    .map(|&bytes| format!("at most {} for each row", in_bytes(bytes)))
                    .collect(),
            ),
            ("worst-case workspace", self.workspace.iter().map(workspace).collect()),
            (
                "native operators",
                self.natives.iter().map(|(name, it)| format!("{name}: {it}")).collect(),
            ),
            ("code for", self.targets.clone()),
            ("compiled with", origin.into_iter().flatten().collect()),
            ("note", self.note.iter().cloned().collect()),
        ];
        let mut shown = sections.iter().filter(|(_, lines)| !lines.is_empty());
        shown.try_for_each(|(title, lines)| say(format_args!("{title}\n  {}", lines.join("\n  "))))
    }

    fn json(&self, refusal: Option<&Error>) -> Value {
        let size = |size: &Size| {
            if let Size::Fixed(size) = size { json!(size) } else { json!(size.to_string()) }
        };
        let port = |port: &Port| {
            let shape = port.shape().map(|shape| shape.iter().map(size).collect::<Value>());
            json!({ "name": port.name(), "dtype": port.dtype().map(|dtype| dtype.name()), "shape": shape })
        };
        let placed = |key: &str, pairs: &[(String, String)]| -> Value {
            pairs.iter().map(|(text, node)| json!({ key: text, "node": node })).collect()
        };
        let unsupported = self.unsupported.iter().map(|Unsupported { operator, count, reason, node }| {
            json!({ "operator": operator, "count": count, "reason": reason, "node": node })
        });
        let natives =
            self.natives.iter().map(|(name, it)| json!({ "name": name, "signature": it }));
        let workspace = match &self.workspace {
            Some(WorstCase::Found { bytes, at, partial }) => {
                json!({ "bytes": bytes, "at": at, "partial": partial })
            }
            _ => Value::Null,
        };
        let value =
            |[name, ty, node]: &[String; 3]| json!({ "name": name, "type": ty, "node": node });
        let mut all = json!({
            "inputs": self.ports[0].iter().map(port).collect::<Value>(),
            "outputs": self.ports[1].iter().map(port).collect::<Value>(),
            "sizes_from_data": placed("name", &self.from_data),
            "conditions": placed("condition", &self.conditions),
            "unsupported": unsupported.collect::<Value>(),
            "padding": self.padding.lines(),
            "workspace": workspace,
            "state": self.state.iter().map(|(name, how)| json!({ "name": name, "kept": how })).collect::<Value>(),
            "state_bytes": self.state_bytes,
            "provenance": self.provenance,
            "native_operators": natives.collect::<Value>(),
            "targets": self.targets,
            "note": self.note,
            "error": refusal.map(ToString::to_string),
        });
        if let Some(values) = &self.values {
            all["values"] = values.iter().map(value).collect();
        }
        all
    }
}

//! `anyshape check`: describes a model's inputs, outputs and conditions without running it.

use std::collections::BTreeSet;

use anyshape_compiler::bind_state;
use anyshape_core::Guard;
use anyshape_core::dim::Names;
use anyshape_graph::{Graph, Op};
use anyshape_onnx::{self as onnx, Unsupported};
use anyshape_program::run::DECLARED;
use anyshape_runtime::unstable::{Artifact, native_calls};
use clap::Args;
use serde_json::{Value, json};

use super::args::ModelArgs;
use super::workspace::{self, WorstCase};
use super::{in_bytes, say};
use crate::compile::{self, with_advice};
use crate::model_file::{Kind, ModelFile};
use crate::source::Source;
use crate::{Error, Options, Port, Result, Size};

#[derive(Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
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
    /// The most memory that a call takes, if ranges are declared.
    workspace: Option<WorstCase>,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (options, mut report) = (self.model.options()?, Report::default());
        let refusal = match ModelFile::open(&self.model.model, &options)?.0 {
            Kind::Artifact(artifact) => report.of_artifact(&artifact, &options).err(),
            Kind::Source(source) => report.of_source(&source, &options).err(),
        };
        if self.json {
            say(format_args!("{:#}", report.json(refusal.as_ref())))?;
        } else {
            report.print()?;
        }
        refusal.map_or(Ok(()), Err)
    }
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
        self.list(&procedure.guards, Names(&procedure.signature.symbols));
        if procedure.guards.iter().any(|guard| guard.origin.starts_with(DECLARED)) {
            self.workspace = Some(workspace::worst_case(procedure, options));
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
        let (_, interface) = bind_state(declared, interface, &options.settings.bindings)?;
        self.ports = interface.ports();
        if !profile.ranges.is_empty() {
            let optimized = compile::optimize(graph, options, &|_: &str| {})?;
            let procedure =
                optimized.lower(options.first_processor()?, options.choose_backend()?).procedure;
            self.workspace = Some(workspace::worst_case(&procedure, options));
        }
        Ok(())
    }

    fn list(&mut self, guards: &[Guard], names: Names<'_>) {
        for guard in guards.iter().filter(|guard| guard.cond.as_const().is_none()) {
            let cond = names.show(&guard.cond).to_string();
            if self.conditions.iter().all(|(listed, _)| *listed != cond) {
                self.conditions.push((cond, guard.origin.to_string()));
            }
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
        let sections: [(&str, Vec<String>); 8] = [
            ("inputs", ports(&self.ports[0])),
            ("outputs", ports(&self.ports[1])),
            ("sizes that come from data", placed(&self.from_data)),
            ("conditions", placed(&self.conditions)),
            ("worst-case workspace", self.workspace.iter().map(workspace).collect()),
            (
                "native operators",
                self.natives.iter().map(|(name, it)| format!("{name}: {it}")).collect(),
            ),
            ("code for", self.targets.clone()),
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
        json!({
            "inputs": self.ports[0].iter().map(port).collect::<Value>(),
            "outputs": self.ports[1].iter().map(port).collect::<Value>(),
            "sizes_from_data": placed("name", &self.from_data),
            "conditions": placed("condition", &self.conditions),
            "unsupported": unsupported.collect::<Value>(),
            "workspace": workspace,
            "native_operators": natives.collect::<Value>(),
            "targets": self.targets,
            "note": self.note,
            "error": refusal.map(ToString::to_string),
        })
    }
}

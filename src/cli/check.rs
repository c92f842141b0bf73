//! `anyshape check`.

use anyshape_ir::graph::Graph;
use anyshape_onnx::{self as onnx, Unsupported};
use clap::Args;
use serde_json::{Value, json};

use super::args::{ModelArgs, with_advice};
use super::say;
use crate::source::Source;
use crate::{Port, Result, Size};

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
    /// Each with the node that needs it.
    conditions: Vec<(String, String)>,
    /// Each with the node that gives its value.
    from_data: Vec<(String, String)>,
    unsupported: Vec<Unsupported>,
    /// Why the model is compiled only when it is called.
    note: Option<String>,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (source, options) = (Source::open(&self.model.model)?, self.model.options()?.import);
        let mut report = Report { ports: source.declared(&options), ..Report::default() };
        let mut refusal = None;
        match source.import(&options) {
            Ok((graph, _)) => report.infer(&graph),
            Err(error @ (onnx::Error::NeedsShape { .. } | onnx::Error::NeedsValue { .. })) => {
                report.note = Some(format!("{}; or else the first call tells", with_advice(error)));
            }
            Err(error) => {
                if let onnx::Error::Unsupported(all) = &error {
                    report.unsupported.clone_from(all);
                }
                refusal = Some(with_advice(error));
            }
        }
        if self.json {
            say(format_args!("{:#}", report.json(refusal.as_ref())))?;
        } else {
            report.print()?;
        }
        refusal.map_or(Ok(()), Err)
    }
}

impl Report {
    fn infer(&mut self, graph: &Graph) {
        self.ports = Port::inferred(graph);
        for guard in graph.guards() {
            self.conditions
                .push((graph.names().show(&guard.cond).to_string(), guard.origin.to_string()));
        }
        for id in graph.ids() {
            let name = |sym: usize| graph.facts().symbols()[sym].name.to_string();
            self.from_data
                .extend(graph[id].op.binds().map(|sym| (name(sym), graph[id].origin.to_string())));
        }
    }

    fn print(&self) -> Result<()> {
        let ports = |ports: &[Port]| ports.iter().map(Port::to_string).collect();
        let placed = |pairs: &[(String, String)]| {
            let line = |(text, node): &(String, String)| {
                if node.is_empty() { text.clone() } else { format!("{text}  (node `{node}`)") }
            };
            pairs.iter().map(line).collect()
        };
        let sections: [(&str, Vec<String>); 5] = [
            ("inputs", ports(&self.ports[0])),
            ("outputs", ports(&self.ports[1])),
            ("sizes that come from data", placed(&self.from_data)),
            ("conditions", placed(&self.conditions)),
            ("note", self.note.iter().cloned().collect()),
        ];
        let mut shown = sections.iter().filter(|(_, lines)| !lines.is_empty());
        shown.try_for_each(|(title, lines)| say(format_args!("{title}\n  {}", lines.join("\n  "))))
    }

    fn json(&self, refusal: Option<&crate::Error>) -> Value {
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
        json!({
            "inputs": self.ports[0].iter().map(port).collect::<Value>(),
            "outputs": self.ports[1].iter().map(port).collect::<Value>(),
            "sizes_from_data": placed("name", &self.from_data),
            "conditions": placed("condition", &self.conditions),
            "unsupported": unsupported.collect::<Value>(),
            "note": self.note,
            "error": refusal.map(ToString::to_string),
        })
    }
}

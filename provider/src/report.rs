//! The report of which nodes run in anyshape, which in ONNX Runtime, and why.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use anyshape_onnx::proto;

/// A paragraph for each graph that was partitioned.
#[derive(Default)]
pub struct Report {
    /// By the title of a subgraph. The main graph's is empty, and so comes first.
    graphs: BTreeMap<String, String>,
}

impl Report {
    /// The paragraph of a graph, to replace or extend.
    pub fn of_graph(&mut self, title: &str) -> &mut String {
        self.graphs.entry(title.to_owned()).or_default()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, text) in self.graphs.iter().filter(|(_, text)| !text.is_empty()) {
            if title.is_empty() {
                f.write_str(text)?;
            } else {
                writeln!(f, "  within {}:", one_line(title))?;
                text.lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        Ok(())
    }
}

fn one_line(text: &str) -> String {
    text.split(char::is_control).map(str::trim).collect::<Vec<_>>().join(" ")
}

/// Describes the `nodes` that `engine` runs in one stage: how many there are of each operator, and
/// a line for each operator and reason.
pub fn stage<'n>(
    engine: &str,
    nodes: impl Iterator<Item = (&'n proto::Node, Option<&'n String>)>,
) -> String {
    let (mut counts, mut reasons) = (Vec::<(&str, usize)>::new(), BTreeMap::new());
    for (node, reason) in nodes {
        match counts.iter_mut().find(|(operator, _)| *operator == node.op_type) {
            Some((_, count)) => *count += 1,
            None => counts.push((&node.op_type, 1)),
        }
        if let Some(reason) = reason {
            reasons.entry((&node.op_type, reason)).or_insert((&node.name, 0)).1 += 1;
        }
    }
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let counts = Vec::from_iter(counts.iter().map(|(name, count)| format!("{count} {name}")));
    let mut text = one_line(&format!("{engine}: {}", counts.join(", "))) + "\n";
    for ((operator, reason), (first, count)) in reasons {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        let _ = writeln!(text, "  {}", one_line(&format!("{operator} `{first}`{more}: {reason}")));
    }
    text
}

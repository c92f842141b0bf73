//! Renders the operator table as the Markdown of `docs/operators.md`.

use crate::ops::FAMILIES;

/// A Markdown section for each family of operators.
pub fn operator_table() -> String {
    let mut text = String::new();
    for (title, operators) in FAMILIES {
        text += &format!("### {title}\n\n| Operator | From opset | Notes |\n|---|---|---|\n");
        for operator in *operators {
            let dot = if operator.domain.is_empty() { "" } else { "." };
            let name = format!("{}{dot}{}", operator.domain, operator.name);
            text += &format!("| `{name}` | {} | {} |\n", operator.since, operator.note);
        }
        text += "\n";
    }
    text
}

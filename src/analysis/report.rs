//! What a verification finds.

use serde::Serialize;

use super::{
    Accuracy, Agreement, Case, Comparison, Divergence, Reduced, Thresholds, compare_values,
};
use crate::AnyValue;

/// The result of a verification.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Whether there are no `failures`.
    pub passed: bool,
    /// What the model was compared with.
    pub reference: String,
    /// Each call, for each CPU level in turn.
    pub calls: Vec<CallReport>,
    /// For each output of scores, the agreement over all calls.
    pub agreement: Vec<ScoreReport>,
    /// Against `f32`, the layers that cause the error.
    pub accuracy: Option<Accuracy>,
    /// The first node that differs, in the first call that fails.
    pub first_difference: Option<Divergence>,
    /// Each reason why the model is not verified.
    pub failures: Vec<String>,
    /// What was not checked, or could not be found out.
    pub notes: Vec<String>,
    /// The smallest model that shows the failure, if that was asked for.
    #[serde(skip)]
    pub reduced: Option<Reduced>,
}

/// The comparison of one call.
#[derive(Debug, Serialize)]
pub struct CallReport {
    /// The call's [`Case::label`].
    pub label: String,
    /// The CPU level, if there are several.
    pub cpu: Option<&'static str>,
    /// Each output that the reference has too.
    pub outputs: Vec<OutputReport>,
}

/// The comparison of one output in one call.
#[derive(Debug, Serialize)]
pub struct OutputReport {
    /// The output's name.
    pub name: String,
    /// Whether it meets the thresholds.
    pub passed: bool,
    /// How far it is from the reference.
    #[serde(flatten)]
    pub comparison: Comparison,
}

/// The agreement of one output of scores, over all calls.
#[derive(Debug, Serialize)]
pub struct ScoreReport {
    /// The output's name.
    pub name: String,
    /// The CPU level, if there are several.
    pub cpu: Option<&'static str>,
    /// The figures.
    #[serde(flatten)]
    pub agreement: Agreement,
}

/// An output's name, our value and the reference's.
pub(super) type Pair = (String, AnyValue, AnyValue);

impl Report {
    /// Compares one call's outputs, and says whether they meet the thresholds.
    pub(super) fn add_call(
        &mut self,
        (case, cpu): (&Case, Option<&'static str>),
        pairs: &[Pair],
        thresholds: &Thresholds,
        reference: &str,
    ) -> bool {
        let mut outputs = Vec::new();
        let place =
            if case.label.is_empty() { String::new() } else { format!(" in `{}`", case.label) };
        let place = place + &cpu.map(|cpu| format!(" with code for {cpu}")).unwrap_or_default();
        for (name, ours, theirs) in pairs {
            let comparison = compare_values(ours, theirs);
            let mut violations = thresholds.violations(&comparison);
            // With no threshold at all, the errors are only reported.
            violations.retain(|_| *thresholds != Thresholds::default());
            let passed = violations.is_empty();
            if passed && comparison.is_all_nan {
                self.failures.push(format!(
                    "`{name}` is all NaN in {reference} too, which shows nothing; give inputs that \
                     the model is meant for"
                ));
            }
            self.failures.extend(violations.iter().map(|why| format!("`{name}`{place}: {why}")));
            outputs.push(OutputReport { name: name.clone(), passed, comparison });
        }
        let passed = outputs.iter().all(|output| output.passed);
        self.calls.push(CallReport { label: case.label.clone(), cpu, outputs });
        passed
    }
}

//! Shrinks a failing model to the few nodes that cause the failure.

/// A model with the inputs of one call, from which parts can be taken.
pub trait Shrink: Sized {
    /// Identifies a value of the model.
    type Value: Clone;

    /// The model's outputs.
    fn outputs(&self) -> Vec<Self::Value>;

    /// The computed values that the outputs need, each after those that it is computed from.
    fn computed(&self) -> Vec<Self::Value>;

    /// The model that computes only `outputs`, with `cut` replaced by an input that has its value.
    /// `None` if there is no such model.
    fn part(&self, outputs: &[Self::Value], cut: Option<Self::Value>) -> Option<Self>;

    /// A smaller example that `fails` too. It ends at the first node that is wrong, and has an
    /// input in place of each node that it can do without.
    fn shrunk(mut self, mut fails: impl FnMut(&Self) -> bool) -> Self {
        let mut before = usize::MAX;
        while std::mem::replace(&mut before, size(&self)) > size(&self) {
            self = repeatedly(self, &mut fails, |it, n| {
                let mut outputs = it.outputs();
                (n < outputs.len() && outputs.len() > 1).then(|| outputs.remove(n))?;
                Some(it.part(&outputs, None))
            });
            // A cut near the end drops all that only it needs, so those are tried first.
            self = repeatedly(self, &mut fails, |it, n| {
                let cut = it.computed().into_iter().nth_back(n)?;
                Some(it.part(&it.outputs(), Some(cut)))
            });
            let mut ends = self.computed().into_iter().filter_map(|end| self.part(&[end], None));
            self = ends.find(&mut fails).unwrap_or(self);
        }
        self
    }
}

fn size(example: &impl Shrink) -> usize {
    example.computed().len() + example.outputs().len()
}

/// Applies each change that keeps the example failing. `change` receives the change's number,
/// and returns `None` after the last.
fn repeatedly<E: Shrink>(
    mut example: E,
    fails: &mut impl FnMut(&E) -> bool,
    change: impl Fn(&E, usize) -> Option<Option<E>>,
) -> E {
    let mut number = 0;
    while let Some(changed) = change(&example, number) {
        match changed.filter(|it| size(it) < size(&example) && fails(it)) {
            Some(smaller) => example = smaller,
            None => number += 1,
        }
    }
    example
}

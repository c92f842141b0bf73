//! Branches and loops.

use anyshape_core::{Cond, DType};
use anyshape_graph::{Body, Carried, NodeId, Result, ensure};

use super::operand::Argument;
use super::state::State;
use super::{Graph, Operand, Value};

/// What a branch gives and a loop carries: a [`Value`], or an array or a vector of them.
pub trait Values: sealed::Values {}

mod sealed {
    use super::Value;

    pub trait Values {
        fn to_list(&self) -> Vec<Value>;
        /// `list` is as long as one from `to_list`.
        fn from_list(list: Vec<Value>) -> Self;
    }

    impl Values for Value {
        fn to_list(&self) -> Vec<Value> {
            vec![self.clone()]
        }

        fn from_list(mut list: Vec<Value>) -> Self {
            list.swap_remove(0)
        }
    }

    impl<const N: usize> Values for [Value; N] {
        fn to_list(&self) -> Vec<Value> {
            self.to_vec()
        }

        fn from_list(list: Vec<Value>) -> Self {
            list.try_into().expect("the length was kept")
        }
    }

    impl Values for Vec<Value> {
        fn to_list(&self) -> Vec<Value> {
            self.clone()
        }

        fn from_list(list: Vec<Value>) -> Self {
            list
        }
    }
}

impl Values for Value {}
impl<const N: usize> Values for [Value; N] {}
impl Values for Vec<Value> {}

/// Describes the element type and the rank of each of `nodes`.
fn forms(g: &State, nodes: &[NodeId]) -> String {
    let form = |&x: &NodeId| format!("{} of rank {}", g.dtype(x), g.rank(x));
    format!("({})", nodes.iter().map(form).collect::<Vec<_>>().join(", "))
}

/// `argument`, which has one element, as a bool scalar.
fn flag(g: &mut State, argument: &Argument) -> Result<NodeId> {
    let flag = g.converted(argument, DType::Bool)?;
    g.only(flag)
}

fn finish(mut body: Body, outputs: &[NodeId]) -> Body {
    outputs.iter().for_each(|&output| body.graph.output("", output));
    body
}

impl Graph {
    /// What `then` builds if `condition` holds, else what `otherwise` does. Only that one runs.
    ///
    /// `condition` is a [`Condition`](super::Condition) on sizes, or a tensor of one element. The
    /// results must agree in type and rank, but not in size.
    #[track_caller]
    pub fn cond<T: Values>(
        &self,
        condition: impl Operand,
        then: impl FnOnce() -> T,
        otherwise: impl FnOnce() -> T,
    ) -> T {
        let holds = self.attempt(|g| match Argument::of(condition) {
            Argument::Condition(condition) => g.condition(&condition),
            other => {
                let flag = flag(g, &other)?;
                let holds = g.size_from(flag, "condition")?.differs(0);
                Ok(g.facts().simplify_cond(&holds))
            }
        });
        let holds = holds.unwrap_or(Cond::TRUE);
        if let Some(taken) = holds.as_const() {
            return if taken { then() } else { otherwise() };
        }
        let (count, first) = self.branch(&holds, then);
        let (_, second) = self.branch(&!holds.clone(), otherwise);
        T::from_list(self.build_all(count, |g| {
            let ((ours, then), (theirs, otherwise)) =
                first.zip(second).ok_or(g.error("a branch has failed"))?;
            ensure!(g, ours == theirs, "one branch gives {ours}, and the other {theirs}");
            g.if_else(holds, then, otherwise)
        }))
    }

    /// Builds one branch. Returns how many values it gives and, unless it failed, their types and
    /// its body.
    #[track_caller]
    fn branch<T: Values>(
        &self,
        holds: &Cond,
        build: impl FnOnce() -> T,
    ) -> (usize, Option<(String, Body)>) {
        self.0.borrow_mut().open(holds);
        let values = build().to_list();
        let outputs = self.attempt(|g| g.nodes(&values).map(|nodes| (forms(g, &nodes), nodes)));
        let body = self.0.borrow_mut().close();
        (values.len(), outputs.map(|(forms, outputs)| (forms, finish(body, &outputs))))
    }

    /// Replaces the values by `body` of them for as long as `condition` of them is true, and gives
    /// the last. Their sizes may change, but not their types or ranks.
    ///
    /// The closures are called a few times while the program is built, and never when it runs.
    #[track_caller]
    pub fn while_loop<T: Values>(
        &self,
        initial: T,
        condition: impl Fn(&T) -> Value,
        body: impl Fn(T) -> T,
    ) -> T {
        let (starts, values) = (Argument::of(condition(&initial)), initial.to_list());
        let before = self.attempt(|g| Ok((flag(g, &starts)?, g.nodes(&values)?)));
        let Some((starts, nodes)) = before else { return initial };
        let mut types = Carried::new(&self.0.borrow(), &nodes);
        loop {
            let carried = self.build_all(values.len(), |g| {
                g.open(&Cond::TRUE);
                let (number, carried) = types.declare(g);
                g.iterations.push((g.scope(), number));
                Ok(carried)
            });
            let next = body(T::from_list(carried.clone()));
            let again = Argument::of(condition(&next));
            let step = self.attempt(|g| {
                let (carried, next) = (g.nodes(&carried)?, g.nodes(&next.to_list())?);
                let (taken, given) = (forms(g, &carried), forms(g, &next));
                ensure!(g, taken == given, "the loop's body takes {taken}, but gives {given}");
                Ok((types.settle(g, &next), [vec![flag(g, &again)?], next].concat()))
            });
            let built = self.0.borrow_mut().close();
            match step {
                None => return initial,
                Some((false, _)) => {}
                Some((true, outputs)) => {
                    return T::from_list(self.build_all(values.len(), |g| {
                        let limit = g.scalar(i64::MAX.into());
                        g.repeat(limit, starts, &nodes, finish(built, &outputs))
                    }));
                }
            }
        }
    }
}

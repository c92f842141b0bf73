//! Lowers a kernel's statements: its parallel loop, assignments, loops and branches.
//!
//! A name stands for its value until a loop or a branch assigns to it. It then becomes a variable of the loop IR.

use std::collections::BTreeSet;

use anyshape_core::dim::flatten;
use anyshape_core::{DType, Dim};
use anyshape_loops::{Buf, Role, Type, Val, WARP};
use anyshape_program::Block;

use super::syntax::{Expr, Function, Kind, Statement};
use super::value::{Binding, Frame, Memory, Progress, Value};
use super::{Error, Result};
use crate::kernel::Summary;
use crate::scope::Scope;
use crate::storage::stored;

/// What the estimate of the work takes for the length of a loop whose bounds come from data.
const USUAL_LENGTH: i64 = 64;

/// The parallel loop with which a function ends.
pub struct Grid<'a, 's> {
    line: usize,
    targets: &'a Expr<'s>,
    counts: &'a [Expr<'s>],
    /// For a loop over `blocks`, the threads in each.
    pub threads: Option<&'a Expr<'s>>,
    body: &'a [Statement<'s>],
}

impl<'a, 's> Grid<'a, 's> {
    pub fn of(function: &'a Function<'s>) -> Result<Self> {
        let last = function.body.last();
        if let Some(&Statement {
            line,
            kind: Kind::For(ref targets, Expr::Call(name, ref counts, ref keywords), ref body),
        }) = last
        {
            match (name, &keywords[..]) {
                ("tasks", []) => return Ok(Self { line, targets, counts, threads: None, body }),
                ("blocks", [("threads", threads)]) => {
                    return Ok(Self { line, targets, counts, threads: Some(threads), body });
                }
                _ => {}
            }
        }
        let problem =
            "the function must end with a loop over `tasks(...)` or `blocks(..., threads=...)`";
        Err(Error::at(last.map_or(function.line, |it| it.line), problem))
    }
}

/// Writes `function` as the kernel of `scope`.
pub fn lower(scope: &Scope<'_>, function: &Function<'_>) -> Result<Summary> {
    let mut frame = Frame {
        scope: scope.clone(),
        names: Default::default(),
        kernel_name: function.name,
        worker: None,
        thread: None,
        runs: Dim::ONE,
        progress: Progress { line: function.line.into(), steps: 0.into(), work: Dim::ZERO.into() }
            .into(),
    };
    let progress = frame.progress.clone();
    let mut lower = || {
        let grid = Grid::of(function)?;
        frame.declare(&function.parameters)?;
        frame.run(&function.body[..function.body.len() - 1])?;
        frame.parallel(&grid)
    };
    let tasks = lower().map_err(|error| Error { line: Some(progress.line.get()), ..error })?;
    Ok(Summary {
        schedule: format!("hand-written: {}", function.name),
        tasks,
        work: progress.work.replace(Dim::ZERO),
    })
}

/// Adds the names that `body` assigns to, apart from the counters of its loops.
fn assigned<'s>(body: &[Statement<'s>], names: &mut BTreeSet<&'s str>) {
    for statement in body {
        match &statement.kind {
            Kind::Assign(target, _) => names.extend(names_in(target)),
            Kind::For(_, _, body) => assigned(body, names),
            Kind::If(_, then, otherwise) => {
                [then, otherwise].iter().for_each(|body| assigned(body, names))
            }
            Kind::Evaluate(_) => {}
        }
    }
}

fn names_in<'s>(target: &Expr<'s>) -> Vec<&'s str> {
    match target {
        Expr::Name(name) => vec![name],
        Expr::Tuple(targets) => targets.iter().flat_map(names_in).collect(),
        _ => Vec::new(),
    }
}

impl<'k, 's> Frame<'k, 's> {
    /// Names the buffers of the inputs and the outputs.
    fn declare(&mut self, parameters: &[&'s str]) -> Result<()> {
        let (graph, b) = (self.scope.kernel.graph, self.builder());
        let node = &graph[self.scope.kernel.group.head()];
        let (_, results) = super::call_of(&node.op).expect("the node calls a kernel");
        let inputs = (0..).zip(&node.args).map(|(at, &arg)| (Buf::new(at), graph.ty(arg), false));
        let outputs =
            results.iter().map(|ty| (b.buffer(stored(ty.dtype), Role::Output), ty.clone(), true));
        let buffers = Vec::from_iter(inputs.chain(outputs));
        if buffers.len() != parameters.len() {
            return Err(format!(
                "it needs a parameter for each of {} inputs and outputs",
                buffers.len()
            )
            .into());
        }
        for (name, (buf, ty, is_writable)) in parameters.iter().zip(buffers) {
            let shape = graph.facts().simplify_all(&ty.shape);
            let memory = Memory { buf, dtype: ty.dtype, shape, start: Dim::ZERO, is_writable };
            self.names.insert(name, Binding::Fixed(Value::Memory(memory.into())));
        }
        Ok(())
    }

    /// Lowers the parallel loop, and returns the number of tasks or blocks to launch.
    fn parallel(&mut self, grid: &Grid<'_, 's>) -> Result<Dim> {
        self.progress.line.set(grid.line);
        let counts: Vec<Dim> =
            self.evaluate_all(grid.counts)?.iter().map(Value::extent).collect::<Result<_>>()?;
        let (b, counts) = (self.builder(), self.scope.facts.simplify_all(&counts));
        let count: Dim = counts.iter().product();
        if let Some(threads) = grid.threads {
            let threads = self.evaluate(threads)?.constant(WARP, Block::MOST_THREADS.into())?;
            b.set_threads(threads as u32);
        }
        // Each task starts from the values that the lines before the loop gave.
        let mut before =
            Vec::from_iter(self.names.iter_mut().filter_map(|(name, binding)| match binding {
                Binding::Mutable(var) => Some((*name, *var, binding)),
                Binding::Fixed(_) => None,
            }));
        before.sort_by_key(|(name, ..)| *name);
        before
            .into_iter()
            .for_each(|(_, var, binding)| *binding = Binding::Fixed(Value::Computed(b.get(var))));

        let (threads, mut outcome) = (Dim::from(b.threads().max(1)), Ok(()));
        let mut task = |position: Val<'k>| {
            let (mut inner, index) = (self.clone(), self.scope.unravel(&counts, position));
            (inner.scope, inner.runs) = (index.0, count.clone());
            counts.iter().for_each(|count| inner.scope.facts.assume(&count.ge(1)));
            inner.thread = grid.threads.map(|_| inner.index(&threads, b.thread()));
            inner.worker = Some(match &inner.thread {
                Some(thread) => [flatten(&index.1, &counts) * &threads + thread, &count * &threads],
                None if b.is_gpu() => [flatten(&index.1, &counts), count.clone()],
                None => [Dim::ZERO, Dim::ONE],
            });
            let index = match &index.1[..] {
                [only] => Value::Size(only.clone()),
                all => Value::tuple(all.iter().cloned().map(Value::Size)),
            };
            outcome = inner.iterate(grid.targets, index, grid.body);
        };
        if !b.is_gpu() || grid.threads.is_some() {
            b.tasks(task);
            return outcome.map(|()| count);
        }
        b.tasks(|block| {
            let position = block * b.threads() + b.thread();
            b.when(position.lt(self.scope.int(&count)), || task(position));
        });
        outcome.map(|()| count.ceil_div(threads))
    }

    fn run(&mut self, body: &[Statement<'s>]) -> Result<()> {
        for statement in body {
            self.progress.line.set(statement.line);
            let steps = self.progress.steps.get();
            match &statement.kind {
                Kind::Evaluate(expr) => self.evaluate(expr).map(drop)?,
                Kind::Assign(target, expr) => {
                    let value = self.evaluate(expr)?;
                    self.assign(target, value)?;
                    self.count_work(self.progress.steps.get() - steps);
                }
                Kind::For(targets, Expr::Call("range", bounds, keywords), body)
                    if keywords.is_empty() =>
                {
                    self.range(targets, bounds, body)?
                }
                Kind::For(targets, items, body) => self.unrolled(targets, items, body)?,
                Kind::If(flag, then, otherwise) => self.branch(flag, then, otherwise)?,
            }
        }
        Ok(())
    }

    fn count_work(&self, steps: usize) {
        let total = &*self.progress.work.borrow() + &self.runs * steps;
        if !total.is_undefined() && total.size() < 100 {
            self.progress.work.replace(total);
        }
    }

    fn assign(&mut self, target: &Expr<'s>, value: Value<'k>) -> Result<()> {
        match (target, &value) {
            (Expr::Name(name), _) => match self.names.get(name) {
                Some(&Binding::Mutable(var)) => self.set(var, &value),
                _ => {
                    self.names.insert(name, Binding::Fixed(value));
                    Ok(())
                }
            },
            (Expr::Tuple(targets), Value::Tuple(items)) if targets.len() == items.len() => targets
                .iter()
                .zip(&**items)
                .try_for_each(|(target, item)| self.assign(target, item.clone())),
            (Expr::Tuple(targets), _) => value.expected(&format!("a tuple of {}", targets.len())),
            (Expr::Subscript(object, index), _) => self.write(object, index, &value),
            _ => Err("this cannot be assigned to".into()),
        }
    }

    /// Makes variables of the names that exist, and that `body` assigns to.
    fn make_mutable(&mut self, body: &[Statement<'s>]) -> Result<()> {
        let mut names = BTreeSet::new();
        assigned(body, &mut names);
        for name in names {
            if let Some(Binding::Fixed(value)) = self.names.get(name) {
                let unfit = |_| {
                    format!(
                        "`{name}` is {}, which a loop or a branch cannot replace",
                        value.describe()
                    )
                };
                let var = self.builder().var(self.computed(value).map_err(unfit)?);
                self.names.insert(name, Binding::Mutable(var));
            }
        }
        Ok(())
    }

    /// Runs one iteration of a loop, whose counters hide any other values of their names.
    fn iterate(
        &mut self,
        targets: &Expr<'s>,
        item: Value<'k>,
        body: &[Statement<'s>],
    ) -> Result<()> {
        self.step()?;
        names_in(targets).iter().for_each(|name| _ = self.names.remove(name));
        self.assign(targets, item)?;
        self.run(body)
    }

    fn unrolled(
        &mut self,
        targets: &Expr<'s>,
        items: &Expr<'s>,
        body: &[Statement<'s>],
    ) -> Result<()> {
        let items = match self.evaluate(items)? {
            Value::Tuple(items) => items,
            other => return other.expected("`range`, `unroll` or a tuple"),
        };
        for item in &*items {
            let mut outer = self.names.clone();
            self.iterate(targets, item.clone(), body)?;
            let counters = names_in(targets);
            for (name, binding) in outer.iter_mut().filter(|(name, _)| !counters.contains(name)) {
                binding.clone_from(&self.names[name]);
            }
            self.names = outer;
        }
        Ok(())
    }

    fn range(
        &mut self,
        target: &Expr<'s>,
        bounds: &[Expr<'s>],
        body: &[Statement<'s>],
    ) -> Result<()> {
        let (zero, one) = (Value::int(0), Value::int(1));
        let [start, stop, step] = match &self.evaluate_all(bounds)?[..] {
            [stop] => [&zero, stop, &one].map(Value::clone),
            [start, stop] => [start, stop, &one].map(Value::clone),
            [start, stop, step] => [start, stop, step].map(Value::clone),
            _ => return Err("`range` takes one to three integers".into()),
        };
        let stride = step.as_const().filter(|it| (1..1 << 32).contains(&it.unsigned_abs()));
        let stride = stride.map_or_else(|| step.expected("a constant step that is not 0"), Ok)?;
        let widened = |it: Value<'k>| {
            if let Value::Size(_) = it { Ok(it) } else { self.integer(&it).map(Value::Computed) }
        };
        let [start, stop] = [widened(start)?, widened(stop)?];
        let distance = if stride > 0 {
            self.infix("-", &stop, &start)?
        } else {
            self.infix("-", &start, &stop)?
        };
        let raised = self.infix("+", &distance, &Value::int(stride.abs() - 1))?;
        let count = if stride.abs() == 1 {
            distance
        } else {
            self.infix("//", &raised, &Value::int(stride.abs()))?
        };

        self.make_mutable(body)?;
        let mut outcome = Ok(());
        self.builder().range(0, self.integer(&count)?, |counter| {
            let mut inner = self.clone();
            let (counter, length) = match &count {
                Value::Size(count) => (
                    Value::Size(inner.index(count, counter)),
                    Some(count).filter(|it| !it.has_indices()),
                ),
                _ => (Value::Computed(counter), None),
            };
            // The loop is not empty here, which may say something of the sizes.
            length.iter().for_each(|length| inner.scope.facts.assume(&length.ge(1)));
            inner.runs = &self.runs * length.map_or(USUAL_LENGTH.into(), |it| it.max(0));
            let at = inner.infix("*", &counter, &step).and_then(|it| inner.infix("+", &start, &it));
            if let (Ok(Value::Size(at)), Value::Size(stop), true) = (&at, &stop, stride.abs() > 1) {
                inner.scope.facts.assume(&if stride > 0 { at.lt(stop) } else { at.gt(stop) });
            }
            outcome = at.and_then(|at| inner.iterate(target, at, body));
        });
        outcome
    }

    fn branch(
        &mut self,
        flag: &Expr<'s>,
        then: &[Statement<'s>],
        otherwise: &[Statement<'s>],
    ) -> Result<()> {
        let flag = self.evaluate(flag)?;
        if let Some(is_set) = self.decided(&flag) {
            return self.run(if is_set { then } else { otherwise });
        }
        let condition = self.fitted(&flag, Type::scalar(DType::Bool))?;
        self.make_mutable(then)?;
        self.make_mutable(otherwise)?;
        let failure = std::cell::OnceCell::new();
        let arm = |is_set, body| {
            if failure.get().is_none()
                && let Err(error) = self.given(&flag, is_set).run(body)
            {
                _ = failure.set(error);
            }
        };
        self.builder().branch(condition, || arm(true, then), || arm(false, otherwise));
        failure.into_inner().map_or(Ok(()), Err)
    }
}

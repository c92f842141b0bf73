//! What the picture of a program shows: its inputs, kernels and outputs, with repeated layers folded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use anyshape_core::dim::Names;
use anyshape_program::{Procedure, Slot, Step, Storage};

use crate::analysis::kernels::Kernel;
use crate::analysis::profile::Profile;

/// A result with more readers than this is taken to serve all layers.
const MANY_READERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    Kernel,
    /// An operator that runs on the host, and is not timed.
    Native,
    Output,
}

/// One box of the picture.
#[derive(Clone, Debug)]
pub struct Item {
    pub role: Role,
    /// A kernel's number.
    pub number: Option<usize>,
    /// The operator, or the name of an input or output.
    pub title: String,
    pub ty: String,
    /// The source nodes that it computes.
    pub nodes: Vec<String>,
    /// Its time, with that of all the kernels that are folded into it.
    pub seconds: Option<f64>,
    /// The items that it reads.
    pub sources: BTreeSet<usize>,
}

/// Consecutive items that stand for several equal layers.
#[derive(Debug, PartialEq)]
pub struct Repeat {
    pub items: Range<usize>,
    pub count: usize,
}

/// Items, each after those that it reads unless it is an input.
#[derive(Default)]
pub struct Diagram {
    pub items: Vec<Item>,
    pub repeats: Vec<Repeat>,
}

impl Item {
    pub fn is_port(&self) -> bool {
        matches!(self.role, Role::Input | Role::Output)
    }
}

impl Diagram {
    /// `kernels` are those of `procedure`.
    pub fn new(procedure: &Procedure, kernels: &[Kernel<'_>], profile: Option<&Profile>) -> Self {
        let mut diagram = Self::default();
        let names = Names(&procedure.signature.symbols);
        let inputs = procedure.signature.inputs.iter();
        let inputs: Vec<_> = inputs
            .map(|port| {
                diagram.push(
                    Role::Input,
                    &port.name,
                    names.show(&port.ty).to_string(),
                    BTreeSet::new(),
                )
            })
            .collect();
        let ends = diagram.add(procedure, &inputs, &mut kernels.iter(), profile);
        for ((name, view), sources) in procedure.outputs.iter().zip(ends) {
            diagram.push(Role::Output, name, names.show(&view.ty).to_string(), sources);
        }
        diagram.with_ports_merged().by_depth().folded()
    }

    /// Adds an item, and gives the set of it alone.
    fn push(
        &mut self,
        role: Role,
        title: &str,
        ty: String,
        sources: BTreeSet<usize>,
    ) -> BTreeSet<usize> {
        let (title, nodes) = (title.to_owned(), Vec::new());
        self.items.push(Item { role, number: None, title, ty, nodes, seconds: None, sources });
        [self.items.len() - 1].into()
    }

    /// Adds a procedure whose inputs come from the items `inputs`. Gives those of each output.
    fn add(
        &mut self,
        procedure: &Procedure,
        inputs: &[BTreeSet<usize>],
        kernels: &mut std::slice::Iter<'_, Kernel<'_>>,
        profile: Option<&Profile>,
    ) -> Vec<BTreeSet<usize>> {
        let mut makers: HashMap<Slot, BTreeSet<usize>> = HashMap::new();
        for (slot, storage) in procedure.slots.iter().enumerate() {
            if let Storage::Input(position) = storage {
                // A body may read any of its call's arguments.
                makers.insert(Slot::new(slot), inputs[(*position).min(inputs.len() - 1)].clone());
            }
        }
        for step in &procedure.steps {
            let made = |slots: &mut dyn Iterator<Item = Slot>| -> BTreeSet<usize> {
                slots.filter_map(|slot| makers.get(&slot)).flatten().copied().collect()
            };
            match step {
                Step::Launch(launch) => {
                    let kernel = kernels.next().expect("they are in the order of the steps");
                    let sources = made(&mut launch.inputs.iter().copied());
                    let own =
                        self.push(Role::Kernel, &launch.about.operator, kernel.result(), sources);
                    let item = self.items.last_mut().expect("it was just added");
                    (item.number, item.nodes) = (Some(launch.about.number), kernel.nodes.clone());
                    item.seconds = profile.and_then(|it| it.of(launch)).map(|cost| cost.seconds);
                    makers.extend(launch.outputs.iter().map(|&slot| (slot, own.clone())));
                }
                Step::Call(call) => {
                    let above = [made(&mut call.args.iter().map(|arg| arg.slot))];
                    let bodies = call
                        .bodies
                        .iter()
                        .flat_map(|body| self.add(body, &above, kernels, profile));
                    let mut ends: BTreeSet<usize> = bodies.flatten().collect();
                    if let anyshape_program::Kind::Native(native) = &call.kind {
                        ends =
                            self.push(Role::Native, &native.name, String::new(), above[0].clone());
                        self.items
                            .last_mut()
                            .expect("it was just added")
                            .nodes
                            .push(call.origin.to_string());
                    }
                    let results =
                        (0..call.results.len()).map(|n| Slot::new(call.first_result.get() + n));
                    makers.extend(results.map(|slot| (slot, ends.clone())));
                }
                Step::Bind(_) | Step::Define(_) => {}
            }
        }
        let outputs = procedure.outputs.iter();
        outputs.map(|(_, view)| makers.get(&view.slot).cloned().unwrap_or_default()).collect()
    }

    /// Moves each item to `places[item]`. Items that share a place become one, which is the first of
    /// them with the time and the sources of all.
    fn moved(self, places: &[usize]) -> Self {
        let mut items = BTreeMap::<usize, Item>::new();
        for (mut item, &place) in self.items.into_iter().zip(places) {
            // A layer's reading of the layer before it would be a cycle.
            item.sources =
                item.sources.iter().map(|&it| places[it]).filter(|&it| it < place).collect();
            if let Some(first) = items.get_mut(&place) {
                first.seconds = first.seconds.into_iter().chain(item.seconds).reduce(|a, b| a + b);
                first.sources.extend(item.sources);
            } else {
                items.insert(place, item);
            }
        }
        Self { items: items.into_values().collect(), ..self }
    }

    /// Makes one item of inputs or outputs whose names differ only in a number, such as the key
    /// caches of all layers.
    fn with_ports_merged(mut self) -> Self {
        let pattern = |item: &Item| {
            let runs =
                item.title.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
            let name: Vec<u8> = runs
                .flat_map(|run| if run[0].is_ascii_digit() { b"*" } else { run })
                .copied()
                .collect();
            (item.role as u8, String::from_utf8_lossy(&name).into_owned(), item.ty.clone())
        };
        let mut families = BTreeMap::<_, Vec<usize>>::new();
        for (position, item) in self.items.iter().enumerate().filter(|(_, item)| item.is_port()) {
            families.entry(pattern(item)).or_default().push(position);
        }
        let mut firsts: Vec<usize> = (0..self.items.len()).collect();
        for ((_, name, _), members) in families.into_iter().filter(|(_, members)| members.len() > 2)
        {
            self.items[members[0]].title = format!("{name} ×{}", members.len());
            members.iter().for_each(|&member| firsts[member] = members[0]);
        }
        self.moved(&densely(&firsts))
    }

    /// Sorts the kernels by the longest path to them. One that many read, such as a mask, comes before
    /// the first layer and not within it. Inputs come first and outputs last.
    fn by_depth(self) -> Self {
        let (mut depths, mut readers) = (Vec::<usize>::new(), vec![Vec::new(); self.items.len()]);
        for (position, item) in self.items.iter().enumerate() {
            item.sources.iter().for_each(|&source| readers[source].push(position));
            depths.push(item.sources.iter().map(|&source| depths[source] + 1).max().unwrap_or(0));
        }
        let mut keys = vec![(0, 0, 0); self.items.len()];
        for (position, item) in self.items.iter().enumerate().rev() {
            let later = || readers[position].iter().map(|&reader| keys[reader]);
            let stage = match item.role {
                Role::Input => 0,
                Role::Output => 3,
                _ if later().len() > MANY_READERS || later().any(|key| key.0 == 1) => 1,
                _ => 2,
            };
            // A kernel that reads only sizes goes just before its first reader.
            let first_use = later()
                .filter(|key| key.0 == stage && !item.is_port() && item.sources.is_empty())
                .min();
            keys[position] = (stage, first_use.map_or(depths[position], |key| key.1 - 1), position);
        }
        self.moved(&densely(&keys))
    }

    fn folded(self) -> Self {
        let (mut layers, mut pending) = (Vec::new(), Vec::new());
        pending.push(0..self.items.len());
        while let Some(range) = pending.pop() {
            if let Some(found) = self.longest_repeat(range.clone()) {
                let end = found.items.start + found.items.len() * found.count;
                pending.extend([range.start..found.items.start, end..range.end]);
                layers.push(found);
            }
        }
        let mut firsts: Vec<usize> = (0..self.items.len()).collect();
        for Repeat { items, count } in &layers {
            let all = firsts[items.start..].iter_mut().take(items.len() * count);
            all.zip(items.clone().cycle()).for_each(|(first, own)| *first = own);
        }
        let places = densely(&firsts);
        let moved = |Repeat { items, count }| {
            let items: Range<usize> = items;
            Repeat { items: places[items.start]..places[items.start] + items.len(), count }
        };
        Self { repeats: layers.into_iter().map(moved).collect(), ..self.moved(&places) }
    }

    /// The run of equal layers within `range` whose folding saves the most items.
    fn longest_repeat(&self, range: Range<usize>) -> Option<Repeat> {
        let mut best: Option<Repeat> = None;
        let saved = |it: &Repeat| it.items.len() * (it.count - 1);
        for period in 1..=range.len() / 2 {
            let mut run = 0;
            for item in range.start..range.end - period {
                run = if self.repeats_after(item, period) { run + 1 } else { 0 };
                let start = item + 1 - run;
                let found = Repeat { items: start..start + period, count: run / period + 1 };
                if saved(&found) > best.as_ref().map_or(1, saved) {
                    best = Some(found);
                }
            }
        }
        best
    }

    /// Whether the item `period` places on does the same to the same items, or to those as far on.
    fn repeats_after(&self, item: usize, period: usize) -> bool {
        let (first, next) = (&self.items[item], &self.items[item + period]);
        let has_twin = |&source: &usize| {
            first.sources.contains(&source)
                || source.checked_sub(period).is_some_and(|it| first.sources.contains(&it))
        };
        !first.is_port()
            && (first.role, &first.title, &first.ty) == (next.role, &next.title, &next.ty)
            && first.sources.len() == next.sources.len()
            && next.sources.iter().all(has_twin)
    }
}

/// Each key's rank among the distinct keys.
fn densely<K: Ord>(keys: &[K]) -> Vec<usize> {
    let ranks: BTreeMap<&K, usize> = BTreeSet::from_iter(keys).into_iter().zip(0..).collect();
    keys.iter().map(|key| ranks[key]).collect()
}

//! Lowers a fused graph to a program: steps over buffers, and the loop nests that the steps launch.

use std::collections::HashMap;

use anyshape_core::Cond;
use anyshape_core::Dim;
use anyshape_graph::{Fused, Graph, NodeId, Op, Stage};
use anyshape_graph::{Group, Store};
use anyshape_loops::Nest;
use anyshape_program::Append;
use anyshape_program::{Call, Launch, Procedure, Slot, Step, Storage, Variant, View};
use anyshape_runtime::{Error, ErrorKind};
use anyshape_schedules::{Target, schedule_all, script};

use crate::Result;
use crate::profiles::{ShapeProfile, specialised};
use crate::tuning::Tuning;
use crate::warn;

pub struct Lowering<'p> {
    target: Target,
    profile: &'p ShapeProfile,
    /// The tuned schedules. Empty if they were measured on another target.
    tuning: &'p Tuning,
    is_tuned: bool,
    /// Each distinct nest, with its kernel's number.
    nests: HashMap<Nest, usize>,
    launches: usize,
}

impl Lowering<'_> {
    /// Lowers a fused graph to a procedure and its loop nests, indexed by kernel number. The tuning
    /// in `profile` is used only if it `is_for_target`. Only a hand-written kernel can make it fail.
    pub fn run(
        fused: &Fused,
        profile: &ShapeProfile,
        target: Target,
        is_for_target: bool,
    ) -> Result<(Procedure, Vec<Nest>)> {
        let tuning = if is_for_target { &profile.tuning } else { &Tuning::default() };
        let mut lowering = Lowering {
            target,
            profile,
            tuning,
            is_tuned: false,
            nests: HashMap::new(),
            launches: 0,
        };
        let mut procedure = lowering.lower(fused)?;
        if is_for_target && !tuning.choices.is_empty() && !lowering.is_tuned {
            warn("the tuning is not used: the model has none of its kernels");
        }
        // The range guards come first, so that a size outside its declared range is reported as
        // such.
        procedure.guards.splice(0..0, profile.ranges.iter().cloned());
        let mut nests: Vec<_> = lowering.nests.into_iter().collect();
        nests.sort_by_key(|(_, number)| *number);
        Ok((procedure, nests.into_iter().map(|(nest, _)| nest).collect()))
    }

    fn register(&mut self, (nest, variant): (Nest, Variant)) -> Variant {
        let next = self.nests.len();
        Variant { kernel: *self.nests.entry(nest).or_insert(next), ..variant }
    }

    /// Schedules each kernel among `stages`. Its tuned variants come before the default ones.
    fn schedule(&mut self, graph: &Graph, stages: &[Stage]) -> Vec<Vec<(Nest, Variant)>> {
        let (mut jobs, mut conditions) = (Vec::new(), Vec::new());
        for stage in stages {
            let Stage::Kernel(group) = stage else { continue };
            let (whens, all): (Vec<_>, Vec<_>) =
                self.tuning.choices_for(graph, group).into_iter().unzip();
            self.is_tuned |= !all.is_empty();
            let all = all.into_iter().map(Some).chain([None]);
            jobs.extend(all.map(|blocks| (group, Target { blocks, ..self.target })));
            conditions.push(whens);
        }
        let mut scheduled = schedule_all(graph, &jobs).into_iter();
        let join = |whens: Vec<Cond>| {
            let mut all = Vec::new();
            for (when, tuned) in whens.into_iter().zip(&mut scheduled) {
                let facts = graph.facts().assuming(&when);
                let can_run = |it: &(Nest, Variant)| facts.simplify_cond(&it.1.when) != Cond::FALSE;
                all.extend(tuned.into_iter().filter(can_run).map(|(nest, variant)| {
                    let (when, schedule) =
                        (when.clone() & variant.when, variant.schedule + "; tuned");
                    (nest, Variant { when, schedule, ..variant })
                }));
            }
            all.extend(scheduled.next().into_iter().flatten());
            all
        };
        conditions.into_iter().map(join).collect()
    }

    fn lower(&mut self, Fused { graph, stages }: &Fused) -> Result<Procedure> {
        let (mut slots, mut steps) = (Vec::new(), Vec::new());
        let mut places: HashMap<NodeId, Slot> = HashMap::new();
        let view =
            |places: &HashMap<NodeId, Slot>, id| View { slot: places[&id], ty: graph.ty(id) };
        let mut scheduled = self.schedule(graph, stages).into_iter();
        let signatures = self.profile.signatures_within(graph);
        for stage in stages {
            let fresh = Slot::new(slots.len());
            let mut new = |storage| {
                slots.push(storage);
                Slot::new(slots.len() - 1)
            };
            let (id, slot) = match stage {
                Stage::Stored(id) if let Op::Define(_, size) = &graph[*id].op => {
                    let before = steps.iter().rposition(|step| !matches!(step, Step::Launch(_)));
                    steps.insert(before.map_or(0, |last| last + 1), Step::Define(size.clone()));
                    continue;
                }
                Stage::Stored(id) => {
                    let argument = || places[&graph[*id].args[0]];
                    let slot = match graph[*id].op {
                        Op::Input(position) => new(Storage::Input(position)),
                        Op::Weight(position, _) => new(Storage::Weight(position)),
                        Op::CallNumber => new(Storage::CallNumber),
                        Op::Seed => new(Storage::Seed),
                        Op::Result(position) => Slot::new(argument().get() + position),
                        Op::Concat(_) => places[id],
                        _ => argument(),
                    };
                    steps.extend(matches!(graph[*id].op, Op::Bind(_)).then_some(Step::Bind(slot)));
                    (*id, slot)
                }
                Stage::Kernel(group) => {
                    let general = scheduled.next().unwrap_or_default();
                    let special = signatures.iter().map(|it| specialised(&general, it));
                    let nests = special.collect::<Vec<_>>().into_iter().flatten().chain(general);
                    let mut output = |id: NodeId| {
                        let slot = match (&graph[id].op, places.get(&id)) {
                            (Op::Update { .. }, _) => places[&graph[id].args[0]],
                            (_, Some(&begun)) => begun,
                            _ => new(Storage::Computed(graph.ty(id))),
                        };
                        places.insert(id, slot);
                        slot
                    };
                    let outputs = group.outputs().into_iter().map(&mut output).collect();
                    // The runtime skips a launch whose buffers are empty, which a part's need not be.
                    let writes_parts = group.stores.iter().any(|it| it.value != it.buffer);
                    let is_idle = if writes_parts { group.is_idle(graph) } else { Cond::FALSE };
                    let variant = |(nest, variant): (Nest, Variant)| {
                        let tasks = Dim::select(is_idle.clone(), 0, &variant.tasks);
                        self.register((nest, Variant { tasks, ..variant }))
                    };
                    steps.push(Step::Launch(Launch {
                        inputs: group.inputs.iter().map(|input| places[input]).collect(),
                        outputs,
                        variants: nests.map(variant).collect(),
                        about: group.about(graph, self.launches),
                        append: append(graph, group),
                    }));
                    self.launches += 1;
                    continue;
                }
                Stage::Control(id, _)
                    if let Some((_, results)) = script::call_of(&graph[*id].op) =>
                {
                    let outputs =
                        results.iter().map(|ty| new(Storage::Computed(ty.clone()))).collect();
                    let inputs = graph[*id].args.iter().map(|arg| places[arg]).collect();
                    let written = script::schedule(graph, *id, self.target);
                    let variants = vec![
                        self.register(written.map_err(|it| Error::new(ErrorKind::Model, it))?),
                    ];
                    let about = script::about(graph, *id, self.launches);
                    steps.push(Step::Launch(Launch {
                        append: None,
                        inputs,
                        outputs,
                        variants,
                        about,
                    }));
                    self.launches += 1;
                    (*id, fresh)
                }
                Stage::Control(id, bodies) => {
                    let Op::Control(control) = &graph[*id].op else {
                        unreachable!("the stage says so")
                    };
                    slots.extend(control.results.iter().map(|_| Storage::Result));
                    steps.push(Step::Call(Call {
                        kind: control.kind.clone(),
                        bodies: bodies
                            .iter()
                            .map(|body| self.lower(body))
                            .collect::<Result<_>>()?,
                        args: graph[*id].args.iter().map(|&arg| view(&places, arg)).collect(),
                        results: control.results.clone(),
                        first_result: fresh,
                        binds: control.binds.len(),
                        origin: graph[*id].origin.clone(),
                    }));
                    (*id, fresh)
                }
            };
            places.insert(id, slot);
        }
        Ok(Procedure {
            signature: graph.signature(),
            inherited: graph.inherited(),
            guards: graph.guards().to_vec(),
            outputs: graph
                .outputs()
                .iter()
                .map(|(name, id)| (name.clone(), view(&places, *id)))
                .collect(),
            dropped_axes: graph.dropped_axes().to_vec(),
            slots,
            steps,
        })
    }
}

/// Describes `group` if it only appends to a cache.
fn append(graph: &Graph, group: &Group) -> Option<Append> {
    let it = graph
        .as_appended(group.root())
        .filter(|_| group.nodes.len() == 1 && group.stores == [Store::whole(group.root())])?;
    let [past, new, starts] = [it.past, it.new, it.starts]
        .map(|node| group.inputs.iter().position(|&input| input == node));
    Some(Append {
        past: past?,
        new: new?,
        starts: starts?,
        added: graph.shape(it.new).swap_remove(2),
    })
}

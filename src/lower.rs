//! Turns a fused graph into steps over buffers, and collects the nests that the steps launch.

use std::collections::HashMap;

use anyshape_ir::graph::{Fused, NodeId, Op, Stage};
use anyshape_ir::loops::Nest;
use anyshape_ir::program::{Call, Launch, Procedure, Slot, Step, Storage, Variant, View};
use anyshape_schedules::{Target, schedule_all};

pub struct Lowering {
    target: Target,
    /// Each distinct nest, with its kernel's number.
    nests: HashMap<Nest, usize>,
    launches: usize,
}

impl Lowering {
    pub fn new(target: Target) -> Self {
        Self { target, nests: HashMap::new(), launches: 0 }
    }

    /// In the order of their numbers.
    pub fn into_nests(self) -> Vec<Nest> {
        let mut nests: Vec<_> = self.nests.into_iter().collect();
        nests.sort_by_key(|(_, number)| *number);
        nests.into_iter().map(|(nest, _)| nest).collect()
    }

    fn register(&mut self, (nest, variant): (Nest, Variant)) -> Variant {
        let next = self.nests.len();
        Variant { kernel: *self.nests.entry(nest).or_insert(next), ..variant }
    }

    pub fn lower(&mut self, Fused { graph, stages }: &Fused) -> Procedure {
        let (mut slots, mut steps) = (Vec::new(), Vec::new());
        let mut places: HashMap<NodeId, Slot> = HashMap::new();
        let view =
            |places: &HashMap<NodeId, Slot>, id| View { slot: places[&id], ty: graph.ty(id) };
        let groups = stages.iter().filter_map(|stage| {
            if let Stage::Kernel(group) = stage { Some((group, self.target)) } else { None }
        });
        let mut scheduled = schedule_all(graph, &groups.collect::<Vec<_>>()).into_iter();
        for stage in stages {
            let fresh = Slot::new(slots.len());
            let mut new = |storage| {
                slots.push(storage);
                fresh
            };
            let (id, slot) = match stage {
                Stage::Stored(id) => {
                    let argument = || places[&graph[*id].args[0]];
                    let slot = match graph[*id].op {
                        Op::Input(position) => new(Storage::Input(position)),
                        Op::Weight(position, _) => new(Storage::Weight(position)),
                        Op::CallNumber => new(Storage::CallNumber),
                        Op::Result(position) => Slot::new(argument().get() + position),
                        _ => argument(),
                    };
                    steps.extend(matches!(graph[*id].op, Op::Bind(_)).then_some(Step::Bind(slot)));
                    (*id, slot)
                }
                Stage::Kernel(group) => {
                    let nests = scheduled.next().into_iter().flatten();
                    let output = match &graph[group.root()] {
                        node if matches!(node.op, Op::Update { .. }) => places[&node.args[0]],
                        _ => new(Storage::Computed(graph.ty(group.root()))),
                    };
                    steps.push(Step::Launch(Launch {
                        inputs: group.inputs.iter().map(|input| places[input]).collect(),
                        output,
                        variants: nests.map(|nest| self.register(nest)).collect(),
                        about: group.about(graph, self.launches),
                    }));
                    self.launches += 1;
                    (group.root(), output)
                }
                Stage::Control(id, bodies) => {
                    let Op::Control(control) = &graph[*id].op else {
                        unreachable!("the stage says so")
                    };
                    slots.extend(control.results.iter().map(|_| Storage::Result));
                    steps.push(Step::Call(Call {
                        kind: control.kind.clone(),
                        bodies: bodies.iter().map(|body| self.lower(body)).collect(),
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
        Procedure {
            signature: graph.signature(),
            inherited: graph.inherited(),
            guards: graph.guards().to_vec(),
            outputs: graph
                .outputs()
                .iter()
                .map(|(name, id)| (name.clone(), view(&places, *id)))
                .collect(),
            slots,
            steps,
        }
    }
}

//! Runs a grid: one block after another, and in a block each warp from one barrier to the next.
//!
//! The lanes of a warp run together. Where they diverge, those at the lowest address go first, and
//! lanes that reach the same instruction merge.

use std::collections::{BTreeMap, VecDeque};

use crate::Result;
use crate::instructions::Action;
use crate::kernel::{Kernel, Preset, Register};
use crate::memory::{Global, Shared};

pub const LANES: usize = 32;
/// A bit for each lane of a warp.
pub type Mask = u32;
/// A register's value in each lane.
pub type Lanes = [u64; LANES];

/// Asynchronous operations, in the groups that were committed.
pub struct Groups<T> {
    pub open: Vec<T>,
    committed: VecDeque<Vec<T>>,
}

impl<T> Groups<T> {
    fn new() -> Self {
        Self { open: Vec::new(), committed: VecDeque::new() }
    }

    pub fn commit(&mut self) {
        self.committed.push_back(std::mem::take(&mut self.open));
    }

    /// Removes all but the latest `pending` groups.
    pub fn wait(&mut self, pending: usize) -> impl Iterator<Item = T> {
        self.committed.drain(..self.committed.len().saturating_sub(pending)).flatten()
    }
}

pub struct Warp {
    pub registers: Vec<Lanes>,
    /// The number of lane 0 in the block.
    pub first_thread: usize,
    /// For each lane, the address and size of each `cp.async` that it has not waited for.
    pub copies: [Groups<(u64, usize)>; LANES],
    /// The addresses that unfinished `wgmma`s read, 16 bytes at each.
    pub products: Groups<u64>,
    /// The lanes that will run each instruction next.
    paths: BTreeMap<usize, Mask>,
    executed: u64,
}

/// What an instruction works on.
pub struct State<'a> {
    pub warp: &'a mut Warp,
    pub shared: &'a mut Shared,
    pub global: &'a mut Global,
    pub arguments: &'a [u64],
    /// The lanes that run it.
    pub active: Mask,
}

pub fn lanes_of(mask: Mask) -> impl Iterator<Item = usize> {
    (0..LANES).filter(move |lane| mask >> lane & 1 == 1)
}

impl State<'_> {
    /// Sets `target` in the active lanes.
    #[inline(always)]
    pub fn set(&mut self, target: Register, values: Lanes) {
        let register = &mut self.warp.registers[target];
        match self.active {
            Mask::MAX => *register = values,
            active => lanes_of(active).for_each(|lane| register[lane] = values[lane]),
        }
    }

    /// Sets `target` to `function` of `sources`, lane by lane.
    #[inline(always)]
    pub fn map<const N: usize>(
        &mut self,
        target: Register,
        sources: [Register; N],
        function: impl Fn([u64; N]) -> u64,
    ) {
        let (sources, mut values) = (sources.map(|it| &self.warp.registers[it]), [0; LANES]);
        for (lane, value) in values.iter_mut().enumerate() {
            *value = function(std::array::from_fn(|n| sources[n][lane]));
        }
        self.set(target, values);
    }
}

pub struct Grid {
    pub blocks: u32,
    pub shared_bytes: usize,
    pub arguments: Vec<u64>,
}

/// Returns how many instructions the warps executed.
pub fn run(kernel: &Kernel, grid: &Grid, global: &mut Global) -> Result<u64> {
    let warp = |first_thread| Warp {
        registers: vec![[0; LANES]; kernel.registers],
        first_thread,
        copies: std::array::from_fn(|_| Groups::new()),
        products: Groups::new(),
        paths: BTreeMap::new(),
        executed: 0,
    };
    let mut warps: Vec<_> = (0..kernel.threads).step_by(LANES).map(warp).collect();
    for block in 0..grid.blocks {
        warps.iter_mut().for_each(|warp| warp.start(kernel, block));
        run_block(kernel, grid, &mut warps, global)
            .map_err(|why| format!("block {block} of {}: {why}", kernel.name))?;
    }
    Ok(warps.iter().map(|warp| warp.executed).sum())
}

fn run_block(kernel: &Kernel, grid: &Grid, warps: &mut [Warp], global: &mut Global) -> Result {
    let (shared, arguments) = (&mut Shared::new(grid.shared_bytes), &grid.arguments);
    loop {
        let run =
            |warp| State { warp, shared, global, arguments, active: 0 }.run_to_barrier(kernel);
        let barriers = warps.iter_mut().map(run).collect::<Result<Vec<_>>>()?;
        if barriers.iter().any(|barrier| *barrier != barriers[0]) {
            return Err("the warps do not all reach the same barrier".into());
        }
        if barriers[0].is_none() {
            return Ok(());
        }
        shared.pass_barrier();
    }
}

impl Warp {
    fn start(&mut self, kernel: &Kernel, block: u32) {
        for (preset, &register) in &kernel.presets {
            self.registers[register] = match *preset {
                Preset::Literal(bits) => [bits; LANES],
                Preset::Thread => std::array::from_fn(|lane| (self.first_thread + lane) as u64),
                Preset::Block => [block.into(); LANES],
            };
        }
        self.copies.fill_with(Groups::new);
        self.products = Groups::new();
        self.resume(0, Mask::MAX >> (self.first_thread + LANES).saturating_sub(kernel.threads));
    }

    fn resume(&mut self, position: usize, lanes: Mask) {
        if lanes != 0 {
            *self.paths.entry(position).or_default() |= lanes;
        }
    }

    fn lanes_where(&self, (predicate, wanted): (Register, bool)) -> Mask {
        let values = self.registers[predicate].iter().rev();
        values.fold(0, |mask, value| mask << 1 | Mask::from((value & 1 == 1) == wanted))
    }
}

impl State<'_> {
    /// Runs the warp until it has passed a barrier, whose position it returns, or has ended.
    fn run_to_barrier(&mut self, kernel: &Kernel) -> Result<Option<usize>> {
        let is_collective = |position: usize| {
            matches!(kernel.instructions[position].action, Action::Collective(_) | Action::Barrier)
        };
        while let Some((&lowest, _)) = self.warp.paths.first_key_value() {
            let can_run = |(&at, &lanes): (&usize, &Mask)| {
                (lanes == Mask::MAX || !is_collective(at)).then_some((at, lanes))
            };
            let Some((mut position, lanes)) = self.warp.paths.iter().find_map(can_run) else {
                let text = &kernel.instructions[lowest].text;
                return Err(format!("only some lanes of a warp reach `{text}`"));
            };
            self.warp.paths.remove(&position);
            let merge = self.warp.paths.range(position..).next().map(|(&at, _)| at);
            loop {
                if Some(position) == merge || lanes != Mask::MAX && is_collective(position) {
                    self.warp.resume(position, lanes);
                    break;
                }
                let instruction = &kernel.instructions[position];
                let failed = |why| format!("{why}, at `{}`", instruction.text);
                self.active =
                    instruction.guard.map_or(lanes, |it| lanes & self.warp.lanes_where(it));
                position += 1;
                self.warp.executed += 1;
                match &instruction.action {
                    _ if self.active == 0 => {}
                    Action::Collective(_) | Action::Barrier if self.active != Mask::MAX => {
                        return Err(failed("only some lanes of a warp take part".into()));
                    }
                    Action::Independent(step) | Action::Collective(step) => {
                        step(self).map_err(failed)?
                    }
                    Action::Barrier => {
                        self.warp.resume(position, lanes);
                        return Ok(Some(position));
                    }
                    Action::Branch(target) => {
                        self.warp.resume(position, lanes & !self.active);
                        target.iter().for_each(|&target| self.warp.resume(target, self.active));
                        break;
                    }
                }
            }
        }
        Ok(None)
    }
}

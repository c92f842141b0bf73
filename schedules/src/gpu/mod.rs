//! The templates for GPUs, where a task is a block of threads.
//!
//! They get elements, prologues and epilogues from the same [`Scope`] as the CPU templates. A
//! scope's lanes are the few elements that one thread moves at once, and [`mapping`] spreads
//! threads over a tile. Blocks never wait for each other: a kernel that needs a grid-wide barrier
//! is launched several times, in phases.

mod accumulators;
mod attention;
mod compute;
mod decode;
mod depthwise;
mod invariant;
pub mod mapping;
mod masks;
mod matmul;
mod matvec;
mod operand;
mod scan;
mod scatter;
mod sort;
mod team;
mod tile;
mod unit;

use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::Template;
use anyshape_loops::{Builder, Nest, Val, WARP};
use anyshape_program::Variant;

use crate::kernel::{Job, Summary};
use crate::scope::Scope;
use crate::{Target, rows};
pub use team::Team;

/// Threads in a block, where nothing else decides. Eight such blocks fill a multiprocessor.
const THREADS: i64 = 256;

/// About as many blocks as an A100 or an H100 has multiprocessors. It is not read from the device,
/// so that the order of a sum is the same on all of them.
const ENOUGH_BLOCKS: i64 = 128;

/// Elements that a thread moves at once: 16 bytes of `f32`.
pub const LANES: u16 = 4;

/// How many elements of this type a thread moves at once, if the sizes allow it.
fn widest(dtype: DType) -> u16 {
    if dtype.size() <= 2 { 2 * LANES } else { LANES }
}

pub fn schedule(job: Job<'_>) -> Vec<(Nest, Variant)> {
    let mut variants = Variants { job, written: Vec::new() };
    match job.group.template(job.graph) {
        Some(Template::MatMul) => matmul::schedule(&mut variants),
        Some(Template::Attention) => attention::schedule(&mut variants),
        Some(Template::Depthwise) => depthwise::schedule(&mut variants),
        Some(Template::Softmax) => by_rows(&mut variants, rows::softmax),
        Some(Template::Norm) => by_rows(&mut variants, rows::norm),
        Some(Template::Scatter) => variants.add(Case::always(THREADS), scatter::scatter),
        Some(Template::Scan) => variants.add(Case::always(THREADS), scan::scan),
        Some(Template::Sort) => variants.add(Case::always(THREADS), sort::sort),
        Some(Template::Update) => variants.add(Case::always(THREADS), compute::update),
        Some(Template::Winograd | Template::TopK | Template::OuterScan | Template::Kth) => {
            unreachable!("the passes leave none for a GPU")
        }
        None => compute::schedule(&mut variants),
    }
    variants.written
}

/// The sizes that one variant of a kernel serves, and its block size.
#[derive(Clone)]
struct Case {
    when: Cond,
    /// A further condition on the sizes, which the kernel assumes in order to prove that accesses
    /// are aligned.
    aligned: Cond,
    threads: i64,
    /// Threads have vectors along this extent if it is a whole number of them, and else scalars.
    vectors_along: Dim,
    /// The longest vector to try, if not the widest of the result's type.
    lanes: Option<u16>,
}

impl Case {
    fn always(threads: i64) -> Self {
        Self {
            when: Cond::TRUE,
            aligned: Cond::TRUE,
            threads,
            vectors_along: Dim::ONE,
            lanes: None,
        }
    }
}

/// The kernels of one group, in the order in which they are tried.
struct Variants<'g> {
    job: Job<'g>,
    written: Vec<(Nest, Variant)>,
}

impl Variants<'_> {
    /// Writes a kernel, unless it could never run.
    fn add(&mut self, case: Case, template: impl FnOnce(&Scope<'_>) -> Summary) {
        let facts = self.job.graph.facts();
        let when = facts.simplify_cond(&(case.when & case.aligned.clone()));
        let covered = self.written.iter().any(|(_, v)| v.when == Cond::TRUE || v.when == when);
        if covered || when == Cond::FALSE {
            return;
        }
        let facts = facts.assuming(&case.aligned);
        let longest = case.lanes.unwrap_or(widest(self.job.graph.dtype(self.job.group.root())));
        let is_whole =
            |&lanes: &u16| facts.proves(&case.vectors_along.modulo(i64::from(lanes)).equals(0));
        let lanes = [longest, LANES].into_iter().find(is_whole).unwrap_or(1);
        let target = Target { lanes, ..self.job.target };
        let builder = Builder::for_gpu(case.threads as u32);
        let (nest, variant) = Job { target, ..self.job }
            .write_with(builder, |scope| template(&Scope { facts, ..scope.clone() }));
        self.written.push((nest, Variant { when, ..variant }));
    }
}

/// Adds the variants of a row-wise template. A warp takes a short row. A whole block takes a long
/// row, or a row when there are few, which then finishes sooner.
fn by_rows(variants: &mut Variants<'_>, template: fn(&Scope<'_>) -> Summary) {
    let Job { graph, group, .. } = variants.job;
    let mut outer = graph.shape(group.head());
    let length = outer.pop().expect("it has an axis");
    let vectors = length.ceil_div(i64::from(widest(graph.dtype(group.root())))).as_const();
    let threads = vectors.map_or(THREADS, |n| power_of_two(n).min(THREADS));
    let few = 8 * ENOUGH_BLOCKS;
    let many =
        outer.iter().product::<Dim>().gt(few) | (vectors.is_none() || threads <= WARP).into();
    let short = length.le(team::LONGEST_FOR_WARP) & many;
    for (size, threads, when) in [(WARP, THREADS, short), (threads, threads, Cond::TRUE)] {
        let case = Case { when, vectors_along: length.clone(), ..Case::always(threads) };
        variants.add(case, |scope| template(&Team::join(scope, size)));
    }
}

/// The least power of two that is at least `number`.
fn power_of_two(number: i64) -> i64 {
    (number.max(1) as u64).next_power_of_two() as i64
}

/// The least multiple of `step` that is at least `number`, and above 0.
fn round_up(number: i64, step: i64) -> i64 {
    (number.max(1) + step - 1) / step * step
}

/// Runs `body` in one thread for each of `count` positions. Gives the number of blocks.
fn each_position<'k>(
    scope: &Scope<'k>,
    block: Val<'k>,
    count: &Dim,
    body: impl FnOnce(Val<'k>),
) -> Dim {
    let (b, threads) = (scope.builder(), scope.builder().threads());
    let position = block * threads + b.thread();
    b.when(position.lt(scope.int(count)), || body(position));
    count.ceil_div(threads)
}

/// A [`Summary`] without an estimate of the work, which a GPU launch does not use.
fn summary(schedule: impl Into<String>, tasks: Dim) -> Summary {
    Summary { schedule: schedule.into(), tasks, work: Dim::ZERO }
}

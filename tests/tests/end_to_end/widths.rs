//! Every template at each fixed width, in every element type and at every CPU level.
//!
//! A fixed width makes the mask of a row's last vector a constant, which a back end treats apart.
//! Each kernel runs between canaries, and the two back ends must give the same bits.

use anyshape::{Cpu, DType};
use anyshape_codegen::Backend;
use anyshape_core::TensorType;
use anyshape_graph::{Graph, Op, Stage};
use anyshape_passes::Device;
use anyshape_passes::precision::{self, Lowered};
use anyshape_schedules::{Target, schedule};
use anyshape_tests::checked::Checked;
use anyshape_tests::{announce, inputs, optimized, parse, sweep_size};

/// Each makes `%z: SHAPE` of the input `%x`, which has the shape before it. `W` is the width, and `T`
/// the element type. `%x` and `%z` are `f32`, and are stored as `T`.
const TEMPLATES: &[(&str, &str, &str)] = &[
    ("3, W", "3, W", "%b: f32[3, 1] = random seed 1 scale 2; %z = add %x, %b"),
    ("W, 19", "19, W", "%z = transpose %x axes [1, 0]"),
    ("3, 5, W", "3, 1, W", "%z = reduce %x with add axes [1]"),
    ("3, W", "3, 1", "%z = reduce %x with add axes [1]"),
    ("3, W", "4, W", "%at: i64[4] = constant [2, 0, 1, 0]; %z = gather %x, %at axis 0"),
    ("3, W", "3, W + 3", "%one: f32[] = fill 1; %z: f32[3, W + 3] = pad %x, %one before [0, 2]"),
    ("3, 2*W", "3, W", "%z: f32[3, W] = slice %x starts [0, 1] steps [1, 2]"),
    (
        "3, W",
        "3, W",
        "%at: i64[3, 1] = constant [2, 1, 0]; %s = scatter %stored, %at, %stored; %z: f32[3, W] = cast %s",
    ),
    ("3, W", "3, W", "%z = scan %x with add"),
    ("3, W", "3, W", "%s = sort %x; %z: f32[3, W] = cast %s"),
    (
        "3, W + 2",
        "3, W",
        "%s = sort %x; %k: i64[3, W] = slice %s starts [0, 0] steps [1, 1]; %z: f32[3, W] = cast %k",
    ),
    (
        "3, W",
        "3, W",
        "%t = transpose %x axes [1, 0]; %s = scan %t with add; %z = transpose %s axes [1, 0]",
    ),
    ("3, W", "3, W", "%z: f32[3, W] = slice %x starts [0, W - 1] steps [1, -1]"),
    ("W, W", "W, W", "%d: f64[W, W] = cast %x; %p = matmul %d, %d; %z: f32[W, W] = cast %p"),
    (
        "W, W",
        "W, W",
        "%a: u8[W, W] = cast %x; %b: i8[W, W] = cast %x; %p = matmul %a, %b; %z: f32[W, W] = cast %p",
    ),
    ("3, 9", "3, W", "%at: i64[W] = random seed 1 scale 4 offset 4; %z = kth %x, %at"),
    ("3, W", "3, W", "%s = softmax %x; %c: f32[] = fill 50; %z = mul %s, %c"),
    ("3, W", "3, W", "%z = layer_norm %x epsilon 0.1"),
    ("2, 16", "2, W", DENSE),
    ("15, 16", "15, W", DENSE),
    ("W, W", "W, W", "%z = matmul %x, %x"),
    (
        "3, 16",
        "3, W",
        "%a: u8[3, 16] = cast %x; %w: i8[16, W] = random seed 1 scale 3; %p = matmul %a, %w; %z: f32[3, W] = cast %p",
    ),
    ("2, 32", "2, W", CODES),
    ("3, 32", "3, W", CODES),
    ("2, W", "2, W", ATTENTION),
    ("5, W", "5, W", ATTENTION),
    (
        "1, 2, 3, W",
        "1, 2, 3, W",
        "%w: f32[3, 3, W] = random seed 1 scale 1; %z: f32[1, 2, 3, W] = depthwise %x, %w strides [1, 1] dilations [1, 1] before [1, 1] groups W",
    ),
    (
        "1, W, 2, 3",
        "1, 1, 2, W",
        "%w: f32[W, W, 3, 3] = random seed 1 scale 0.2; %c: f32[1, W, 1, 2] = conv %x, %w strides [2, 2] dilations [1, 1] before [1, 1] groups 1; %z = transpose %c axes [0, 2, 3, 1]",
    ),
    (
        "1, 32, 2, 3",
        "1, 2, 3, W",
        "%w: f32[W, 32, 3, 3] = random seed 1 scale 0.2; %c: f32[1, W, 2, 3] = conv %x, %w strides [1, 1] dilations [1, 1] before [1, 1] groups 1; %z = transpose %c axes [0, 2, 3, 1]",
    ),
    ("3, W", "3, W", UPDATE),
];

const DENSE: &str = "%w: f32[16, W] = random seed 1 scale 1; %z = matmul %x, %w";
const CODES: &str = "%w: f32[32, W] = random seed 1 scale 1; %z = matmul %x, %w";
const ATTENTION: &str =
    "%k = transpose %x axes [1, 0]; %p = matmul %x, %k; %s = softmax %p; %z = matmul %s, %x";
const UPDATE: &str = "%z = abs %x";

#[derive(Clone, Copy, Debug)]
struct Case {
    template: usize,
    dtype: DType,
    width: usize,
    cpu: Cpu,
}

impl Case {
    fn graph(self) -> Graph {
        let (from, to, body) = TEMPLATES[self.template];
        let text = format!(
            "%stored: T[{from}] = input x; %x: f32[{from}] = cast %stored; {body}
             %y: T[{to}] = cast %z; output y = %y"
        );
        let text = text.replace('W', &self.width.to_string()).replace('T', self.dtype.name());
        let mut graph = parse(&text.replace(';', "\n"));
        if body == CODES {
            let codes =
                Lowered::BlockQuantized { bits: 4, int8_activations: from.starts_with('3') };
            let prepared = precision::prepare(&graph).unwrap();
            graph = precision::lower(&prepared, &mut std::iter::repeat(codes)).unwrap();
        } else if body == UPDATE {
            let ty = TensorType::new(self.dtype, [7.into(), self.width.into()]);
            let args = [graph.input("cache", ty), graph.outputs()[0].1];
            let updated = graph.add(Op::Update { axis: 0, start: 2.into() }, &args).unwrap();
            graph = graph.with_outputs([updated]);
        }
        graph
    }

    fn check(self) {
        let graph = self.graph();
        if !self.cpu.runs_here() {
            return self.check_code(&graph);
        }
        let inputs = inputs(&graph, &[]);
        let [ours, theirs] = [Backend::Llvm, Backend::Cranelift]
            .map(|backend| Checked::compiled(&graph, self.cpu, backend).run(&inputs).remove(0));
        let same = |(a, b): (anyshape_core::Scalar, anyshape_core::Scalar)| {
            a == b || a.to_f64().is_nan() && b.to_f64().is_nan()
        };
        assert!(ours.scalars().zip(theirs.scalars()).all(same), "{self:?}: {ours} and {theirs}");
    }

    /// A store with a constant mask is what LLVM miscompiles. The tests of the back ends read the
    /// assembly of what replaces it.
    fn check_code(self, graph: &Graph) {
        let fused = anyshape_passes::fuse(optimized(graph).0, Device::Cpu);
        for stage in &fused.stages {
            let Stage::Kernel(group) = stage else { continue };
            let variants = schedule(&fused.graph, group, Target::whole(self.cpu));
            let nests = Vec::from_iter(variants.into_iter().map(|(nest, _)| nest));
            let listing = anyshape_codegen::listing(Backend::Llvm, self.cpu, &nests).unwrap();
            let is_suspect =
                |line: &&str| line.contains("@llvm.masked.store") && line.contains("<i1 ");
            assert_eq!(listing.lines().find(is_suspect), None, "{self:?}");
        }
    }
}

fn check_all(cases: &[Case]) {
    for cpu in Cpu::ALL.iter().filter(|cpu| !cpu.runs_here()) {
        announce(&format!("NOT TESTED: this machine cannot run {cpu}, so its code is only read"));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for share in cases.chunks(cases.len().div_ceil(threads)) {
            scope.spawn(|| share.iter().for_each(|case| case.check()));
        }
    });
}

fn cases(dtypes: &[DType], widths: impl Iterator<Item = usize>, cpus: &[Cpu]) -> Vec<Case> {
    let mut all = Vec::new();
    for (width, template) in widths.flat_map(|it| (0..TEMPLATES.len()).map(move |n| (it, n))) {
        for &dtype in dtypes {
            all.extend(cpus.iter().map(|&cpu| Case { template, dtype, width, cpu }));
        }
    }
    all
}

#[test]
fn one_element_past_a_whole_vector() {
    check_all(&cases(&[DType::U8, DType::F16], [17, 33].into_iter(), &[Cpu::V4]));
}

#[test]
fn a_sample_of_every_template_width_type_and_level() {
    let mut all = cases(DType::ALL, 1..=130, Cpu::ALL);
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    check_all(&all[..sweep_size(400, all.len())]);
}

//! At ordinary sizes there are enough tasks for 64 threads to share evenly.

use anyshape::Cpu;
use anyshape_core::dim::Env;
use anyshape_graph::Stage;
use anyshape_passes::Device;
use anyshape_schedules::{Target, schedule};
use anyshape_tests::{optimized, parse};

const THREADS: i64 = 64;

/// Tasks are of about one size, so the busiest thread decides the time.
fn expect_balance(text: &str, syms: &[i64]) {
    let fused = anyshape_passes::fuse(optimized(&parse(text)).0, Device::Cpu);
    let env = Env { syms, indices: &[THREADS] };
    let anchors = fused.stages.iter().filter_map(|stage| match stage {
        Stage::Kernel(group) if fused.graph[group.head()].op.is_anchor() => Some(group),
        _ => None,
    });
    let targets = [Cpu::V3, Cpu::V4].map(Target::whole);
    let nests: Vec<_> = anchors
        .flat_map(|group| targets.map(|target| schedule(&fused.graph, group, target)))
        .collect();
    assert!(!nests.is_empty());
    for variants in nests {
        let (_, variant) =
            variants.iter().find(|(_, variant)| variant.when.eval(env) == Some(true)).unwrap();
        let tasks = variant.tasks.eval(env).unwrap();
        let busiest = (tasks + THREADS - 1) / THREADS;
        assert!(
            3 * tasks >= 2 * THREADS * busiest,
            "{tasks} tasks at {syms:?} in {}",
            variant.schedule
        );
    }
}

#[test]
fn matmul() {
    for (cols, rows) in [(384, 128), (768, 77), (768, 512), (3072, 33), (3072, 1)] {
        let text = format!(
            "%x: f32[m, 64] = input x\n %w: f32[64, {cols}] = random seed 1 scale 1\n %y = matmul %x, %w\n output y = %y"
        );
        expect_balance(&text, &[rows]);
    }
}

#[test]
fn attention() {
    let text =
        "%x: f32[heads, seq, 64] = input x\n %k = transpose %x axes [0, 2, 1]\n %s = matmul %x, %k
                %w = softmax %s\n %y = matmul %w, %x\n output y = %y";
    [[12, 128], [1, 1500], [96, 61]].iter().for_each(|syms| expect_balance(text, syms));
}

#[test]
fn convolution() {
    for (channels, kernel, groups, size) in
        [(64, 3, 1, 112), (64, 1, 1, 56), (256, 1, 1, 14), (96, 3, 96, 56)]
    {
        let text = format!(
            "%x: f32[batch, {channels}, h, w] = input x
             %w: f32[{channels}, {}, {kernel}, {kernel}] = random seed 1 scale 1
             %y: f32[batch, {channels}, h, w] = conv %x, %w strides [1, 1] dilations [1, 1] before [{pad}, {pad}] groups {groups}
             output y = %y",
            channels / groups,
            pad = kernel / 2,
        );
        expect_balance(&text, &[1, size, size]);
    }
}

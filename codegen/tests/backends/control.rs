//! Tests of control flow: loops, branches, variables and failure.

use anyshape_core::DType;
use anyshape_loops::Role;
use anyshape_targets::Cpu;

use crate::harness::{Case, Draft, LANES, check, dtypes, edges};

#[test]
fn variables_carry_every_type_round_a_loop() {
    let case = |cpu, dtype, lanes: u16| {
        let draft = Draft::new(cpu);
        let (input, output) = (draft.buffer(Role::Input, edges(dtype)), draft.output(dtype, 32));
        let b = &draft.b;
        let [newest, older] = [0, 1].map(|at| b.var(b.load(input, b.index(at), lanes, None)));
        b.range(b.dim(0), b.dim(1), |i| {
            b.when((i % 3).ne(0), || {
                b.set(older, b.get(newest));
                b.set(newest, b.load(input, i, lanes, None));
            });
        });
        b.store(output, b.index(0), b.get(newest), None);
        b.store(output, b.index(16), b.get(older), None);
        draft.calls([[0, 0], [5, -5], [3, 4], [4, 5], [2, 16]].map(|dims| (dims.to_vec(), 0..0)))
    };
    check(|cpu| dtypes().flat_map(|dtype| LANES.map(|lanes| case(cpu, dtype, lanes))).collect());
}

/// Counts the primes below each task's number in scratch, and fails if it finds `dim 0` of them.
fn sieve(cpu: Cpu) -> Case {
    let draft = Draft::new(cpu);
    let (is_prime, counts) =
        (draft.buffer(Role::Scratch, [false; 40]), draft.output(DType::I64, 40));
    let b = &draft.b;
    b.tasks(|end| {
        b.range(0, end, |n| b.store(is_prime, n, n.ge(2), None));
        b.store(counts, end, b.index(0), None);
        b.range(0, end, |n| {
            b.when(b.load(is_prime, n, 1, None), || {
                b.range(2, (end - 1) / n + 1, |k| {
                    b.store(is_prime, k * n, b.constant(false), None)
                });
                let count = b.load(counts, end, 1, None) + 1;
                let stop = || {
                    b.fail(u32::MAX, -n);
                    b.store(counts, end, b.index(-1), None);
                };
                b.branch(count.eq(b.dim(0)), stop, || b.store(counts, end, count, None));
            });
        });
    });
    draft.calls([(0, 0..40), (9, 0..40), (0, 17..19), (1, 7..7)].map(|(n, tasks)| (vec![n], tasks)))
}

#[test]
fn nested_blocks_and_failure() {
    check(|cpu| {
        let (empty, failing) = (Draft::new(cpu), Draft::new(cpu));
        failing.b.fail(3, failing.b.dim(0));
        let call = || [(vec![i64::MIN], 0..1)];
        vec![sieve(cpu), empty.calls(call()), failing.calls(call())]
    });
}

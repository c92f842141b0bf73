//! The CPU template for sorting long rows: a least-significant-digit radix sort on the bytes of the
//! keys, which is stable.

use anyshape_core::{Cond, DType, Dim};
use anyshape_graph::{Op, Physical};
use anyshape_loops::{Buf, Val};

use crate::kernel::{Job, Summary};
use crate::keys::{key_type, to_key};
use crate::scope::Scope;
use crate::serial::{each_row, put_positions};

const BUCKETS: i64 = 256;

/// The leading bits of a key by which a top-k first drops most of a row. For floats they reach into the mantissa.
const SIEVE_BITS: i64 = 11;

/// Whether the rows are long enough to repay a walk over the buckets for each byte.
pub fn is_worthwhile(job: Job<'_>) -> Cond {
    let ty = job.graph.ty(job.graph[job.group.root()].args[0]);
    ty.shape[ty.shape.len() - 1].ge(8 * key_type(ty.dtype).size())
}

/// The radix sort. Keys and positions alternate between the two halves of their scratch buffers.
pub fn sort(scope: &Scope<'_>) -> Summary {
    let (b, graph, node) = (scope.builder(), scope.kernel.graph, scope.kernel.group.root());
    let (arg, dtype) = (graph[node].args[0], key_type(graph.dtype(graph[node].args[0])));
    let length = &graph.shape(arg).pop().expect("the operator has an axis");
    let summary = each_row(scope, 0, |scope, leading, wanted| {
        let [keys, order] =
            [dtype, DType::I64].map(|dtype| scope.kernel.scratch(dtype, length * 2));
        let (counts, half) = (scope.kernel.scratch(DType::I64, BUCKETS), scope.int(length));
        scope.each_vector(length, |scope, at| {
            scope.store(keys, &at, key_at(scope, leading, &at));
            scope.store(order, &at, scope.int(&at));
        });
        let is_top_k = !matches!(graph[node].op, Op::Sort { .. }) && dtype.size() > 1;
        let count =
            if is_top_k { sieve(scope, [keys, order], half, scope.int(wanted)) } else { half };
        let source = b.var(b.index(0));
        b.range(0, dtype.size() as i64, |byte| {
            let (from, shift) = (b.get(source), (byte * 8).cast(dtype));
            let bucket = |at| (read(keys, from + at) >> shift).cast(DType::U8).cast(DType::I64);
            // Gives a bucket's count, and adds one to it.
            let next = |bucket| {
                let before = read(counts, bucket);
                b.store(counts, bucket, before + 1, None);
                before
            };
            scope
                .each_vector(&Dim::from(BUCKETS), |scope, at| scope.store(counts, &at, b.index(0)));
            b.long_range(count, |at| _ = next(bucket(at)));
            // Small integers agree in most of their bytes.
            b.when(read(counts, bucket(b.index(0))).lt(count), || {
                let start = b.var(half - from);
                b.range(0, BUCKETS, |bucket| {
                    let (first, size) = (b.get(start), read(counts, bucket));
                    b.store(counts, bucket, first, None);
                    b.set(start, first + size);
                });
                b.long_range(count, |at| {
                    let to = next(bucket(at));
                    [keys, order]
                        .into_iter()
                        .for_each(|buf| b.store(buf, to, read(buf, from + at), None));
                });
                b.set(source, half - from);
            });
        });
        put_positions(scope, (leading, wanted), order, b.get(source));
    });
    let work = &summary.tasks * length * (64 * dtype.size());
    Summary { schedule: "a row at a time, by radix".into(), work, ..summary }
}

/// Moves the `wanted` least of `count` keys to the front, in their order and with the others that have the same
/// leading bits. Returns how many those are.
fn sieve<'k>(
    scope: &Scope<'k>,
    [keys, order]: [Buf; 2],
    count: Val<'k>,
    wanted: Val<'k>,
) -> Val<'k> {
    let (b, buckets) = (scope.builder(), 1i64 << SIEVE_BITS);
    let (counts, kept) = (scope.kernel.scratch(DType::I32, buckets), b.var(count));
    let bucket = |key: Val<'k>| {
        (key >> (8 * b.element_type(keys).size() as i64 - SIEVE_BITS)).cast(DType::I64)
    };
    b.when((wanted * 2).le(count) & count.ge(buckets) & count.le(i64::from(i32::MAX)), || {
        scope
            .each_vector(&buckets.into(), |scope, at| scope.store(counts, &at, b.zero(DType::I32)));
        b.long_range(count, |at| {
            let own = bucket(read(keys, at));
            b.store(counts, own, read(counts, own) + 1, None);
        });
        let [seen, last] = [(); 2].map(|()| b.var(b.index(0)));
        b.range(0, buckets, |own| {
            b.set(seen, b.get(seen) + read(counts, own).cast(DType::I64));
            b.set(last, b.get(last) + b.get(seen).lt(wanted).cast(DType::I64));
        });
        b.set(kept, b.index(0));
        b.long_range(count, |at| {
            let (key, to) = (read(keys, at), b.get(kept));
            b.store(keys, to, key, None);
            b.store(order, to, at, None);
            b.set(kept, to + bucket(key).le(b.get(last)).cast(DType::I64));
        });
    });
    b.get(kept)
}

/// The key of an element of the row that the kernel sorts. The least key comes first.
pub fn key_at<'k>(scope: &Scope<'k>, leading: &[Dim], at: &Dim) -> Val<'k> {
    let node = &scope.kernel.graph[scope.kernel.group.root()];
    let (Op::Sort { descending } | Op::Physical(Physical::TopK { descending, .. })) = node.op
    else {
        unreachable!("scheduled for sorts only")
    };
    let key = to_key(scope.value(node.args[0], &[leading, std::slice::from_ref(at)].concat()));
    if descending { !key } else { key }.splat(scope.lanes())
}

fn read(buf: Buf, at: Val<'_>) -> Val<'_> {
    at.builder.load(buf, at, 1, None)
}

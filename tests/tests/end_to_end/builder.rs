//! What the builder has beyond NumPy's functions, against plain loops.

use anyshape::DType::{Bool, F32, F64, I32, I64, U8};
use anyshape::{Attention, Backend, Conv, Csr, Dim, Expr, Graph, Options, Tensor, Value, s};
use anyshape_core::AlignedBytes;
use anyshape_tests::{backends, call, difference, optimized, parse, seeded, simulator};
use ndarray::{Array, Array1, Array2, Array3, Array4, ArrayView2, Dimension, array};

fn tensor<T: anyshape::Element, D: Dimension>(array: &Array<T, D>) -> Tensor {
    array.try_into().unwrap()
}

fn random<D: Dimension>(shape: &[usize]) -> Array<f32, D> {
    let seed = shape.iter().fold(1, |seed, &size| seed * 31 + size as u64);
    (&seeded(F32, shape, &mut fastrand::Rng::with_seed(seed))).try_into().unwrap()
}

/// Compiles `y` once for each back end and for a GPU. Each call is its inputs, and then what it must give.
fn check<const N: usize>(y: &Value, calls: impl IntoIterator<Item = [Tensor; N]> + Clone) {
    for options in backends().into_iter().chain([simulator()]) {
        let model = y.graph().compile_with([("y", y.clone())], &options).unwrap();
        for tensors in calls.clone() {
            let (inputs, expected) = tensors.split_at(N - 1);
            assert_eq!(difference(&call(&model, inputs).unwrap(), expected), None, "{inputs:?}");
        }
    }
}

fn failure(y: &Value, inputs: &[Tensor]) -> String {
    call(&y.graph().compile([("y", y.clone())]).unwrap(), inputs).unwrap_err().to_string()
}

#[test]
fn compute_with_nested_reductions_edges_and_lookups() {
    let g = Graph::new();
    let (x, order) = (g.input("x", F32, ("n", "m")), g.input("order", I32, ["n"]));
    let [n, m] = x.dims();
    let y = g.compute((&n, &m), |[i, j]| {
        // This is written outside the reduction that uses it.
        let peak = Expr::max(&m, |k| x.at([i, k]));
        let left = (j - 1).within(&m).select(x.at((i, j - 1)), 0.5);
        Expr::sum(i + 1, |r| x.at([r, j]) * &peak) + left + x.at((order.at([i]), -1)) * j
    });
    let case = |(n, m): (usize, usize)| {
        let (x, order): (Array2<f32>, _) =
            (random(&[n, m]), Array1::from_iter((1..=n as i32).map(|i| -i)));
        let y = Array2::from_shape_fn((n, m), |(i, j)| {
            let peak = x.row(i).fold(f32::MIN, |a, &b| a.max(b));
            let left = if j > 0 { x[[i, j - 1]] } else { 0.5 };
            (0..=i).map(|r| x[[r, j]] * peak).sum::<f32>() + left + x[[n - 1 - i, m - 1]] * j as f32
        });
        [tensor(&x), tensor(&order), tensor(&y)]
    };
    check(&y, [(0, 3), (1, 1), (5, 17), (33, 8)].map(case));
}

#[test]
fn an_index_out_of_range_fails_the_call_and_names_the_line() {
    let g = Graph::new();
    let (x, v) = (g.input("x", F32, ["n"]), g.input("v", F32, ["m"]));
    let (y, line) = (g.compute(x.shape(), |i| x.at([&i[0] - 1])), line!());
    let [three, none] = [3, 0].map(|n| tensor(&Array1::<f32>::ones(n)));
    let expected = format!("builder.rs:{line}` failed: index -1 is out of range");
    assert!(failure(&y, &[three.clone(), none.clone()]).contains(&expected));
    let cycled = g.compute(x.shape(), |i| v.at([&i[0] % v.dim(0)]));
    assert!(failure(&cycled, &[three.clone(), none.clone()]).contains("division by zero"));
    let shares = g.constant(x.dim(0) / v.dim(0));
    assert!(failure(&shares, &[three, none]).contains("`v` axis 0 is 0"));
}

#[test]
fn sparse_times_dense() {
    for columns in [None, Some(1), Some(37)] {
        let g = Graph::new();
        let (data, indices) = (g.input("data", F32, ["nnz"]), g.input("indices", I32, ["nnz"]));
        let a = Csr::new(&data, &indices, &g.input("indptr", I64, [-1]));
        let y = a.matmul(g.input("x", F32, vec![-1; 1 + usize::from(columns.is_some())]));
        let case = |(rows, depth, least): (usize, usize, f32)| {
            let dense =
                random::<ndarray::Ix2>(&[rows, depth]).mapv(|x| if x < least { 0.0 } else { x });
            let stored = || dense.indexed_iter().filter(|(_, x)| **x != 0.0);
            let before = |row| stored().filter(|((i, _), _)| *i < row).count() as i64;
            let x: Array2<f32> = random(&[depth, columns.unwrap_or(1)]);
            let shaped =
                |a: Array2<f32>| columns.map_or(tensor(&a.column(0).to_owned()), |_| tensor(&a));
            [
                tensor(&Array1::from_iter(stored().map(|(_, &x)| x))),
                tensor(&Array1::from_iter(stored().map(|((_, j), _)| j as i32))),
                tensor(&Array1::from_iter((0..=rows).map(before))),
                shaped(x.clone()),
                shaped(dense.dot(&x)),
            ]
        };
        let calls = [(0, 4, 0.0), (3, 5, 9.0), (19, 7, 1.5), (40, 90, -1.0)].map(case);
        check(&y, calls.clone());

        let spoiled = |indices: [i32; 2], indptr: [i64; 3]| {
            let [indices, indptr] =
                [tensor(&Array1::from_iter(indices)), tensor(&Array1::from_iter(indptr))];
            failure(&y, &[tensor(&array![1f32, 2.0]), indices, indptr, calls[1][3].clone()])
        };
        assert!(spoiled([0, 5], [0, 1, 2]).contains("index 5 is out of range"));
        assert!(spoiled([-1, 0], [0, 1, 2]).contains("index -1 is out of range"));
        assert!(spoiled([0, 1], [0, 2, 1]).contains("out of range"));
        assert!(spoiled([0, 1], [0, 1, 3]).contains("out of range"));
    }
}

#[test]
fn convolution() {
    let w: Array4<f32> = random(&[4, 1, 3, 2]);
    let options = Conv::new().strides([2, 1]).dilations([1, 2]).padding([1], [0, 2]).groups(2);
    let y = Graph::new().input("x", F32, ("b", 2, "h", "w")).conv(tensor(&w), options);
    let case = |(h, width): (usize, usize)| {
        let x: Array4<f32> = random(&[2, 2, h, width]);
        let y = Array4::from_shape_fn((2, 4, (h - 2) / 2 + 1, width + 1), |(b, f, i, j)| {
            let tap = |((p, q), weight): ((usize, usize), &f32)| {
                let at = [b, f / 2, (2 * i + p).wrapping_sub(1), (j + 2 * q).wrapping_sub(1)];
                x.get(at).map_or(0.0, |x| x * weight)
            };
            w.slice(ndarray::s![f, 0, .., ..]).indexed_iter().map(tap).sum::<f32>()
        });
        [tensor(&x), tensor(&y)]
    };
    check(&y, [(2, 1), (7, 9), (8, 20)].map(case));
}

#[test]
fn attention_is_one_kernel() {
    let g = Graph::new();
    let (q, k) = (g.input("q", F32, (2, "m", 8)), g.input("k", F32, (2, "n", 8)));
    let (v, seen) = (g.input("v", F32, (2, "n", 5)), g.input("seen", Bool, ["n"]));
    let y = q.attention(&k, &v, Attention::new().causal().mask(&seen));
    let graph = optimized(&parse(&g.to_text([("y", y.clone())]).unwrap())).0.outline().to_string();
    assert!(graph.contains("= attention") && !graph.contains("softmax"), "{graph}");
    let case = |(m, n): (usize, usize)| {
        let [q, k, v]: [Array3<f32>; 3] =
            [[2, m, 8], [2, n, 8], [2, n, 5]].map(|shape| random(&shape));
        let seen = Array1::from_shape_fn(n, |j| j % 3 != 1);
        let y = Array3::from_shape_fn((2, m, 5), |(b, i, e)| {
            let keys = || (0..=i + n - m).filter(|&j| seen[j]);
            let score = |j| (0..8).map(|d| q[[b, i, d]] * k[[b, j, d]]).sum::<f32>();
            let weight = |j| (score(j) / 8f32.sqrt()).exp();
            keys().map(|j| weight(j) * v[[b, j, e]]).sum::<f32>() / keys().map(weight).sum::<f32>()
        });
        [tensor(&q), tensor(&k), tensor(&v), tensor(&seen), tensor(&y)]
    };
    check(&y, [(1, 1), (1, 9), (20, 33)].map(case));
}

#[test]
fn branches_and_loops_nest_and_change_sizes() {
    let g = Graph::new();
    let (start, scale) = (g.input("start", I64, ()), g.input("scale", I64, ["n"]));
    let [_, path] = g.while_loop(
        [start.clone(), start.expand_dims(0)],
        |[now, _]| now.ne(1),
        |[now, path]| {
            let next = g.cond(&now % 2, || &now * scale.get(s![0]) + 1, || now.floor_divide(2));
            let path = g.concatenate([path, next.expand_dims(0)], 0);
            [next, path]
        },
    );
    let y = g.cond(path.size().gt(7), || path.get(s![path.gt(9)]), || -&path);
    let case = |(start, path): (i64, &[i64])| {
        [Tensor::scalar(start.into()), tensor(&array![3i64]), tensor(&Array1::from(path.to_vec()))]
    };
    check(&y, [(1, &[-1][..]), (5, &[-5, -16, -8, -4, -2, -1]), (6, &[10, 16])].map(case));
}

#[test]
fn samples_have_their_distributions_and_repeat_only_from_run_to_run() {
    let g = Graph::with_default_float(F64);
    let (n, rng) = (g.input("like", U8, ["n"]).size(), g.rng(1));
    let (uniform, normal) = (rng.uniform([&n]), rng.normal([&n]));
    let draw = |so_far| g.concatenate([so_far, rng.uniform([1])], 0);
    let looped = g.while_loop(g.zeros([0], F64), |so_far| g.constant(so_far.size().lt(3)), draw);
    let others = [rng.uniform([3]), g.rng(2).uniform([3]), uniform.get(s![..3]), looped];
    let moments = [
        uniform.mean(..),
        uniform.var(.., 0) * 12,
        normal.mean(..),
        normal.var(.., 0),
        normal.pow(4).mean(..) / 3,
    ];
    let outputs = [("moments", g.stack(moments, 0)), ("firsts", g.concatenate(others, 0))];
    let two_calls = |options: Options| {
        let model = g.compile_with(outputs.clone(), &options).unwrap();
        [0, 1].map(|_| call(&model, &[tensor(&Array1::<u8>::zeros(1 << 20))]).unwrap())
    };
    let calls = two_calls(Options::new());
    assert_eq!(calls, two_calls(Options::new().threads(1)));
    for (found, expected) in
        calls[0][0].as_slice::<f64>().unwrap().iter().zip([0.5, 1.0, 0.0, 1.0, 1.0])
    {
        assert!((found - expected).abs() < 0.01, "{found} for {expected}");
    }
    let firsts = calls.iter().flat_map(|outputs| outputs[1].scalars());
    assert_eq!(firsts.collect::<std::collections::HashSet<_>>().len(), 24);
}

#[test]
fn errors_name_the_line_and_the_cause() {
    type Mistake = fn(&Graph, &Value) -> Value;
    macro_rules! mistakes {
        ($($cause:literal: $mistake:expr,)*) => { [$(($cause, $mistake as Mistake, stringify!($mistake))),*] };
    }
    let mistakes = mistakes! {
        "cannot broadcast [n, 3] with [4]": |g, x| x + g.ones([4], F32),
        "there is no axis 2": |_, x| x.sum(2).quantile(0.5, 0).argsort(0),
        "repeat one": |_, x| x.var([0, -2], 0),
        "only one size": |_, x| x.reshape([-1, -1]),
        "no input has a size called `k`": |_, x| x.reshape(("k", 3)),
        "index 3 is out of range": |_, x| x.get(s![.., 3]),
        "3 indices are too many": |_, x| x.get(s![0, 0, 0]),
        "a step of 0": |_, x| x.get(s![..;0]),
        "must be integers": |_, x| x.get(s![x]),
        "does not fit [n, 3]": |g, x| x.get(s![g.ones([2, 2], Bool)]),
        "300 does not fit u8": |_, x| x.astype(U8) + 300,
        "and is not defined for f32": |_, x| x & x,
        "empty axis": |_, x| x.get(s![.., ..0]).max(1),
        "between 0 and 1": |_, x| x.quantile(1.5, 0),
        "does not have 1 indices": |g, x| g.compute([3], |[i]| x.at([i])),
        "does not have 3 axes": |g, x| g.zeros(x.dims::<3>(), F32),
        "divides by zero": |g, x| g.zeros([x.dim(0) / 0], F32),
        "only be used in an `Expr`": |g, _| g.compute([3], |[i]| g.constant(i).at(())),
        "over 10000 parts": |g, x| g.compute([1], |_| (0..40).fold(x.at([0, 0]), |a, _| &a + &a)),
        "different graphs": |_, x| x + Graph::new().ones([3], F32),
        "different graphs": |g, _| g.ones([Graph::new().input("z", F32, ["z"]).size()], F32),
        "one branch gives (f32 of rank 2)": |g, x| g.cond(x.any(..), || x.exp(), || x.sum(0)),
        "but gives (bool of rank 2)": |g, x| g.while_loop(x.clone(), |x| x.any(..), |x| x.gt(0)),
        "before anything whose size": |g, x| x.get(s![x.gt(0)]) + g.input("late", F32, ["k"]),
        "at least 3": |_, x| x.conv(x, Conv::new()),
        "needs a term for each": |g, x| g.einsum("ij,jk", [x]),
    };
    let source: Vec<&str> = include_str!("builder.rs").lines().collect();
    for (cause, mistake, text) in mistakes {
        let g = Graph::new();
        let y = mistake(&g, &g.input("x", F32, ("n", 3)));
        let message = g.compile([("y", y)]).expect_err(text).to_string();
        let (_, place) = message.split_once("end_to_end/builder.rs:").expect(&message);
        let line: usize = place.split(':').next().unwrap().parse().unwrap();
        assert!(message.contains(cause) && source[line - 1].contains(cause), "{message}");
    }
}

#[test]
fn sizes_are_symbolic() {
    let g = Graph::new();
    let x = g.input("x", F32, ("n", 6));
    let n: Dim = g.dim("n");
    g.require(n.ge(2));
    assert_eq!(x.get(s![1.., ..;2]).reshape([-1]).to_string(), "f32[3*n - 3]");
    assert_eq!((x.dim(1).as_fixed(), n.as_fixed()), (Some(6), None));
    assert!(failure(&x, &[tensor(&Array2::<f32>::ones((1, 6)))]).contains("must be at least 2"));
}

#[test]
fn a_stencil_of_slices_is_one_kernel() {
    let g = Graph::new();
    let u = g.input("u", F32, ["n"]);
    let y = u.get(s![..-2]) - 2 * u.get(s![1..-1]) + u.get(s![2..]);
    assert_eq!(g.compile([("y", y.clone())]).unwrap().stats().kernels_compiled, 1);
    let squares = |n: usize| tensor(&Array1::from_shape_fn(n, |i| (i * i) as f32));
    check(
        &y,
        [0, 1, 2, 3, 40].map(|n| [squares(n), tensor(&Array1::from_elem(n.max(2) - 2, 2f32))]),
    );
}

#[test]
fn arrays_convert_in_any_layout() {
    let array = array![[1i32, 2, 3], [4, 5, 6]];
    let flipped = Tensor::try_from(&array.t()).unwrap();
    assert_eq!(flipped, Tensor::new(&[3, 2], &[1, 4, 2, 5, 3, 6]).unwrap());
    assert_eq!(ArrayView2::<i32>::try_from(&flipped).unwrap(), array.t());
    let rank = Array1::<i32>::try_from(&flipped).unwrap_err().to_string();
    assert_eq!(rank, "an array of rank 1 cannot have the shape [3, 2]");
    assert!(Array2::<f32>::try_from(&flipped).is_err());
}

/// It needs about 4.5 GB.
#[test]
fn more_than_two_billion_elements() {
    // A prime, so that no offset which wraps at a power of two finds the right value.
    const PERIOD: usize = 251;
    let length = PERIOD * 8_560_000;
    assert!(length > 1 << 31);
    let pattern: Vec<u8> = (0..PERIOD as u8).cycle().take(PERIOD * 1000).collect();
    let mut bytes = AlignedBytes::zeroed(length).unwrap();
    bytes.chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern));
    let all = Tensor::from_aligned(U8, &[length], bytes).unwrap();
    let places = [0, (1 << 31) - 1, 1 << 31, (1 << 31) + 12_345, length - 1];
    let plus_three: Vec<u8> = pattern.iter().map(|x| x + 3).collect();

    let g = Graph::new();
    let (x, at) = (g.input("x", U8, ("rows", "cols")), g.input("at", I64, [-1]));
    let outputs = [("y", &x + 3), ("sum", x.sum(..)), ("picked", x.ravel().take(&at, 0))];
    for (options, rows) in [Backend::Llvm, Backend::Cranelift]
        .map(|it| Options::new().backend(it))
        .iter()
        .zip([1, 4000])
    {
        let model = g.compile_with(outputs.clone(), options).unwrap();
        let at = Tensor::new(&[5], &places.map(|place| place as i64)).unwrap();
        let given = call(&model, &[all.reshaped(&[rows, length / rows]).unwrap(), at]).unwrap();
        assert_eq!(given[0].len(), length);
        assert!(given[0].as_bytes().chunks(pattern.len()).all(|chunk| chunk == plus_three));
        assert_eq!(given[1].as_slice::<u64>().unwrap(), [(length * (PERIOD - 1) / 2) as u64]);
        assert_eq!(given[2].as_bytes(), places.map(|place| (place % PERIOD) as u8));
    }
}

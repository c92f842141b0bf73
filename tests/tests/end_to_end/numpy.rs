//! The builder against NumPy, whose answers `scripts/numpy_answers.py` records.

use std::collections::HashMap;

use anyshape::DType::{self, *};
use anyshape::{Dim, Graph, Tensor, Value, keepdims, s};
use anyshape_core::Scalar;
use anyshape_tests::{backends, difference, simulator};

const ANSWERS: &str = include_str!("../../fixtures/numpy.txt");

fn tensor(line: &str) -> (&str, Tensor) {
    let fields: Vec<&str> = line.split('\t').collect();
    let dtype = DType::from_name(fields[1]).unwrap();
    let shape: Vec<usize> = fields[2].split_whitespace().map(|n| n.parse().unwrap()).collect();
    let words: Vec<&str> = fields[3].split_whitespace().collect();
    let element = |at: usize| match dtype.is_float() {
        true => Scalar::float(dtype, words[at].parse().unwrap()),
        false => Scalar::int(dtype, words[at].parse().unwrap()),
    };
    (fields[0], Tensor::from_fn(dtype, &shape, element).unwrap())
}

struct Inputs {
    g: Graph,
    x: Value,
    v: Value,
    cube: Value,
    odd: Value,
    k: Value,
    u: Value,
    at: Value,
    mask: Value,
    n: Dim,
    m: Dim,
}

fn inputs() -> Inputs {
    let g = Graph::with_default_float(F64);
    Inputs {
        x: g.input("x", F32, ("n", "m")),
        v: g.input("v", F32, ["m"]),
        cube: g.input("cube", F64, (2, "n", "m")),
        odd: g.input("odd", F64, ("n", "m")),
        k: g.input("k", I32, ("n", "m")),
        u: g.input("u", U8, ["m"]),
        at: g.input("at", I64, [-1]),
        mask: g.input("mask", Bool, ("n", "m")),
        n: g.dim("n"),
        m: g.dim("m"),
        g,
    }
}

/// Compiles the cases once for each back end and for a GPU, and runs them at each recorded size.
fn check(g: &Graph, cases: &[(&str, Value)]) {
    for options in backends().into_iter().chain([simulator()]) {
        let model = g.compile_with(cases.iter().cloned(), &options).unwrap();
        let calls: Vec<&str> = ANSWERS.split("\n\n").skip(1).collect();
        assert_eq!(calls.len(), 2);
        for call in calls {
            let known: HashMap<&str, Tensor> = call.lines().map(tensor).collect();
            let given = model.inputs().iter().map(|port| (port.name(), known[port.name()].clone()));
            let outputs = model.run(given).unwrap();
            let wrong = cases.iter().filter_map(|(name, _)| {
                Some(format!(
                    "{name}: {}",
                    difference(&[outputs[*name].clone()], &[known[name].clone()])?
                ))
            });
            assert_eq!(wrong.collect::<Vec<_>>(), [""; 0], "{options:?}");
        }
    }
}

macro_rules! cases {
    ($g:ident; $($numpy:literal => $ours:expr,)*) => {
        check(&$g, &[$(($numpy, $ours)),*])
    };
}

#[test]
fn types_promote() {
    let types = || DType::ALL.iter().copied().filter(|&dtype| dtype != BF16 && !dtype.is_narrow());
    let g = Graph::new();
    let sum = |a, b| (g.zeros([1], a) + g.zeros([1], b)).dtype().name();
    let row = |a| types().map(|b| sum(a, b)).collect::<Vec<_>>().join(" ");
    assert_eq!(
        types().map(row).collect::<Vec<_>>().join("\n"),
        ANSWERS.split("\n\n").next().unwrap()
    );
    assert_eq!([sum(BF16, F16), sum(BF16, U8), sum(BF16, I16)], ["f32", "bf16", "f32"]);
    let integers = g.ones([1], I32);
    assert_eq!([integers.sqrt(), &integers / 2, &integers * 0.5].map(|x| x.dtype()), [F32; 3]);
}

#[test]
fn elementwise() {
    let Inputs { g, x, v, odd, k, u, mask, n, .. } = inputs();
    cases! { g;
        "x * v + 1" => &x * &v + 1,
        "2.5 - x / v" => 2.5 - &x / &v,
        "x * k" => &x * &k,
        "k / 2" => &k / 2,
        "k * 0.5" => &k * 0.5,
        "k + u" => &k + &u,
        "u + 200" => &u + 200,
        "x / n" => &x / &n,
        "mask + mask[0]" => &mask + mask.get(s![0]),
        "mask * 3" => &mask * 3,
        "k // 3" => k.floor_divide(3),
        "k // -2" => k.floor_divide(-2),
        "k % -3" => &k % -3,
        "u % 7" => &u % 7,
        "x // -v" => x.floor_divide(-&v),
        "x % v" => &x % &v,
        "odd // 0" => odd.floor_divide(0),
        "x ** 2" => x.pow(2),
        "v ** x" => v.pow(&x),
        "k ** 3" => k.pow(3),
        "v ** 0.5" => v.pow(0.5),
        "k << (k * 5)" => &k << (&k * 5),
        "k >> (k * 5)" => &k >> (&k * 5),
        "u >> u // 20" => &u >> u.floor_divide(20),
        "~k & 6 | k ^ 1" => !&k & 6 | &k ^ 1,
        "~mask" => !&mask,
        "abs(k)" => k.abs(),
        "sign(odd)" => odd.sign(),
        "sign(u)" => u.sign(),
        "floor(x) + ceil(x) * 8 + trunc(x) * 64" => x.floor() + x.ceil() * 8 + x.trunc() * 64,
        "round(odd)" => odd.round(),
        "sqrt(k)" => k.sqrt(),
        "exp(x) + expm1(x)" => x.exp() + x.expm1(),
        "log(v) + log1p(v) + log2(v) + log10(v)" => v.log() + v.log1p() + v.log2() + v.log10(),
        "sin(k) + 2 * cos(k) + tan(k)" => k.sin() + 2 * k.cos() + k.tan(),
        "arcsin(x / 4) + 2 * arccos(x / 4)" => (&x / 4).arcsin() + 2 * (&x / 4).arccos(),
        "arctan(x) + sinh(x) + cosh(x) / 2" => x.arctan() + x.sinh() + x.cosh() / 2,
        "tanh(x) + arcsinh(x) + arccosh(v + 1)" => x.tanh() + x.arcsinh() + (&v + 1).arccosh(),
        "arctanh(x / 5)" => (&x / 5).arctanh(),
        "isnan(odd) + 2 * isinf(odd) + 4 * isfinite(odd)" => odd.isnan() + 2 * odd.isinf() + 4 * odd.isfinite(),
        "maximum(odd, k)" => odd.maximum(&k),
        "clip(k, -2, 3)" => k.clip(-2, 3),
        "(odd < 1) + 2 * (odd <= 1) + 4 * (odd != k)" => odd.lt(1) + 2 * odd.le(1) + 4 * odd.ne(&k),
        "(k > 0) + 2 * (k >= 0) + 4 * (k == 2.0)" => k.gt(0) + 2 * k.ge(0) + 4 * k.eq(2.0),
        "mask > mask[0]" => mask.gt(mask.get(s![0])),
        "k < ~u.astype(uint64)" => k.lt(!u.astype(U64)),
        "k.astype(uint64) > k" => k.astype(U64).gt(&k),
        "logical_and(k, mask)" => k.logical_and(&mask),
        "logical_or(logical_not(k), logical_xor(odd, mask))" => k.logical_not().logical_or(odd.logical_xor(&mask)),
        "where(mask, x, 0)" => mask.select(&x, 0),
        "where(k, 1, 2.5)" => k.select(1, 2.5),
        "x.astype(int8)" => x.astype(I8),
    }
}

#[test]
fn creation_and_movement() {
    let Inputs { g, x, v, cube, k, mask, n, m, .. } = inputs();
    cases! { g;
        "full((n, 2), 7, int16)" => g.full((&n, 2), 7, I16),
        "eye(m)" => g.eye(&m, F64),
        "arange(n * m - 11)" => g.arange(&n * &m - 11),
        "linspace(-1, 2, m)" => g.linspace(-1.0, 2.0, &m),
        "linspace(3, 4, n - 1)" => g.linspace(3.0, 4.0, &n - 1),
        "cube.reshape(-1, m)" => cube.reshape((-1, "m")),
        "x.T.ravel()" => x.t().ravel(),
        "expand_dims(x, -1)" => x.expand_dims(-1),
        "cube[:1].squeeze(0)" => cube.get(s![..1]).squeeze(0),
        "broadcast_to(v, (2, n, m))" => v.broadcast_to(cube.shape()),
        "cube.transpose(1, 2, 0)" => cube.transpose(&[1, 2, 0]),
        "cube.swapaxes(0, -1)" => cube.swapaxes(0, -1),
        "moveaxis(cube, -1, 0)" => cube.moveaxis(-1, 0),
        "flip(cube, (0, 2))" => cube.flip([0, 2]),
        "roll(x, -7, 1)" => x.roll(-7, 1),
        "roll(x, n, 1)" => x.roll(&n, 1),
        "repeat(x, 2, 0)" => x.repeat(2, 0),
        "repeat(x, n, -1)" => x.repeat(&n, -1),
        "tile(x, (2, 1, 2))" => x.tile([2, 1, 2]),
        "tile(x, 2)" => x.tile([2]),
        "pad(k, ((1, 0), (2, 1)), constant_values=9)" => k.pad([(1, 0), (2, 1)], 9),
        "split(cube, 2)[1]" => cube.split::<2>(0)[1].clone(),
        "cube.diagonal(0, -2, -1)" => cube.diagonal(),
        "tril(cube, 1)" => cube.tril(1),
        "triu(mask)" => mask.triu(0),
        "concatenate([x, k], 1)" => g.concatenate([&x, &k], 1),
        "stack([x, -x, mask], -1)" => g.stack([&x, &-&x, &mask], -1),
    }
}

#[test]
fn indexing() {
    let Inputs { g, x, v, cube, k, at, mask, n, m, .. } = inputs();
    cases! { g;
        "x[1:-1, ::2]" => x.get(s![1..-1, ..;2]),
        "x[::-1, -2:0:-1]" => x.get(s![..;-1, -2..0;-1]),
        "x[9:, -9:9]" => x.get(s![9.., -9..9]),
        "x[:, n:]" => x.get(s![.., &n..]),
        "x[:, :: 2 * n - 5]" => x.get(s![.., ..;2 * &n - 5]),
        "x[-1, m - 3]" => x.get(s![-1, &m - 3]),
        "x[:, n - 3]" => x.get(s![.., &n - 3]),
        "cube[None, ..., 1, None]" => cube.get(s![None, ..., 1, None]),
        "cube[:, at]" => cube.get(s![.., &at]),
        "x[at, at]" => x.get(s![&at, &at]),
        "cube[:, at[:, None], at]" => cube.get(s![.., at.get(s![.., None]), &at]),
        "cube[1, :, at]" => cube.get(s![1, .., &at]),
        "cube[:, at, None, at]" => cube.get(s![.., &at, None, &at]),
        "x[mask]" => x.get(s![&mask]),
        "cube[:, mask]" => cube.get(s![.., &mask]),
        "x[:, v > 2]" => x.get(s![.., v.gt(2)]),
        "x[x > 99]" => x.get(s![x.gt(99)]),
        "take(cube, at, -1)" => cube.take(&at, -1),
        "take_along_axis(x, at[None], 1)" => x.take_along_axis(at.expand_dims(0), 1),
        "stack(nonzero(k))" => g.stack(k.nonzero(), 0),
        "assigned(x, s_[1:, ::2], v[::2])" => x.set(s![1.., ..;2], v.get(s![..;2])),
        "assigned(k, mask, 0)" => k.set(s![&mask], 0),
        "assigned(x, at, v, add=True)" => x.add_at(s![&at], &v),
        "arange(mask.sum())" => g.arange(mask.sum(..).to_dim()),
    }
}

#[test]
fn reductions_and_order() {
    let Inputs { g, x, v, cube, odd, k, u, mask, n, .. } = inputs();
    let q = Tensor::new(&[2, 2], &[0.0, 0.3, 0.75, 1.0]).unwrap();
    cases! { g;
        "x.sum()" => x.sum(..),
        "cube.sum((0, -1), keepdims=True)" => cube.sum(keepdims([0, -1])),
        "u.sum()" => u.sum(..),
        "mask.sum(0)" => mask.sum(0),
        "k.prod(1)" => k.prod(1),
        "k.mean(0)" => k.mean(0),
        "x[mask].mean()" => x.get(s![&mask]).mean(..),
        "cube.var((1, 2))" => cube.var([1, 2], 0),
        "x.std(1, ddof=1)" => x.std(1, 1),
        "odd.max(1)" => odd.max(1),
        "k.min()" => k.min(..),
        "mask.max(0)" => mask.max(0),
        "odd.argmax(0)" => odd.argmax(0),
        "cube.argmin()" => cube.argmin(..),
        "k.all(1)" => k.all(1),
        "mask.any(0)" => mask.any(0),
        "count_nonzero(odd, 1)" => odd.count_nonzero(1),
        "linalg.norm(x)" => x.norm(2.0, ..),
        "linalg.norm(k, 1, 0)" => k.norm(1.0, 0),
        "linalg.norm(x, 3, 1)" => x.norm(3.0, 1),
        "linalg.norm(odd, inf, 1)" => odd.norm(f64::INFINITY, 1),
        "linalg.norm(x, -inf, 1)" => x.norm(f64::NEG_INFINITY, 1),
        "linalg.norm(odd, 0, 1)" => odd.norm(0.0, 1),
        "x.cumsum(0)" => x.cumsum(0),
        "u.cumprod()" => u.cumprod(0),
        "diff(k)" => k.diff(-1),
        "diff(mask, axis=0)" => mask.diff(0),
        "sort(odd)" => odd.sort(-1),
        "argsort(k, 0, stable=True)" => k.argsort(0),
        "-sort(-k)[:, :n]" => k.top_k(&n, -1)[0].clone(),
        "argsort(-k, stable=True)[:, :2]" => k.top_k(2, 1)[1].clone(),
        "quantile(x, 0.3, 1)" => x.quantile(0.3, 1),
        "quantile(cube, [[0, 0.3], [0.75, 1]], (0, 2))" => cube.quantile(&q, [0, 2]),
        "quantile(cube, v.astype(float64) / 4, 1)" => cube.quantile(&v / 4, 1),
        "median(k, 0, keepdims=True)" => k.median(keepdims(0)),
        "median(odd, 1)" => odd.median(1),
    }
}

#[test]
fn products() {
    let Inputs { g, x, v, cube, k, mask, .. } = inputs();
    cases! { g;
        "x @ v" => x.matmul(&v),
        "cube @ k.T" => cube.matmul(k.t()),
        "mask @ mask.T" => mask.matmul(mask.t()),
        "outer(v, k)" => v.outer(&k),
        "trace(k)" => k.trace(),
        "einsum('bij,kj->bki', cube, x)" => g.einsum("bij,kj->bki", [&cube, &x]),
        "einsum('...j,j', k, v)" => g.einsum("...j,j", [&k, &v]),
        "exp(x) / exp(x).sum(0)" => x.softmax(0),
    }
}

//! Five programs written with the builder. Writes each as a `.any` file in a folder.

use std::path::PathBuf;

use anyshape::DType::{Bool, F32, I32};
use anyshape::{Csr, Graph, Value, s};
use anyshape_bench::Result;
use clap::Parser;

#[derive(Parser)]
struct Args {
    folder: PathBuf,
}

fn distances(g: &Graph) -> Value {
    let (x, y) = (g.input("x", F32, ("n", "d")), g.input("y", F32, ("m", "d")));
    (x.get(s![.., None]) - y).square().sum(-1).sqrt()
}

fn stencil(g: &Graph) -> Value {
    let u = g.input("u", F32, ("h", "w"));
    let inner = u.get(s![1..-1, 1..-1]);
    let around = u.get(s![..-2, 1..-1])
        + u.get(s![2.., 1..-1])
        + u.get(s![1..-1, ..-2])
        + u.get(s![1..-1, 2..]);
    &inner + 0.1 * (around - 4 * &inner)
}

fn masked_mean(g: &Graph) -> Value {
    let (x, mask) = (g.input("x", F32, ("n", "m")), g.input("mask", Bool, ("n", "m")));
    mask.select(x, 0).sum(1) / mask.astype(F32).sum(1)
}

fn quantile(g: &Graph) -> Value {
    g.input("x", F32, ("n", "m")).quantile(0.9, 1)
}

fn sparse(g: &Graph) -> Value {
    let (data, indices) = (g.input("data", F32, ["nnz"]), g.input("indices", I32, ["nnz"]));
    let a = Csr::new(&data, &indices, &g.input("indptr", I32, [-1]));
    a.matmul(g.input("x", F32, ("k", "m")))
}

fn main() -> Result<()> {
    let folder = Args::parse().folder;
    let write = |name: &str, build: fn(&Graph) -> Value| -> Result<()> {
        let g = Graph::new();
        Ok(std::fs::write(folder.join(format!("{name}.any")), g.to_text([("y", build(&g))])?)?)
    };
    write("distances", distances)?;
    write("stencil", stencil)?;
    write("masked_mean", masked_mean)?;
    write("quantile", quantile)?;
    write("sparse", sparse)
}

use crate::harness::op;

#[test]
fn matrix_products_of_every_rank() {
    op("MatMul", 13)
        .check(&["f32[2,3]", "f32[3,2]"], &["f32[2,2] 10 13 28 40"])
        .check(&["i32[3]", "i32[3]"], &["i32[] 5"])
        .check(&["f32[2]", "f32[2,2,1]"], &["f32[2,1] 1 3"])
        .check(&["f32[2,1,2]", "f32[2] 1 10"], &["f32[2,1] 10 32"])
        .check(&["f32[2,1,1,2]", "f32[2,2,1]"], &["f32[2,2,1,1] 1 3 3 13"])
        .check(&["f32[1,0]", "f32[0,2]"], &["f32[1,2] 0 0"])
        .refuses(&["f32[2,3]", "f32[2,3]"], "equal inner sizes");
}

#[test]
fn gemm() {
    let flipped =
        op("Gemm", 13).with("transA", 1).with("transB", 1).with("alpha", 2.0).with("beta", 0.5);
    flipped.check(&["f32[2,2]", "f32[1,2] 1 10", "f32[1] 4"], &["f32[2,1] 42 64"]);
    op("Gemm", 13)
        .with("beta", 0.0)
        .check(&["f32[1,1] 2", "f32[1,1] 3", "f32[] nan"], &["f32[1,1] 6"]);
    op("Gemm", 29).check(&["i32[2] 1 2", "i32[2,2]", "i32[2] 10 20"], &["i32[2] 14 27"]);
    op("Gemm", 13).refuses(&["f32[1,1]", "f32[1,1]", "f32[2]"], "equal or 1");
}

#[test]
fn grouped_products() {
    let (x, weights) = ("f32[2,2] 1 10 2 0", "f32[2,2,1] 1 2 3 4");
    op("GroupedMatMul", 29)
        .check(
            &[x, weights, "i64[2,2] 0 1 1 1", "f32[2,1] 100 200"],
            &["f32[2,2,1] 121 243 206 206"],
        )
        .refuses(&[x, weights, "i64[2,1] 0 -1"], "out of range");
}

#[test]
fn einsum() {
    let einsum = |equation| op("Einsum", 12).with("equation", equation);
    einsum("ij, jk").check(&["f32[2,3]", "f32[3,2]"], &["f32[2,2] 10 13 28 40"]);
    einsum("ij,jk->ki").check(&["f32[2,3]", "f32[3,2]"], &["f32[2,2] 10 28 13 40"]);
    einsum("aB").check(&["f32[2,3]"], &["f32[3,2] 0 3 1 4 2 5"]);
    einsum("ii").check(&["i32[3,3]"], &["i32[] 12"]).refuses(&["i32[2,3]"], "one size");
    einsum("...ii->...i").check(&["f32[2,2,2]"], &["f32[2,2] 0 3 4 7"]);
    einsum("i,j->ij").check(&["f32[2] 1 2", "f32[2] 3 4"], &["f32[2,2] 3 4 6 8"]);
    einsum("...i,...i").check(&["f32[2,1,2]", "f32[2,2]"], &["f32[2,2] 1 3 3 13"]);
    einsum("bi,ij,bj->b").check(&["f32[2,2]", "f32[2,2] 1 0 0 2", "f32[2,2]"], &["f32[2] 2 22"]);
    einsum("ij,k->")
        .check(&["f32[2,2]", "f32[3]"], &["f32[] 18"])
        .check(&["f32[0,2]", "f32[3]"], &["f32[] 0"]);
    einsum("bi,bi->b")
        .check(&["f32[1,2] 1 2", "f32[2,2]"], &["f32[2] 2 8"])
        .check(&["f32[2,2]", "f32[2,1] 1 2"], &["f32[2] 1 10"]);
    einsum("ij->ik").refuses(&["f32[2,2]"], "has a new one");
    einsum("ijk").refuses(&["f32[2,2]"], "does not fit");
}

#[test]
fn determinants() {
    op("Det", 22)
        .check(&["f32[2,2,2] 0 1 2 3 1 2 2 4"], &["f32[2] -2 0"])
        .check(&["f64[3,3] 0 2 1 0 0 3 4 1 1"], &["f64[] 24"])
        .check(&["f32[2,2] 0 1 0 1"], &["f32[] 0"])
        .check(&["f32[0,0]"], &["f32[] 1"])
        .refuses(&["f32[2,3]"], "square");
}

#[test]
fn linear_attention() {
    let attention = |rule, heads| {
        op("LinearAttention", 29)
            .with("update_rule", rule)
            .with("q_num_heads", heads)
            .with("kv_num_heads", 1)
    };
    let (q, k, v, past) = ("f32[1,2,1] 1 2", "f32[1,2,1] 1 3", "f32[1,2,1] 4 5", "f32[1,1,1,1] 2");
    let (halving, rate) = ("f32[1,2,1] -0.6931472 -0.6931472", "f32[1,2,1] 0.5 0.5");
    attention("linear", 1)
        .check(&[q, k, v], &["f32[1,2,1] 4 38", "f32[1,1,1,1] 19", "f32[1,2,1,1,1] 4 19"]);
    attention("linear", 2).check(&["f32[1,2,2] 1 10 2 20", k, v], &["f32[1,2,2] 4 40 38 380"]);
    attention("linear", 1)
        .check(&["f32[1,0,1]", "f32[1,0,1]", "f32[1,0,1]", past], &["f32[1,0,1]", past]);
    attention("gated", 1).check(&[q, k, v, past, halving], &["f32[1,2,1] 5 35"]);
    attention("delta", 1).check(&[q, k, v, past, "", rate], &["f32[1,2,1] 3 -6"]);
    attention("gated_delta", 1).check(&[q, k, v, past, halving, rate], &["f32[1,2,1] 2.5 6.25"]);
    attention("gated", 1).refuses(&[q, k, v], "its rule is `gated`");
}

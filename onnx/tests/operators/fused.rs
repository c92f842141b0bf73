use crate::harness::op;

#[test]
fn norms_with_skips() {
    let (x, skip, gain) = ("f32[1, 2, 2] 1 2 0 -6", "f32[2, 2] 0 4 1 -2", "f32[2] 2 3");
    let sum = "f32[1, 2, 2] 1 7 1 -7";
    let outputs =
        ["f32[1, 2, 2] 8 23 12 17", "f32[1, 2, 1] 4 -3", "f32[1, 2, 1] 0.3333333 0.25", sum];
    op("com.microsoft.SkipLayerNormalization", 1)
        .check(&[x, skip, gain, "f32[2] 10 20", "f32[2] 0 1"], &outputs);
    let y = "f32[1, 2, 2] 0.4 4.2 0.4 -4.2";
    op("com.microsoft.SkipSimplifiedLayerNormalization", 1)
        .check(&[x, skip, gain, "f32[2] 0 1"], &[y]);
    op("SimplifiedLayerNormalization", 17).check(&[sum, gain], &[y, "f32[1, 2, 1] 0.2 0.2"]);
}

#[test]
fn embeddings_are_summed_and_normalised() {
    let tables = [
        "f32[2, 2] 0 1 5 0",
        "f32[3, 2] 0 0 0 2 9 9",
        "f32[2, 2] 0 0 0 10",
        "f32[2] 1 2",
        "f32[2] 0 10",
    ];
    let operands = [&["i32[1, 2] 1 1", "i32[1, 2] 0 1"], &tables[..], &["i32[1, 2] 1 0"]].concat();
    let embed = op("com.microsoft.EmbedLayerNormalization", 1);
    embed.check(&operands, &["f32[1, 2, 2] 1 8 -1 12", "i32[1] 1", "f32[1, 2, 2] 5 0 5 12"]);
    embed.refuses(&[&["i32[1, 4] 0 0 0 0", "i32[1, 4] 0 0 0 0"], &tables[..]].concat(), "3");
}

#[test]
fn gelus_and_scaled_products() {
    let (x, bias) = ("f32[2] 1 -1", "f32[2] 1 0");
    op("com.microsoft.Gelu", 1).check(&[x], &["f32[2] 0.8413447 -0.1586553"]);
    op("com.microsoft.BiasGelu", 1).check(&[x, bias], &["f32[2] 1.9544997 -0.1586553"]);
    op("com.microsoft.FastGelu", 1).check(&[x, bias], &["f32[2] 1.9545977 -0.1588080"]);
    op("com.microsoft.QuickGelu", 1).check(&[x], &["f32[2] 0.8457958 -0.1542042"]);
    let product = op("com.microsoft.FusedMatMul", 1).with("alpha", 0.5);
    product.clone().with("transA", 1).check(&["f32[2, 3]", "f32[2, 1] 2 4"], &["f32[3, 1] 6 9 12"]);
    product.with("transBatchA", 1).check(&["f32[1, 2, 2]", "f32[2, 1] 2 4"], &["f32[2, 1, 1] 2 8"]);
}

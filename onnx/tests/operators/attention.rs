use anyshape_onnx::write::Writer;

use crate::dense::{Dense, sum};
use crate::harness::op;

const WIDTH: usize = 4;

/// Values lie from 1 to 3, so that no mean of them cancels.
fn heads(counts: [usize; 2], queries: usize, keys: usize) -> [Dense; 3] {
    let mut v = Dense::mixed(&[2, counts[1], keys, WIDTH], 3);
    v.values.iter_mut().for_each(|value| *value += 2.0);
    [Dense::mixed(&[2, counts[0], queries, WIDTH], 1), Dense::mixed(&v.shape, 2), v]
}

/// `weight` takes a scaled product and its item, query and key, and gives its share before dividing.
fn attend([q, k, v]: &[Dense; 3], weight: impl Fn(f64, [usize; 3]) -> f64) -> Dense {
    Dense::from_fn(&q.shape, |i| {
        let (head, keys) = (i[1] / (q.shape[1] / k.shape[1]), k.shape[2]);
        let product = |j| sum(WIDTH, |d| q.at(&[i[0], i[1], i[2], d]) * k.at(&[i[0], head, j, d]));
        let share = |j| weight(product(j) / 2.0, [i[0], i[2], j]);
        sum(keys, |j| share(j) * v.at(&[i[0], head, j, i[3]])) / sum(keys, share).max(1e-300)
    })
}

fn seeing(allowed: impl Fn([usize; 3]) -> bool) -> impl Fn(f64, [usize; 3]) -> f64 {
    move |score, at| if allowed(at) { score.exp() } else { 0.0 }
}

/// The positions from `start`, in heads.
fn from(x: &Dense, start: usize, count: usize) -> Dense {
    Dense::from_fn(&[2, x.shape[1], count, WIDTH], |i| x.at(&[i[0], i[1], start + i[2], i[3]]))
}

/// Heads side by side, as `[batch, length, hidden]`.
fn packed(parts: &[&Dense]) -> Dense {
    let heads: Vec<_> =
        parts.iter().flat_map(|&x| (0..x.shape[1]).map(move |head| (x, head))).collect();
    Dense::from_fn(&[2, parts[0].shape[2], heads.len() * WIDTH], |i| {
        let (x, head) = heads[i[2] / WIDTH];
        x.at(&[i[0], head, i[1], i[2] % WIDTH])
    })
}

#[test]
fn grouped_heads_with_a_past_of_any_length() {
    for (past, new) in [(0, 3), (2, 1), (2, 2), (1, 0)] {
        let all @ [q, k, v] = &heads([4, 2], new, past + new);
        let y = attend(all, seeing(|[_, i, j]| j <= past + i));
        let ([past_k, past_v], [new_k, new_v]) =
            ([k, v].map(|x| from(x, 0, past).text()), [k, v].map(|x| from(x, past, new)));
        let operands = [&q.text(), &new_k.text(), &new_v.text(), "", &past_k, &past_v];
        op("Attention", 23)
            .with("is_causal", 1)
            .check(&operands, &[&y.text(), &k.text(), &v.text()]);

        let [flat_q, flat_k, flat_v, flat_y] = [q, &new_k, &new_v, &y].map(|x| packed(&[x]).text());
        let outputs = [flat_y.as_str(), &k.text(), &v.text()];
        let standard =
            op("Attention", 24).with("q_num_heads", 4).with("kv_num_heads", 2).with("is_causal", 1);
        standard.check(&[&flat_q, &flat_k, &flat_v, "", &past_k, &past_v], &outputs);
        let (last, total) =
            (format!("i32[2] {0} {0}", past + new - 1), format!("i32[] {}", past + new));
        op("com.microsoft.GroupQueryAttention", 1)
            .with("num_heads", 4)
            .with("kv_num_heads", 2)
            .check(&[&flat_q, &flat_k, &flat_v, &past_k, &past_v, &last, &total], &outputs)
            .check(
                &[&packed(&[q, &new_k, &new_v]).text(), "", "", &past_k, &past_v, &last, &total],
                &outputs,
            );
    }
}

#[test]
fn masks_windows_and_queries_that_see_nothing() {
    let all = heads([2, 1], 3, 4);
    let [q, k, v] = &all.each_ref().map(Dense::text);
    let expect = |allowed: &dyn Fn([usize; 3]) -> bool| attend(&all, seeing(allowed)).text();
    let short = expect(&|[_, i, j]| i != 1 && j < 2);
    op("Attention", 24).check(&[q, k, v, "bool[3, 2] 1 1 0 0 1 1"], &[&short]);
    op("Attention", 24).check(&[q, k, v, "f32[3, 2] 0 0 -inf -inf 5 5"], &[&short]);
    op("Attention", 23).check(&[q, k, v, "bool[3, 1] 1 0 1"], &[&expect(&|[_, i, _]| i != 1)]);
    let window = op("Attention", 25).with("left_window_size", 1).with("right_window_size", 0);
    window.check(&[q, k, v], &[&expect(&|[_, i, j]| j <= i && j + 1 >= i)]);
    let causal = op("Attention", 24).with("is_causal", 1);
    causal.check(
        &[q, k, v, "", "", "", "i64[2] 4 2"],
        &[&expect(&|[b, i, j]| j + 3 <= i + [4, 2][b])],
    );
    let capped = attend(&all, |score, _| ((score * 4.0).tanh() / 2.0).exp()).text();
    op("Attention", 23).with("scale", 1.0).with("softcap", 0.5).check(&[q, k, v], &[&capped]);
    op("Attention", 23)
        .refuses(&["f32[1, 3, 1, 2]", "f32[1, 2, 1, 2]", "f32[1, 2, 1, 2]"], "3 does not divide");
}

#[test]
fn a_nan_is_not_taken_for_a_masked_row() {
    let operands =
        ["f32[1, 1, 2, 1] nan nan", "f32[1, 1, 1, 1] 1", "f32[1, 1, 1, 1] 5", "bool[2, 1] 1 0"];
    op("Attention", 23).check(&operands, &["f32[1, 1, 2, 1] nan 0"]);
}

#[test]
fn flexible_attention_runs_its_modifier() {
    let all = heads([2, 1], 2, 3);
    let [q, k, v] = &all.each_ref().map(Dense::text);
    let negate =
        Writer::default().unranked("s", anyshape_core::DType::F32).op("Neg", "s", "t").output("t");
    let flex = op("ai.onnx.preview.FlexAttention", 1).with("score_mod", negate);
    flex.check(&[q, k, v], &[&attend(&all, |score, _| (-score).exp()).text()]);
}

#[test]
fn fused_attention_reads_each_form_of_padding_mask() {
    let all @ [q, k, v] = &heads([2, 2], 3, 3);
    let y = &packed(&[&attend(all, seeing(|[b, _, j]| j < [3, 2][b]))]).text();
    let identity = Dense::from_fn(&[24, 24], |i| f64::from(i[0] == i[1])).text();
    let [flat_q, flat_k, flat_v] = &[q, k, v].map(|x| packed(&[x]).text());
    for mask in ["i32[2] 3 2", "i32[2, 3] 1 1 1 1 1 0", "i32[2, 1, 3] 1 1 1 1 1 0"] {
        op("com.microsoft.Attention", 1)
            .with("num_heads", 2)
            .check(&[&packed(&[q, k, v]).text(), &identity, "", mask], &[y]);
        op("com.microsoft.MultiHeadAttention", 1)
            .with("num_heads", 2)
            .check(&[flat_q, flat_k, flat_v, "", mask], &[y])
            .check(&[flat_q, &k.text(), &v.text(), "", mask], &[y]);
    }
    let stacked = Dense::from_fn(&[2, 3, 2, 3, WIDTH], |i| all[i[3]].at(&[i[0], i[2], i[1], i[4]]));
    let causal =
        op("com.microsoft.MultiHeadAttention", 1).with("num_heads", 2).with("unidirectional", 1);
    causal
        .check(&[&stacked.text()], &[&packed(&[&attend(all, seeing(|[_, i, j]| j <= i))]).text()]);
}

#[test]
fn a_cache_with_spare_room_is_written_where_each_item_ends() {
    let gqa =
        op("com.microsoft.GroupQueryAttention", 1).with("num_heads", 1).with("kv_num_heads", 1);
    let (q, new, past) = ("f32[2, 1, 1] 0 0", "f32[2, 1, 1] 6 8", "f32[2, 1, 3, 1] 1 2 99 4 99 99");
    let present = "f32[2, 1, 3, 1] 1 2 6 4 8 0";
    let operands = [q, new, new, past, past, "i32[2] 2 1", "i32[] 3"];
    gqa.check(&operands, &["f32[2, 1, 1] 3 6", present, present]);
    gqa.clone().with("local_window_size", 2).check(&operands, &["f32[2, 1, 1] 4 6"]);
    gqa.clone().with("smooth_softmax", 1).check(&operands, &["f32[2, 1, 1] 2.25 4"]);
    gqa.refuses(&[q, new, new, past, past, "i32[2] 3 1", "i32[] 3"], "3");
}

#[test]
fn rotary_embeddings_turn_pairs() {
    // Position 1 is a quarter turn for the first pair and a half turn for the second.
    let (x, cos, sin) = ("f32[1, 2, 4] 1 2 3 4 5 6 7 8", "f32[2, 2] 1 1 0 -1", "f32[2, 2] 0 0 1 0");
    let (rotary, at) = (op("RotaryEmbedding", 23).with("num_heads", 1), "i64[1, 2] 0 1");
    let halves = "f32[1, 2, 4] 1 2 3 4 -7 -6 5 -8";
    rotary.check(&[x, cos, sin, at], &[halves]).refuses(&[x, cos, sin, "i64[1, 2] 0 2"], "2");
    rotary
        .clone()
        .with("interleaved", 1)
        .check(&[x, cos, sin, at], &["f32[1, 2, 4] 1 2 3 4 -6 5 -7 -8"]);
    let partial = rotary.with("rotary_embedding_dim", 2);
    partial.check(&[x, "f32[1, 2, 1] 1 0", "f32[1, 2, 1] 0 1"], &["f32[1, 2, 4] 1 2 3 4 -6 5 7 8"]);
    op("com.microsoft.RotaryEmbedding", 1)
        .check(&[x, at, cos, sin], &[halves])
        .check(&[x, "i64[1] 0", cos, sin], &[halves]);
}

//! The operators and options with which language models are served, against ONNX Runtime's values.

use anyshape_core::DType;
use anyshape_onnx::write::Writer;

use crate::harness::{Program, op, tensor, text};

#[test]
fn tokens_go_to_their_experts() {
    let x = "f32[3, 2] 1.5 -1.5 -1 -1 -1 1.5";
    let scores = "f32[3, 3] 1 2 0 3 0 1 0 2 1";
    let up = "f32[3, 2, 2] 2 1 -1.5 -1.5 -0.5 0.5 1 0.5 -1 -1 1 1.5";
    let down = "f32[3, 2, 2] -1.5 -1.5 0.5 -0.5 2 0.5 -0.5 0.5 1 1 -1 1.5";
    op("com.microsoft.MoE", 1).with("k", 2).with("activation_type", "relu").check(
        &[x, scores, up, "f32[3, 2] 1.5 2 1.5 -1 -0.5 1", down, "f32[3, 2] 1 1 2 -0.5 2 -1.5"],
        &["f32[3, 2] -0.26025 0.034472 -5.085 -1.6083 6.0294 -0.78846"],
    );
    op("com.microsoft.MoE", 1)
        .with("k", 1)
        .with("activation_type", "silu")
        .with("normalize_routing_weights", 1)
        .check(
            &[x, scores, up, "", down],
            &["f32[3, 2] -0.29258 0.39151 -4.0732 -1.5 1.8885 -0.54054"],
        );
    op("com.microsoft.MoE", 1)
        .with("k", 2)
        .with("activation_type", "swiglu")
        .with("swiglu_fusion", 1)
        .with("swiglu_limit", 1.5)
        .with("activation_alpha", 1.7)
        .with("activation_beta", 0.5)
        .check(
            &[
                x,
                scores,
                "f32[3, 4, 2] -1.5 2 2 -0.5 -1.5 -0.5 -1.5 2 1 1 -1 0.5 -1 1.5 0.5 -1.5 -1 1 0.5 \
             -0.5 -1 -1.5 1 1",
                "",
                down,
            ],
            &["f32[3, 2] -0.043611 -0.017707 -0.34838 -0.17516 0.18128 -0.4894"],
        );
    op("com.microsoft.MoE", 1).check(&["f32[0, 2]", "f32[0, 3]", up, "", down], &["f32[0, 2]"]);
    op("com.microsoft.MoE", 1)
        .with("k", 4)
        .refuses(&[x, scores, up, "", down], "number of experts");
    op("com.microsoft.MoE", 1)
        .with("k", 2)
        .with("use_sparse_mixer", 1)
        .refuses(&[x, scores, up, "", down], "use_sparse_mixer");
}

#[test]
fn quantised_experts() {
    let x = "f32[2, 4] 0.5 2 2 -1 1 1 -1 -0.5";
    let scores = "f32[2, 2] 1 2 3 0";
    op("com.microsoft.QMoE", 1)
        .with("k", 1)
        .with("activation_type", "identity")
        .with("expert_weight_bits", 4)
        .with("normalize_routing_weights", 1)
        .check(
            &[
                x,
                scores,
                "u8[2, 4, 2] 249 75 192 124 10 196 227 189 95 230 225 74 249 202 223 184",
                "f32[2, 4] 1 -1 -0.5 1.5 1.5 1 -1.5 1",
                "",
                "u8[2, 4, 2] 29 29 161 57 255 123 240 209 231 201 227 233 47 244 182 109",
                "f32[2, 4] 2 1.5 -0.5 2 -0.5 -1.5 1 1.5",
                "f32[2, 4] 1 -0.5 2 0.5 -0.5 -1 -1 1",
            ],
            &["f32[2, 4] -69.5 -352 -70.75 -63.125 101.5 13.375 -55.875 -117"],
        );
    op("com.microsoft.QMoE", 1).with("k", 2).with("activation_type", "relu").with("expert_weight_bits", 8).with("normalize_routing_weights", 1).check(&[x, scores, "u8[2, 4, 4] 157 240 149 204 78 28 191 74 14 44 243 160 174 249 2 223 59 109 251 37 \
             103 239 126 70 135 119 45 134 0 195 210 143", "f32[2, 4] -0.5 -0.5 -1.5 1 2 -1 1.5 -1", "", "u8[2, 4, 4] 149 181 67 11 3 62 50 191 254 104 110 46 197 182 145 192 165 191 178 \
             84 68 118 37 145 195 66 191 240 178 224 203 235", "f32[2, 4] 0.5 -1 -1 1.5 1 -1 2 2", "", "", "", "", "u8[2, 4] 15 144 12 248 157 83 170 159", "u8[2, 4] 75 157 193 249 101 188 92 155"], &["f32[2, 4] 15973 29889 50304 9598 -2127.8 45154 69471 -83152"]);
}

#[test]
fn packed_weights() {
    let weights = "u8[2, 2, 8] 244 103 54 128 2 138 118 248 149 187 218 154 214 249 122 201 55 2 214 \
             86 30 8 56 202 109 211 57 249 168 22 217 13";
    let scales = "f32[2, 2] 1 0.5 2 -1";
    let x = "f32[32]";
    op("com.microsoft.MatMulNBits", 1)
        .with("K", 32)
        .with("N", 2)
        .with("block_size", 16)
        .check(&[x, weights, scales], &["f32[2] 268.5 -307"]);
    op("com.microsoft.MatMulNBits", 1).with("K", 32).with("N", 2).with("block_size", 16).check(
        &[
            "f32[1, 32]",
            weights,
            scales,
            "",
            "i32[32] 1 0 0 1 1 0 0 1 1 0 0 1 1 0 0 1 1 0 0 1 1 0 0 1 1 0 0 1 1 0 0 1",
        ],
        &["f32[1, 2] 445 50"],
    );
    op("com.microsoft.MatMulBnb4", 1)
        .with("K", 9)
        .with("N", 2)
        .with("block_size", 16)
        .with("quant_type", 0)
        .check(
            &["f32[1, 9]", "u8[9] 147 8 67 137 31 140 137 94 159", "f32[2] 2 0.5"],
            &["f32[1, 2] 14.677 0.60677"],
        );
    op("com.microsoft.MatMulBnb4", 1)
        .with("K", 9)
        .with("N", 2)
        .with("block_size", 16)
        .with("quant_type", 1)
        .check(
            &["f32[1, 9]", "u8[9] 238 169 187 21 17 68 179 68 9", "f32[2] 2 0.5"],
            &["f32[1, 2] -12.602 -11.952"],
        );
    // An index outside the table gives zeros.
    op("com.microsoft.GatherBlockQuantized", 1).with("block_size", 16).check(
        &["u8[2, 2] 119 59 122 183", "i32[1, 3] 1 2 -3", "f32[2, 1] 1 0.5"],
        &["f32[1, 3, 4] 1 -0.5 -0.5 1.5 0 0 0 0 0 0 0 0"],
    );
}

#[test]
fn options_of_grouped_attention() {
    let q = "f32[1, 1, 16] -1 1 2 0.5 -1.5 -1.5 -0.5 -0.5 0.5 -0.5 1.5 0.5 2 2 1 -1.5";
    let k = "f32[1, 1, 8] -1 1.5 0.5 2 1 1.5 -1.5 -0.5";
    let v = "f32[1, 1, 8] 1 1 -0.5 -1 1 -1.5 1 1.5";
    let keys = "f32[1, 1, 3, 8] 1 -1.5 0.5 -0.5 0.5 1 -1 -1.5 0.5 1 -1.5 2 0.5 2 0.5 1.5 1.5 0.5 \
             -0.5 1 -1.5 1 0.5 -1";
    let values = "f32[1, 1, 3, 8] -1 -1.5 1.5 1 -0.5 2 -0.5 -0.5 2 -1.5 -0.5 -1.5 -0.5 1.5 -0.5 0.5 \
             0.5 -1.5 -1.5 -0.5 0.5 -1.5 2 1.5";
    let grouped =
        || op("com.microsoft.GroupQueryAttention", 1).with("num_heads", 2).with("kv_num_heads", 1);
    // The scores before and after the softmax.
    let y = "f32[1, 1, 16] 0.72416 0.47968 -0.17735 -0.70076 0.68781 -0.79496 0.68781 1.1305 \
             0.047116 -0.63851 0.57219 0.012538 0.016893 0.73426 0.016893 0.3085";
    let new_keys = "f32[1, 1, 3, 8] 1 -1.5 0.5 -0.5 0.5 1 -1 -1.5 0.5 1 -1.5 2 0.5 2 0.5 1.5 -1 1.5 \
             0.5 2 1 1.5 -1.5 -0.5";
    let new_values = "f32[1, 1, 3, 8] -1 -1.5 1.5 1 -0.5 2 -0.5 -0.5 2 -1.5 -0.5 -1.5 -0.5 1.5 -0.5 0.5 \
             1 1 -0.5 -1 1 -1.5 1 1.5";
    grouped().with("qk_output", 1).check(
        &[q, k, v, keys, values, "i32[1] 2", "i32[1] 3"],
        &[
            y,
            new_keys,
            new_values,
            "f32[1, 2, 1, 3] -0.97227 -2.2097 0.61872 2.1213 0.61872 1.6794",
        ],
    );
    grouped().with("qk_output", 2).check(
        &[q, k, v, keys, values, "i32[1] 2", "i32[1] 3"],
        &[
            y,
            new_keys,
            new_values,
            "f32[1, 2, 1, 3] 0.16132 0.046804 0.79187 0.5361 0.11931 0.3446",
        ],
    );
    // A sliding cache of three places holds the last of nine tokens.
    grouped().with("sliding_window_cache", 1).with("local_window_size", 3).check(
        &[q, k, v, keys, values, "i32[1] 8", "i32[1] 9"],
        &[
            "f32[1, 1, 16] 0.88972 0.15512 -0.79882 -0.87016 0.79189 -1.3826 1.2401 1.4609 \
             1.1229 0.027787 -0.6773 -1.0171 0.59397 -0.86525 0.85992 1.2884",
            "f32[1, 1, 3, 8] 0.5 1 -1.5 2 0.5 2 0.5 1.5 1.5 0.5 -0.5 1 -1.5 1 0.5 -1 -1 1.5 0.5 \
             2 1 1.5 -1.5 -0.5",
            "f32[1, 1, 3, 8] 2 -1.5 -0.5 -1.5 -0.5 1.5 -0.5 0.5 0.5 -1.5 -1.5 -0.5 0.5 -1.5 2 \
             1.5 1 1 -0.5 -1 1 -1.5 1 1.5",
        ],
    );
    grouped()
        .with("k_quant_type", "PER_TENSOR")
        .with("v_quant_type", "PER_TENSOR")
        .with("kv_cache_bit_width", 8)
        .check(
            &[
                q,
                k,
                v,
                "i8[1, 1, 2, 8] 18 -87 27 -112 -32 -113 46 -69 59 -26 112 -66 -63 74 34 2",
                "i8[1, 1, 2, 8] 125 -49 119 -14 115 -22 87 12 -65 -33 -108 -41 103 117 7 -43",
                "i32[1] 1",
                "i32[1] 2",
                "",
                "",
                "",
                "",
                "",
                "f32[1] 0.015625",
                "f32[1] 0.015625",
            ],
            &[
                "f32[1, 1, 16] 1.4904 0.091591 0.71389 -0.59805 1.41 -0.90511 1.1849 0.82472 1.091 \
             0.8314 -0.2747 -0.9254 1.0761 -1.3896 1.0343 1.3747",
                "i8[1, 1, 2, 8] 18 -87 27 -112 -32 -113 46 -69 -64 96 32 127 64 96 -96 -32",
                "i8[1, 1, 2, 8] 125 -49 119 -14 115 -22 87 12 64 64 -32 -64 64 -96 64 96",
            ],
        );
    grouped()
        .with("k_quant_type", "PER_CHANNEL")
        .with("v_quant_type", "PER_CHANNEL")
        .with("kv_cache_bit_width", 4)
        .check(
            &[
                q,
                k,
                v,
                "u8[1, 1, 2, 4] 33 51 119 190 182 255 58 34",
                "u8[1, 1, 2, 4] 178 127 43 208 112 99 231 245",
                "i32[1] 1",
                "i32[1] 2",
                "",
                "",
                "",
                "",
                "",
                "f32[1, 1, 1, 8] 0.125 0.125 0.25 0.125 0.25 0.125 0.25 0.25",
                "f32[1, 1, 1, 8] 0.25 0.25 0.125 0.25 0.25 0.125 0.125 0.25",
            ],
            &[
                "f32[1, 1, 16] 0.60706 0.96071 -0.28388 -0.88212 0.96071 -0.96071 0.58029 1.4607 \
             0.72165 0.97216 -0.34691 -0.91649 0.97216 -0.97216 0.66624 1.4722",
                "u8[1, 1, 2, 4] 33 51 119 190 240 250 252 98",
                "u8[1, 1, 2, 4] 178 127 43 208 204 68 12 239",
            ],
        );
}

#[test]
fn a_padded_query_is_not_attended_to() {
    // With keys of zeros, a query gives the mean of the values that it sees.
    let rows = |rows: &[i32]| rows.iter().flat_map(|&row| [row; 8]).collect::<Vec<_>>();
    let (zeros, values) =
        (text("f32", &[1, 2, 8], rows(&[0, 0])), text("f32", &[1, 2, 8], rows(&[3, 9])));
    let past = [[0, 0, 0], [1, 5, 5]].map(|it| text("f32", &[1, 1, 3, 8], rows(&it)));
    let writer = Writer::new(21).opset("com.microsoft", 1).input("v", DType::F32, "1, s, 8").input(
        "used",
        DType::I32,
        "1",
    );
    let constants = [
        ("z", &*zeros),
        ("pk", &past[0]),
        ("pv", &past[1]),
        ("last", "i32[1] 1"),
        ("total", "i32[1] 3"),
    ];
    let writer =
        constants.iter().fold(writer, |writer, (name, it)| writer.constant(name, &tensor(it)));
    let (inputs, heads) = (
        "z, z, v, pk, pv, last, total, , , , , , , , , , used",
        [("num_heads", 1.into()), ("kv_num_heads", 1.into())],
    );
    let writer = writer
        .node("com.microsoft.GroupQueryAttention", inputs, "y, nk, nv", &heads)
        .scalar("first", 0i64);
    let program =
        Program::new(writer.node("Gather", "y, first", "row", &[("axis", 1.into())]).output("row"));
    program.check(&[&values, "i32[1] 1"], &[&text("f32", &[1, 8], rows(&[2]))]);
    program.check(&[&values, "i32[1] 2"], &[&text("f32", &[1, 8], rows(&[3]))]);
}

#[test]
fn masks_of_lengths_and_starts() {
    let q = "f32[2, 1, 2] 1 1 -1.5 1";
    let k = "f32[2, 3, 2] 0.5 2 -0.5 -0.5 1 2 -1.5 -1.5 -1 -0.5 0.5 0.5";
    let v = "f32[2, 3, 2]";
    let heads = || op("com.microsoft.MultiHeadAttention", 1).with("num_heads", 1);
    heads().check(&[q, k, v, "", "i32[2] 3 2"], &["f32[2, 1, 2] 2.3382 3.3382 7.0882 8.0882"]);
    heads().check(&[q, k, v, "", "i32[4] 3 2 1 0"], &["f32[2, 1, 2] 3.8884 4.8884 7.0882 8.0882"]);
    heads().check(
        &[q, k, v, "", "i32[8] 3 2 0 1 2 0 3 6"],
        &["f32[2, 1, 2] 2.3382 3.3382 7.0882 8.0882"],
    );
}

#[test]
fn beams_share_a_cache() {
    let q = "f32[2, 1, 2] -0.5 2 1 -1";
    let k = "f32[2, 1, 2] -0.5 -1 -1 1.5";
    let v = "f32[2, 1, 2] 2 0.5 -1 1.5";
    let keys = "f32[2, 1, 3, 2] -1 -1.5 -1 -0.5 -0.5 -1 -1 1 0.5 1 2 2";
    let values = "f32[2, 1, 3, 2]";
    let beams = "i32[1, 2, 3] 1 0 0 1 1 0";
    op("com.microsoft.MultiHeadAttention", 1).with("num_heads", 1).check(
        &[q, k, v, "", "", "", keys, values, "i32[1] 2", beams],
        &[
            "f32[2, 1, 2] 5.4206 6.3147 6.1876 7.4171",
            "f32[2, 1, 3, 2] -1 -1.5 -1 -0.5 -0.5 -1 -1 1 0.5 1 -1 1.5",
            "f32[2, 1, 3, 2] 0 1 2 3 2 0.5 6 7 8 9 -1 1.5",
        ],
    );
    op("com.microsoft.DecoderMaskedMultiHeadAttention", 1)
        .with("num_heads", 1)
        .with("past_present_share_buffer", 1)
        .with("output_qk", 1)
        .check(
            &[q, k, v, "", "", keys, values, "i32[1] 2", "i32[1] 2", beams],
            &[
                "f32[2, 1, 2] 5.4206 6.3147 6.1876 7.4171",
                "f32[2, 1, 3, 2] -1 -1.5 -1 -0.5 -0.5 -1 -1 1 0.5 1 -1 1.5",
                "f32[2, 1, 3, 2] 0 1 2 3 2 0.5 6 7 8 9 -1 1.5",
                "f32[2, 1, 1, 3] 1.7678 -0.35355 -1.2374 -1.4142 -0.35355 -1.7678",
            ],
        );
}

#[test]
fn layers_with_a_recurrent_state() {
    op("com.microsoft.CausalConvWithState", 1).with("activation", "silu").check(
        &[
            "f32[1, 2, 3] -1.5 1.5 -0.5 1.5 1 -1.5",
            "f32[2, 1, 2] 2 2 2 -1.5",
            "f32[2] -1 1",
            "f32[1, 2, 1] 0.5 -1.5",
        ],
        &[
            "f32[1, 2, 3] -0.14228 -0.26894 0.73106 -0.05977 2.3104 5.2226",
            "f32[1, 2, 1] -0.5 -1.5",
        ],
    );
    op("com.microsoft.CausalConvWithState", 1).with("channels_last", 1).with("dilation", 2).check(
        &["f32[1, 3, 2] 2 -1 -1.5 2 1 -1.5", "f32[2, 1, 2] -1 2 1.5 2"],
        &["f32[1, 3, 2] 4 -2 -3 4 0 -4.5", "f32[1, 2, 2] -1.5 2 1 -1.5"],
    );
    op("com.microsoft.LinearAttention", 1)
        .with("q_num_heads", 2)
        .with("kv_num_heads", 1)
        .with("update_rule", "gated_delta")
        .check(
            &[
                "f32[1, 2, 4] 2 -0.5 0.5 -0.5 -1.5 -1 -1.5 -1.5",
                "f32[1, 2, 2] -0.5 2 1.5 1",
                "f32[1, 2, 2] -1 -1.5 1 1.5",
                "f32[1, 1, 2, 2] -0.5 -1.5 -1 2",
                "f32[1, 2, 1] -1 -0.5",
                "f32[1, 2, 1] -0.5 2",
            ],
            &[
                "f32[1, 2, 4] -0.38194 -3.3368 -0.092392 -1.8904 -5.5896 -2.3236 -6.4749 -3.4074",
                "f32[1, 1, 2, 2] 3.6008 0.14712 2.5038 3.0654",
            ],
        );
}

#[test]
fn gates_and_branches() {
    let x = "f32[1, 2, 2] -0.5 0.5 1.5 -0.5";
    op("com.microsoft.BranchwiseRMSNorm", 1)
        .check(&[x, "f32[2, 2] 0.5 -1.5 1.5 -1"], &["f32[1, 2, 2] -0.49999 -1.5 2.0125 0.44721"]);
    op("com.microsoft.HyperConnectionPreMix", 1)
        .with("reduction_scale", 0.5)
        .check(&[x, "f32[1, 2] 0.5 0.5"], &["f32[1, 2] 0.25 0"]);
    op("com.microsoft.HyperConnectionPostMix", 1).check(
        &[x, "f32[1, 2] -1 -1", "f32[1, 2] 0.5 -1.5", "f32[1, 2, 2] 2 -0.5 0.5 -1"],
        &["f32[1, 2, 2] -0.75 0.25 0.25 1.75"],
    );
    op("com.microsoft.GatedAdd", 1).check(
        &[x, "f32[1, 2, 2] 2 0.5 -1.5 -0.5", "f32[1, 2, 1] -0.5 -1"],
        &["f32[1, 2, 2] -1.5 0.25 3 0"],
    );
    op("com.microsoft.GatedRMSNorm", 1).check(
        &["f32[1, 4] 1.5 2 1 -1", "f32[2] 0.5 0.5", "f32[1, 4] 1 1.5 2 1.5"],
        &["f32[1, 4] 0.31016 0.69373 0.88079 -0.61318"],
    );
    op("com.microsoft.LinearAttentionGate", 1).check(
        &[x, "f32[2] 1 0.5", "f32[2] 0.5 -1", x],
        &[
            "f32[1, 2, 2] 0.48704 -1.3133 1.2894 -0.69315",
            "f32[1, 2, 2] 0.37754 0.62246 0.81757 0.37754",
        ],
    );
    op("com.microsoft.ScaledSiLU", 1)
        .with("alpha", 0.25)
        .check(&[x], &["f32[1, 2, 2] -0.058599 0.066401 0.22225 -0.058599"]);
    op("com.microsoft.EngramGate", 1).check(
        &[
            "f32[1, 1, 2, 2] 0.5 0.5 1 0.5",
            "f32[1, 1, 2, 2] -0.5 0.5 1 -1",
            "f32[1, 1, 2] 1 -0.5",
            "f32[2, 2] 1.5 1 0.5 -1.5",
            "f32[2, 2] -1.5 -1 0.5 0.5",
            "f32[2, 2] 2 -1.5 1 -0.5",
        ],
        &[
            "f32[1, 1, 2, 2] 0.71913 -0.35956 0.67867 -0.33934",
            "f32[1, 1, 2, 2] 2.5298 0.94867 1.2649 0.31622",
        ],
    );
}

#[test]
fn rotations_by_three_positions() {
    let x = "f32[1, 1, 8] 1 -1.5 -0.5 -1.5 -0.5 -1 1.5 1";
    let positions = "i64[3, 1, 1] 2 0 1";
    let cos = "f32[3, 4]";
    let sin = "f32[3, 4] -1.5 -0.5 2 2 2 -1.5 2 -0.5 -1.5 1.5 -1.5 -1.5";
    op("com.microsoft.MRotaryEmbedding", 1)
        .with("mrope_section", [2, 1, 1])
        .with("mrope_layout", 0)
        .with("num_heads", 1)
        .check(&[x, positions, cos, sin], &["f32[1, 1, 8] 7.25 -12 -4 -10 -5.5 -11.25 2 7.75"]);
    op("com.microsoft.MRotaryEmbedding", 1)
        .with("mrope_section", [2, 1, 1])
        .with("mrope_layout", 1)
        .with("num_heads", 1)
        .check(&[x, positions, cos, sin], &["f32[1, 1, 8] 7.25 -2 -6 -15 -5.5 -0.25 8 13.25"]);
}

#[test]
fn a_router_chooses_groups_and_then_experts() {
    let logits = "f32[2, 6] 3 -3 1 1.5 0 2 0 0 0 0 0 0";
    let bias = "f32[6] 0 0 0 0 0.125 0";
    let router = || {
        op("com.microsoft.MoEGroupRouter", 1)
            .with("n_group", 3)
            .with("topk_group", 2)
            .with("top_k", 3)
            .with("router_sentinel", -9.0)
    };
    router().check(
        &[logits, bias],
        &["f32[2, 6] -9 -9 -0.31326 -0.20141 -9 -0.12693 -0.69315 -0.69315 -9 -9 -0.69315 -9"],
    );
    router().with("group_topk", 1).check(
        &[logits, bias],
        &["f32[2, 6] -0.048587 -9 -9 -9 -0.69315 -0.12693 -0.69315 -0.69315 -9 -9 -0.69315 -9"],
    );
}

#[test]
fn packed_rows_are_gathered() {
    op("com.microsoft.GatherPacked", 1)
        .with("K", 2)
        .with("packed_type", 1)
        .with("output_dtype", 1)
        .check(&["u8[2, 4] 0 60 0 192 0 56 0 66", "i32[3] 1 2 -1"], &["f32[3, 2] 0.5 3 1 -2 1 -2"]);
    op("com.microsoft.GatherPacked", 1)
        .with("K", 32)
        .with("packed_type", 2)
        .with("output_dtype", 1)
        .check(
            &["u8[1, 18] 0 56 0 10 20 30 40 50 60 70 80 90 100 110 120 130 140 150", "i32[] 0"],
            &["f32[32] -4 1 -2 3 0 -3 2 -1 -4 1 -2 3 0 -3 2 -1 -4 -4 -3.5 -3.5 -3 -2.5 -2.5 -2 \
             -1.5 -1.5 -1 -1 -0.5 0 0 0.5"],
        );
}

#[test]
fn sparse_attention_sees_the_listed_blocks() {
    // With keys of zeros, a query gives the mean of the values that it sees. The first head has only
    // the blocks on the diagonal.
    let (zeros, values) = ("f32[1, 4, 1] 0 0 0 0", "f32[1, 4, 1] 1 3 5 11");
    let (cache, layouts) = ("f32[1, 1, 4, 1]", ["i32[2, 3] 0 1 2 0 1 3", "i32[2, 3] 0 1 -1 0 0 1"]);
    op("com.microsoft.SparseAttention", 1)
        .with("num_heads", 2)
        .with("kv_num_heads", 1)
        .with("sparse_block_size", 2)
        .check(
            &[
                "f32[1, 4, 2]",
                zeros,
                values,
                cache,
                cache,
                layouts[0],
                layouts[1],
                "i32[1] 4",
                "i32[1] 4",
            ],
            &[
                "f32[1, 4, 2] 1 1 2 2 5 3 8 5",
                "f32[1, 1, 4, 1] 0 0 0 0",
                "f32[1, 1, 4, 1] 1 3 5 11",
            ],
        );
}

#[test]
fn ragged_batches_keep_their_sequences_apart() {
    let offsets = "i32[3] 0 1 4";
    let x = "f32[4, 2] -0.5 2 2 -0.5 -1.5 1 1 1.5";
    let kernel = "f32[2, 1, 3] 1 1.5 2 2 2 2";
    let state = "f32[2, 2, 2] 1.5 2 -1.5 -1.5 1.5 0.5 1.5 0.5";
    op("com.microsoft.VarlenCausalConvWithState", 1)
        .with("state_update_capacity", 2)
        .with("activation", "silu")
        .check(
            &[x, kernel, offsets, "f32[2] 2 -1.5", state, "i32[2] 2 2"],
            &[
                "f32[4, 2] 5.4776 -0.10259 8.2478 1.2264 2.3104 0.31123 3.6638 2.3104",
                "f32[2, 2, 2] 2 -0.5 -1.5 2 -1.5 1 1 1.5",
                "f32[2, 2, 2] -0.5 2 0 0 2 -0.5 -1.5 1",
            ],
        );
    op("com.microsoft.VarlenCausalConvWithState", 1)
        .refuses(&[x, kernel, "i32[3] 0 1 5", "", state], "out of range");
    op("com.microsoft.GatedDeltaNet", 1)
        .with("qk_l2_norm", 1)
        .with("beta_activation", "sigmoid")
        .check(
            &[
                "f32[4, 1, 2] 1 -1.5 -1 1.5 -0.5 2 -0.5 1.5",
                "f32[4, 1, 2] 2 -0.5 2 1 2 -0.5 0.5 1.5",
                "f32[4, 2, 1] 2 -1 0.5 1.5 1.5 2 -1 2",
                offsets,
                "f32[4, 2] -1.5 -2 -2 -2 -2 -1 -1 -0.5",
                "f32[4, 2] -1.5 2 2 -1.5 1 -0.5 1.5 1",
                "f32[2, 2, 1, 2] 1 0.5 -1.5 1.5 2 -1 0.5 -1.5",
            ],
            &[
                "f32[4, 2, 1] 0.1947 -0.54646 -0.21039 -0.17046 -0.36118 -0.2759 -0.63198 0.62008",
                "f32[2, 2, 1, 2] 0.54357 0.031456 -0.84714 0.36404 0.13121 -0.89837 0.94178 1.2383",
            ],
        );
    op("com.microsoft.GatedDeltaNet", 1)
        .with("update_rule", "gated")
        .with("gate_activation", "softplus")
        .check(
            &[
                "f32[1, 2, 5] 0.5 -1.5 -0.5 2 -1.5 -1.5 1 -1 -1.5 -0.5",
                "",
                "",
                "",
                "f32[1, 2, 1, 2] -1 1 0.5 1.5",
                "",
                "f32[1, 1, 1, 2] 1 -1.5",
                "f32[1] -1.5",
                "f32[2] 2 1.5",
            ],
            &["f32[1, 2, 1, 1] 4.6058 -2.2691", "f32[1, 1, 1, 2] 1.3414 -1.1968"],
        );
}

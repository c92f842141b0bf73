//! The operators of `ai.onnx.ml`. ONNX Runtime gives the same values, except where a comment says so.

use crate::harness::{op, tensor};

#[test]
fn features_are_preprocessed() {
    let x = "f32[3, 2] 3 -4 0 0 1 2";
    op("ai.onnx.ml.Scaler", 1)
        .with("offset", [1.0, 2.0])
        .with("scale", [2.0, 0.5])
        .check(&[x], &["f32[3, 2] 4 -3 -2 -1 0 0"]);
    op("ai.onnx.ml.Scaler", 1)
        .with("offset", [1.0])
        .with("scale", [3.0])
        .check(&["i64[1, 2] 1 2"], &["f32[1, 2] 0 3"]);
    op("ai.onnx.ml.Scaler", 1)
        .with("offset", [1.0, 2.0, 3.0])
        .with("scale", [1.0])
        .refuses(&[x], "one for each feature");
    op("ai.onnx.ml.Normalizer", 1)
        .with("norm", "MAX")
        .check(&[x], &["f32[3, 2] 1 -1.3333 0 0 0.5 1"]);
    op("ai.onnx.ml.Normalizer", 1)
        .with("norm", "L1")
        .check(&[x], &["f32[3, 2] 0.42857 -0.57143 0 0 0.33333 0.66667"]);
    op("ai.onnx.ml.Normalizer", 1)
        .with("norm", "L2")
        .check(&[x], &["f32[3, 2] 0.6 -0.8 0 0 0.44721 0.89443"]);
    op("ai.onnx.ml.Imputer", 1)
        .with("imputed_value_floats", [7.0, 8.0])
        .with("replaced_value_float", f64::NAN)
        .check(&["f32[2, 2] nan 1 2 nan"], &["f32[2, 2] 7 1 2 8"]);
    op("ai.onnx.ml.Imputer", 1)
        .with("imputed_value_int64s", [5])
        .with("replaced_value_int64", -1)
        .check(&["i64[1, 2] -1 1"], &["i64[1, 2] 5 1"]);
    op("ai.onnx.ml.FeatureVectorizer", 1)
        .with("inputdimensions", [1, 2])
        .check(&[x, "f32[3, 1]"], &["f32[3, 3] 3 0 0 0 1 0 1 2 0"]);
}

#[test]
fn categories_are_encoded() {
    op("ai.onnx.ml.LabelEncoder", 2)
        .with("keys_int64s", [7, -2, 9, 3, 4])
        .with("values_floats", [1.0, 2.0, 3.0, 4.0, 5.0])
        .with("default_float", 0.5)
        .check(&["i64[1, 6] 9 4 -2 5 7 3"], &["f32[1, 6] 3 5 2 0.5 1 4"]);
    op("ai.onnx.ml.LabelEncoder", 2)
        .with("keys_floats", [2.5, 0.0])
        .with("values_int64s", [10, 20])
        .check(&["f32[3] -0 2.5 1"], &["i64[3] 20 10 -1"]);
    let hot = || op("ai.onnx.ml.OneHotEncoder", 1).with("cats_int64s", [5, 1, 3]);
    hot().check(&["i64[1, 3] 3 2 5"], &["f32[1, 3, 3] 0 0 1 0 0 0 1 0 0"]);
    let strict = hot().with("zeros", 0);
    strict.check(&["i64[1, 1] 1"], &["f32[1, 1, 3] 0 1 0"]);
}

#[test]
fn linear_models_and_their_transforms() {
    let x = "f32[2, 2] 1 2 -2 0.5";
    op("ai.onnx.ml.LinearRegressor", 1)
        .with("coefficients", [1.0, 2.0, -1.0, 3.0])
        .with("intercepts", [0.5, 1.0])
        .with("targets", 2)
        .check(&[x], &["f32[2, 2] 5.5 6 -0.5 4.5"]);
    let three = || {
        op("ai.onnx.ml.LinearClassifier", 1)
            .with("coefficients", [1.0, 0.0, -1.0, 0.5, 0.5, -0.25])
            .with("intercepts", [0.0, 0.5, 0.0])
            .with("classlabels_ints", [7, 8, 9])
    };
    three().with("post_transform", "SOFTMAX").check(
        &[x],
        &["i64[2] 7 8", "f32[2, 3] 0.50648 0.3072 0.18632 0.0084046 0.97143 0.020161"],
    );
    three()
        .with("post_transform", "LOGISTIC")
        .check(&[x], &["i64[2] 7 8", "f32[2, 3] 0.73106 0.62246 0.5 0.1192 0.93991 0.24509"]);
    three()
        .with("post_transform", "SOFTMAX_ZERO")
        .check(&[x], &["i64[2] 7 8", "f32[2, 3] 0.62246 0.37754 0 0.0084046 0.97143 0.020161"]);
    three().refuses(&["f32[1, 3]"], "it needs 2 features");
    op("ai.onnx.ml.LinearClassifier", 1)
        .with("coefficients", [1.0, 0.5])
        .with("intercepts", [0.25])
        .with("classlabels_ints", [4, 6])
        .with("post_transform", "LOGISTIC")
        .check(&[x], &["i64[2] 6 4", "f32[2, 2] 0.095349 0.90465 0.81757 0.18243"]);
    op("ai.onnx.ml.LinearRegressor", 1)
        .with("coefficients", [1.0])
        .with("intercepts", [0.0])
        .with("post_transform", "PROBIT")
        .check(&["f32[2, 1] 0.1 0.8"], &["f32[2, 1] -1.2817 0.84176"]);
}

#[test]
fn support_vector_machines() {
    let x = "f32[3, 2] 1 2 -2 0.5 0 -1";
    let fit = || {
        op("ai.onnx.ml.SVMRegressor", 1)
            .with("n_supports", 2)
            .with("support_vectors", [1.0, 0.0, -1.0, 2.0])
            .with("coefficients", [2.0, -1.0])
            .with("rho", [0.25])
            .with("kernel_params", [0.5, 1.0, 3.0])
    };
    fit().with("kernel_type", "LINEAR").check(&[x], &["f32[3, 1] -0.75 -6.75 2.25"]);
    fit().with("kernel_type", "POLY").check(&[x], &["f32[3, 1] -8.625 -15.375 2.25"]);
    fit().with("kernel_type", "SIGMOID").check(&[x], &["f32[3, 1] 1.0737 -0.73661 1.7732"]);
    fit().with("kernel_type", "RBF").check(&[x], &["f32[3, 1] 0.38534 0.072696 0.97902"]);
    fit().with("one_class", 1).check(&[x], &["f32[3, 1] -1 -1 1"]);
    let three = || {
        op("ai.onnx.ml.SVMClassifier", 1)
            .with("vectors_per_class", [1, 2, 1])
            .with("support_vectors", [1.0, 1.0, -2.0, 0.0, -1.0, 1.0, 0.0, -2.0])
            .with("coefficients", [1.0, -1.0, -0.5, -2.0, 1.5, 1.0, 0.5, -1.0])
            .with("rho", [0.1, -0.2, 0.3])
            .with("kernel_type", "RBF")
            .with("kernel_params", [0.5, 0.0, 0.0])
            .with("classlabels_ints", [4, 5, 6])
    };
    three().check(
        &[x],
        &[
            "i64[3] 4 5 6",
            "f32[3, 3] 0.66398 0.70939 0.34234 -1.0403 -0.19719 1.4442 0.058958 -1.2899 -0.1834",
        ],
    );
    three().with("prob_a", [-2.0, -1.0, -3.0]).with("prob_b", [0.1, 0.0, -0.2]).check(
        &[x],
        &[
            "i64[3] 4 5 6",
            "f32[3, 3] 0.59143 0.2308 0.17778 0.0811 0.89247 0.026426 0.19392 0.29675 0.50933",
        ],
    );
}

#[test]
fn trees_are_walked_and_aggregated() {
    let x = "f32[4, 2] 1 2 0 -1 3 2 nan nan";
    let trees = || {
        op("ai.onnx.ml.TreeEnsembleRegressor", 3)
            .with("nodes_treeids", [0, 0, 0, 0, 0, 1, 1, 1])
            .with("nodes_nodeids", [0, 1, 2, 3, 4, 0, 1, 2])
            .with("nodes_featureids", [0, 0, 1, 0, 0, 1, 0, 0])
            .with("nodes_values", [1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0])
            .with("nodes_truenodeids", [1, 0, 3, 0, 0, 1, 0, 0])
            .with("nodes_falsenodeids", [2, 0, 4, 0, 0, 2, 0, 0])
            .with("nodes_missing_value_tracks_true", [0, 0, 1, 0, 0, 0, 0, 0])
            .with("target_treeids", [0, 0, 0, 1, 1])
            .with("target_nodeids", [1, 3, 4, 1, 2])
            .with("target_ids", [0, 0, 0, 0, 0])
            .with("target_weights", [1.0, 2.0, 4.0, 8.0, -16.0])
            .with("n_targets", 1)
    };
    let modes = |root| [root, "LEAF", "BRANCH_LT", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF"];
    for (root, function, scores) in [
        ("BRANCH_LEQ", "SUM", "f32[4, 1] 9 -15 12 -14"),
        ("BRANCH_LT", "AVERAGE", "f32[4, 1] 6 -7.5 6 -7"),
        ("BRANCH_GTE", "MIN", "f32[4, 1] 1 -16 1 -16"),
        ("BRANCH_GT", "MAX", "f32[4, 1] 8 2 8 2"),
        ("BRANCH_EQ", "SUM", "f32[4, 1] 9 -14 12 -14"),
        ("BRANCH_NEQ", "SUM", "f32[4, 1] 12 -15 9 -15"),
    ] {
        trees()
            .with("nodes_modes", &modes(root)[..])
            .with("aggregate_function", function)
            .check(&[x], &[scores]);
    }
    let plain = trees().with("nodes_modes", &modes("BRANCH_LEQ")[..]);
    plain.check(&["f32[0, 2]"], &["f32[0, 1]"]).refuses(&["f32[2, 1]"], "at least 2 features");
    // ONNX Runtime skips the transform of a single target.
    plain
        .with("base_values", [-9.0])
        .with("post_transform", "LOGISTIC")
        .check(&["f32[1, 2] 1 2"], &["f32[1, 1] 0.5"]);
}

#[test]
fn trees_classify() {
    let x = "f32[3, 2] 1 2 0 -1 3 2";
    let trees = || {
        op("ai.onnx.ml.TreeEnsembleClassifier", 3).with("nodes_treeids", [0, 0, 0, 0, 0, 1, 1, 1]).with("nodes_nodeids", [0, 1, 2, 3, 4, 0, 1, 2]).with("nodes_featureids", [0, 0, 1, 0, 0, 1, 0, 0]).with("nodes_values", [1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0]).with("nodes_truenodeids", [1, 0, 3, 0, 0, 1, 0, 0]).with("nodes_falsenodeids", [2, 0, 4, 0, 0, 2, 0, 0]).with("nodes_missing_value_tracks_true", [0, 0, 1, 0, 0, 0, 0, 0]).with("nodes_modes", &["BRANCH_LEQ", "LEAF", "BRANCH_LT", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF"][..]).with("class_treeids", [0, 0, 0, 1, 1]).with("class_nodeids", [1, 3, 4, 1, 2])
    };
    trees().with("class_ids", [0, 1, 2, 1, 2]).with("class_weights", [1.0, 2.0, 3.0, 0.5, 2.0]).with("classlabels_int64s", [7, 8, 9]).with("base_values", [0.0, 0.25, 0.0]).with("post_transform", "SOFTMAX").check(&[x], &["i64[3] 7 9 9", "f32[3, 3] 0.46584 0.36279 0.17137 0.23863 0.11272 0.64865 0.043099 0.09124 0.86566"]);
    trees()
        .with("class_ids", [0, 0, 0, 0, 0])
        .with("class_weights", [0.125, 0.5, 0.5, 0.25, 0.125])
        .with("classlabels_int64s", [0, 1])
        .check(&[x], &["i64[3] 0 0 1", "f32[3, 2] 0.625 0.375 0.75 0.25 0.25 0.75"]);
    trees()
        .with("class_ids", [0, 0, 0, 0, 0])
        .with("class_weights", [1.0, 2.0, -3.0, 0.5, -2.0])
        .with("classlabels_int64s", [0, 1])
        .with("post_transform", "LOGISTIC")
        .check(
            &[x],
            &["i64[3] 1 0 0", "f32[3, 2] 0.18243 0.81757 0.73106 0.26894 0.92414 0.075858"],
        );
}

#[test]
fn a_tree_ensemble_tests_membership_and_has_no_cycle() {
    let tree = |second_false: i64, is_leaf: i64| {
        op("ai.onnx.ml.TreeEnsemble", 5)
            .with("n_targets", 2)
            .with("tree_roots", [0])
            .with("nodes_modes", tensor("u8[2] 0 6"))
            .with("nodes_splits", tensor("f32[2] 0 0"))
            .with("nodes_featureids", [0, 0])
            .with("membership_values", tensor("f32[3] 1.5 7 nan"))
            .with("nodes_truenodeids", [0, 1])
            .with("nodes_trueleafs", [1, 1])
            .with("nodes_falsenodeids", [1, second_false])
            .with("nodes_falseleafs", [0, is_leaf])
            .with("leaf_targetids", [0, 1, 0])
            .with("leaf_weights", tensor("f32[3] 1 10 100"))
    };
    let x = "f32[4, 1] -1 1.5 2 7";
    tree(2, 1).check(&[x], &["f32[4, 2] 1 0 0 10 100 0 0 10"]);
    tree(0, 0).refuses(&[x], "its nodes form a cycle");
    tree(3, 1).refuses(&[x], "there is no node or leaf 3");
}

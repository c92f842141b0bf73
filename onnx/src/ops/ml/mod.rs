//! The `ai.onnx.ml` domain: classical models, as skl2onnx, LightGBM and XGBoost export them.

mod encoders;
mod features;
mod forest;
mod linear;
mod scores;
mod svm;
mod trees;

use super::prelude::*;

const NO_STRINGS: &str = "Numbers only.";
const INTEGER_LABELS: &str = "Integer labels only.";

pub const OPERATORS: &[Operator] = &in_domain(
    "ai.onnx.ml",
    [
        one("ArrayFeatureExtractor", 1, features::extract),
        one("Binarizer", 1, features::binarize),
        one("FeatureVectorizer", 1, features::vectorize),
        one("Imputer", 1, features::impute),
        one("LabelEncoder", 2, encoders::label).note(NO_STRINGS),
        many("LinearClassifier", 1, linear::classifier).note(INTEGER_LABELS),
        one("LinearRegressor", 1, linear::regressor),
        one("Normalizer", 1, features::normalize),
        one("OneHotEncoder", 1, encoders::one_hot).note(NO_STRINGS),
        many("SVMClassifier", 1, svm::classifier).note(INTEGER_LABELS),
        one("SVMRegressor", 1, svm::regressor),
        one("Scaler", 1, features::scale),
        one("TreeEnsemble", 5, trees::ensemble),
        many("TreeEnsembleClassifier", 1, trees::classifier).note(INTEGER_LABELS),
        one("TreeEnsembleRegressor", 1, trees::regressor),
    ],
);

//! The `ai.onnx.ml` domain: classical models, as skl2onnx, LightGBM and XGBoost export them.

mod encoders;
mod features;
mod forest;
mod linear;
mod scores;
mod svm;
mod trees;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &in_domain(
    "ai.onnx.ml",
    [
        one("ArrayFeatureExtractor", 1, features::extract),
        one("Binarizer", 1, features::binarize),
        values("CastMap", 1, encoders::cast_map)
            .note("A float becomes a string as Cast writes it."),
        values("CategoryMapper", 1, encoders::category),
        values("DictVectorizer", 1, encoders::vectorize_map),
        one("FeatureVectorizer", 1, features::vectorize),
        one("Imputer", 1, features::impute),
        values("LabelEncoder", 1, encoders::label),
        values("LinearClassifier", 1, linear::classifier),
        one("LinearRegressor", 1, linear::regressor),
        one("Normalizer", 1, features::normalize),
        one("OneHotEncoder", 1, encoders::one_hot),
        values("SVMClassifier", 1, svm::classifier),
        one("SVMRegressor", 1, svm::regressor),
        one("Scaler", 1, features::scale),
        one("TreeEnsemble", 5, trees::ensemble),
        values("TreeEnsembleClassifier", 1, trees::classifier),
        one("TreeEnsembleRegressor", 1, trees::regressor),
        values("ZipMap", 1, encoders::zip_map),
    ],
);

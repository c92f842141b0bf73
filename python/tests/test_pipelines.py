"""Pipelines as skl2onnx, LightGBM and XGBoost export them, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import anyshape

for package in ("skl2onnx", "onnxmltools", "lightgbm", "xgboost", "pandas"):
    pytest.importorskip(package, reason="NOT TESTED: scripts/test-all installs the exporters")

import lightgbm  # noqa: E402
import onnxmltools  # noqa: E402
import pandas  # noqa: E402
import skl2onnx  # noqa: E402
import sklearn  # noqa: E402
import xgboost  # noqa: E402
from sklearn.feature_extraction import DictVectorizer, FeatureHasher, text  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 5)).astype(np.float32)
CLASSES = (X[:, 0] > 0).astype(int) + (X[:, 1] > X[:, 2])
TARGETS = {
    "two": CLASSES % 2,
    "three": CLASSES,
    "named": np.array(["low", "mid", "høj"])[CLASSES],
    "real": X[:, 0] * X[:, 1] + X[:, 3],
}
WORDS = "the a cat dog sat ran On été mat, x1 fast slow!".split()
TEXTS = np.array([" ".join(RANDOM.choice(WORDS, RANDOM.integers(1, 12))) for _ in X], object)
TYPES = skl2onnx.common.data_types


def check(exported, *feeds):
    source = exported.SerializeToString()
    ours, theirs = anyshape.InferenceSession(source), onnxruntime.InferenceSession(source)
    for feed in feeds:
        for a, b in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            if isinstance(b, list):
                assert a == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in b]
            elif b.dtype.kind == "f":
                assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
            else:
                assert a.tolist() == b.tolist()


def rows(name, values):
    return [{name: values[:count]} for count in (1, 7, len(values))]


@pytest.mark.parametrize("target", ["two", "three", "named"])
@pytest.mark.parametrize(
    "classifier",
    [
        sklearn.linear_model.LogisticRegression(),
        sklearn.svm.SVC(probability=True),
        sklearn.linear_model.SGDClassifier(loss="log_loss", random_state=0),
        sklearn.ensemble.RandomForestClassifier(10, random_state=0),
        sklearn.ensemble.GradientBoostingClassifier(n_estimators=10),
        sklearn.naive_bayes.GaussianNB(),
        sklearn.neighbors.KNeighborsClassifier(),
        sklearn.neural_network.MLPClassifier((8,), solver="lbfgs", tol=1, random_state=0),
    ],
    ids=lambda it: type(it).__name__,
)
@pytest.mark.filterwarnings("ignore")
def test_classifiers_on_numbers(classifier, target):
    steps = sklearn.impute.SimpleImputer(), sklearn.preprocessing.StandardScaler()
    pipeline = make_pipeline(*steps, sklearn.decomposition.PCA(4), classifier)
    check(skl2onnx.to_onnx(pipeline.fit(X, TARGETS[target]), X[:1]), *rows("X", X))


@pytest.mark.parametrize(
    "vectorizer",
    [
        text.CountVectorizer(),
        text.TfidfVectorizer(ngram_range=(1, 3), sublinear_tf=True),
        text.TfidfVectorizer(stop_words=["the", "a"], binary=True),
        text.CountVectorizer(analyzer="char", ngram_range=(1, 2), lowercase=False),
    ],
)
def test_text_classifiers(vectorizer):
    pipeline = make_pipeline(vectorizer, sklearn.linear_model.LogisticRegression())
    types = [("text", TYPES.StringTensorType([None, 1]))]
    options = {type(vectorizer): {"locale": "C.UTF-8"}}
    exported = skl2onnx.to_onnx(
        pipeline.fit(TEXTS, TARGETS["named"]), initial_types=types, options=options
    )
    # StringNormalizer drops a whole text that is a stop word, so the rows would not line up.
    texts = TEXTS[[it not in ("the", "a") for it in TEXTS]]
    check(exported, *rows("text", texts[:, None]))


def test_a_table_of_strings_and_numbers():
    columns = {"city": RANDOM.choice(WORDS, len(X)), "size": TARGETS["named"], "x": X[:, 0]}
    encoders = sklearn.compose.make_column_transformer(
        (sklearn.preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"]),
        (sklearn.preprocessing.OrdinalEncoder(), ["size"]),
        (sklearn.preprocessing.KBinsDiscretizer(encode="onehot-dense"), ["x"]),
    )
    pipeline = make_pipeline(encoders, sklearn.ensemble.ExtraTreesRegressor(5, random_state=0))
    pipeline.fit(pandas.DataFrame(columns), TARGETS["real"])
    types = [(name, TYPES.StringTensorType([None, 1])) for name in ("city", "size")]
    exported = skl2onnx.to_onnx(
        pipeline, initial_types=[*types, ("x", TYPES.FloatTensorType([None, 1]))]
    )
    columns["city"][0] = "new"
    feed = {name: it[:, None] for name, it in columns.items()}
    check(exported, feed | {name: feed[name].astype(object) for name in ("city", "size")})


def test_maps_and_hashed_strings():
    maps = [dict(zip(RANDOM.choice(WORDS, 3).tolist(), row.tolist(), strict=False)) for row in X]
    pipeline = make_pipeline(DictVectorizer(), sklearn.linear_model.Ridge()).fit(
        maps, TARGETS["real"]
    )
    kind = TYPES.DictionaryType(TYPES.StringTensorType([1]), TYPES.FloatTensorType([1]))
    check(skl2onnx.to_onnx(pipeline, initial_types=[("x", kind)]), *({"x": it} for it in maps[:5]))
    words = RANDOM.choice(WORDS, (9, 2)).astype(object)
    hasher = FeatureHasher(16, input_type="string", dtype=np.float32).fit(words)
    types = [("x", TYPES.StringTensorType([None, 2]))]
    check(skl2onnx.to_onnx(hasher, initial_types=types), *rows("x", words))


@pytest.mark.parametrize("target", TARGETS)
def test_boosted_trees(target):
    x = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)
    types = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, 5]))]
    kind = "Regressor" if target == "real" else "Classifier"
    light = getattr(lightgbm, f"LGBM{kind}")(n_estimators=20, verbose=-1).fit(x, TARGETS[target])
    check(onnxmltools.convert_lightgbm(light, initial_types=types), *rows("x", x))
    if target != "named":
        boosted = getattr(xgboost, f"XGB{kind}")(n_estimators=20).fit(x, TARGETS[target])
        check(onnxmltools.convert_xgboost(boosted, initial_types=types), *rows("x", x))

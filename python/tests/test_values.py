"""Strings, sequences, maps, optionals and replaced initializers, against ONNX Runtime."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from models import model
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import anyshape

DOMAINS = ', "ai.onnx.ml": 3, "com.microsoft": 1'


def words(*items):
    return np.array(items, object)


def floats(*shape):
    return np.random.default_rng(shape).uniform(-2, 2, shape).astype(np.float32)


def same(ours, theirs):
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for a, b in zip(ours, theirs, strict=True):
            same(a, b)
    elif isinstance(theirs, dict):
        assert ours == pytest.approx(theirs, rel=1e-5)
    elif theirs is not None:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
        else:
            assert ours.tolist() == theirs.tolist()


def compare(source, *feeds, compiles=1):
    """Checks both back ends, and a stored artifact where one program serves every call."""
    theirs = onnxruntime.InferenceSession(source)
    for backend in ("cranelift", "llvm"):
        ours = anyshape.InferenceSession(source, backend=backend)
        for get in ("get_inputs", "get_overridable_initializers"):
            described = [[(it.name, it.type) for it in getattr(s, get)()] for s in (ours, theirs)]
            assert described[0] == described[1]
        for feed in feeds:
            same(ours.run(None, feed), theirs.run(None, feed))
        assert ours.model.stats()["compiles"] == compiles
    stored = pickle.loads(pickle.dumps(ours.model))
    same([*stored(feeds[-1]).values()], theirs.run(None, feeds[-1]))
    return ours


TEXTS = words("The cat sat", "  été,, ÇA va? ", "", "a", "x_1 and\tx_1-and  ß 猫猫 cat", ",")
GRID = {"x": TEXTS.reshape(2, 3)}
VECTORS = [{"x": TEXTS}, {"x": TEXTS[2:3]}, {"x": TEXTS[:1]}]
TOKENIZER = 'y = com.microsoft.Tokenizer<pad_value = "#", {}>(x)'

ON_TEXTS = [
    "y = StringConcat(x, x)",
    'c = Constant<value_string = "é">() y = StringConcat(c, x)',
    'c = Constant<value_strings = ["p", "q"]>() y = Concat<axis = 0>(c, x, c)',
    'c = Constant<value = string[1] {"a"}>() e = Equal(x, c) s = StringConcat(x, x) y = Where(e, s, x)',
    "s = StringConcat(x, x) b = Concat<axis = 0>(s, x, s) y, f, i, c = Unique(b)",
    "b = Concat<axis = 0>(x, x) y, f, i, c = Unique<sorted = 0>(b)",
    "y, n = StringSplit(x)",
    "y, n = StringSplit<maxsplit = 1>(x)",
    'y, n = StringSplit<delimiter = ",">(x)',
    'y = StringNormalizer<case_change_action = "UPPER", stopwords = ["A", ""], locale = "C.UTF-8">(x)',
    'y = StringNormalizer<is_case_sensitive = 1, stopwords = ["The cat sat"], locale = "C.UTF-8">(x)',
    TOKENIZER.format('mark = 0, mincharnum = 1, tokenexp = "[a-zA-Z0-9_]+"'),
    TOKENIZER.format(r'mark = 1, mincharnum = 2, tokenexp = "\\b\\w\\w+\\b|c|ca|\\pL"'),
    TOKENIZER.format('mark = 0, mincharnum = 1, tokenexp = "a|an|and|[]&&[-]*"'),
    TOKENIZER.format(r'mark = 1, mincharnum = 2, separators = [" ", "[,?]", "\\Q_1\\E"]'),
    TOKENIZER.format('mark = 0, mincharnum = 1, separators = [""]'),
    r'm = RegexFullMatch<pattern = "\\w|(?i)the.*|[^\\d\\s]*">(x) y = Cast<to = 8>(m)',
    "h = com.microsoft.MurmurHash3<seed = 7>(x) y = Cast<to = 8>(h)",
    'y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", ",", "a"], values_strings = ["1", "2", "3"]>(x)',
    """n = ai.onnx.ml.CategoryMapper<cats_strings = ["", "a"], cats_int64s = [4, 9]>(x)
       y = ai.onnx.ml.CategoryMapper<cats_strings = ["u"], cats_int64s = [9], default_string = "?">(n)""",
    'h = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", ""]>(x) y = Cast<to = 8>(h)',
    """s = SplitToSequence(x) e = SequenceErase(s) t = StringConcat(x, x) l = SequenceInsert(e, t)
       y = ConcatFromSequence<axis = 0>(l)""",
]


@pytest.mark.parametrize("nodes", ON_TEXTS)
def test_operators_on_strings(nodes):
    compare(model(f"m (string[n] x) => (string[] y) {{ {nodes} }}", DOMAINS), *VECTORS)


def test_strings_move_as_numbers_do():
    text = """m (string[a, b] x) => (string[] y, int64[2] s) <int64[2] at = {1, 0}, int64[2] r = {1, 2}> {
        t = Transpose(x) g = Gather<axis = 1>(t, at) y = Tile(g, r) s = Shape(y) }"""
    compare(model(text), GRID, {"x": TEXTS.reshape(3, 2)})


def test_casts_between_numbers_and_strings():
    numbers = [0, -0.0, 1, 0.1, 1e-4, 1.5e-5, 12345678, 123456789, 1e21, np.nan, np.inf, -np.inf]
    text = (
        "m (double[n] x) => (string[n] s, float[n] y) { s = Cast<to = 8>(x) y = Cast<to = 1>(s) }"
    )
    compare(model(text), {"x": np.array(numbers)})
    text = (
        "m (string[n] x) => (int32[n] y, double[n] z) { y = Cast<to = 6>(x) z = Cast<to = 11>(x) }"
    )
    session = compare(model(text), {"x": words("12", " -3.75", "+1e3", "7 cats", "2e")})
    with pytest.raises(anyshape.InputError, match='"many" is not a number'):
        session.run(None, {"x": ["many"]})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 1, 0), (1, 3, 1), (2, 2, 3), (3, 3, 0)])
def test_ngrams(mode, least, most, skips):
    pool = ", ".join(f'"{token}"' for token in "abc" + "abbaac" + "abccba")
    text = f"""m (string[n, t] x) => (float[n, 8] y) {{ y = TfIdfVectorizer<mode = "{mode}",
        min_gram_length = {least}, max_gram_length = {most}, max_skip_count = {skips},
        pool_strings = [{pool}], ngram_counts = [0, 3, 9], ngram_indexes = [0, 1, 2, 3, 4, 5, 6, 7],
        weights = [0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]>(x) }}"""
    random = np.random.default_rng(0)
    feeds = [{"x": random.choice(words(*"abcz"), shape)} for shape in [(3, 40), (1, 1), (2, 2)]]
    compare(model(text), *feeds)


def test_a_classifier_with_string_labels_and_maps():
    text = """m (map(string, float) x) => (string[n] label, seq(map(string, float)) chances) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["u", "v", "u"]>(x)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["cat", "dog"],
            coefficients = [1.0, -1.0, 0.5, -1.0, 2.0, 0.0], intercepts = [0.0, 0.1],
            post_transform = "SOFTMAX">(row)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog"]>(scores) }"""
    session = compare(model(text, DOMAINS), {"x": {"u": 2.0, "w": 5.0}}, {"x": {"v": 1.0}})
    assert [it.type for it in session.get_outputs()] == [
        "tensor(string)",
        "seq(map(string,tensor(float)))",
    ]
    assert [*session.run(["chances"], {"x": {}})[0][0]] == ["cat", "dog"]


@pytest.mark.parametrize("form", ['map_form = "DENSE"', 'map_form = "SPARSE", max_map = 6'])
def test_a_map_becomes_a_row(form):
    text = f"m (map(int64, float) x) => (float[1, n] y) {{ y = ai.onnx.ml.CastMap<{form}>(x) }}"
    compare(model(text, DOMAINS), {"x": {4: 1.5, 1: -2.0, 9: 3.0}})


def test_sequences_as_inputs_and_outputs():
    text = """m (seq(float[a, b]) xs, float[1] by) => (seq(float[]) ys, float[] y, seq(int64[]) sizes) {
        ys, sizes = SequenceMap<body = each (float[] x, float[1] k) => (float[] r, int64[] s) {
            t = Transpose(x) r = Mul(t, k) s = Shape(x) }>(xs, by)
        y = ConcatFromSequence<axis = 1>(ys) }"""
    feeds = [[floats(2, 3), floats(0, 3), floats(4, 3)], [floats(1, 5)]]
    session = compare(model(text), *({"xs": xs, "by": floats(1)} for xs in feeds))
    for xs, why in [
        (floats(2, 3), "give it a list"),
        ([floats(2, 3), floats(3)], "needed by node"),
        ([floats(2, 3).astype(float)], "holds f64"),
        ([floats(2, 3), floats(3, 2)], "items_of_matching_shapes"),
    ]:
        with pytest.raises(anyshape.InputError, match=why):
            session.run(None, {"xs": xs, "by": floats(1)})


def test_a_sequence_of_strings_and_one_of_mixed_ranks():
    text = """m (seq(string[n]) xs, float[k] x) => (seq(string[]) ys, seq(float[]) mixed) {
        first = Constant<value = int64 {0}>() item = SequenceAt(xs, first)
        twice = StringConcat(item, item) ys = SequenceInsert(xs, twice, first)
        total = ReduceSum<keepdims = 0>(x) mixed = SequenceConstruct(total, x) }"""
    ys, mixed = anyshape.load(model(text))(xs=[["a", "é"], []], x=[1.0, 2.0]).values()
    same(ys, [words("aa", "éé"), words("a", "é"), words()])
    same(mixed, [np.array(3, np.float32), np.array([1, 2], np.float32)])


def test_a_loop_reads_the_sequence_that_it_fills():
    text = """m (float[n, w] x, int64 count) => (float[] y) <bool yes = {1}, int64 last = {-1}> {
        start = SequenceConstruct(x)
        all = Loop<body = step (int64 i, bool go, seq(float[]) so_far) => (bool on, seq(float[]) more) {
            on = Identity(go) before = SequenceAt(so_far, last)
            next = Concat<axis = 1>(before, x) more = SequenceInsert(so_far, next) }>(count, yes, start)
        y = ConcatFromSequence<axis = -1>(all) }"""
    calls = [(2, 3, 3), (1, 1, 0), (3, 2, 1)]
    compare(model(text), *({"x": floats(n, w), "count": np.array(k)} for n, w, k in calls))


def test_split_sizes_of_any_number():
    text = """m (float[a, n, 2] x, int64[k] sizes) => (seq(float[]) ys) {
        ys = SplitToSequence<axis = 1>(x, sizes) }"""
    calls = [(3, [2, 0, 3]), (1, [4])]
    feeds = [{"x": floats(a, sum(sizes), 2), "sizes": np.array(sizes)} for a, sizes in calls]
    with pytest.raises(anyshape.InputError, match="pieces_that_cover_the_axis"):
        compare(model(text), *feeds).run(None, {"x": floats(1, 4, 2), "sizes": [5, -1]})


def test_a_carried_value_gains_its_rank_in_the_first_iteration():
    text = """m (float[n, w] x, int64 count, bool start) => (float[] y) <float zero = {0}> {
        y = Loop<body = step (int64 i, bool go, float[] total) => (bool on, float[] more) {
            on = Identity(go) row = Gather(x, i) more = Add(total, row) }>(count, start, zero) }"""
    calls = [(3, True), (1, True), (0, True), (2, False)]
    feeds = [{"x": floats(3, 4), "count": np.array(k), "start": np.array(go)} for k, go in calls]
    compare(model(text), *feeds)


OPTIONAL = model("""m (float[n, 3] x, optional(float[n, 1]) mask) => (float[n, 3] y, optional(float[]) z) {
    has = OptionalHasElement(mask)
    y = If<then_branch = t () => (float[] a) { m = OptionalGetElement(mask) a = Mul(x, m) },
           else_branch = e () => (float[] b) { b = Neg(x) }>(has)
    z = Identity(mask) }""")


def test_optionals():
    x = floats(2, 3)
    compare(OPTIONAL, {"x": x}, {"x": x, "mask": floats(2, 1)}, {"x": x, "mask": None})


DEFAULTS = model("""m (float[n] x, float t, int64[1] axes) => (float[] y)
    <float t = {2}, int64[1] axes = {0}> { a = Div(x, t) y = Unsqueeze(a, axes) }""")


def test_an_initializer_is_replaced_by_a_call_that_feeds_it(tmp_path):
    x, t, axes = {"x": floats(3)}, {"t": np.array(0.5, np.float32)}, {"axes": np.array([1])}
    compare(DEFAULTS, x, x | t, x, t | x, x | axes, axes | x | t, compiles=4)
    anyshape.load(DEFAULTS).save(tmp_path / "m.anyshape")
    with pytest.raises(anyshape.InputError, match="--feed t"):
        anyshape.load(tmp_path / "m.anyshape")(x | t)
    anyshape.load(DEFAULTS, feed="t").save(tmp_path / "m.anyshape")
    assert_allclose(anyshape.load(tmp_path / "m.anyshape")(x | t)["y"], [x["x"] * 2])


def test_the_command_reads_and_writes_each_kind_of_value(tmp_path):
    text = """m (seq(float[n]) xs, string[k] names, optional(float[1]) o, map(int64, float) scores)
        => (seq(float[n]) ys, string[k] twice, optional(float[1]) p, seq(map(int64, float)) zipped) {
        ys = SequenceErase(xs) twice = StringConcat(names, names) p = Identity(o)
        row = ai.onnx.ml.CastMap(scores) zipped = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(row) }"""
    (tmp_path / "m.onnx").write_bytes(model(text, DOMAINS))
    xs, scores = [floats(2), floats(3)], {2: np.float32(1.5), 1: np.float32(4)}
    empty = helper.make_optional("o", onnx.OptionalProto.UNDEFINED, None)
    messages = {
        0: numpy_helper.from_list(xs),
        2: empty,
        3: numpy_helper.from_dict(scores, "scores"),
    }
    for number, message in messages.items():
        (tmp_path / f"input_{number}.pb").write_bytes(message.SerializeToString())
    np.save(tmp_path / "input_1.npy", np.array(["été", ""]))
    command = [
        sys.executable,
        "-m",
        "anyshape",
        "run",
        "m.onnx",
        "--inputs",
        ".",
        "--outputs",
        "out",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)

    def read(number, kind):
        return kind.FromString((tmp_path / f"out/output_{number}.pb").read_bytes())

    same(numpy_helper.to_list(read(0, onnx.SequenceProto)), xs[:1])
    same(numpy_helper.to_array(read(1, onnx.TensorProto)), words("étéété", ""))
    assert numpy_helper.to_optional(read(2, onnx.OptionalProto)) is None
    assert numpy_helper.to_list(read(3, onnx.SequenceProto)) == [{7: 4.0, 8: 1.5}]
    subprocess.run([*command[:3], "verify", *command[4:7]], cwd=tmp_path, check=True)

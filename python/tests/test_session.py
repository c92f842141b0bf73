"""Code that is written for ONNX Runtime sees the same from both."""

import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from models import TWO, model
from numpy.testing import assert_allclose, assert_equal
from tokenizers import Tokenizer

import anyshape

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FEED = {"x": X, "picks": np.array([2, 0])}


def agree(script):
    assert_equal(script(anyshape), script(onnxruntime))


def test_sessions_describe_themselves_alike():
    described = onnx.load_from_string(TWO)
    described.producer_name, described.model_version, described.doc_string = "us", 3, "Two."
    onnx.helper.set_model_props(described, {"labels": "a,b"})
    fields = "producer_name graph_name domain description version custom_metadata_map".split()

    def script(ort):
        session = ort.InferenceSession(
            described.SerializeToString(), providers=[("CPUExecutionProvider", {})]
        )
        ports = [
            (it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()
        ]
        meta = [getattr(session.get_modelmeta(), field) for field in fields]
        return ports, meta, session.get_providers(), ort.get_device()

    agree(script)


@pytest.mark.parametrize("names", [None, [], ["picked"], ["picked", "minus"]])
def test_run_gives_what_is_named_in_that_order(names):
    agree(lambda ort: ort.InferenceSession(TWO).run(names, FEED))
    lists = {"x": X.tolist(), "picks": [1]}
    agree(lambda ort: ort.InferenceSession(TWO).run(output_names=names, input_feed=lists))


def test_names_and_defaults_are_the_same():
    for kind in ["SessionOptions", "RunOptions"]:
        ours, theirs = getattr(anyshape, kind)(), getattr(onnxruntime, kind)()
        for name in dir(theirs):
            if name[0] != "_" and not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name
    for kind in ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"]:
        agree(lambda ort, kind=kind: {k: int(v) for k, v in getattr(ort, kind).__members__.items()})


def test_a_size_is_fixed_by_name_and_an_unknown_name_is_ignored():
    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_free_dimension_override_by_name("batch", 2)
        options.add_free_dimension_override_by_name("bat", 9)
        session = ort.InferenceSession(TWO, sess_options=options)
        with pytest.raises(Exception, match="x"):
            session.run(None, {**FEED, "x": X[:1]})
        return session.get_inputs()[0].shape, session.run(None, FEED)

    agree(script)


def test_a_provider_that_is_missing_is_a_warning():
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider is not available"):
        session = anyshape.InferenceSession(TWO, providers=["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("own_memory", [False, True])
def test_bindings_read_and_write_in_place(own_memory):
    def script(ort):
        session, x = ort.InferenceSession(TWO), X.copy()
        minus, binding = np.zeros_like(X), session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("picks", FEED["picks"])
        binding.bind_output("minus", "cpu", 0, np.float32, minus.shape, minus.ctypes.data)
        if own_memory:
            picked = ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
            binding.bind_ortvalue_output("picked", picked)
        else:
            binding.bind_output("picked")
        x += 1
        session.run_with_iobinding(binding)
        values = [(it.shape(), it.data_type(), it.numpy().copy()) for it in binding.get_outputs()]
        return minus, binding.copy_outputs_to_cpu(), values

    agree(script)


def test_an_output_may_be_bound_to_an_input_but_not_to_another_shape():
    session, x = anyshape.InferenceSession(TWO), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("picks", np.array([2, 1, 0]))
    binding.bind_ortvalue_output("picked", anyshape.OrtValue.ortvalue_from_numpy(x))
    session.run_with_iobinding(binding)
    assert_equal(x, X[:, ::-1])
    binding.bind_ortvalue_output("picked", anyshape.OrtValue.ortvalue_from_numpy(X.T.copy()))
    with pytest.raises(anyshape.InputError, match="is bound as"):
        session.run_with_iobinding(binding)


def test_the_other_ways_to_run():
    session, done = pickle.loads(pickle.dumps(anyshape.InferenceSession(TWO))), queue.Queue()
    values = {name: anyshape.OrtValue.ortvalue_from_numpy(it) for name, it in FEED.items()}
    assert_equal(session.run_with_ort_values(["minus"], values)[0].numpy(), -X)
    session.run_async(["minus"], FEED, lambda *all: done.put(all), "mine")
    assert_equal(done.get(), ([-X], "mine", ""))
    session.run_async(["plus"], FEED, lambda *all: done.put(all), None)
    assert "no output `plus`" in done.get()[2]


def test_a_script_that_embeds_sentences(minilm):
    def embed(ort):
        tokenizer = Tokenizer.from_file(f"{minilm}/tokenizer.json")
        tokenizer.enable_padding()
        encoded = tokenizer.encode_batch(["A cat sleeps.", "Shares fell sharply on Monday."])
        session = ort.InferenceSession(f"{minilm}/onnx/model.onnx")
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        feed = {
            it.name: np.array([getattr(one, fields.get(it.name, it.name)) for one in encoded])
            for it in session.get_inputs()
        }
        return (session.run(None, feed)[0] * feed["attention_mask"][..., None]).mean(axis=1)

    assert_allclose(embed(anyshape), embed(onnxruntime), atol=1e-5)


def test_a_greedy_decoding_loop():
    decoder = onnx.load_from_string(
        model("""
        decoder (int64[seq] ids, float[past, 16] past_keys)
            => (float[seq, 50] logits, float[all, 16] present_keys) {
            x = Gather(table, ids)
            new = MatMul(x, to_keys)
            present_keys = Concat<axis = 0>(past_keys, new)
            scores = Gemm<transB = 1, alpha = 0.02>(x, present_keys)
            weights = Softmax(scores)
            mixed = MatMul(weights, present_keys)
            both = Add(mixed, x)
            logits = MatMul(both, to_logits)
        }""")
    )
    random = np.random.default_rng(0)
    for name, shape in {"table": (50, 16), "to_keys": (16, 16), "to_logits": (16, 50)}.items():
        weights = random.standard_normal(shape, np.float32)
        decoder.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))

    def decode(ort):
        session, tokens = ort.InferenceSession(decoder.SerializeToString()), [3, 1, 4]
        width = session.get_inputs()[1].shape[1]
        ids, past = np.array(tokens), np.zeros((0, width), np.float32)
        for _ in range(40):
            logits, past = session.run(None, {"ids": ids, "past_keys": past})
            ids = logits[-1:].argmax(axis=1)
            tokens += ids.tolist()
        assert len(set(tokens)) > 6
        return tokens

    agree(decode)

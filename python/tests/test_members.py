"""Our classes beside ONNX Runtime's, member by member."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from models import TWO, model
from numpy.testing import assert_array_equal
from test_session import FEED, X, agree

import anyshape

# What we leave out, since it takes or gives objects of ONNX Runtime's own. docs/python.md lists it.
LEFT_OUT = {
    "InferenceSession": "get_input_epdevices get_input_memory_infos get_output_memory_infos "
    "get_provider_graph_assignment_info run_with_ortvaluevector",
    "SessionOptions": "clear_ep_context_data_read_func set_ep_context_data_read_func "
    "set_load_cancellation_flag",
    "RunOptions": "",
    "IOBinding": "get_outputs_as_ortvaluevector",
    "OrtValue": "as_sparse_tensor ort_value_from_sparse_tensor",
    "NodeArg": "",
    "ModelMetadata": "",
}


def members(kind):
    names = {*dir(kind), *getattr(kind, "__annotations__", ())}
    return {it for it in names if it[0] != "_" or it.startswith(("__dlpack", "__array"))}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_each_member_is_there_with_the_same_parameters(name):
    ours, theirs = getattr(anyshape, name), getattr(onnxruntime, name)
    assert members(theirs) - members(ours) == set(LEFT_OUT[name].split())
    for member in members(theirs) & members(ours) - {"__dlpack__"}:
        pair = [getattr(kind, member, None) for kind in (ours, theirs)]
        # Only what ONNX Runtime writes in Python has a signature.
        if inspect.isfunction(getattr(pair[1], "__func__", pair[1])):
            own, other = ([*inspect.signature(it).parameters] for it in pair)
            assert own == other, member


def test_the_private_attributes_that_libraries_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(TWO)

    def script(ort):
        sessions = [
            ort.InferenceSession(it, unheard_of=1) for it in ["m.onnx", tmp_path / "m.onnx", TWO]
        ]
        names = ["_model_path", "_model_bytes", "_providers", "_provider_options"]
        return [[getattr(session, name) for name in names] for session in sessions]

    agree(script)


def test_custom_metadata_may_have_the_names_of_fields():
    proto = onnx.load_from_string(TWO)
    proto.domain, proto.model_version, proto.graph.doc_string = "org.us", 3, "Of two."
    own = [
        "domain",
        "opset",
        "producer_name",
        "model_version",
        "doc_string",
        "graph_name",
        "labels",
    ]
    onnx.helper.set_model_props(proto, {key: f"my {key}" for key in own})

    def script(ort):
        meta = ort.InferenceSession(proto.SerializeToString()).get_modelmeta()
        return {name: getattr(meta, name) for name in members(onnxruntime.ModelMetadata)}

    agree(script)


@pytest.mark.parametrize("fallback", [False, True])
def test_strings_maps_and_optionals_have_their_true_types(fallback):
    foreign = "p = com.microsoft.MaxpoolWithMask<kernel_shape = [1]>(cube, mask)"
    text = f"""m (string[n] words, float[1, 2] x, optional(float[2]) maybe, bool[2] flags)
    => (string[n] same, seq(map(int64, float)) chances, bool has, bool[2] flipped, float[1, 1, 1] p)
    <int32[1, 1, 1] mask = {{1}}, float[1, 1, 1] cube = {{1}}> {{
        same = Identity(words) has = OptionalHasElement(maybe) flipped = Not(flags)
        chances = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x)
        {foreign if fallback else "p = Neg(cube)"}
    }}"""
    source = model(text, ', "ai.onnx.ml": 3, "com.microsoft": 1')
    feed = {"words": ["a", "b"], "x": X[:1, :2].copy(), "maybe": None, "flags": [1, 0]}

    def script(ort):
        session = ort.InferenceSession(source, fallback="onnxruntime")
        binding = session.io_binding()
        binding.bind_cpu_input("x", feed["x"])
        ports = [
            (it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()
        ]
        return ports, session.run(None, feed)

    agree(script)
    values = anyshape.InferenceSession(source, fallback="onnxruntime").run_with_ort_values(
        None, feed
    )
    assert [it.data_type() for it in values[:2]] == [
        "tensor(string)",
        "seq(map(int64,tensor(float)))",
    ]
    assert [it.is_tensor() for it in values[:2]] == [True, False]
    with pytest.raises(anyshape.InputError, match="flags"):
        anyshape.InferenceSession(source, fallback="onnxruntime").run(
            None, feed | {"flags": [2, 0]}
        )


@pytest.mark.parametrize("ort", [anyshape, onnxruntime])
def test_values_share_memory_through_dlpack(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    for source in [x, x.__dlpack__(), value, value.__dlpack__()]:
        shared = ort.OrtValue.from_dlpack(source)
        assert (shared.data_ptr(), shared.shape()) == (x.ctypes.data, [2, 3])
    assert np.from_dlpack(value).ctypes.data == x.ctypes.data


def test_a_capsule_is_used_once():
    capsule = X.copy().__dlpack__(max_version=(1, 0))
    assert_array_equal(anyshape.OrtValue.from_dlpack(capsule).numpy(), X)
    with pytest.raises(anyshape.InputError, match="has been used"):
        anyshape.OrtValue.from_dlpack(capsule)


def test_a_value_takes_the_onnx_type_that_numpy_lacks():
    source = model("m (bfloat16[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")
    bits = np.array([1.5, -2], ml_dtypes.bfloat16).view(np.uint16)

    def script(ort):
        value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        about = value.data_type(), value.is_sparse_tensor(), value.is_tensor_sequence()
        return about, ort.InferenceSession(source).run(None, {"x": value})

    agree(script)
    capsule = anyshape.OrtValue.ortvalue_from_numpy(bits.view(ml_dtypes.bfloat16)).__dlpack__()
    assert anyshape.OrtValue.from_dlpack(capsule).numpy().tolist() == [1.5, -2]
    with pytest.raises(anyshape.InputError, match="cannot be read as float32"):
        anyshape.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.FLOAT)


def test_a_bindings_outputs_before_its_first_run():
    def script(ort):
        session, y = ort.InferenceSession(TWO), np.zeros_like(X)
        binding = session.io_binding()
        binding.bind_ortvalue_output("minus", ort.OrtValue.ortvalue_from_numpy(y))
        binding.bind_output("picked")
        before = binding.get_outputs()
        states = [it.has_value() for it in before]
        for name, array in FEED.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return states, before[0].numpy(), [it.numpy() for it in binding.get_outputs()]

    agree(script)

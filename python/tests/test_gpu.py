"""Arrays on a GPU and the CUDA provider: on the simulator, and on the emulator."""

import os
from pathlib import Path

import numpy as np
import pytest
from models import HERE, TWO, python

import anyshape

X, PICKS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([2, 0])


def test_outputs_stay_on_the_device_and_any_call_takes_them():
    model = anyshape.load(TWO, target="cuda-sim")
    minus = model.run_on_device({"x": X, "picks": PICKS})["minus"]
    assert isinstance(minus, anyshape.DeviceArray)
    assert (minus.shape, minus.dtype, minus.numpy().tolist()) == ((2, 3), np.float32, (-X).tolist())
    for other in [model, anyshape.load(TWO)]:
        assert other(minus, PICKS)["minus"].tolist() == X.tolist()
    on_cpu = anyshape.load(TWO).run_on_device({"x": minus, "picks": PICKS})
    assert on_cpu["minus"].tolist() == X.tolist()


def test_a_binding_leaves_each_output_where_it_is_asked_to():
    session = anyshape.InferenceSession(TWO, target="cuda-sim")
    binding, picked = session.io_binding(), np.zeros((2, 2), np.float32)
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("picks", PICKS)
    binding.bind_output("minus", "cuda")
    binding.bind_output("picked", "cpu", 0, np.float32, picked.shape, picked.ctypes.data)
    session.run_with_iobinding(binding)
    minus, _ = binding.get_outputs()
    assert (minus.device_name(), minus.shape(), minus.tensor_size_in_bytes()) == (
        "cuda",
        [2, 3],
        24,
    )
    assert picked.tolist() == X[:, PICKS].tolist()
    binding.bind_ortvalue_input("x", minus)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == X.tolist()


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Child processes find the emulator as their driver, with two Ampere devices."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", HERE / "../../target"))
    library = (target / "debug/libanyshape_emulator.so").resolve(strict=True)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("ANYSHAPE_EMULATOR", "version=12010 devices=2 capability=8")
    return tmp_path


def test_listing_the_providers_does_not_start_cuda(driver):
    script = """
        import anyshape, ctypes
        print(anyshape.get_available_providers()[0], ctypes.CDLL("libcuda.so.1").has_started())"""
    assert python(script) == "CUDAExecutionProvider 0\n"


def test_a_device_that_fails_its_test_leaves_the_model_to_the_next_provider(driver, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_EMULATOR", "idle")
    script = """
        import anyshape, warnings
        from models import TWO
        with warnings.catch_warnings(record=True) as caught:
            session = anyshape.InferenceSession(TWO, providers=anyshape.get_available_providers())
        print(session.get_providers(), session.run(["minus"], {"x": [[1, 2, 3]], "picks": [0]})[0])
        print(caught[0].message)"""
    chosen, warning = python(script).splitlines()
    assert chosen == "['CPUExecutionProvider'] [[-1. -2. -3.]]"
    assert "known-answer test" in warning


def test_the_provider_takes_the_number_of_its_device(driver):
    (driver / "two.onnx").write_bytes(TWO)
    anyshape.compile(driver / "two.onnx", driver / "two.anyshape", target="cuda:sm_80")
    script = """
        import anyshape, sys
        cuda = "CUDAExecutionProvider"
        for how in [([(cuda, {"device_id": 1})],), ([cuda], [{"device_id": "1"}]), ([cuda],)]:
            session = anyshape.InferenceSession(sys.argv[1], None, *how)
            made = session.model.run_on_device({"x": [[1, 2, 3]], "picks": [0]})["minus"]
            print(session.get_provider_options()[cuda]["device_id"], made.device)"""
    assert python(script, driver / "two.anyshape") == "1 1\n1 1\n0 0\n"


def test_dlpack_shares_memory_both_ways(driver):
    script = """
        import anyshape, gc, numpy as np, pytest

        class Foreign:
            def __init__(self, array):
                self.array, self.__dlpack_device__ = array, array.__dlpack_device__
            def __dlpack__(self, stream):
                print("stream", stream)
                return self.array.__dlpack__(stream=stream)

        value = anyshape.OrtValue.ortvalue_from_numpy(np.ones((2, 3), np.float16), "cuda", 1)
        shared = anyshape.OrtValue.from_dlpack(Foreign(value))
        assert (shared.data_ptr(), shared.__dlpack_device__()) == (value.data_ptr(), (2, 1))
        value.update_inplace(np.full((2, 3), 7, np.float16))
        del value
        gc.collect()
        anyshape.DeviceArray(np.zeros((2, 3), np.float16), 1)
        print(shared.numpy().dtype, shared.numpy().tolist())
        with pytest.raises(anyshape.InputError, match="is not on GPU 0"):
            anyshape.DeviceArray._at((0, np.zeros(4).ctypes.data), "f32", [4])"""
    assert python(script) == "stream 1\nfloat16 [[7.0, 7.0, 7.0], [7.0, 7.0, 7.0]]\n"


def test_a_forked_child_gets_an_error(driver):
    script = """
        import anyshape, os
        array = anyshape.DeviceArray([1.0])
        if os.fork():
            os.wait()
            print(array.numpy())
        else:
            try:
                array.numpy()
            except anyshape.DeviceError as error:
                print("forks" in str(error), flush=True)
            os._exit(0)"""
    assert python(script) == "True\n[1.]\n"


def test_sequences_and_strings_beside_kernels(driver):
    script = """
        import anyshape, numpy as np
        from models import model
        m = model('''
            parts (float[n] x, string[n] words) => (seq(float[?]) kept, float[?] y) {
                marker = Constant<value = string[1] {"b"}>()
                is_marked = Equal(words, marker)
                minus = Neg(x)
                chosen = Where(is_marked, minus, x)
                pair = SequenceConstruct(x, chosen)
                size = Abs(chosen)
                kept = SequenceInsert(pair, size)
                joined = ConcatFromSequence<axis = 0>(kept)
                y = Add(joined, joined)
            }''')
        got = anyshape.load(m, target="cuda")(np.float32([1, 2]), np.array(["a", "b"]))
        print([part.tolist() for part in got["kept"]], got["y"].tolist())"""
    expected = "[[1.0, 2.0], [1.0, -2.0], [1.0, 2.0]] [2.0, 4.0, 2.0, -4.0, 2.0, 4.0]\n"
    assert python(script) == expected


@pytest.mark.parametrize("precision", ["f32", "f16", "int8"])
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a"])
def test_minilm_from_its_executed_ptx(driver, minilm, monkeypatch, target, precision):
    if target != "cuda:sm_80" and os.environ.get("ANYSHAPE_SWEEP") != "all":
        pytest.skip("NOT TESTED: scripts/test-all runs MiniLM for Hopper")
    monkeypatch.delenv("ANYSHAPE_EMULATOR")
    script = """
        import anyshape, numpy as np, onnxruntime, sys
        path, target, precision = sys.argv[1:]
        ids = np.random.default_rng(0).integers(1000, 9000, (2, 19))
        mask = (np.arange(19) < [[19], [7]]).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        [exact] = onnxruntime.InferenceSession(path).run(None, inputs)
        for target in [target, "cpu"]:
            ours = anyshape.load(path, target=target, precision=precision).run(inputs)
            print(np.linalg.norm(ours["last_hidden_state"] - exact) / np.linalg.norm(exact))"""
    gpu, cpu = map(float, python(script, f"{minilm}/onnx/model.onnx", target, precision).split())
    # A GPU also rounds the residual sums in f16.
    assert gpu < 1e-5 if precision == "f32" else gpu < 2 * cpu

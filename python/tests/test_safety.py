"""A session is the model that was loaded, and runs, reads and stores no more than it should."""

import copy
import os
import pickle
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from models import GROWING, TWO, model, python, wait_for_llvm
from numpy.testing import assert_array_equal

import anyshape
import anyshape.backend

ONE, MORE = np.zeros(1, np.int64), np.zeros(2, np.int64)


def lookup(weight, foreign=False):
    """Gives its weight. A call in which `a` and `b` differ in size compiles again."""
    other = "i = Constant<value = int64[1] {0}>() z, j = com.microsoft.BifurcationDetector(b, b, i)"
    last = other if foreign else "z = Neg(b)"
    text = f"m (int64[n] a, int64[n] b) => (y, z) {{ y = Gather(w, a) {last} }}"
    proto = onnx.load_from_string(model(text, ', "com.microsoft": 1'))
    table = onnx.numpy_helper.from_array(np.full(5000, weight, np.float32), "w")
    proto.graph.initializer.append(table)
    return proto


def save(folder, proto):
    folder.mkdir()
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


def weight(session, b=MORE):
    return session.run(["y"], {"a": ONE, "b": b})[0].item()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path / "cache"))

    def count():
        wait_for_llvm()
        return len([*tmp_path.glob("cache/programs/*.anyshape")])

    return count


@pytest.mark.parametrize("foreign", [False, True])
def test_a_new_release_reaches_no_session_and_no_copy(tmp_path, cache, foreign):
    for number in (1, 2):
        save(tmp_path / f"v{number}", lookup(number, foreign))
    (tmp_path / "live").symlink_to("v1")
    path = tmp_path / "live/m.onnx"
    sessions = [anyshape.InferenceSession(path, fallback="onnxruntime") for _ in range(3)]
    assert cache() == 1 and sessions[1].model.stats()["compiles"] == 0
    assert weight(sessions[2]) == 1
    (tmp_path / "live").unlink()
    (tmp_path / "live").symlink_to("v2")
    (tmp_path / "v1/w.bin").write_bytes(b"")
    for session in sessions:
        for same in [pickle.loads(pickle.dumps(session)), copy.deepcopy(session), session]:
            assert [weight(same, ONE), weight(same)] == [1, 1]


def test_a_copy_keeps_the_constants_and_operators_that_were_loaded(tmp_path):
    text = "m (float[2] x, int64[1] axes) => (y) { z = our.Op(x) y = ReduceSum(z, axes) }"
    x, ops = np.ones(2, np.float32), tmp_path / "ops.any"
    define = 'anyshape 1\noperator "our.Op" {{\n%x: f32[n] = input x\n%y = {} %x\noutput y = %y\n}}'
    ops.write_text(define.format("neg"))
    loaded = anyshape.load(model(text, ', "our": 1'), constants={"x": x}, ops=ops)
    x += 1
    ops.write_text(define.format("abs"))
    assert copy.deepcopy(loaded)(ONE)["y"] == -2


def test_changing_providers_does_not_load_another_model(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    path.write_bytes(TWO)
    session = anyshape.InferenceSession(path)
    path.write_bytes(GROWING)
    monkeypatch.setattr(anyshape._native, "has_driver", lambda: True)
    with pytest.raises(anyshape.FileError, match="has changed"):
        session.set_providers(["CUDAExecutionProvider"])


def test_no_stand_in_for_onnx_runtime_takes_a_disguised_artifact(tmp_path):
    for name in ["upload.bin", "upload", "m.anyshape"]:
        anyshape.load(TWO).save(tmp_path / name)
    contents = (tmp_path / "upload").read_bytes()
    for source in [contents, memoryview(contents), tmp_path / "upload.bin", tmp_path / "upload"]:
        assert len(anyshape.load(source).inputs) == 2
        for options in [{}, {"fallback": "onnxruntime"}, {"onnx_only": False}]:
            with pytest.raises(anyshape.FileError, match="machine code"):
                anyshape.InferenceSession(source, **options)
    assert len(anyshape.InferenceSession(tmp_path / "m.anyshape").get_inputs()) == 2
    for load in [anyshape.load, anyshape.InferenceSession]:
        with pytest.raises(anyshape.FileError, match="machine code"):
            load(tmp_path / "m.anyshape", onnx_only=True)
    disguised = type("Proto", (), {"SerializeToString": lambda _: contents})()
    with pytest.raises(anyshape.FileError, match="machine code"):
        anyshape.backend.prepare(disguised)


def test_the_fallback_takes_a_download_cache_and_nothing_outside(tmp_path, monkeypatch):
    blob = save(tmp_path / "blobs", lookup(3, foreign=True))
    for folder in ["snapshot", "upload"]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "w.bin").symlink_to("../blobs/w.bin")
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/m.onnx")
    (tmp_path / "upload/m.onnx").write_bytes(blob.read_bytes())
    assert (
        weight(anyshape.InferenceSession(tmp_path / "snapshot/m.onnx", fallback="onnxruntime")) == 3
    )
    with pytest.raises(anyshape.FileError, match="outside the model's folder"):
        anyshape.load(tmp_path / "upload/m.onnx", fallback="onnxruntime")
    monkeypatch.chdir(blob.parent)
    with pytest.raises(anyshape.ModelError, match="load the model from a path"):
        anyshape.load(blob.read_bytes(), fallback="onnxruntime")


def test_weights_in_memory_are_cached_only_on_request(tmp_path, cache):
    path, memfd = tmp_path / "two.onnx", os.memfd_create("decrypted")
    path.write_bytes(TWO)
    os.write(memfd, GROWING)
    loads = [
        (lookup(1).SerializeToString(), {}),
        (lookup(2, foreign=True).SerializeToString(), {"fallback": "onnxruntime"}),
        (f"/proc/self/fd/{memfd}", {}),
        (path, {"constants": {"picks": ONE}}),
    ]
    for stored, (source, options) in enumerate(loads):
        anyshape.InferenceSession(source, **options)
        assert cache() == stored
        anyshape.InferenceSession(source, cache=True, **options)
        assert cache() == stored + 1
    os.close(memfd)


@pytest.mark.parametrize("grows", [False, True])
def test_a_call_that_a_signal_ends_leaves_the_state(grows):
    text = "m (float[1] x, float[1] so_far) => (total, longer) { longer = Add(so_far, x) total = Neg(x) }"
    loaded = anyshape.load(GROWING if grows else model(text), bind={"longer": "so_far"})
    state, x, calls = loaded.new_state(), np.ones(1, np.float32), 0

    def interrupt(_, frame):
        # Between two calls, a signal is not the model's business.
        if frame.f_code.co_filename != __file__:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 1e-4)

    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(50):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    loaded.run({"x": x}, state=state)
                    calls += 1
            except KeyboardInterrupt:
                held = state.get("so_far")
                assert (0 if held is None else held.sum()) == calls
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def test_a_lazy_negation_is_applied():
    class Negated:
        """As PyTorch's `z.conj().imag`."""

        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
            self.resolve_neg = lambda: -array

    x = np.ones((1, 3), np.float32)
    assert_array_equal(anyshape.load(TWO)(Negated(x), [0])["minus"], x)


@pytest.mark.parametrize("kind", ["uint8", "int32", "int4"])
def test_integers_that_do_not_fit_are_refused(kind):
    same = anyshape.load(model(f"m ({kind}[a, b] x) => (y) {{ y = Identity(x) }}"))
    assert same([[np.int64(7)]])["y"].tolist() == [[7]]
    for values in [[[np.int64(2**40 + 1)]], [np.array([1, -(2**40)])], ((np.uint64(2**63),),)]:
        with pytest.raises(anyshape.InputError, match="`x` cannot be read"):
            same(values)


def test_an_input_is_bound_when_onnx_runtime_binds_it():
    def results(ort):
        session, found = ort.InferenceSession(TWO), []
        for x in [np.ones((2, 3), np.float32), np.ones((3, 2), np.float32).T]:
            binding = session.io_binding()
            binding.bind_cpu_input("x", x)
            binding.bind_cpu_input("picks", ONE)
            binding.bind_output("minus")
            x += 1
            if x.flags.c_contiguous:
                x.shape = (6,)
            session.run_with_iobinding(binding)
            found += binding.copy_outputs_to_cpu()
        return found

    assert_array_equal(results(anyshape), results(onnxruntime))


def test_onnx_runtimes_own_options_cannot_replace_weights(tmp_path):
    path, array = save(tmp_path / "m", lookup(1)), np.full(5000, 2, np.float32)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    folder = "session.model_external_initializers_file_folder_path"
    for method, arguments in [
        ("add_initializer", ["w", value]),
        ("add_external_initializers", [["w"], [value]]),
        ("add_external_initializers_from_files_in_memory", [["w.bin"], [array], [array.nbytes]]),
        ("add_session_config_entry", [folder, str(tmp_path)]),
    ]:
        options = onnxruntime.SessionOptions()
        assert weight(anyshape.InferenceSession(path, options)) == 1
        options.optimized_model_filepath = str(tmp_path / "never")
        getattr(options, method)(*arguments)
        with pytest.raises(anyshape.UnsupportedError):
            anyshape.InferenceSession(path, options)
        assert options.optimized_model_filepath and not (tmp_path / "never").exists()


def test_set_seed_repeats_the_numbers_and_a_fork_does_not():
    script = """
        import os
        import anyshape
        from models import model

        anyshape.patch_onnxruntime()
        import onnxruntime as ort

        noise = model("m () => (y) { y = RandomNormal<shape = [4]>() }")
        draw = lambda session: print(session.run(None, {})[0].tobytes().hex(), flush=True)
        session = ort.InferenceSession(noise)
        if not os.fork():
            draw(session)
            os._exit(0)
        os.wait()
        draw(session)
        for seed in [1, 2, 1]:
            ort.set_seed(seed)
            draw(ort.InferenceSession(noise))
    """
    *others, again = python(script).split()
    assert len(set(others)) == 4 and again == others[2]


def test_a_compile_during_a_call_is_cached_unless_it_holds_the_calls_values(tmp_path, cache):
    path = save(tmp_path / "m", lookup(1))
    for compiles in (2, 0):
        session = anyshape.InferenceSession(path)
        assert (weight(session), session.model.stats()["compiles"], cache()) == (1, compiles, 2)
    path.write_bytes(model("m (float[2] x, int64[?] axes) => (y) { y = Unsqueeze(x, axes) }"))
    assert anyshape.load(path)([1, 2], [0])["y"].shape == (1, 2) and cache() == 2


def test_a_merged_decoder_takes_a_placeholder_for_its_cache(tmp_path):
    text = """m (float[n, len] mask, float[n, len] fresh, float[n, len] past, bool[1] cached) => (y) {
        y = If(cached) <then_branch = t () => (float[n, len] a) { a = Add(past, mask) },
                        else_branch = e () => (float[n, len] b) { b = Sub(fresh, mask) }>
    }"""
    (tmp_path / "m.onnx").write_bytes(model(text))
    anyshape.compile(tmp_path / "m.onnx", tmp_path / "m.anyshape")
    real, placeholder = np.ones((1, 3), np.float32), np.ones((1, 0), np.float32)
    for loaded in [anyshape.load(tmp_path / name) for name in ("m.anyshape", "m.onnx")]:
        assert loaded(real, real, placeholder, [False])["y"].tolist() == [[0, 0, 0]]
        assert loaded(real, placeholder, real, [True])["y"].tolist() == [[2, 2, 2]]
    assert loaded.stats()["compiles"] == 1
    assert anyshape.InferenceSession(tmp_path / "m.onnx").get_inputs()[2].shape == ["n", "len"]

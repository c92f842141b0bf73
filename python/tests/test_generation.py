"""States with several rows, continuous batching, and one buffer as both past and present."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from models import model

import anyshape

SUMMING = model("""
    summing (float[batch, seq] x, float[batch, past] so_far) => (float[batch] total, float[batch, all] longer) {
        longer = Concat<axis = 1>(so_far, x)
        axes = Constant<value = int64[1] {1}>()
        total = ReduceSum<keepdims = 0>(longer, axes)
    }""")

GROUPED = model(
    """
    step (float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v, float[b, 2, p, 8] past_k,
          float[b, 2, p, 8] past_v, int32[b] last, int32 total)
      => (float[b, s, 32] y, float[b, 2, t, 8] present_k, float[b, 2, t, 8] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            q, k, v, past_k, past_v, last, total)
    }""",
    ', "com.microsoft": 1',
)


def rows(*values):
    return np.array(values, np.float32)


@pytest.fixture(scope="module")
def summing():
    return anyshape.load(SUMMING, bind={"longer": "so_far"})


def test_rows_are_selected_joined_truncated_and_stored(summing, tmp_path):
    state, other = summing.new_state(), summing.new_state()
    state.set({"so_far": rows([1, 2, 3], [10, 20, 30])})
    summing.run({"x": rows([100])}, state=other)
    state.select(np.array([1, 1, 0]))
    state.join(other)
    state.truncate(1, row=1)
    assert (state.rows, state.lengths) == (4, [3, 1, 3, 1])
    assert state.get("so_far").tolist() == [[10, 20, 30], [0, 0, 10], [1, 2, 3], [0, 0, 100]]

    state.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    total = np.zeros(4, np.float32)
    summing.run_into({"x": rows([1], [2], [3], [4])}, {"total": total}, state=other)
    assert (total.tolist(), other.lengths) == ([61, 12, 9, 104], [4, 2, 4, 2])

    for misuse, cause in [
        (lambda: state.get("x"), "no input `x`"),
        (lambda: state.select([-1]), "a row cannot be -1"),
        (lambda: state.truncate(0, row=4), "no row 4"),
    ]:
        with pytest.raises(anyshape.InputError, match=cause):
            misuse()
    with pytest.raises(anyshape.FileError, match="cannot read"):
        state.load(tmp_path / "absent")
    assert state.lengths == [3, 1, 3, 1]


def test_threads_generate_through_one_batcher(summing):
    batcher = summing.new_batcher(chunk_tokens=3)

    def count(first):
        state = summing.new_state()
        totals = [batcher.run({"x": np.ones((1, first), np.float32)}, state=state)["total"][0]]
        return totals + [batcher.run({"x": rows([1])}, state=state)["total"][0] for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(count, range(1, 9))] == [[*range(n, n + 21)] for n in range(1, 9)]


def test_a_shared_buffer_is_written_only_where_it_is_new():
    def steps(library):
        random, session = np.random.default_rng(0), library.InferenceSession(GROUPED)
        caches = [random.standard_normal((2, 2, 50, 8), np.float32) for _ in "kv"]
        values, results = [library.OrtValue.ortvalue_from_numpy(it) for it in caches], []
        for lengths in [(7, 3), (8, 4), (9, 5)]:
            binding = session.io_binding()
            for name, width in {"q": 32, "k": 16, "v": 16}.items():
                binding.bind_cpu_input(name, random.standard_normal((2, 1, width), np.float32))
            binding.bind_cpu_input("last", np.array(lengths, np.int32))
            binding.bind_cpu_input("total", np.array(max(lengths) + 1, np.int32))
            binding.bind_output("y")
            for name, value in zip("kv", values):
                binding.bind_ortvalue_input(f"past_{name}", value)
                binding.bind_ortvalue_output(f"present_{name}", value)
            session.run_with_iobinding(binding)
            results.append(binding.copy_outputs_to_cpu()[0])
        return results + [value.numpy().copy() for value in values]

    for ours, theirs in zip(steps(anyshape), steps(onnxruntime), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

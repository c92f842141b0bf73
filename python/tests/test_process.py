"""Threads, signals and fork."""

import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from models import BLOCK, COUNTING, HERE, model, python

import anyshape


def test_another_thread_runs_during_a_call_and_can_end_it():
    session, options = anyshape.InferenceSession(COUNTING), anyshape.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    with pytest.raises(anyshape.CancelledError):
        session.run(None, {"times": 2**62}, options)
    options.terminate = False
    assert session.run(None, {"times": 5}, options) == [4]


def test_ctrl_c_interrupts_a_call_and_a_compile():
    script = """
        import os, signal, threading
        import anyshape
        from models import COUNTING

        def interrupted(work):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                work()
            except KeyboardInterrupt:
                print("interrupted")

        counting = anyshape.load(COUNTING)
        interrupted(lambda: counting(2**62))
        print(counting(3)["last"])

        # Each of these is a kernel of its own, and the file at the end shows a finished compile.
        lines = ["anyshape 1"]
        for n in range(2, 3000):
            lines += [f"%x{n}: f32[rows, {n}] = input x{n}"]
        for n in range(2, 3000):
            lines += [f"%y{n} = softmax %x{n}", f"output y{n} = %y{n}"]
        import tempfile
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/long.any", "w") as file:
                file.write("\\n".join(lines))
            interrupted(lambda: anyshape.compile(file.name, f"{folder}/long.anyshape"))
            print(os.listdir(folder))
    """
    assert python(script).splitlines() == ["interrupted", "2", "interrupted", "['long.any']"]


def test_a_forked_child_gets_the_same_bits_from_workers_of_its_own():
    script = """
        import os, sys
        import numpy as np
        import anyshape

        block, x = anyshape.load(sys.argv[1], threads=2), np.ones((8, 200, 64), np.float32)
        before = block(x)["y"]
        if not os.fork():
            same = (block(x)["y"] == before).all() and len(os.listdir("/proc/self/task")) == 2
            os._exit(0 if same and (anyshape.load(sys.argv[1])(x)["y"] == before).all() else 1)
        print(os.wait()[1])
    """
    assert python(script, BLOCK) == "0\n"


def test_a_child_that_is_forked_at_once_has_the_final_code(minilm):
    script = """
        import os, sys
        import anyshape

        model = anyshape.load(sys.argv[1], cache=False)
        if not os.fork():
            # It has no thread that could finish the compile, so this would hang.
            model.wait_until_optimized()
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(script, f"{minilm}/onnx/model.onnx") == "0\n"


def test_a_batcher_gives_each_thread_its_own_result_or_error(minilm):
    model = anyshape.load(f"{minilm}/onnx/model.onnx", skip_padding="attention_mask")
    batcher = model.new_batcher(max_tokens=64, max_wait=0.01)

    def agrees(length):
        ids = np.arange(1000, 1000 + length)[None] * (100 if length == 5 else 1)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        try:
            ours = batcher.run(feed)["last_hidden_state"]
        except anyshape.InputError:
            return None
        return np.array_equal(ours, model(feed)["last_hidden_state"])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(agrees, range(1, 17))) == [True] * 4 + [None] + [True] * 11
    with pytest.raises(anyshape.OptionsError, match="not negative"):
        model.new_batcher(max_wait=-1)
    with pytest.raises(anyshape.OptionsError, match="cannot be joined"):
        anyshape.load(BLOCK).new_batcher()


def test_many_threads_share_one_model():
    block, random = anyshape.load(BLOCK), np.random.default_rng(0)
    inputs = [random.standard_normal((2, seq, 64), np.float32) for seq in range(60)]
    with ThreadPoolExecutor(8) as pool:
        for x, outputs in zip(inputs, pool.map(block, inputs), strict=True):
            assert outputs["y"].tobytes() == block(x)["y"].tobytes()


def test_a_child_that_is_forked_during_the_first_load_can_load():
    script = """
        import os, signal, sys, threading, time
        import anyshape
        from models import TWO

        # Each trial is a process in which nothing has been loaded yet.
        def trial(delay):
            threading.Thread(target=anyshape.load, args=[TWO], kwargs={"backend": "llvm"}).start()
            time.sleep(delay)
            if not os.fork():
                signal.alarm(60)
                anyshape.load(TWO, backend="llvm")
                os._exit(0)
            os._exit(os.wait()[1] != 0)

        statuses = []
        for step in range(40):
            if not os.fork():
                trial(step**2 * 2e-5)
            statuses.append(os.wait()[1])
        print(set(statuses))
    """
    assert python(script) == "{0}\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="NOT TESTED: it needs two cores")
def test_a_first_caller_on_one_core_does_not_confine_the_pool():
    script = """
        import os, sys, time
        import numpy as np
        import anyshape

        everywhere, x = os.sched_getaffinity(0), np.ones((8, 200, 64), np.float32)
        os.sched_setaffinity(0, [min(everywhere)])
        models = [anyshape.load(sys.argv[1], backend="cranelift", threads=n) for n in [0, 2]]
        [model(x) for model in models]
        os.sched_setaffinity(0, everywhere)

        def is_free():
            models[0](x)
            tasks = os.listdir("/proc/self/task")
            first = [it for it in tasks if open(f"/proc/self/task/{it}/comm").read() == "anyshape-0\\n"]
            return os.sched_getaffinity(int(first[0])) == everywhere

        print(any(is_free() or time.sleep(0.1) for _ in range(300)))
    """
    assert python(script, BLOCK) == "True\n"


def test_run_async_always_calls_back():
    class Unreadable:
        def __array__(self, *args, **kwargs):
            raise ZeroDivisionError

    session, problems = anyshape.InferenceSession(COUNTING), queue.Queue()
    for names, feed in [(None, {"times": Unreadable()}), (5, {"times": 1})]:
        session.run_async(names, feed, lambda outputs, data, problem: problems.put(problem), None)
        assert problems.get(timeout=100)


def test_sparse_weights_count_towards_the_memory_limit():
    sparse = onnx.helper.make_sparse_tensor(
        onnx.numpy_helper.from_array(np.ones(1, np.float32), "w"),
        onnx.numpy_helper.from_array(np.zeros(1, np.int64)),
        [1 << 24],
    )
    summed = onnx.load_from_string(
        model("g (float x) => (float y) {s = ReduceSum<keepdims = 0>(w) y = Add(x, s)}")
    )
    summed.graph.sparse_initializer.append(sparse)
    assert anyshape.load(summed.SerializeToString())(np.float32(1))["y"] == 2
    with pytest.raises(anyshape.OutOfMemoryError, match="sparse weights"):
        anyshape.load(summed.SerializeToString(), memory_limit=10**7)


LONG = {
    "TopK": (
        "g (float[n] x, int64[1] k) => (float[m] y, int64[m] i) {y, i = TopK(x, k)}",
        lambda: [np.random.default_rng(0).random(60_000_000, np.float32), np.array([60_000_000])],
    ),
    "RoiAlign": (
        "g (float[1, 1, h, w] x, float[n, 4] r, int64[n] b) => (float[n, 1, 1, 1] y) {y = RoiAlign(x, r, b)}",
        lambda: [
            np.ones((1, 1, 9, 9), np.float32),
            np.array([[0, 0, 1e7, 1e7]], np.float32),
            np.array([0]),
        ],
    ),
    "Conv": (
        "g (float[1, 64, h, w] x, float[64, 64, k, k] f) => (float[1, 64, a, b] y) {y = Conv(x, f)}",
        lambda: [np.ones((1, 64, 700, 700), np.float32), np.ones((64, 64, 61, 61), np.float32)],
    ),
}


@pytest.mark.parametrize("backend", ["cranelift", "llvm"])
@pytest.mark.parametrize("operator", LONG)
def test_one_long_kernel_is_cancelled(operator, backend):
    session = anyshape.InferenceSession(model(LONG[operator][0]), backend=backend)
    feed = dict(zip([port.name for port in session.get_inputs()], LONG[operator][1]()))
    options = anyshape.RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(anyshape.CancelledError):
        session.run(["i"] if operator == "TopK" else None, feed, options)


def test_soak():
    seconds = 600 if os.environ.get("ANYSHAPE_SWEEP") == "all" else 5
    command = [sys.executable, "soak.py", str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE)
    assert done.returncode == 0, done.stdout + done.stderr

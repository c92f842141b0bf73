"""Threads, signals and fork."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import BLOCK, COUNTING, python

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

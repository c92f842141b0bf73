"""Mixes good, malformed and cancelled calls with forks, reloads and swapped files: soak.py SECONDS.

It fails at a wrong bit, at a hang, or if memory grows.
"""

import faulthandler
import os
import random
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from models import BLOCK, COUNTING, model

import anyshape

THREADS, SECONDS = 16, float(sys.argv[1])
FOLDER = tempfile.TemporaryDirectory()
FILE, BIND = Path(FOLDER.name) / "scaled.onnx", {"longer": "so_far"}
os.environ["ANYSHAPE_CACHE_DIR"] = FOLDER.name


def swap_file(factor):
    draft = FILE.with_suffix(f".{threading.get_ident()}")
    draft.write_bytes(
        model(f"""scaled (float[batch, seq] x, float[batch, past] so_far)
            => (float[batch] total, float[batch, all] longer, float factor) {{
            factor = Constant<value = float {{{factor}}}>()
            scaled = Mul(x, factor)
            longer = Concat<axis = 1>(so_far, scaled)
            axes = Constant<value = int64[1] {{1}}>()
            total = ReduceSum<keepdims = 0>(longer, axes)
        }}""")
    )
    draft.replace(FILE)


def load_decoder():
    decoder = anyshape.load(FILE, bind=BIND)
    return decoder, decoder.new_batcher(chunk_tokens=16)


swap_file(1)
shared = {"block": anyshape.load(BLOCK), "decoder": load_decoder()}
counting = anyshape.InferenceSession(COUNTING)
inputs = [
    np.random.default_rng(n).standard_normal((2, n, 64), np.float32) for n in range(0, 200, 7)
]
expected = [shared["block"](x)["y"].tobytes() for x in inputs]


def good():
    number = random.randrange(len(inputs))
    assert shared["block"](inputs[number])["y"].tobytes() == expected[number]


def refused(error, call):
    try:
        call()
    except error:
        return
    raise AssertionError("the call was not refused")


def malformed():
    x = np.zeros(random.choice([(2, 3, 63), (3, 64), (1, 1, 1, 64)]), np.float32)
    refused(anyshape.InputError, lambda: shared["block"](x))


def cancelled():
    options = anyshape.RunOptions()
    threading.Timer(random.random() / 100, setattr, [options, "terminate", True]).start()
    refused(anyshape.CancelledError, lambda: counting.run(None, {"times": 2**62}, options))


def generate():
    decoder, batcher = shared["decoder"]
    state, length = decoder.new_state(), 0
    for count in [random.randint(1, 50), 1, 1, 1, 1]:
        outputs, length = (
            batcher.run({"x": np.ones((1, count), np.float32)}, state=state),
            length + count,
        )
        assert outputs["total"][0] == outputs["factor"] * length
        refused(
            anyshape.InputError,
            lambda: batcher.run({"x": np.ones((2, 1), np.float32)}, state=state),
        )


def reload():
    swap_file(random.randint(1, 5))
    shared.update(block=anyshape.load(BLOCK), decoder=load_decoder())


def fork():
    if not (child := os.fork()):
        try:
            signal.alarm(200)
            good()
            shared["decoder"] = load_decoder()
            generate()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def work(_):
    actions = {good: 100, malformed: 20, generate: 40, cancelled: 5, reload: 1, fork: 0.5}
    while time.monotonic() < end:
        random.choices([*actions], [*actions.values()])[0]()


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


faulthandler.dump_traceback_later(SECONDS + 300, exit=True)
end, sizes = time.monotonic() + SECONDS, []
with ThreadPoolExecutor(THREADS) as pool:
    results = pool.map(work, range(THREADS))
    for _ in range(40):
        time.sleep(SECONDS / 40)
        sizes.append(resident())
    list(results)
early, late = (statistics.median(part) / 1e6 for part in [sizes[10:20], sizes[30:]])
print(f"{early:.0f} MB, and then {late:.0f} MB")
# In a short run the allocator's arenas are still filling.
assert SECONDS < 300 or late < 1.05 * early + 10

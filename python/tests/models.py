"""Small models, in ONNX's own text syntax."""

import subprocess
import sys
import textwrap
from pathlib import Path

import onnx

import anyshape

HERE = Path(__file__).parent
BLOCK = HERE / "../../examples/block.any"


def model(text, domains=""):
    header = f'<ir_version: 10, opset_import: ["": 21{domains}]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def python(script, *args):
    """What a script prints, in an interpreter of its own."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=HERE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_for_llvm():
    """Waits for the process's compiles in the background, which also fill the cache."""
    anyshape.load(TWO, backend="cranelift", cache=False).wait_until_optimized()


TWO = model("""
    two (float[batch, 3] x, int64[?] picks) => (float[batch, 3] minus, float[batch, ?] picked) {
        minus = Neg(x)
        picked = Gather<axis = 1>(x, picks)
    }""")

GROWING = model("""
    growing (float[seq] x, float[past] so_far) => (float total, float[all] longer) {
        longer = Concat<axis = 0>(so_far, x)
        total = ReduceSum<keepdims = 0>(longer)
    }""")

COUNTING = model("""
    counting (int64 times) => (int64 last) {
        yes = Constant<value = bool {1}>()
        last = Loop(times, yes, times) <body = step (int64 i, bool go, int64 before)
            => (bool again, int64 now) {
                again = Identity(go)
                now = Identity(i)
            }>
    }""")

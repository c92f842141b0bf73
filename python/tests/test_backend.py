"""ONNX's own operator tests, from the installed package."""

import platform
import unittest
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest

import anyshape
from anyshape import backend

LINES = (Path(__file__).parent / "known_failures.txt").read_text().splitlines()
KNOWN = dict(line.split() for line in LINES if line and not line.startswith("#"))

# With one level, the same tests round the same way on every machine.
PINNED = SimpleNamespace(**vars(backend))
LEVEL = "x86-64-v3" if platform.machine() == "x86_64" else "aarch64"
PINNED.prepare = partial(backend.prepare, target_cpu=LEVEL)


class Runner(BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *args, **kwargs):
        """ONNX's comparison takes the length of each item of a sequence, and a scalar has none."""
        if isinstance(ref_outputs, np.ndarray):
            ref_outputs, outputs = [ref_outputs], [outputs]
        super().assert_similar_outputs(ref_outputs, outputs, *args, **kwargs)


with warnings.catch_warnings(action="ignore"):
    Cases = Runner(PINNED).test_cases["OnnxBackendNodeModelTest"]
Cases.__test__ = False
NAMES = [name[5:-4] for name in dir(Cases) if name.startswith("test_") and name.endswith("_cpu")]


def outcome(name):
    """How the test ends, as known_failures.txt spells it, and the message."""
    try:
        Cases(f"test_{name}_cpu").debug()
    except unittest.SkipTest as error:
        return "skipped", str(error)
    except anyshape.Error as error:
        return type(error).__name__, str(error)
    except AssertionError as error:
        # NumPy counts the mismatched elements only if the types and the shapes agree.
        return "wrong-values" if "Mismatched elements" in str(error) else "wrong-form", str(error)
    return "passes", "if it is in known_failures.txt, remove it"


@pytest.mark.parametrize("name", NAMES)
def test_operator(name):
    kind, message = outcome(name)
    assert kind == KNOWN.get(name, "passes"), message


def test_the_list_names_real_tests():
    assert set(KNOWN) <= set(NAMES) and len(NAMES) > 2000


def test_one_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert backend.run_node(node, [np.array([5, 7]), np.array(1)])["c"].tolist() == [4, 6]
    assert not backend.supports_device("FPGA")

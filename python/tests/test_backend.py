"""ONNX's own operator tests, from the installed package."""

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
KNOWN = {line for line in LINES if line and not line.startswith("#")}

# With one level, the same tests round the same way on every machine.
PINNED = SimpleNamespace(**vars(backend))
PINNED.prepare = partial(backend.prepare, target_cpu="x86-64-v3")

with warnings.catch_warnings(action="ignore"):
    Cases = BackendTest(PINNED).test_cases["OnnxBackendNodeModelTest"]
Cases.__test__ = False
NAMES = [name[5:-4] for name in dir(Cases) if name.startswith("test_") and name.endswith("_cpu")]


def outcome(name):
    try:
        Cases(f"test_{name}_cpu").debug()
    except unittest.SkipTest as error:
        return f"skipped: {error}"
    except (anyshape.Error, AssertionError) as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", NAMES)
def test_operator(name):
    if name in KNOWN:
        assert outcome(name), "it passes now, so remove it from known_failures.txt"
    else:
        assert outcome(name) is None


def test_the_list_names_real_tests():
    assert KNOWN <= set(NAMES) and len(NAMES) > 2000


def test_one_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert backend.run_node(node, [np.array([5, 7]), np.array(1)])["c"].tolist() == [4, 6]
    assert not backend.supports_device("FPGA")

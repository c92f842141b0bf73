"""Checks that anyshape shares a process and a GPU with PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np
import onnx.parser
import torch

import anyshape

MODEL = b"""anyshape 1
%x: f32[rows, cols] = input x
%once = softmax %x
%twice = softmax %once
%y = softmax %twice
output y = %y
output same = %x"""

# Needs two squares of memory, for an input that takes none.
GREEDY = b"""anyshape 1
%x: f32[n, 0] = input x
%ones: f32[n, n] = fill 1
%weights = softmax %ones
%y = reduce %weights with max axes [1]
output y = %y"""


def expected(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1).softmax(1).softmax(1)


def agrees(model: anyshape.Model, x: torch.Tensor) -> bool:
    return bool(torch.allclose(torch.from_dlpack(model.run_on_device({"x": x})["y"]), expected(x)))


def views(model: anyshape.Model) -> bool:
    """Checks inputs that are misaligned, transposed, lazily negated or empty."""
    x = torch.randn(4097, device="cuda")
    negated = torch.randn(8, 1, dtype=torch.complex64, device="cuda").conj().imag.T
    given = [x[1:].view(64, 64), x[:4096].view(32, 128).T, negated, x[:0].view(0, 4)]
    return all(agrees(model, it) for it in given)


def an_input_that_is_still_being_written(model: anyshape.Model) -> bool:
    x, noise = torch.zeros(8, 64, device="cuda"), torch.randn(8, 64, device="cuda")
    results = []
    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            results.append(agrees(model, x.add_(noise)))
    return all(results)


def an_output_that_is_still_being_read(model: anyshape.Model) -> bool:
    first, second = (anyshape.DeviceArray(torch.randn(8, 64)) for _ in range(2))
    y = torch.from_dlpack(model.run_on_device({"x": first})["y"])
    torch.cuda._sleep(20_000_000)
    copy = y.clone()
    del y
    model.run_on_device({"x": second})
    return bool(torch.allclose(copy, expected(torch.from_dlpack(first))))


def outputs_have_their_own_memory(model: anyshape.Model) -> bool:
    x = torch.ones(2, 4, device="cuda")
    torch.from_dlpack(model.run_on_device({"x": x})["same"]).zero_()
    return bool(x.all())


def calls_during_a_capture(model: anyshape.Model) -> bool:
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    results: list[np.ndarray] = []
    given = np.zeros((301, 1001), np.float32)
    other = threading.Thread(target=lambda: results.extend(model(given)["y"] for _ in range(3)))
    with torch.cuda.graph(graph):
        x.add_(1)
        other.start()
        other.join()
    graph.replay()
    return len(results) == 3 and np.allclose(results, 1 / 1001) and x.tolist() == [2] * 4


def a_binding_of_addresses(model: anyshape.Model) -> bool:
    x, y = torch.randn(3, 5, device="cuda"), torch.zeros(3, 5, device="cuda")
    text = '<ir_version: 9, opset_import: ["": 20]> g (float[m, n] x) => (float[m, n] y) { y = Neg(x) }'
    negation = onnx.parser.parse_model(text).SerializeToString()
    session = anyshape.InferenceSession(negation, providers=anyshape.get_available_providers())
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    return len(session.get_providers()) == 2 and torch.equal(y, -x)


def a_full_device(model: anyshape.Model) -> bool:
    """Checks two models that each need over half the free memory, and a call that needs too much."""
    torch.cuda.empty_cache()
    side = int((0.6 * torch.cuda.mem_get_info()[0] / 8) ** 0.5)
    both = [anyshape.load(GREEDY, target="cuda") for _ in range(2)]
    fits = all(np.allclose(it(np.zeros((side, 0), np.float32))["y"], 1 / side) for it in both)
    try:
        both[0](np.zeros((2 * side, 0), np.float32))
    except anyshape.OutOfMemoryError:
        return fits and agrees(model, torch.randn(2, 3, device="cuda"))
    return False


CHECKS: list[Callable[[anyshape.Model], bool]] = [
    views,
    an_input_that_is_still_being_written,
    an_output_that_is_still_being_read,
    outputs_have_their_own_memory,
    calls_during_a_capture,
    a_binding_of_addresses,
    a_full_device,
]


def run(target: str) -> dict[str, dict[str, bool]]:
    model, results = anyshape.load(MODEL, target=target), {}
    for check in CHECKS:
        name, passed = check.__name__.replace("_", " "), check(model)
        print(f"{name:52} {'ok' if passed else 'FAILED'}", flush=True)
        results[name] = {"passed": passed}
    return results

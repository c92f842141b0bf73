"""Writes each target's first inputs to fuzz/corpus/. Needs the packages of the Python tests."""

import io
import json
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

ROOT = Path(__file__).parent.parent
MOST_BYTES = 8192


def models() -> Iterator[bytes]:
    """ONNX's operator tests. All but the first input are constants, and its sizes are symbolic."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        if case.model is None or not case.data_sets:
            continue
        graph = case.model.graph
        for declared, value in list(zip(graph.input, case.data_sets[0][0]))[1:]:
            if isinstance(value, np.ndarray | np.generic):
                graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
        for declared in graph.input[:1]:
            for axis, size in enumerate(declared.type.tensor_type.shape.dim):
                size.dim_param = f"n{axis}"
        yield case.model.SerializeToString()


def tensors() -> Iterator[bytes]:
    for dtype in ["?", "i1", "<u2", ">i4", "<i8", "<f2", "<f4", ">f8"]:
        array = np.arange(6).reshape(2, 3).astype(dtype)
        for version, each in [((1, 0), array), ((2, 0), array.T), ((3, 0), array[:0])]:
            np.lib.format.write_array(file := io.BytesIO(), each, version)
            yield file.getvalue()
    for save in [np.savez, np.savez_compressed]:
        save(file := io.BytesIO(), array, mask=array > 2)
        yield file.getvalue()
    for number in range(1, 27):
        if number != onnx.TensorProto.STRING:
            for raw in [False, True]:
                ones = np.ones(6, onnx.helper.tensor_dtype_to_np_dtype(number))
                yield onnx.helper.make_tensor("x", number, [2, 3], ones, raw).SerializeToString()
    parts = {"a": ("BF16", [2, 2], [0, 8]), "b": ("I64", [], [8, 16])}
    keys = ["dtype", "shape", "data_offsets"]
    header = json.dumps({name: dict(zip(keys, it)) for name, it in parts.items()}).encode()
    yield struct.pack("<Q", len(header)) + header + bytes(16)


def stored(pattern: str) -> Iterator[bytes]:
    for folder in ["examples", "ir", "runtime", "scripts", "src", "tests"]:
        yield from (path.read_bytes() for path in sorted((ROOT / folder).rglob(pattern)))


def main() -> None:
    for target, seeds in {
        "onnx": (model for model in models() if len(model) <= MOST_BYTES),
        "text": stored("*.any"),
        "tensors": tensors(),
        "artifact": stored("*.anyshape"),
        "calibration": stored("version*.json"),
    }.items():
        folder = ROOT / "fuzz/corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()

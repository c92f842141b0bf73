"""Checks that an item gets the same bits alone, in a batch, and with masked padding after it.

Usage: check_batch_bits.py FOLDER... Each has a model.onnx, and inputs in test_data_set_*/input_*.pb.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import anyshape

Call = dict[str, Any]


def read(folder: Path) -> Call:
    tensors = map(onnx.load_tensor, sorted(folder.glob("input_*.pb")))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def differing(model: anyshape.Model, alone: Call, among: Call, item: int) -> list[str]:
    """The outputs for `alone` that are not the start of `item` in those for `among`."""
    first, second = model(alone), model(among)
    start = {name: (item, *map(slice, y.shape[1:])) for name, y in first.items()}
    return [it for it in first if not np.array_equal(first[it][0], second[it][start[it]], True)]


def trials(model: anyshape.Model, call: Call) -> dict[str, list[str]]:
    sizes = {port.name: port.shape or (None,) for port in model.inputs}
    batch = next(iter(sizes.values()))[0]
    if not isinstance(batch, str) or any(
        port.shape[0] != batch for port in model.outputs if port.shape
    ):
        return {}
    batched = [name for name in call if sizes[name][0] == batch]
    alone = call | {name: call[name][:1] for name in batched}
    copies = call | {name: np.repeat(alone[name], 3, 0) for name in batched}
    found = {"copies of itself": differing(model, alone, copies, 2)}
    for count in (2, 5):
        # The other items are the same values in another order.
        others = {name: np.repeat(np.roll(alone[name], 1), count - 1, 0) for name in batched}
        among = call | {name: np.concatenate([others[name], alone[name]]) for name in batched}
        found[f"a batch of {count}"] = differing(model, alone, among, count - 1)
    masks = [name for name in batched if name.endswith("mask")]
    for amount in (1, 37) if masks and all(alone[it].ndim == 2 for it in batched) else ():
        padded = alone | {name: np.pad(alone[name], [(0, 0), (0, amount)]) for name in batched}
        found[f"{amount} more positions"] = differing(model, alone, padded, 0)
    return found


def main(*folders: str) -> int:
    failures = 0
    for folder in map(Path, folders):
        data = min(
            folder.glob("test_data_set_*"),
            key=lambda it: sum(f.stat().st_size for f in it.iterdir()),
        )
        try:
            found = trials(anyshape.load(folder / "model.onnx"), read(data))
        except anyshape.InputError as error:
            print(f"{folder.name}: NOT TESTED: its first axis is no batch, since {error}")
            continue
        wrong = [f"{', '.join(names)} with {trial}" for trial, names in found.items() if names]
        verdict = "differs in " + "; ".join(wrong) if wrong else "the same with " + ", ".join(found)
        print(
            f"{folder.name}: {verdict if found else 'NOT TESTED: its outputs have no batch axis'}"
        )
        failures += bool(wrong)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

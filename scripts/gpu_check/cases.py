"""The cases of the GPU check: each network in a precision, with the shapes of its calls."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import networks

Sizes = dict[str, int]

# Each input's shape. `ids` are tokens, and the others are floats.
Inputs = dict[str, list[int | str]]


class Precision(NamedTuple):
    dtype: torch.dtype
    options: dict[str, Any]
    # A bound on the norm of the difference over that of the reference, for a whole network.
    tolerance: float


PRECISIONS = {
    "f32": Precision(torch.float32, {}, 1e-4),
    "tf32": Precision(torch.float32, {"tf32": True}, 1e-2),
    "f16": Precision(torch.float16, {}, 1e-2),
    "bf16": Precision(torch.bfloat16, {}, 8e-2),
    # These are checked against our CPU code, which quantises alike, and raced against f16.
    "int8": Precision(torch.float32, {"precision": "int8"}, 8e-2),
    "int4": Precision(torch.float16, {"weights": "int4"}, 8e-2),
}


class Case(NamedTuple):
    network: Callable[..., list[Tensor]]
    precision: str
    inputs: Inputs
    checked: list[Sizes]
    # Checked too.
    timed: list[Sizes]

    @property
    def name(self) -> str:
        return f"{self.network.__name__}-{self.precision}"

    @property
    def is_quantised(self) -> bool:
        return self.precision.startswith("int")

    def feed(self, sizes: Sizes, device: str) -> dict[str, Tensor]:
        def seeded(name: str, sized: list[int]) -> Tensor:
            if name == "ids":
                return torch.randint(64, sized, device=device)
            return torch.randn(sized, device=device).to(PRECISIONS[self.precision].dtype)

        torch.manual_seed(1)
        return {
            name: seeded(name, [sizes[n] if isinstance(n, str) else n for n in shape])
            for name, shape in self.inputs.items()
        }

    def function(self, dtype: torch.dtype, weights: list[Tensor]) -> Callable[..., list[Tensor]]:
        return lambda *inputs: self.network(networks.Weights(dtype, weights), *inputs)

    def export(self, path: Path) -> dict[str, Tensor]:
        """Writes the network as ONNX, with every named size left open. Gives the weights, which are
        inputs there, since the exporter would take minutes over them."""
        made: list[Tensor] = []
        dtype, feed = PRECISIONS[self.precision].dtype, self.feed(self.checked[0], "cpu")
        outputs = [f"y{n}" for n, _ in enumerate(self.function(dtype, made)(*feed.values()))]
        module, weights = torch.nn.Module(), {f"w{n}": it for n, it in enumerate(made)}
        module.forward = lambda *all: self.function(dtype, [*all[len(feed) :]])(*all[: len(feed)])
        axes = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in self.inputs.items()
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                (*feed.values(), *made),
                str(path),
                input_names=[*feed, *weights],
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=20,
                dynamo=False,
            )
        return weights


def cases(
    network: Callable[..., list[Tensor]],
    precisions: str,
    inputs: Inputs,
    checked: Sequence[tuple[int, ...]],
    timed: Sequence[tuple[int, ...]],
) -> list[Case]:
    """Lists the cases. A call gives each named size a value, in order of appearance."""
    names = [*{size: 0 for shape in inputs.values() for size in shape if isinstance(size, str)}]
    calls = [[dict(zip(names, each, strict=True)) for each in some] for some in (checked, timed)]
    return [Case(network, precision, inputs, *calls) for precision in precisions.split()]


HEADS: Inputs = {name: ["batch", 16, "seq", 64] for name in "qkv"}
IDS: Inputs = {"ids": ["batch", "seq"]}
PAST: Inputs = {f"past{n}": ["batch", 8, "past", 64] for n in range(2 * networks.LLAMA_LAYERS)}
IMAGE: Inputs = {"image": ["batch", 3, "rows", "cols"]}
IMAGES = [(2, 33, 47), (3, 97, 131)], [(1, 224, 224), (32, 224, 224)]

CASES = [
    *cases(
        networks.matmul,
        " ".join(PRECISIONS),
        {"x": ["rows", 4096]},
        [(3,), (17,), (1025,)],
        [(1,), (128,), (4096,)],
    ),
    *cases(networks.attention, "f32 f16", HEADS, [(2, 5), (3, 191)], [(1, 512), (4, 4096)]),
    *cases(
        networks.bert, "f32 tf32 f16 int8", IDS, [(2, 5), (3, 33)], [(1, 128), (8, 256), (32, 512)]
    ),
    *cases(
        networks.llama,
        "f16 int4",
        IDS | PAST,
        [(2, 3, 5), (3, 1, 70)],
        [(1, 1, 128), (1, 1, 2048), (1, 1024, 0)],
    ),
    *cases(networks.resnet, "f32 tf32 f16", IMAGE, *IMAGES),
    *cases(networks.mobilenet, "f32 f16", IMAGE, *IMAGES),
]

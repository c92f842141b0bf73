"""What the functions for ATen's operators share: their registration, and PyTorch's conventions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import numpy as xp
from .._errors import UnsupportedError
from .._tracing import Array, call
from ._lowering import OPERATORS

Function = TypeVar("Function", bound=Callable[..., Any])


def overload(name: str) -> Any:
    """The operator called `add.Tensor`, `relu` or `prims::iota`."""
    library, _, name = name.rpartition("::")
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, library or "aten"), packet), variant or "default")


def lowers(names: str) -> Callable[[Function], Function]:
    """Makes a function the lowering of these operators."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(map(overload, names.split()), function))
        return function

    return register


def refuse_if(condition: bool, what: str) -> None:
    if condition:
        raise UnsupportedError(f"anyshape lacks {what}")


def is_fixed(size: Any, value: int) -> bool:
    return isinstance(size, int) and size == value


def aligned(*operands: Any) -> tuple[Any, ...]:
    """Requires sizes that broadcast to be equal, unless one is 1 in every call.

    PyTorch's guards have decided that, so no kernel needs to handle both cases.
    """
    shapes = [it.shape[::-1] for it in operands if isinstance(it, Array)]
    for axis in range(max(map(len, shapes), default=0)):
        sizes = [it[axis] for it in shapes if axis < len(it) and not is_fixed(it[axis], 1)]
        for size in sizes[1:]:
            if (same := size == sizes[0]) is not True:
                xp.require(same)
    return operands


def with_axis(x: Any) -> Any:
    """`x`, or a vector in place of a scalar, which PyTorch lets have the axes 0 and -1."""
    return x if x.ndim else x[None]


def onnx(name: str, *operands: Any, outputs: Any = 1, **attributes: Any) -> Any:
    """The results of the importer's own code for an operator that means the same in ONNX."""
    results = call("onnx", name, operands, [*attributes.items()], outputs)
    return results[0] if outputs == 1 else results


def per_axis(values: Sequence[Any] | int, count: int) -> list[Any]:
    listed = [values] if isinstance(values, int) else [*values]
    refuse_if(not all(isinstance(it, int) for it in listed), "windows of symbolic sizes")
    return listed * count if len(listed) == 1 else listed

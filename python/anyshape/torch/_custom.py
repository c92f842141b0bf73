"""Hand-written kernels as PyTorch's custom operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _from_dlpack

from .. import _native
from .._kernel import Kernel
from .._model import Model
from .._tracing import Trace, call
from ._lowering import OPERATORS, TYPES, capsule
from ._table import overload

_DTYPES = {name: dtype for dtype, name in TYPES.items()}

# The functions in the text of a size.
_FUNCTIONS = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "select": torch.sym_ite,
    "mod": lambda a, b: a % b,
}


def custom_op(name: str, kernel: Kernel) -> Any:
    """Registers `kernel` as the operator `name`, such as `mylib::scan`, for CPU tensors. Experimental.

    It runs in eager mode, and our back end and `anyshape.load` compile it into their programs.
    """
    inputs, outputs = (side.count("[") for side in kernel.signature.split("->"))
    models: dict[Any, Model] = {}

    def launch(operands: Sequence[Any]) -> Any:
        return call("launch", kernel.signature, kernel.source, operands)

    def trace(tensors: Sequence[Any]) -> Any:
        return launch(
            [
                call("input", f"x{at}", TYPES[x.dtype], [-1] * x.dim())
                for at, x in enumerate(tensors)
            ]
        )

    def unpacked(results: list[Any]) -> Any:
        return results[0] if outputs == 1 else tuple(results)

    def run(*tensors: Any) -> Any:
        key = tuple((x.dtype, x.dim()) for x in tensors)
        if key not in models:
            with Trace() as program:
                source = program.builder.finish(
                    [(f"y{at}", y) for at, y in enumerate(trace(tensors))]
                )
            models[key] = Model(source, {"threads": torch.get_num_threads()}, None)
        results = _native.run_capsules(models[key]._whole("tensors"), [*map(capsule, tensors)])
        return unpacked([*map(_from_dlpack, results)])

    def infer(*tensors: Any) -> Any:
        sizes = {
            f"x{at}_{axis}": size
            for at, x in enumerate(tensors)
            for axis, size in enumerate(x.shape)
        }
        with Trace():
            # The builder prints a size as a formula of the names that `trace` gave.
            results = [
                (call("dtype", y), [call("show", size) for size in y.shape]) for y in trace(tensors)
            ]
        return unpacked(
            [
                tensors[0].new_empty(
                    [eval(it.replace("/", "//"), _FUNCTIONS | sizes) for it in shape],
                    dtype=_DTYPES[dtype],
                )
                for dtype, shape in results
            ]
        )

    schema = f"({', '.join(f'Tensor x{at}' for at in range(inputs))}) -> ({', '.join(['Tensor'] * outputs)})"
    operator = torch.library.custom_op(
        name, run, mutates_args=(), device_types="cpu", schema=schema
    )
    operator.register_fake(infer)
    OPERATORS[overload(name)] = lambda out, *operands: unpacked(launch(operands))
    return operator

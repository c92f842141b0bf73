"""Which operators PyTorch decomposes before we see them, and which it must keep whole."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from . import _elementwise, _layers, _movement, _reductions  # noqa: F401 (they fill the table)
from ._lowering import OPERATORS
from ._table import overload

# The dispatcher would split these into views and smaller operators.
WHOLE = [
    *map(overload, ["linear", "matmul", "layer_norm", "rms_norm", "scaled_dot_product_attention"])
]

# Operators that are not core, or that we leave to PyTorch's own definitions.
_FURTHER = """
    _native_batch_norm_legit_functional native_batch_norm addmv adaptive_max_pool2d linalg_vector_norm
    std.correction std_mean.correction upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d arange arange.start
""".split()


def without_ours(rules: dict[Any, Any]) -> dict[Any, Any]:
    return {operator: rule for operator, rule in rules.items() if operator not in OPERATORS}


@functools.cache
def table() -> dict[Any, Any]:
    return without_ours(
        {**core_aten_decompositions(), **get_decompositions([*map(overload, _FURTHER)])}
    )


def keeping_layers_whole() -> AbstractContextManager[None]:
    """The dispatcher state in which `torch.export` keeps operators whole."""
    return _override_composite_implicit_decomp(dict.fromkeys(WHOLE, _special_op_to_preserve_cia))  # type: ignore[no-any-return]

"""The names within a function for `anyshape.kernel`. Experimental: they may change.

The function is compiled from its source and never run by Python, so these only stand for the
compiler's own. `range`, `enumerate`, `len`, `min`, `max` and `abs` are Python's names.
"""

from typing import Any as _Any

from ._errors import ModelError as _ModelError


class _Builtin:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: _Any, **named: _Any) -> _Any:
        raise _ModelError(f"`{self.name}` can be used only within a function for `anyshape.kernel`")


def _builtins(names: str) -> list[_Any]:
    return [*map(_Builtin, names.split())]


tasks, blocks, thread, barrier, unroll = _builtins("tasks blocks thread barrier unroll")
spatial, repeat = _builtins("spatial repeat")
registers, local, shared = _builtins("registers local shared")
LANES, TILE_ROWS, TILE_VECTORS = _builtins("LANES TILE_ROWS TILE_VECTORS")
splat, iota = _builtins("splat iota")
reduce_sum, reduce_max, reduce_min = _builtins("reduce_sum reduce_max reduce_min")
cast, where, fma, ceil_div = _builtins("cast where fma ceil_div")
i8, i16, i32, i64, u8, u16, u32, u64 = _builtins("i8 i16 i32 i64 u8 u16 u32 u64")
f16, bf16, f32, f64 = _builtins("f16 bf16 f32 f64")
sqrt, floor, ceil, trunc = _builtins("sqrt floor ceil trunc")
exp, expm1, log, log1p, erf, sigmoid, gelu = _builtins("exp expm1 log log1p erf sigmoid gelu")
sin, cos, tan, asin, acos, atan = _builtins("sin cos tan asin acos atan")
sinh, cosh, tanh, asinh, acosh, atanh = _builtins("sinh cosh tanh asinh acosh atanh")

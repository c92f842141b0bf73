"""The keyword arguments of `load` and `compile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from . import _native
from ._arrays import dense
from ._errors import OptionsError
from ._operators import NamedKernel, adapted

Path = str | os.PathLike[str]
Operator = Path | Callable[..., Any] | NamedKernel


class Options(TypedDict, total=False):
    """The keyword arguments of `load` and `compile`. Each is optional, and matches a CLI flag."""

    backend: Literal["auto", "cranelift", "llvm"]
    target: str
    device: int
    tf32: bool
    skip_padding: str | None
    precision: Literal["f32", "bf16", "f16", "int16", "int8"]
    weights: Literal["int8", "int4"] | None
    keep_f32: str | Sequence[str]
    layer_precision: dict[str, str]
    calibration: Path | None
    target_cpu: str | Sequence[str]
    threads: int | None
    memory_limit: int | None
    cache: bool | None
    share_weights: bool
    onnx_only: bool
    seed: int | None
    shapes: Mapping[str, Sequence[int | str | None]]
    constants: Mapping[str, Any]
    expose: str | Sequence[str]
    feed: str | Sequence[str]
    split_dims: str | Sequence[str]
    bind: Mapping[str, str]
    dims: Mapping[str, int | tuple[int, int] | range]
    specialize: Mapping[str, int] | Sequence[Mapping[str, int]]
    specialize_for: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    tuning: Path | None
    ops: Operator | Sequence[Operator]


# The options that affect how files are read, the options that an artifact accepts, and the options
# that can apply to each part of a split model.
OF_READING = {"share_weights", "onnx_only"}
OF_RUNNING = {"target", "device", "target_cpu", "threads", "memory_limit", "ops", "seed"}
OF_ANY_PART = OF_READING | OF_RUNNING | {"backend", "cache", "tf32", "precision", "weights"}

_LISTS = {
    "target_cpu",
    "keep_f32",
    "expose",
    "feed",
    "split_dims",
    "specialize",
    "specialize_for",
    "ops",
}


_default_seed: int | None = None


def set_seed(seed: int, /) -> None:
    """Sets the default `seed=` of the models that are loaded from now on."""
    global _default_seed
    _default_seed = seed % 2**64


def normalised(options: Mapping[str, Any]) -> dict[str, Any]:
    """Copies `options` in the one form that the native module reads, safe from later changes."""
    if options.get("seed") is None:
        options = {**options, "seed": _default_seed}
    for name in options.keys() - Options.__annotations__.keys():
        raise OptionsError(f"there is no option `{name}`")
    try:
        return {name: _normalised(name, it) for name, it in options.items() if it is not None}
    except (TypeError, AttributeError) as error:
        raise OptionsError(f"an option has the wrong type: {error}") from error


def _normalised(name: str, value: Any) -> Any:
    if name in _LISTS:
        items: Any = value if isinstance(value, list | tuple | set) else [value]
        each = {"ops": _operator, "specialize_for": _copies}.get(name)
        items = map(each, items) if each else items
        return [dict(item) if isinstance(item, Mapping) else item for item in items]
    if name == "constants":
        return _copies(value)
    if name in ("calibration", "tuning"):
        return os.fspath(value), _native.read_file(value)
    if name == "shapes":
        return {key: ["?" if n is None else str(n) for n in it] for key, it in value.items()}
    if name == "dims":
        return {key: _ends(key, sizes) for key, sizes in value.items()}
    return dict(value) if isinstance(value, Mapping) else value


def _copies(arrays: Any) -> Any:
    return {name: dense(name, array, None).copy() for name, array in arrays.items()}


def _operator(one: Any) -> Any:
    if callable(one) or isinstance(one, NamedKernel):
        return adapted(one)
    if _native.holds_text(one):
        return os.fspath(one), _native.read_file(one)
    return os.path.realpath(one)


def _ends(name: str, sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, range):
        if sizes.step != 1 or not sizes:
            raise OptionsError(f"the range of `{name}` must have some sizes, and a step of 1")
        return sizes[0], sizes[-1]
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes, sizes)


def only(names: set[str], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}

"""The keyword arguments of `load` and `compile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._errors import OptionsError
from ._operators import adapted

Path = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Each is a flag of the command line, and none is needed."""

    backend: Literal["auto", "cranelift", "llvm"]
    target: str
    tf32: bool
    precision: Literal["f32", "bf16", "f16", "int8"]
    weights: Literal["int8", "int4"] | None
    keep_f32: str | Sequence[str]
    calibration: Path | None
    target_cpu: str | Sequence[str]
    threads: int | None
    memory_limit: int | None
    cache: bool
    shapes: Mapping[str, Sequence[int | str | None]]
    constants: Mapping[str, Any]
    expose: str | Sequence[str]
    split_dims: str | Sequence[str]
    bind: Mapping[str, str]
    dims: Mapping[str, int | tuple[int, int] | range]
    specialize: Mapping[str, int] | Sequence[Mapping[str, int]]
    specialize_for: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    tuning: Path | None
    ops: Path | Callable[..., Any] | Sequence[Path | Callable[..., Any]]


# Those that an artifact takes, and those that mean the same for any part of a model.
OF_RUNNING = {"target", "target_cpu", "threads", "memory_limit", "ops"}
OF_ANY_PART = OF_RUNNING | {"backend", "cache", "tf32", "precision", "weights"}

_LISTS = {"target_cpu", "keep_f32", "expose", "split_dims", "specialize", "specialize_for", "ops"}


def settled(options: Mapping[str, Any]) -> dict[str, Any]:
    """With one form for each, which the native part reads."""
    for name in options.keys() - Options.__annotations__.keys():
        raise OptionsError(f"there is no option `{name}`")
    try:
        return {name: _settled(name, it) for name, it in options.items() if it is not None}
    except (TypeError, AttributeError) as error:
        raise OptionsError(f"an option has the wrong type: {error}") from error


def _settled(name: str, value: Any) -> Any:
    if name in _LISTS:
        items: Any = value if isinstance(value, list | tuple | set) else [value]
        items = map(adapted, items) if name == "ops" else items
        return [dict(item) if isinstance(item, Mapping) else item for item in items]
    if name == "shapes":
        return {key: ["?" if n is None else str(n) for n in it] for key, it in value.items()}
    if name == "dims":
        return {key: _ends(key, sizes) for key, sizes in value.items()}
    return dict(value) if isinstance(value, Mapping) else value


def _ends(name: str, sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, range):
        if sizes.step != 1 or not sizes:
            raise OptionsError(f"the range of `{name}` must have some sizes, and a step of 1")
        return sizes[0], sizes[-1]
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes, sizes)


def only(names: set[str], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}

"""Custom operators: Python functions, and the libraries of installed wheels."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ._arrays import Array
from ._errors import Error, ModelError, OptionsError

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


def operator(name: str, signature: str) -> Callable[[Function], Function]:
    """Makes a function of NumPy arrays an ONNX operator, for `ops=`.

    `name` is a domain and a name, as in `com.example.Eigh`. `signature` is as in
    `f32[b, n, n] -> f32[b, n], f32[b, n, n]`. A size that only outputs name may depend on the data.
    The function gets a node's attributes as keywords.
    """

    def mark(function: Function) -> Function:
        marked: Any = functools.wraps(function)(lambda *args, **named: function(*args, **named))
        marked.anyshape_operator = (name, signature)
        return marked  # type: ignore[no-any-return]

    return mark


@dataclass(frozen=True)
class NamedKernel:
    """A hand-written kernel as an ONNX operator, for `ops=`."""

    name: str
    signature: str
    source: str


@dataclass
class _Adapter:
    """Adapts a user's function to the calling convention of the native module."""

    function: Callable[..., Any]
    signature: str

    def __post_init__(self) -> None:
        taken, _, given = self.signature.partition("->")
        shapes = [re.split(r"\s*,\s*", it.strip()) for it in re.findall(r"\[(.*?)\]", given)]
        known = set(re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", taken))))
        self.count = len(shapes)
        # For each size that depends on data, an output and an axis that show it.
        self.found = {
            size: (output, axis - len(shape) if "..." in shape[:axis] else axis)
            for output, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size.isidentifier() and size not in known
        }

    def __call__(self, inputs: list[Array], attributes: dict[str, Array]) -> tuple[Any, Any]:
        returned = self.function(*inputs, **{k: _attribute(it) for k, it in attributes.items()})
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != self.count:
            raise ValueError(f"it gave {len(results)} results, and not {self.count}")
        places = self.found.items()
        return results, [(size, np.shape(results[n])[axis]) for size, (n, axis) in places]


def _attribute(value: Array) -> Any:
    if value.dtype == np.uint8 and value.ndim == 1:
        return value.tobytes().decode(errors="surrogateescape")
    return value.item() if value.ndim == 0 else value


def adapted(one: Any) -> Any:
    """Converts a function in `ops=` to the form that the native module reads."""
    if isinstance(one, NamedKernel):
        return one.name, one.signature, one.source
    if not hasattr(one, "anyshape_operator"):
        raise OptionsError(f"{one!r} needs `@anyshape.operator` to be one of `ops`")
    name, signature = one.anyshape_operator
    return name, signature, _Adapter(one, signature)


def with_installed(work: Callable[[dict[str, Any]], Result], options: dict[str, Any]) -> Result:
    """Runs `work`. If the model needs an unknown operator, retries with the installed ones."""
    try:
        return work(options)
    except (ModelError, OptionsError):
        # Looking through the packages takes longer than loading a small model.
        from importlib.metadata import entry_points

        libraries = [point.load()() for point in entry_points(group="anyshape.operators")]
        if not libraries:
            raise
        own = options.get("ops", [])
        try:
            result = work(options | {"ops": own + libraries})
        except Error:
            # The user's operators may have the same names, and that error would hide the cause.
            if not own:
                raise
        else:
            options["ops"] = own + libraries
            return result
        raise

"""`jit`, which traces a function of arrays once, with symbolic sizes, and runs it at any shape."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from . import _trees
from ._arrays import dense, is_on_gpu
from ._errors import InputError, OptionsError
from ._model import Model
from ._options import Options, normalised
from ._tracing import Float, Trace, call, is_tracing, type_name

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _as_array(name: str, value: Any) -> Any:
    """`value` as an input of the program, or `None` if it is fixed when the function is traced."""
    if isinstance(value, np.ndarray) or is_on_gpu(value):
        return value
    is_array = isinstance(value, float | np.generic) or hasattr(value, "__dlpack__")
    return dense(name, value, None) if is_array else None


class Jitted:
    """A function from `jit`. It is traced again only for new types, ranks or fixed arguments."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._shapes: Mapping[str, Sequence[Any]] = dict(options.get("shapes") or {})
        self._options = normalised({**options, "shapes": None})
        self._traced: dict[Hashable, tuple[Model, Hashable]] = {}
        self._lock = threading.Lock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if is_tracing():
            return self._function(*args, **named)
        model, structure, inputs = self._program(args, named)
        return _trees.unflatten(structure, iter(model._run(inputs, None, None, None)))

    def compile(self, *args: Any, **named: Any) -> Model:
        """The model that serves these arguments, which can be saved as an artifact."""
        return self._program(args, named)[0]

    def to_text(self, *args: Any, **named: Any) -> str:
        """The program for these arguments as a `.any` file, which the command line can explain."""
        with Trace():
            outputs, _ = self._trace(*self._arguments(args, named))
            return str(call("text", [*outputs.items()]))

    def _arguments(self, args: Any, named: Any) -> tuple[Hashable, dict[str, Any], dict[str, Any]]:
        bound, leaves = self._signature.bind(*args, **named), dict[str, Any]()
        bound.apply_defaults()
        structure = _trees.flatten(bound.arguments, "", leaves)
        arrays = ((name, _as_array(name, leaf)) for name, leaf in leaves.items())
        return structure, leaves, {name: array for name, array in arrays if array is not None}

    def _program(self, args: Any, named: Any) -> tuple[Model, Hashable, dict[str, Any]]:
        structure, leaves, inputs = self._arguments(args, named)
        forms = (
            (type(leaf) is float, inputs[name].dtype, len(inputs[name].shape))
            if name in inputs
            else (type(leaf), leaf)
            for name, leaf in leaves.items()
        )
        key = structure, *forms
        try:
            known = self._traced.get(key)
        except TypeError as error:
            raise InputError(f"an argument is neither an array nor hashable: {error}") from None
        if known is None:
            with self._lock, Trace() as trace:
                if key not in self._traced:
                    outputs, returned = self._trace(structure, leaves, inputs)
                    source = trace.builder.finish([*outputs.items()])
                    self._traced[key] = Model(source, dict(self._options), None), returned
            known = self._traced[key]
        return *known, inputs

    def _trace(
        self, structure: Hashable, leaves: dict[str, Any], inputs: dict[str, Any]
    ) -> tuple[dict[str, Any], Hashable]:
        for name in self._shapes.keys() - inputs.keys():
            raise OptionsError(f"`shapes` names `{name}`, which is not one of {[*inputs]}")
        traced = dict(leaves)
        for name, array in inputs.items():
            shape = [
                -1 if it is None else it for it in self._shapes.get(name, [-1] * len(array.shape))
            ]
            # PyTorch's types print as `torch.float32`.
            dtype = type_name(getattr(array.dtype, "name", str(array.dtype).rpartition(".")[2]))
            value = call("input", name, dtype, shape)
            traced[name] = Float(value._term) if type(leaves[name]) is float else value
        bound = self._signature.bind_partial()
        bound.arguments = _trees.unflatten(structure, iter(traced.values()))
        result, outputs = self._function(*bound.args, **bound.kwargs), dict[str, Any]()
        returned = _trees.flatten(result, "" if isinstance(result, dict) else "output", outputs)
        return outputs, returned


@overload
def jit(function: Callable[..., Any], /, **options: Unpack[Options]) -> Jitted: ...
@overload
def jit(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Compiles a function of arrays once for every shape. The options are those of `load`.

    Arrays and floats become inputs, also within tuples, lists and dicts. Any other argument is
    fixed when the function is traced. `shapes={"x": ("n", 64)}` names or fixes an input's sizes.
    """
    return Jitted(function, options) if function else lambda it: Jitted(it, options)

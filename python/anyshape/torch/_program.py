"""Runs one stage: compiles it for the weights that it is given, and passes tensors by DLPack."""

from __future__ import annotations

import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _from_dlpack
from torch.fx import Node

from .. import _native
from .._model import Model
from ._lowering import capsule, is_number
from ._partition import Stage
from ._report import REPORT
from ._sizes import memory_order

# A weight that twice changes within so many calls is not worth packing, and becomes a plain input.
_FEW_CALLS = 10

_version, _address = operator.attrgetter("_version"), torch.Tensor.data_ptr


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return (
        operator.itemgetter(*positions)
        if len(positions) > 1
        else lambda args: [args[at] for at in positions]
    )


def _permutation(node: Node) -> list[int] | None:
    order = memory_order(node.meta["val"])
    return None if order == sorted(order) else order


def _converter(node: Node) -> Callable[[Any], Any]:
    if is_number(node):
        dtype = torch.float64 if isinstance(node.meta["val"], torch.SymFloat) else torch.int64
        return lambda number: capsule(torch.scalar_tensor(number, dtype=dtype, device="cpu"))
    order = _permutation(node)
    return capsule if order is None else lambda tensor: capsule(tensor.permute(order))


@dataclass
class _Compiled:
    """A stage with one set of weights packed into it."""

    model: Model
    # The position and the conversion of each argument that a call passes.
    inputs: list[tuple[int, Callable[[Any], Any]]]
    stamp: list[Any]
    # While these exist, no other tensor can have the id or the address of a weight.
    held: list[Any]


class _Fixed:
    """The positions of the arguments that are compiled in, and the programs for their values."""

    def __init__(self, weights: list[int], floats: list[int]) -> None:
        self.weights, self.floats = weights, floats
        self._pick = _picker(weights)
        self.compiled: dict[tuple[int, ...], _Compiled] = {}

    def key(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(id, self._pick(args)))

    def stamp(self, args: Sequence[Any]) -> list[Any]:
        weights, floats = self._pick(args), [args[at].item().hex() for at in self.floats]
        return [*map(_version, weights), *map(_address, weights), *floats]

    def find(self, args: Sequence[Any]) -> _Compiled | None:
        found = self.compiled.get(self.key(args))
        return found if found and found.stamp == self.stamp(args) else None

    def without(self, dropped: Collection[int]) -> _Fixed:
        kept = ([at for at in it if at not in dropped] for it in (self.weights, self.floats))
        return _Fixed(*kept) if dropped else self


class Program:
    """A stage as a function of tensors.

    Weights and Python floats are compiled in. Dynamo does not guard their values, so each call
    checks that they are the same objects, in the same memory, with the same version counters.
    """

    def __init__(self, stage: Stage, weights: Collection[Node], options: dict[str, Any]) -> None:
        self._stage, self._options, self._lock = stage, options, threading.Lock()
        orders = map(_permutation, stage.outputs)
        self._orders = [it and sorted(range(len(it)), key=it.__getitem__) for it in orders]
        self._fixed = _Fixed(
            [at for at, it in enumerate(stage.inputs) if it in weights and not _is_float(it)],
            [at for at, it in enumerate(stage.inputs) if _is_float(it)],
        )
        # Of the last compile: its key, what it saw of each weight, and the calls since.
        self._key: tuple[int, ...] = ()
        self._marks, self._calls = dict[int, Any](), 0
        self._changes = Counter[int]()

    def run(self, *args: Any) -> list[Any]:
        compiled = self._fixed.find(args)
        if compiled is None:
            with self._lock:
                compiled = self._fixed.find(args) or self._compile(args)
        self._calls += 1
        capsules = [convert(args[at]) for at, convert in compiled.inputs]
        results = _native.run_capsules(compiled.model._whole("tensors"), capsules)
        return [
            _from_dlpack(it) if order is None else _from_dlpack(it).permute(order)
            for it, order in zip(results, self._orders)
        ]

    def _changing(self, args: Sequence[Any]) -> list[int]:
        """The arguments that change too often to be compiled in."""
        fixed, key = self._fixed, self._fixed.key(args)
        marks = {at: (id(args[at]), _version(args[at]), _address(args[at])) for at in fixed.weights}
        changed = [at for at, mark in marks.items() if self._marks.get(at, mark) != mark]
        # While the last program's weights exist, other weights are those of another instance.
        if key == self._key or self._key not in fixed.compiled:
            self._changes.update(changed * (self._calls < _FEW_CALLS))
            # Buffers that change without any parameter are state, such as a static cache.
            if not any(isinstance(args[at], torch.nn.Parameter) for at in changed):
                self._changes.update(changed * 2)
        self._marks, self._calls = marks, 0
        old = fixed.compiled[key].stamp[2 * len(marks) :] if key in fixed.compiled else []
        floats = [at for at, was in zip(fixed.floats, old) if was != args[at].item().hex()]
        return floats + [at for at in marks if self._changes[at] > 1]

    def _compile(self, args: Sequence[Any]) -> _Compiled:
        # A tensor that was made in inference mode has no version counter.
        self._fixed = self._fixed.without(
            [at for at in self._fixed.weights if args[at].is_inference()]
        )
        self._fixed = fixed = self._fixed.without(self._changing(args))
        known, inputs = fixed.compiled, self._stage.inputs
        self._key = key = fixed.key(args)
        known.pop(key, None)
        stamp, weights = fixed.stamp(args), [args[at] for at in fixed.weights]
        source, taken = self._stage.lower(
            {inputs[at]: args[at] for at in fixed.weights + fixed.floats}
        )
        model = Model(source, dict(self._options), None)
        REPORT.add_model(model)
        held = [
            (weakref.ref(it, lambda _: known.pop(key, None)), it.untyped_storage())
            for it in weights
        ]
        compiled = _Compiled(
            model, [(inputs.index(it), _converter(it)) for it in taken], stamp, held
        )
        return known.setdefault(key, compiled)


def _is_float(node: Node) -> bool:
    """Whether the node may be a Python float, such as an epsilon, which Dynamo passes as a new tensor."""
    fake = node.meta["val"]
    return (
        node.op == "placeholder"
        and not is_number(node)
        and fake.dtype == torch.float64
        and not fake.dim()
    )

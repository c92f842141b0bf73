"""Runs the nodes that anyshape cannot compile in ONNX Runtime, and compiles the rest.

A part of the graph is built once the types of its inputs are known: at load if ONNX can infer them,
and otherwise in the first call. A node that then proves unsupported moves to ONNX Runtime, and the
graph is partitioned again.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

# These stay ONNX Runtime's own after `patch_onnxruntime`.
from onnxruntime.capi._pybind_state import SessionOptions, set_seed
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from . import _native
from ._arrays import TYPES, dense
from ._errors import CancelledError, InputError, ModelError, OptionsError
from ._errors import UnsupportedError as Unsupported
from ._options import OF_ANY_PART
from ._partition import Graph, Part

Runner = Callable[[dict[str, Any], _native.Canceller | None], list[Any]]

_NUMBERS = {number for _, _, number in TYPES.values()}


def _type_of(value: Any, hint: onnx.TypeProto | None) -> onnx.TypeProto:
    """The ONNX type of `value`. Its sizes are left open, except those that `hint` fixes."""
    if isinstance(value, np.ndarray):
        is_text = value.dtype.kind in "OUS"
        number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(object) if is_text else value.dtype)
        hinted = hint.tensor_type.shape.dim if hint else []
        fixed = [it.dim_value or None for it in hinted]
        fits = len(fixed) == value.ndim
        return onnx.helper.make_tensor_type_proto(number, fixed if fits else [None] * value.ndim)
    if hint is None and isinstance(value, list) and value:
        element = _type_of(value[0], None)
        element.tensor_type.ClearField("shape")
        return onnx.helper.make_sequence_type_proto(element)
    if hint is None:
        raise Unsupported(f"a {type(value).__name__} of no known type passes between the engines")
    return hint


def _is_foreign(kind: onnx.TypeProto) -> bool:
    is_tensor = kind.WhichOneof("value") in (None, "tensor_type")
    return not is_tensor or kind.tensor_type.elem_type not in {0, *_NUMBERS}


def _read(model: bytes) -> _native.Source:
    return _native.Source(model, {"onnx_only": True}, True)


def _embed_data(message: Any, source: _native.Source) -> None:
    """Moves all external data into its tensors, so that nothing else opens a file for it."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    _embed_data(part, source)
    elif message.data_location == onnx.TensorProto.EXTERNAL:
        message.raw_data = source.external_data(message.SerializeToString())
        message.ClearField("data_location")
        message.ClearField("external_data")


class SplitModel:
    """A model that is split between anyshape and ONNX Runtime. It is called like a native one."""

    def __init__(self, source: _native.Source, options: dict[str, Any]) -> None:
        for name in sorted(options.keys() - OF_ANY_PART):
            raise OptionsError(f"a model that partly runs in ONNX Runtime cannot take `{name}`")
        declared = source.declared()
        assert declared, "only an ONNX model has unsupported nodes"
        self.inputs, self.outputs, self.metadata = declared
        self.defaults: list[_native._Port] = []
        # The parts are in memory, but may be cached if the whole may.
        self._options, self._lock = {"cache": source.is_on_disk()} | options, threading.RLock()
        model = onnx.load_from_string(source.contents())
        _embed_data(model, source)
        # An exporter's annotations are only hints, so the types come from the inputs.
        del model.graph.value_info[:]
        for output in model.graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        self._graph = Graph(model)
        typed = onnx.shape_inference.infer_shapes(model).graph
        self._hints = {it.name: it.type for it in [*typed.value_info, *typed.output, *typed.input]}
        self._theirs: dict[int, str] = {}
        self._parts: list[Part] = []
        self._runners: dict[Any, Runner] = {}
        self._compiled: list[_native.NativeModel] = []
        self._move_to_onnxruntime(_read(model.SerializeToString()).unsupported(options, False))
        self._move_to_onnxruntime_foreign(self._hints)
        while self._parts != (parts := self._graph.cut(self._theirs)):
            self._parts = parts
            for part in parts:
                types = [self._hints.get(name) for name in part.inputs]
                if all(it and it.tensor_type.HasField("shape") for it in types):
                    self._runner(part, [_unnamed(it) for it in types if it])

    def _move_to_onnxruntime(self, found: list[tuple[str, str, str]]) -> None:
        for operator, name, reason in found:
            if operator in ("input", "output"):
                nodes, reason = self._graph.touching(name), f"`{name}`: {reason}"
            else:
                nodes = self._graph.owners.get(name, set())
            self._theirs = dict.fromkeys(nodes, reason) | self._theirs

    def _move_to_onnxruntime_foreign(self, types: dict[str, onnx.TypeProto]) -> None:
        foreign = [name for name, kind in types.items() if _is_foreign(kind)]
        self._move_to_onnxruntime(
            [("input", name, "it is not a tensor of numbers") for name in foreign]
        )

    def _runner(self, part: Part, types: list[onnx.TypeProto]) -> Runner | None:
        """Builds or finds the part's runner. `None` if some of its nodes moved to ONNX Runtime."""
        names = (part.is_ours, *part.nodes, *part.outputs)
        key = (*names, *(kind.SerializeToString() for kind in types))
        with self._lock:
            if key not in self._runners:
                model = self._graph.extract(part, types)
                try:
                    self._runners[key] = (self._compile if part.is_ours else self._hand_over)(model)
                except Unsupported as error:
                    if not part.is_ours:
                        raise
                    self._blame(part, _read(model).unsupported(self._options, True), error)
            return self._runners.get(key)

    def _blame(self, part: Part, found: list[tuple[str, str, str]], error: Exception) -> None:
        self._move_to_onnxruntime(found)
        if self._theirs.keys().isdisjoint(set(part.nodes) - self._graph.constants):
            self._theirs = dict.fromkeys(part.nodes, " ".join(str(error).split())) | self._theirs

    def _compile(self, model: bytes) -> Runner:
        compiled = _read(model).load(self._options, None)
        self._compiled.append(compiled)
        return lambda feed, canceller: compiled.run(feed, None, None, canceller)

    def _hand_over(self, model: bytes) -> Runner:
        options = SessionOptions()
        options.intra_op_num_threads = self._options.get("threads", 0)
        options.log_severity_level = 4
        # ONNX Runtime's spinning threads would take the cores from the next part.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if "seed" in self._options:
            set_seed(self._options["seed"] % 2**63)
        try:
            session = InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise Unsupported(f"neither anyshape nor ONNX Runtime runs this: {error}") from error

        def run(feed: dict[str, Any], canceller: _native.Canceller | None) -> list[Any]:
            if canceller and canceller.is_cancelled():
                raise CancelledError("the work was cancelled")
            try:
                return list(session.run(None, feed))
            except Exception as error:
                raise InputError(f"in ONNX Runtime: {error}") from error

        return run

    def _accept(self, inputs: dict[str, Any]) -> dict[str, Any]:
        ports = {name: (dtype, shape) for name, dtype, shape, _ in self.inputs}
        for name in sorted(inputs.keys() ^ ports.keys()):
            raise InputError(f"`{name}` is {'missing' if name in ports else 'not an input'}")
        values = dict(inputs)
        for name, (dtype, shape) in ports.items():
            if self._hints[name].HasField("tensor_type"):
                array = values[name] = dense(name, inputs[name], dtype)
                if dtype and array.dtype.name != TYPES[dtype][0]:
                    advice = f'convert it, in NumPy with .astype("{TYPES[dtype][0]}")'
                    problem = f"`{name}` holds {array.dtype}, but must hold {dtype}"
                    raise InputError(f"{problem}; {advice}")
                if shape is not None and len(shape) != array.ndim:
                    raise InputError(f"`{name}` has shape {array.shape}, but must be {shape}")
        return values

    def run(
        self,
        inputs: dict[str, Any],
        names: list[str] | None,
        step: _native.Step | None,
        canceller: _native.Canceller | None,
    ) -> list[Any]:
        known = [name for name, *_ in self.outputs]
        for name in set(names or ()).difference(known):
            raise InputError(f"the model has no output `{name}`")
        if step is not None:
            raise InputError("the state is of another model")
        values = self._accept(inputs)
        while not all(self._step(part, values, canceller) for part in self._parts):
            with self._lock:
                self._parts = self._graph.cut(self._theirs)
        for tensor in self._graph.model.graph.initializer:
            if tensor.name in known:
                values[tensor.name] = onnx.numpy_helper.to_array(tensor).copy()
        try:
            return [values[name] for name in (known if names is None else names)]
        except KeyError as name:
            raise ModelError(f"nothing computes the output {name}") from None

    def _step(
        self, part: Part, values: dict[str, Any], canceller: _native.Canceller | None
    ) -> bool:
        """Runs a part and adds its outputs to `values`, unless a new partition is needed."""
        for name in set(part.inputs) - values.keys():
            raise ModelError(f"nothing computes `{name}`")
        feed = {name: values[name] for name in part.inputs}
        types = {name: _type_of(value, self._hints.get(name)) for name, value in feed.items()}
        if part.is_ours and any(map(_is_foreign, types.values())):
            self._move_to_onnxruntime_foreign(types)
            return False
        runner = self._runner(part, [*types.values()])
        if not runner:
            return False
        try:
            values.update(zip(part.outputs, runner(feed, canceller), strict=True))
        except Unsupported as error:
            self._blame(part, [], error)
            return False
        return True

    def stats(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for compiled in self._compiled:
            total.update(compiled.stats())
        return dict(total)

    def summary(self) -> str:
        lines = []
        for part in self._parts:
            nodes = [self._graph.nodes[n] for n in part.nodes]
            counts = Counter(node.op_type for node in nodes).most_common()
            engine = "anyshape" if part.is_ours else "ONNX Runtime"
            lines.append(f"{engine}: " + ", ".join(f"{count} {name}" for name, count in counts))
            for n, node in zip(part.nodes, nodes, strict=True):
                if n in self._theirs and not part.is_ours:
                    lines.append(f"  {node.op_type} `{node.name}`: {self._theirs[n]}")
        return "\n".join(lines)


def _unnamed(kind: onnx.TypeProto) -> onnx.TypeProto:
    """Drops the names of a type's sizes, so that it equals what `_type_of` gives for a value."""
    sizes = [it.dim_value or None for it in kind.tensor_type.shape.dim]
    return onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, sizes)

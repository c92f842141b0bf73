"""Runs a model in ONNX Runtime with anyshape as its provider, which compiles what it supports."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from . import _native
from ._arrays import TYPES, dense
from ._errors import CancelledError, Error, InputError, OptionsError
from ._errors import UnsupportedError as Unsupported
from ._foreign import CPU, OrtSettings, new_session
from ._options import OF_ANY_PART
from ._plugin import PROVIDER, real, register_provider
from ._wrapping import wrap_own_operators


def _embed_data(message: Any, source: _native.Source, supplied: set[str]) -> None:
    """Moves external data into its tensors, so that nothing else opens a file for it."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    _embed_data(part, source, supplied)
    elif message.data_location == onnx.TensorProto.EXTERNAL and message.name not in supplied:
        message.raw_data = source.external_data(message.SerializeToString())
        message.ClearField("data_location")
        message.ClearField("external_data")


def _prepared(source: _native.Source, options: dict[str, Any], settings: OrtSettings) -> bytes:
    """The model as ONNX Runtime gets it."""
    model = onnx.load_from_string(source.contents())
    _embed_data(model, source, settings.initializers)
    graph = model.graph
    # An exporter's shapes are only hints, so the true ones come from the inputs.
    for value in [*graph.value_info, *graph.output]:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    # An initializer that is an input too would not be compiled in.
    stored = {tensor.name for tensor in graph.initializer}
    for value in [it for it in graph.input if it.name in stored]:
        graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    wrap_own_operators(model, source, options, settings)
    return bytes(model.SerializeToString())


class SplitModel:
    """A model that is split between anyshape and ONNX Runtime. It is called like a native one."""

    def __init__(
        self, source: _native.Source, options: dict[str, Any], settings: OrtSettings
    ) -> None:
        # ONNX Runtime fixes the sizes that the session's options name.
        if (
            options.get("dims", {}).items()
            <= {k: (n, n) for k, n in settings.sizes.items()}.items()
        ):
            options = {name: value for name, value in options.items() if name != "dims"}
        for name in sorted(options.keys() - OF_ANY_PART):
            raise OptionsError(f"a model that partly runs in ONNX Runtime cannot take `{name}`")
        declared = source.declared()
        assert declared, "only an ONNX model has unsupported nodes"
        self.inputs, self.outputs, self.metadata = declared
        self.defaults: list[_native._Port] = []
        self._names = [name for name, *_ in self.outputs]
        self._source, self._options, self._settings = source, options, settings
        # The partitions are in memory, but may be cached if the whole may.
        self._host = _native.Host({"cache": source.is_on_disk()} | options)
        self._lock = threading.Lock()
        self._open()

    def _open(self) -> None:
        # ONNX Runtime's spinning threads would take the cores from our partitions, if there are any.
        self._open_session(spins=False)
        if "anyshape: " not in self._host.report():
            self._open_session(spins=True)

    def _open_session(self, *, spins: bool) -> None:
        ours = {"host": self._host.id(), "min_nodes": 1, "threads": self._options.get("threads", 0)}
        if "seed" in self._options:
            ours["seed"] = self._options["seed"]
            real("set_seed")(self._options["seed"] % 2**63)
        model = _prepared(self._source, self._options, self._settings)
        theirs, refusals = self._settings.build(ours["threads"]), self._host.refusals()
        # The caller's own options must stay as they are, but only newer releases take us by name.
        is_given = self._settings.given is not None
        if not is_given and not spins:
            theirs.add_session_config_entry("session.intra_op.allow_spinning", "0")
        register_provider(*([] if is_given else [theirs, ours]))
        providers = [(PROVIDER, ours), CPU] if is_given else []
        try:
            session = self._host.watch(None, new_session, model, theirs, providers)
        except Exception as error:
            if isinstance(error, real("InvalidArgument")) and "anyshape: " in str(error):
                raise OptionsError(str(error).partition("anyshape: ")[2]) from error
            raise Unsupported(f"neither anyshape nor ONNX Runtime runs this: {error}") from error
        self._run: Callable[..., list[Any]] = session.run
        # The options keep the libraries of operators loaded.
        self._refusals, self._theirs = refusals, theirs

    def _accept(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Converts the inputs as a native model does, or raises its errors."""
        ports = {name: port for name, *port in self.inputs}
        for name in sorted(inputs.keys() - ports.keys()):
            raise InputError(f"`{name}` is not an input")
        values = {}
        for name, dtype, shape, kind in self.inputs:
            value = inputs.get(name)
            if value is None:
                if not kind.startswith("optional"):
                    raise InputError(f"`{name}` is missing")
            elif kind in ("tensor({})", "optional(tensor({}))"):
                array = values[name] = dense(name, value, dtype)
                if dtype and array.dtype.name != TYPES[dtype][0]:
                    advice = f'convert it, in NumPy with .astype("{TYPES[dtype][0]}")'
                    problem = f"`{name}` holds {array.dtype}, but must hold {dtype}"
                    raise InputError(f"{problem}; {advice}")
                if (
                    shape is not None
                    and len(shape) != array.ndim
                    and array.shape != (1,) * (not shape)
                ):
                    raise InputError(f"`{name}` has shape {array.shape}, but must be {shape}")
            else:
                values[name] = np.asarray(value, object) if kind == "tensor(string)" else value
        return values

    def run(
        self,
        inputs: dict[str, Any],
        names: list[str] | None,
        step: _native.Step | None,
        canceller: _native.Canceller | None,
    ) -> list[Any]:
        if step is not None:
            raise InputError("the state is of another model")
        if canceller and canceller.is_cancelled():
            raise CancelledError("the work was cancelled")
        if names == []:
            return []
        # ONNX Runtime checks plain arrays itself, but ignores their byte order.
        for value in inputs.values():
            if type(value) is not np.ndarray or not value.dtype.isnative:
                inputs = self._accept(inputs)
                break
        run, refusals = self._run, self._refusals
        try:
            outputs: list[Any] = self._host.watch(
                canceller, run, names or self._names, inputs, None
            )
            return outputs
        except Exception as error:
            if self._host.refusals() == refusals:
                raise self._explained(error, inputs, names, canceller) from error.__cause__ or error
        # A partition whose ranks were unknown at load has proved unsupported.
        with self._lock:
            if self._run is run:
                self._open()
        return self.run(inputs, names, step, canceller)

    def _explained(
        self,
        error: Exception,
        inputs: dict[str, Any],
        names: list[str] | None,
        canceller: _native.Canceller | None,
    ) -> Error:
        if canceller and canceller.is_cancelled():
            return CancelledError("the work was cancelled")
        for name in set(names or ()).difference(self._names):
            return InputError(f"the model has no output `{name}`")
        self._accept(inputs)
        _, is_ours, problem = str(error).partition("anyshape: ")
        return InputError(problem if is_ours else f"in ONNX Runtime: {error}")

    def stats(self) -> dict[str, Any]:
        return self._host.stats()

    def summary(self) -> str:
        return self._host.report().rstrip()

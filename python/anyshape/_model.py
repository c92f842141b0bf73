"""anyshape's own Python interface: `load`, `compile` and `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from . import _native
from ._arrays import Array, numpy_type, onnx_type
from ._errors import FileError, InputError, OptionsError, UnsupportedError
from ._foreign import OrtSettings
from ._operators import with_installed
from ._options import OF_READING, OF_RUNNING, Options, Path, normalised, only
from ._plugin import real

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from typing_extensions import Unpack

    from ._fallback import SplitModel

Source: TypeAlias = "Path | bytes | bytearray | memoryview | ExportedProgram"
Fallback = Literal["onnxruntime"] | None


@dataclass(frozen=True)
class Port:
    """An input or output. A size is a number, a name or formula, or `None` for any.

    `type` is ONNX's, such as `tensor(float)`, `tensor(string)` or `seq(tensor(int64))`.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    type: str = field(default="", compare=False)


def _ports(described: list[_native._Port]) -> tuple[Port, ...]:
    return tuple(
        Port(
            name,
            numpy_type(dtype) if dtype else None,
            None if shape is None else tuple(shape),
            onnx_type(kind, dtype),
        )
        for name, dtype, shape, kind in described
    )


def locate(source: Source) -> str | bytes:
    """Returns the model's bytes, or an absolute path, which survives a change of directory."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return os.path.join(os.getcwd(), os.fsdecode(source))
    raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")


def read(place: str | bytes, options: dict[str, Any], *, is_stand_in: bool) -> _native.Source:
    """Reads the model at `place`.

    `is_stand_in` is set when replacing ONNX Runtime, whose callers may pass untrusted files. Only a
    file named `*.anyshape` may then be an artifact.
    """
    return _native.Source(place, only(OF_READING, options), is_stand_in)


def is_exported(source: Any) -> bool:
    """Whether `source` is a program from `torch.export`, or the path of one."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source).lower().endswith(".pt2")
    return type(source).__name__ == "ExportedProgram"


def open_source(source: Source, options: dict[str, Any]) -> _native.Source:
    """Reads a model of any kind. An exported program adds its ranges to `options`."""
    if not is_exported(source):
        return read(locate(source), options, is_stand_in=False)
    if options.get("onnx_only"):
        raise FileError("cannot read a program of PyTorch: only an ONNX model is accepted here")
    try:
        from .torch import _export
    except ImportError as error:
        raise FileError(f"reading a `.pt2` file needs PyTorch: {error}") from None
    lowered, ranges = _export.read(
        locate(source) if isinstance(source, str | os.PathLike) else source
    )
    options["dims"] = ranges | options.get("dims", {})
    return lowered


def _take_back(step: _native.Step | None) -> None:
    """A signal that comes as a call ends is raised after it, with the state advanced."""
    if step:
        step.take_back()


class Batcher:
    """Joins requests that threads make at the same time into one call. See `Model.new_batcher`."""

    def __init__(self, native: _native.Batcher, outputs: list[str]) -> None:
        self._native, self._outputs = native, outputs

    def run(
        self, inputs: Mapping[str, Any], *, state: _native.State | None = None
    ) -> dict[str, Any]:
        """Returns what `Model.run` would. A request that the model refuses fails alone."""
        step = None if state is None else _native.Step(state)
        try:
            return dict(zip(self._outputs, self._native.run(dict(inputs), step), strict=True))
        except BaseException:
            _take_back(step)
            raise


class Model:
    """A compiled model, from `load`. It may be called from many threads at once."""

    def __init__(
        self,
        source: _native.Source,
        options: dict[str, Any],
        fallback: Fallback,
        compiled: bytes | None = None,
        settings: OrtSettings | None = None,
    ) -> None:
        if fallback not in (None, "onnxruntime"):
            raise OptionsError(f"`fallback` is None or 'onnxruntime', not {fallback!r}")
        self._options, self._fallback = options, fallback
        self._settings = settings or OrtSettings()
        self._engine: _native.NativeModel | SplitModel
        if self._settings.external:
            self._engine = _split(source, options, self._settings)
        else:
            try:
                self._engine = with_installed(lambda given: source.load(given, compiled), options)
            except UnsupportedError as error:
                self._engine = self._fall_back(source, error)
        # The source is a second copy of the weights, so it stays only if a call may need it.
        is_done = (
            isinstance(self._engine, _native.NativeModel) and not self._engine.compiles_in_calls()
        )
        self._source = None if is_done else source
        self._inputs = [port[0] for port in self._engine.inputs]
        self._outputs = [port[0] for port in self._engine.outputs]
        self._tensors = {port[0] for port in self._engine.outputs if port[3] == "tensor({})"}

    def _fall_back(self, source: _native.Source, error: UnsupportedError) -> SplitModel:
        lacked = [operator for operator, *_ in source.unsupported(self._options, False)]
        if self._fallback or self._settings.may_supply(lacked):
            return _split(source, self._options, self._settings)
        advice = 'to have ONNX Runtime run what anyshape lacks, pass fallback="onnxruntime"'
        raise UnsupportedError(f"{error}\n{advice}") from None

    @property
    def inputs(self) -> tuple[Port, ...]:
        return _ports(self._engine.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return _ports(self._engine.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """An ONNX model's `metadata_props`, with its producer, graph name, opset and so on."""
        return dict(self._engine.metadata)

    def __call__(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Runs the model on inputs in its own order, by name, or in one mapping."""
        if len(inputs) == 1 and isinstance(inputs[0], dict | Mapping):
            feed = dict(inputs[0])
        elif len(inputs) <= len(self._inputs):
            feed = dict(zip(self._inputs, inputs, strict=False))
        else:
            raise InputError(f"{len(inputs)} inputs were given, but it takes {len(self._inputs)}")
        for name, value in named.items():
            if name in feed:
                raise InputError(f"`{name}` was given twice")
            feed[name] = value
        return dict(zip(self._outputs, self._run(feed, None, None, None), strict=True))

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        state: _native.State | None = None,
    ) -> dict[str, Any]:
        """Returns the named outputs, or all. Without `state`, work for the others is skipped."""
        names = None if outputs is None else [outputs] if isinstance(outputs, str) else [*outputs]
        step = None if state is None else _native.Step(state)
        try:
            values = self._run(dict(inputs), names, step, None)
            return dict(zip(self._outputs if names is None else names, values, strict=True))
        except BaseException:
            _take_back(step)
            raise

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Like `run`, but each output that a GPU computed stays there, as a `DeviceArray`."""
        values = self._whole("run_on_device").run_on_device(dict(inputs), None, None)
        return dict(zip(self._outputs, values, strict=True))

    def run_into(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Array],
        *,
        state: _native.State | None = None,
    ) -> dict[str, Array]:
        """Writes each output at the start of its array, and returns a view with its shape."""
        step = None if state is None else _native.Step(state)
        try:
            shapes = self._whole("run_into").run_into(dict(inputs), [*outputs.items()], step, None)
            return {
                name: array.reshape(-1)[: int(np.prod(shape))].reshape(shape)
                for (name, array), shape in zip(outputs.items(), shapes, strict=True)
            }
        except BaseException:
            _take_back(step)
            raise

    def new_state(self) -> _native.State:
        """An empty state for a model that was loaded with `bind`."""
        return self._whole("state").new_state()

    def new_batcher(
        self, *, max_tokens: int = 1024, max_wait: float = 0.0, chunk_tokens: int | None = None
    ) -> Batcher:
        """A batcher, whose requests wait up to `max_wait` seconds for a call of `max_tokens`.

        With `chunk_tokens`, which is only for a causal model, a longer prompt is fed in chunks.
        """
        native = _native.Batcher(self._whole("batcher"), max_tokens, max_wait, chunk_tokens)
        return Batcher(native, self._outputs)

    def wait_until_optimized(self) -> None:
        """Waits until LLVM's code has replaced Cranelift's. Only the speed changes."""
        if isinstance(self._engine, _native.NativeModel):
            self._engine.wait_until_optimized()

    def save(self, path: Path) -> None:
        """Writes an artifact, which `load` takes in place of the model."""
        self._whole("save").save(path)

    def stats(self) -> dict[str, Any]:
        """Counts of calls, errors, compiles and plans, the latency, and the code in use."""
        return self._engine.stats()

    def summary(self) -> str:
        """Describes which nodes run in anyshape and which in ONNX Runtime, and why."""
        if isinstance(self._engine, _native.NativeModel):
            return "anyshape: the whole model"
        return self._engine.summary()

    def _whole(self, what: str) -> _native.NativeModel:
        if not isinstance(self._engine, _native.NativeModel):
            raise UnsupportedError(f"a model that partly runs in ONNX Runtime has no `{what}`")
        return self._engine

    def _run(
        self,
        inputs: dict[str, Any],
        names: list[str] | None,
        step: _native.Step | None,
        canceller: _native.Canceller | None,
    ) -> list[Any]:
        try:
            return self._engine.run(inputs, names, step, canceller)
        except UnsupportedError as error:
            # A model that waits for its first call to compile may show this only now.
            if not (self._source and isinstance(self._engine, _native.NativeModel)):
                raise
            self._engine = self._fall_back(self._source, error)
        return self._engine.run(inputs, names, step, canceller)

    def __reduce__(self) -> tuple[Any, ...]:
        artifact = (
            self._engine.artifact() if isinstance(self._engine, _native.NativeModel) else None
        )
        if self._source:
            return Model, (self._source, self._options, self._fallback, artifact, self._settings)
        return _of_artifact, (artifact, only(OF_RUNNING, self._options))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(_described(*port) for port in ports)
            for ports in (self._engine.inputs, self._engine.outputs)
        )
        return f"<anyshape.Model ({inputs}) -> ({outputs})>"


def _described(name: str, dtype: str | None, shape: list[Any] | None, kind: str) -> str:
    is_plain = kind == "tensor({})"
    return f"{name}: " + (
        f"{dtype}{shape}".replace("'", "") if is_plain else onnx_type(kind, dtype)
    )


def _of_artifact(artifact: bytes, options: dict[str, Any]) -> Model:
    return Model(read(artifact, options, is_stand_in=False), options, None)


def _split(source: _native.Source, options: dict[str, Any], settings: OrtSettings) -> SplitModel:
    try:
        real("InferenceSession")
        from ._fallback import SplitModel
    except ImportError as error:
        raise OptionsError(f"`fallback` needs the packages onnx and onnxruntime: {error}") from None
    return SplitModel(source, options, settings)


def load(source: Source, *, fallback: Fallback = None, **options: Unpack[Options]) -> Model:
    """Compiles an ONNX or `.any` model, or loads an artifact, from a path or from bytes.

    It also compiles a program from `torch.export`, or a `.pt2` file of one.
    An artifact holds machine code. Trust one only as you would a shared library, and give
    `onnx_only=True` for a stranger's model.
    With `fallback="onnxruntime"`, the nodes that anyshape cannot compile run there.
    """
    chosen = normalised(options)
    return Model(open_source(source, chosen), chosen, fallback)


def compile(model: Path | ExportedProgram, output: Path, **options: Unpack[Options]) -> None:
    """Writes an artifact, with code for each `target_cpu`. This machine need not have them."""
    chosen = normalised(options)
    if isinstance(model, str | os.PathLike) and is_exported(model):
        # This function is safe for a stranger's file, and PyTorch's loader is not.
        raise FileError(f"cannot read `{model}`: if you trust it, pass `torch.export.load` of it")
    if is_exported(model):
        open_source(model, chosen).compile(output, chosen)
    else:
        with_installed(partial(_native.compile, model, output), chosen)

"""ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import onnx_type
from ._binding import IOBinding, OrtValue, unwrapped
from ._errors import FileError, OptionsError
from ._foreign import settings_of, write_promised_files
from ._initializers import refuse_replacements
from ._model import Fallback, Model, Source, locate, read
from ._options import Options, normalised
from ._providers import Choice, ProviderOptions, Providers, choose, first_that_works
from ._settings import RunOptions, SessionOptions

# The keys of a model's metadata that stand for fields of its file.
_FIELDS = ["producer_name", "graph_name", "domain", "doc_string", "graph_doc_string"]
_FIELDS += ["model_version", "producer_version", "ir_version", "opset"]


@dataclass
class NodeArg:
    """An input or output."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _arguments(found: list[_native._Port], declared: list[_native._Port]) -> list[NodeArg]:
    """Describes ports with the file's own size names, which scripts rely on, or a fixed size."""
    stated = {name: shape for name, _, shape, _ in declared}
    arguments = []
    for name, dtype, shape, kind in found:
        sizes, own = shape or [], stated.get(name)
        if own is not None and len(own) == len(sizes):
            sizes = [
                a if isinstance(a, int) or isinstance(b, int) else b
                for a, b in zip(sizes, own, strict=True)
            ]
        arguments.append(NodeArg(name, onnx_type(kind, dtype), sizes))
    return arguments


class InferenceSession:
    """Replaces ONNX Runtime's class of this name.

    The options of `anyshape.load` go to it, and its result is the attribute `model`. As in ONNX
    Runtime, other keyword arguments are ignored.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        fallback: Fallback = None,
        **kwargs: Any,
    ) -> None:
        place, choices = locate(path_or_bytes), choose(providers, provider_options)
        # Libraries read these, as they do on ONNX Runtime's sessions.
        self._model_path = None if isinstance(place, bytes) else os.fspath(path_or_bytes)  # type: ignore[arg-type]
        self._sess_options = sess_options or SessionOptions()
        disabled, settings = kwargs.get("disabled_optimizers"), settings_of(self._sess_options)
        kwargs = {name: it for name, it in kwargs.items() if name in Options.__annotations__}
        source = read(place, {k: v for k, v in kwargs.items() if v is not None}, is_stand_in=True)
        refuse_replacements(self._sess_options, source)
        # ONNX Runtime's tools open a session only for this file, and on any model.
        if write_promised_files(place, self._sess_options, settings, disabled):
            fallback = fallback or "onnxruntime"
        inputs, outputs, _ = source.declared() or ([], [], {})
        names = {size for _, _, shape, _ in inputs for size in shape or []}
        libraries = getattr(self._sess_options, "_libraries", [])
        sizes = {name: size for name, size in settings.sizes.items() if name in names}
        options = {
            "threads": max(self._sess_options.intra_op_num_threads, 0),
            "dims": sizes or None,
            "ops": [it for it in libraries if it not in settings.libraries] or None,
        }

        def load(choice: Choice) -> Model:
            return Model(
                source, normalised(options | choice.options | kwargs), fallback, None, settings
            )

        self._choice, self.model = first_that_works(choices, load)
        # For `set_providers`, unless the model keeps its source.
        self._origin = None if self.model._source else (place, source.digest())
        self._inputs_meta = _arguments(self.model._engine.inputs, inputs)
        self._outputs_meta = _arguments(self.model._engine.outputs, outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        return self.model._run(
            input_feed if type(input_feed) is dict else dict(input_feed),
            list(output_names) if output_names else None,
            None,
            run_options._canceller if run_options else None,
        )

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [
            OrtValue(it)
            for it in self.run(output_names, unwrapped(input_dict_ort_values), run_options)
        ]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, and there calls `callback(outputs, user_data, error)`."""

        def work(feed: dict[str, Any]) -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except BaseException as error:
                # An empty message would mean success.
                outputs, problem = [], str(error) or type(error).__name__
            callback(outputs, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options._canceller if run_options else None)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _arguments(self.model._engine.defaults, [])

    def get_modelmeta(self) -> ModelMetadata:
        rest = self.model.metadata
        # Where a custom property has a field's name, the field has a longer one.
        keys = [f"ModelProto.{key}" if f"ModelProto.{key}" in rest else key for key in _FIELDS]
        producer, graph, domain, about, about_graph, version, *_ = [rest.pop(it, "") for it in keys]
        number = int(version) if version.isdecimal() else 0
        return ModelMetadata(producer, graph, domain, about, about_graph, number, rest)

    @property
    def _model_bytes(self) -> bytes | None:
        return None if self._model_path else self._source().contents()

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    def get_providers(self) -> list[str]:
        return [*self.get_provider_options()]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._choice.described()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        def load(choice: Choice) -> Model:
            if choice == self._choice:
                return self.model
            options = self.model._options | {"target": "cpu"} | choice.options
            return Model(self._source(), options, self.model._fallback, None, self.model._settings)

        self._choice, self.model = first_that_works(choose(providers, provider_options), load)

    def _source(self) -> _native.Source:
        """The model that was loaded."""
        if self.model._source:
            return self.model._source
        assert self._origin, "a model that keeps its source does so for any target"
        place, digest = self._origin
        source = read(place, self.model._options, is_stand_in=True)
        # An artifact has no digest, and code for only one provider.
        if digest is None or source.digest() != digest:
            why = "has changed since it was loaded" if digest else "is compiled already"
            raise FileError(f"cannot change the providers: the model {why}")
        return source

    def end_profiling(self) -> str:
        """Writes no profile. Use `anyshape explain --profile` to time the kernels."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_tuning_results(self) -> list[Any]:
        """Gives none, as ONNX Runtime does on a CPU. `anyshape tune` writes ours."""
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise OptionsError("anyshape cannot use ONNX Runtime's tuning results")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Has no effect."""

    def disable_fallback(self) -> None:
        """Has no effect."""

    enable_fallback = disable_fallback

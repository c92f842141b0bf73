"""Passes the session options that only the real ONNX Runtime can honour on to it."""

import ctypes
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _native
from ._errors import FileError
from ._plugin import real

CPU = "CPUExecutionProvider"

# The domains of ONNX Runtime's own operators, besides the standard one.
_BUILT_IN = ("ai.onnx.ml.", "ai.onnx.preview.", "ai.onnx.training.", "com.microsoft.")

# The entries of a session's configuration that ask for a file which we do not write.
_FILE_ENTRIES = [
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
]


def is_installed() -> bool:
    try:
        real("InferenceSession")
    except ImportError:
        return False
    return True


def is_their_library(path: str) -> bool:
    """Whether `path` is a library of operators that was built for ONNX Runtime."""
    try:
        return not _native.holds_text(path) and hasattr(ctypes.CDLL(path), "RegisterCustomOps")
    except OSError:
        # Loading it as one of ours reports the cause.
        return False


def new_session(model: str | bytes, options: Any, providers: list[Any], **more: Any) -> Any:
    """The native part of a real session. The rest would keep a copy of the model."""
    return real("InferenceSession")(model, options, providers, enable_fallback=0, **more)._sess


@dataclass
class OrtSettings:
    """What ONNX Runtime is given, besides the model, when it runs a part of one."""

    libraries: list[str] = field(default_factory=list)
    external: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    # ONNX Runtime's own options, made before `patch_onnxruntime`. They cannot be read or copied.
    given: Any = None

    @property
    def initializers(self) -> set[str]:
        return set(self.external)

    def may_supply(self, operators: list[str]) -> bool:
        """Whether the user has asked for ONNX Runtime, by giving it a library for `operators`."""
        is_custom = any("." in it and not it.startswith(_BUILT_IN) for it in operators)
        return bool(self.libraries or (self.given is not None and is_custom))

    def bare(self) -> Any:
        """Options that only let ONNX Runtime load a model."""
        if self.given is not None:
            return self.given
        options = real("SessionOptions")()
        options.log_severity_level = 4
        for library in self.libraries:
            options.register_custom_ops_library(library)
        return options

    def build(self, threads: int) -> Any:
        options = self.bare()
        if self.given is None:
            options.intra_op_num_threads = threads
            for name, size in self.sizes.items():
                options.add_free_dimension_override_by_name(name, size)
            if self.external:
                # The values share the arrays' memory, which `self` keeps.
                values = map(real("OrtValue").ortvalue_from_numpy, self.external.values())
                options.add_external_initializers([*self.external], [*values])
        return options


def settings_of(options: Any) -> OrtSettings:
    """Takes anyshape's `SessionOptions`, or ONNX Runtime's."""
    if not hasattr(options, "_libraries"):
        return OrtSettings(given=options)
    libraries = [it for it in options._libraries if is_their_library(it) and is_installed()]
    external = {name: np.array(value) for name, value in options._external.items()}
    return OrtSettings(libraries, external, dict(options._sizes))


def write_promised_files(
    place: str | bytes, options: Any, settings: OrtSettings, disabled_optimizers: Any
) -> bool:
    """Has ONNX Runtime write its optimised model, and warns of each file that nothing writes.

    Returns whether ONNX Runtime has loaded the model.
    """

    def warn(option: str, why: str) -> None:
        warnings.warn(f"`{option}` writes no file: {why}", stacklevel=4)

    if options.enable_profiling:
        warn("enable_profiling", "time the kernels with `anyshape explain --profile`")
    for key in _FILE_ENTRIES:
        # Both kinds of options raise if there is no such entry.
        value = "0"
        with suppress(Exception):
            value = options.get_session_config_entry(key)
        if value not in ("", "0"):
            warn(key, "it needs a session of ONNX Runtime itself")
    if not options.optimized_model_filepath:
        return False
    if not is_installed():
        warn("optimized_model_filepath", "it needs ONNX Runtime, which is not installed")
        return False
    theirs = settings.build(options.intra_op_num_threads)
    if settings.given is None:
        level = options.graph_optimization_level
        theirs.graph_optimization_level = real("GraphOptimizationLevel")(int(level))
        theirs.log_severity_level = options.log_severity_level
        theirs.optimized_model_filepath = str(options.optimized_model_filepath)
        for key, value in options._entries.items():
            if key not in _FILE_ENTRIES:
                theirs.add_session_config_entry(key, value)
    try:
        new_session(place, theirs, [CPU], disabled_optimizers=disabled_optimizers)
    except Exception as error:
        raise FileError(f"ONNX Runtime cannot write `optimized_model_filepath`: {error}") from error
    return True

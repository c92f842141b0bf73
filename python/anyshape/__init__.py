"""Compile a model once, and run it at any shape.

`anyshape.load` is our own interface. `import anyshape as ort` gives ONNX Runtime's, and
`anyshape.patch_onnxruntime()` gives that to the libraries that import ONNX Runtime themselves.
"""

from ._analysis import calibrate, profile, tune, verify
from ._binding import IOBinding, OrtValue
from ._errors import (
    CancelledError,
    DeviceError,
    Error,
    FileError,
    InputError,
    ModelError,
    OptionsError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._jit import jit
from ._kernel import Kernel, kernel
from ._model import Batcher, Model, Port, compile, load
from ._native import VERSION as _VERSION
from ._native import DeviceArray, State
from ._operators import operator
from ._patch import patch_onnxruntime
from ._plugin import provider_library, register_provider
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)

__version__ = _VERSION

__all__ = [
    "Batcher",
    "CancelledError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "Kernel",
    "Model",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OptionsError",
    "OrtValue",
    "OutOfMemoryError",
    "Port",
    "RunOptions",
    "SessionOptions",
    "State",
    "UnsupportedError",
    "calibrate",
    "compile",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "jit",
    "kernel",
    "load",
    "operator",
    "patch_onnxruntime",
    "preload_dlls",
    "profile",
    "provider_library",
    "register_provider",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "tune",
    "verify",
]

"""Makes the libraries that import ONNX Runtime use anyshape."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from . import _binding, _errors, _session, _settings
from ._model import Fallback

# The release whose interface this follows. Libraries compare versions before they use a feature.
_FOLLOWS = "1.32.0"

_STATE = "onnxruntime.capi.onnxruntime_pybind11_state"

_EXCEPTIONS = {
    "Fail": _errors.Error,
    "RuntimeException": _errors.Error,
    "InvalidArgument": _errors.InputError,
    "InvalidGraph": _errors.ModelError,
    "InvalidProtobuf": _errors.FileError,
    "NoSuchFile": _errors.FileError,
    "NotImplemented": _errors.UnsupportedError,
}

_default_fallback: Fallback = None


class InferenceSession(_session.InferenceSession):
    """A session with the patch's `fallback`, which a library cannot pass itself."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("fallback", _default_fallback)
        super().__init__(*args, **kwargs)


_SURFACE = {
    "InferenceSession": InferenceSession,
    "IOBinding": _binding.IOBinding,
    "OrtValue": _binding.OrtValue,
    "NodeArg": _session.NodeArg,
    "ModelMetadata": _session.ModelMetadata,
    **{name: getattr(_settings, name) for name in _settings.__all__},
}


def _stand_in(name: str) -> ModuleType:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)
    return module


def patch_onnxruntime(*, fallback: Fallback = None) -> None:
    """From now on, the sessions that this process makes through `onnxruntime` are anyshape's.

    If ONNX Runtime is installed, the rest of it stays as it was. If it is not, a library can import
    `onnxruntime`, but not such submodules as `onnxruntime.transformers`.
    """
    global _default_fallback
    _default_fallback = fallback
    # anyshape imports ONNX Runtime here, and the user has not asked for its telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        package, state = map(importlib.import_module, ["onnxruntime", _STATE])
    except ImportError:
        package, _, state = map(_stand_in, ["onnxruntime", "onnxruntime.capi", _STATE])
        vars(package)["__version__"] = _FOLLOWS
    replaced: dict[str, tuple[Any, Any]] = {}
    for module, ours in [(package, _SURFACE), (state, _EXCEPTIONS)]:
        replaced |= {name: (vars(module).get(name, new), new) for name, new in ours.items()}
        vars(module).update(ours)
    # A library that was imported earlier may have taken names with `from onnxruntime import`.
    for module_name, module in [*sys.modules.items()]:
        if type(module) is ModuleType and not module_name.startswith(("onnxruntime", "anyshape")):
            names = vars(module)
            names.update({it: new for it, (old, new) in replaced.items() if names.get(it) is old})

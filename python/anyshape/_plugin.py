"""Registers anyshape with the real ONNX Runtime, as a plugin execution provider."""

import importlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import OptionsError

PROVIDER = "AnyshapeExecutionProvider"

_registering = threading.Lock()


def real(name: str) -> Any:
    """ONNX Runtime's own class or function, which `patch_onnxruntime` leaves in its submodules.

    Raises `ImportError` if ONNX Runtime is not installed.
    """
    # anyshape imports ONNX Runtime here, and the user has not asked for its telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    wrappers = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    return getattr(wrappers, name, None) or getattr(wrappers.C, name)


def provider_library() -> str:
    """The path of the provider's shared library, for `register_execution_provider_library`."""
    return _native.__file__


def register_provider(
    session_options: Any = None, options: Mapping[str, Any] | None = None
) -> list[Any]:
    """Registers the provider with ONNX Runtime, once for the process, and returns its devices.

    If `session_options` is given, the provider is added to it, with the provider `options`.
    """
    if options and session_options is None:
        raise OptionsError("provider options need the `SessionOptions` that they are for")

    def devices() -> list[Any]:
        return [it for it in real("get_ep_devices")() if it.ep_name == PROVIDER]

    try:
        with _registering:
            if not devices():
                real("register_execution_provider_library")("anyshape", provider_library())
    except Exception as error:
        raise OptionsError(f"the provider needs onnxruntime 1.24 or later: {error}") from error
    if session_options is not None:
        as_text = {name: str(value) for name, value in (options or {}).items()}
        session_options.add_provider_for_devices(devices(), as_text)
    return devices()

"""ONNX Runtime's options, enums and module-level functions."""

import os
from enum import IntEnum
from typing import Any

from . import _native
from ._errors import OptionsError, UnsupportedError
from ._foreign import CPU, is_installed
from ._options import Path, set_seed

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

CUDA = "CUDAExecutionProvider"

REPLACED = "initializers cannot be replaced; `constants=` fixes an input"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Settings:
    """The settings that session and run options share. None of them has an effect."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str, /) -> str:
        if key not in self._entries:
            raise OptionsError(f"there is no entry `{key}`")
        return self._entries[key]


class SessionOptions(_Settings):
    """Most of these tune ONNX Runtime's own engine, and so have no effect."""

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    add_session_config_entry = _Settings._add_entry
    get_session_config_entry = _Settings._get_entry

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}
        self._libraries: list[str] = []
        self._external: dict[str, Any] = {}

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, denotation: str, dim_value: int) -> None:
        """Has no effect: such a size stays free."""

    def register_custom_ops_library(self, library_name: Path) -> None:
        """Takes a library of operators for anyshape or for ONNX Runtime, or a `.any` file."""
        self._libraries.append(os.path.abspath(library_name))

    def add_initializer(self, *_: Any) -> None:
        # Ignoring this would compute with other weights than the caller asked for.
        raise UnsupportedError(REPLACED)

    add_external_initializers_from_files_in_memory = add_initializer

    def add_external_initializers(self, names: list[str], values: list[Any], /) -> None:
        """Supplies tensors that the model stores as external data. It needs ONNX Runtime."""
        if not is_installed():
            raise UnsupportedError(REPLACED)
        self._external.update(zip(names, [value.numpy() for value in values], strict=True))

    def has_providers(self) -> bool:
        return False

    def add_provider(self, *_: Any) -> None:
        raise UnsupportedError("choose the provider with the session's argument `providers`")

    add_provider_for_devices = set_provider_selection_policy = add_provider
    set_provider_selection_policy_delegate = add_provider


class RunOptions(_Settings):
    """Setting `terminate`, from any thread, stops the calls that use these options."""

    only_execute_path_to_fetches = False

    add_run_config_entry = _Settings._add_entry
    get_run_config_entry = _Settings._get_entry

    def __init__(self) -> None:
        super().__init__()
        self._canceller = _native.Canceller()

    def add_active_adapter(self, _: Any, /) -> None:
        # Ignoring this would compute without the adapter's weights.
        raise UnsupportedError("LoRA adapters are not supported; pass their weights as inputs")

    @property
    def terminate(self) -> bool:
        return self._canceller.is_cancelled()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._canceller.cancel()
        elif self.terminate:
            self._canceller = _native.Canceller()


def get_available_providers() -> list[str]:
    """Lists CUDA if there is a driver. It does not start CUDA, which would rule out a fork."""
    return [CUDA, CPU] if _native.has_driver() else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if _native.has_driver() else "CPU"


def _ignored(*_: Any, **__: Any) -> None:
    """Has no effect."""


set_default_logger_severity = set_default_logger_verbosity = _ignored
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignored

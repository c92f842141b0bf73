"""ONNX Runtime's `OrtValue` and `IOBinding`."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._arrays import (
    PACKED,
    TYPES,
    Array,
    Capsule,
    dense,
    is_on_gpu,
    numpy_type,
    our_name,
    to_dlpack,
)
from ._errors import InputError, UnsupportedError
from ._native import DeviceArray

if TYPE_CHECKING:
    from ._session import InferenceSession

Value = Array | DeviceArray

# A GPU's number, or `None` for the host.
Place = int | None


def _place(device_type: str, device_id: int) -> Place:
    if device_type not in ("cpu", "cuda"):
        raise UnsupportedError(f"values are on the device 'cpu' or 'cuda', not {device_type!r}")
    return None if device_type == "cpu" else device_id


def _place_of(value: Value) -> Place:
    return value.device if isinstance(value, DeviceArray) else None


def _on_host(value: Value) -> Array:
    return value.numpy() if isinstance(value, DeviceArray) else value


def _moved(value: Value, place: Place) -> Value:
    if place == _place_of(value):
        return value
    return _on_host(value) if place is None else DeviceArray(value, place)


def _shared(data: Any) -> Value:
    """Wraps `data` as an array on the host or on a GPU, without moving it."""
    if isinstance(data, OrtValue):
        return data._array
    if not hasattr(data, "__dlpack__") and type(data).__name__ == "PyCapsule":
        data = Capsule(data)
    return DeviceArray.from_dlpack(data) if is_on_gpu(data) else dense("the value", data, None)


def _dtype(element_type: Any) -> np.dtype[Any]:
    """Converts a NumPy type, or ONNX's number for one, to a dtype."""
    if not isinstance(element_type, int):
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    for name, (_, _, number) in TYPES.items():
        if number == element_type:
            return numpy_type(name)
    raise UnsupportedError(f"the element type {element_type} is not supported")


def _at(place: Place, address: int, element_type: Any, shape: Sequence[int]) -> Value:
    dtype, count = _dtype(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise InputError(f"there is no tensor of shape {list(shape)} at the address {address}")
    if place is not None:
        return DeviceArray._at((place, address), our_name(dtype) or dtype.name, [*shape])
    if not count:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _element_type(array: Value) -> tuple[str, str, int]:
    if array.dtype.kind in "OU":
        return "object", "string", 8
    return next(it for it in TYPES.values() if it[0] == array.dtype.name)


def _type_name(value: Any) -> str:
    """The type of a value that a model gave, as ONNX Runtime prints it."""
    if isinstance(value, list):
        return f"seq({_type_name(value[0]) if value else '?'})"
    if isinstance(value, dict):
        names = {str: "string", int: "int64", float: "float"}
        key, item = (names.get(type(next(iter(it), None)), "?") for it in (value, value.values()))
        return f"map({key},tensor({item}))"
    return "optional(?)" if value is None else f"tensor({_element_type(value)[1]})"


def unwrapped(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each `OrtValue` by what it holds, which need not be a tensor."""
    return {name: it._array if isinstance(it, OrtValue) else it for name, it in values.items()}


class OrtValue:
    """A NumPy array or a `DeviceArray`, whose memory it shares, or another output of a model."""

    def __init__(self, array: Value) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls(_moved(dense("the value", numpy_obj, None), _place(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the bytes of `data` as elements of another type of the same size."""
        array, dtype = dense("the value", data, None), _dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize or our_name(dtype) in PACKED:
            raise InputError(f"an array of {array.dtype} cannot be read as {dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        if memory_info is not None:
            raise UnsupportedError("name the device with `device_type`, not with `memory_info`")
        return cls(_moved(np.zeros(shape, _dtype(element_type)), _place(device_type, device_id)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(_shared(data))

    def numpy(self) -> Array:
        return _on_host(self._array)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_ptr(self) -> int:
        array = self._array
        return array.data_ptr() if isinstance(array, DeviceArray) else array.ctypes.data

    def _type(self) -> tuple[str, str, int]:
        return _element_type(self._array)

    def data_type(self) -> str:
        return _type_name(self._array)

    def element_type(self) -> int:
        return self._type()[2]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._array.shape) * self._array.dtype.itemsize

    def device_name(self) -> str:
        return "cpu" if _place_of(self._array) is None else "cuda"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self.data_type().startswith(("seq(tensor", "seq(?"))

    def has_value(self) -> bool:
        return self._array is not None

    def update_inplace(self, data: Any) -> None:
        _fill("the value", self._array, _shared(data))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self._array, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def _fill(name: str, array: Value, value: Value) -> None:
    if (array.dtype, array.shape) != (value.dtype, value.shape):
        held, given = (f"{it.dtype}{list(it.shape)}" for it in (array, value))
        raise InputError(f"the memory for {name} holds {held}, not {given}")
    if isinstance(array, DeviceArray):
        array._fill(value)
    else:
        array[...] = _on_host(value)


class IOBinding:
    """Inputs and outputs that stay in place from call to call."""

    def __init__(self, session: InferenceSession) -> None:
        self._kinds = {name: kind for name, _, _, kind in session.model._engine.inputs}
        self._types = {name: dtype for name, dtype, _, _ in session.model._engine.inputs}
        self._inputs: dict[str, Value] = {}
        # An output bound only to a device gets new memory in each call.
        self._outputs: dict[str, Value | Place] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if self._kinds.get(name, "tensor({})") != "tensor({})":
            self._inputs[name] = arr_on_cpu
            return
        # As in ONNX Runtime, a dense array is shared in its present shape, and any other is copied.
        self._inputs[name] = dense(name, arr_on_cpu, self._types.get(name)).view()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _at(_place(device_type, device_id), buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if isinstance(ortvalue._array, DeviceArray):
            self._inputs[name] = ortvalue._array
        else:
            self.bind_cpu_input(name, ortvalue._array)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        place = _place(device_type, device_id)
        self._results.pop(name, None)
        if buffer_ptr is None:
            self._outputs[name] = place
        elif element_type is None or shape is None:
            raise InputError("`buffer_ptr` needs `element_type` and `shape`")
        else:
            self._outputs[name] = _at(place, buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue._array
        self._results.pop(name, None)

    def _values(self) -> list[Any]:
        """Each output's last result, or before a run the memory that it is bound to, if any."""
        given = {name: it for name, it in self._outputs.items() if not isinstance(it, int | None)}
        return [self._results.get(name, given.get(name)) for name in self._outputs]

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(value) for value in self._values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(_on_host(value)) for value in self._values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has no effect: a call ends with its outputs in place."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: InferenceSession, canceller: _native.Canceller | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        model, names = session.model, [*self._outputs]
        on_host = all(it is None or isinstance(it, np.ndarray) for it in self._outputs.values())
        if not isinstance(model._engine, _native.NativeModel):
            values = model._run(self._inputs, names, None, canceller)
        elif not on_host:
            values = model._engine.run_on_device(self._inputs, names, canceller)
        elif any(it is not None for it in self._outputs.values()) and model._tensors.issuperset(
            names
        ):
            values = model._engine.run_bound(self._inputs, [*self._outputs.items()], canceller)
        else:
            values = model._run(self._inputs, names, None, canceller)
        for (name, bound), value in zip(self._outputs.items(), values, strict=True):
            if isinstance(bound, np.ndarray) and isinstance(value, list) and name in model._tensors:
                if list(bound.shape) != value:
                    raise InputError(f"`{name}` has shape {value}, but is bound as {bound.shape}")
            elif isinstance(bound, np.ndarray | DeviceArray):
                _fill(f"`{name}`", bound, value)
            else:
                self._results[name] = _moved(value, bound)

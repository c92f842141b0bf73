"""ONNX Runtime's `OrtValue` and `IOBinding`, in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._arrays import TYPES, Array, dense, numpy_type
from ._errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from ._session import InferenceSession


def _on_host(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f"values are bound on the device 'cpu', not {device_type!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From one of NumPy's types, or ONNX's number for it."""
    if not isinstance(element_type, int):
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    for name, (_, _, number) in TYPES.items():
        if number == element_type:
            return numpy_type(name)
    raise UnsupportedError(f"the element type {element_type} is not supported")


def _at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype, count = _dtype(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise InputError(f"there is no tensor of shape {list(shape)} at the address {address}")
    if not count:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class OrtValue:
    """A NumPy array, whose memory it shares."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _on_host(device_type)
        return cls(dense("the value", numpy_obj, None))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _on_host(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(data)

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def _type(self) -> tuple[str, str, int]:
        return next(it for it in TYPES.values() if it[0] == self._array.dtype.name)

    def data_type(self) -> str:
        return f"tensor({self._type()[1]})"

    def element_type(self) -> int:
        return self._type()[2]

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def update_inplace(self, data: Any) -> None:
        _fill("the value", self._array, dense("the value", data, None))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)


def _fill(name: str, array: Array, value: Array) -> None:
    if (array.dtype, array.shape) != (value.dtype, value.shape):
        held, given = (f"{it.dtype}{list(it.shape)}" for it in (array, value))
        raise InputError(f"the memory for {name} holds {held}, not {given}")
    array[...] = value


class IOBinding:
    """Inputs and outputs that stay in place from call to call."""

    def __init__(self, session: InferenceSession) -> None:
        self._types = {name: dtype for name, dtype, _ in session.model._engine.inputs}
        self._inputs: dict[str, Array] = {}
        # `None` where each call gives new memory.
        self._outputs: dict[str, Array | None] = {}
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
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
        _on_host(device_type)
        self._inputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _on_host(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError("`buffer_ptr` needs `element_type` and `shape`")
        else:
            self._outputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(array) for array in self._results]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [array.copy() for array in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Has no effect: a call ends with its outputs in place."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: InferenceSession, canceller: _native.Canceller | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        model, names = session.model, [*self._outputs]
        given = {name: array for name, array in self._outputs.items() if array is not None}
        # A kernel must not write where another still reads.
        in_place = len(given) == len(names) and not any(
            np.may_share_memory(a, b) for a in given.values() for b in self._inputs.values()
        )
        if in_place and isinstance(model._engine, _native.Model):
            shapes = model._engine.run_into(self._inputs, [*given.items()], canceller)
            for (name, array), shape in zip(given.items(), shapes, strict=True):
                if list(array.shape) != shape:
                    raise InputError(f"`{name}` has shape {shape}, but is bound as {array.shape}")
            self._results = [*given.values()]
            return
        values = dict(zip(names, model._run(self._inputs, names, None, canceller), strict=True))
        for name, array in given.items():
            _fill(f"`{name}`", array, values[name])
        self._results = [*(values | given).values()]

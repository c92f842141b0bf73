"""Element types, and conversions for inputs that are not already dense NumPy arrays."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError, UnsupportedError

Array = NDArray[Any]

# DLPack's number for NVIDIA's GPUs.
_CUDA = 2

# DLPack's codes of two types, and where the DLTensor lies in each kind of capsule.
_UNSIGNED, _BFLOAT = 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

# For each of our names: NumPy's, ONNX's, and ONNX's number.
TYPES = {
    "f32": ("float32", "float", 1),
    "u8": ("uint8", "uint8", 2),
    "i8": ("int8", "int8", 3),
    "u16": ("uint16", "uint16", 4),
    "i16": ("int16", "int16", 5),
    "i32": ("int32", "int32", 6),
    "i64": ("int64", "int64", 7),
    "bool": ("bool", "bool", 9),
    "f16": ("float16", "float16", 10),
    "f64": ("float64", "double", 11),
    "u32": ("uint32", "uint32", 12),
    "u64": ("uint64", "uint64", 13),
    "bf16": ("bfloat16", "bfloat16", 16),
    "f8e4m3fn": ("float8_e4m3fn", "float8e4m3fn", 17),
    "f8e4m3fnuz": ("float8_e4m3fnuz", "float8e4m3fnuz", 18),
    "f8e5m2": ("float8_e5m2", "float8e5m2", 19),
    "f8e5m2fnuz": ("float8_e5m2fnuz", "float8e5m2fnuz", 20),
    "u4": ("uint4", "uint4", 21),
    "i4": ("int4", "int4", 22),
    "f4e2m1": ("float4_e2m1fn", "float4e2m1", 23),
    "f8e8m0": ("float8_e8m0fnu", "float8e8m0", 24),
    "u2": ("uint2", "uint2", 25),
    "i2": ("int2", "int2", 26),
}

# The types of which ONNX keeps several elements in a byte, and NumPy one.
PACKED = {"u4", "i4", "f4e2m1", "u2", "i2"}


def our_name(dtype: np.dtype[Any]) -> str | None:
    return next((ours for ours, names in TYPES.items() if names[0] == dtype.name), None)


def numpy_type(name: str) -> np.dtype[Any]:
    wanted = TYPES[name][0]
    if wanted not in np.sctypeDict:
        try:
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise UnsupportedError(f"NumPy needs the package ml_dtypes for {wanted}") from None
    return np.dtype(wanted)


def dense(name: str, value: Any, wanted: str | None) -> Array:
    """Returns `value` as a C-contiguous array in native byte order, copying it only if needed."""
    try:
        array = _array(value, wanted)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise InputError(f"`{name}` cannot be read as a tensor: {error}") from error
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def flat_strings(name: str, value: Any) -> tuple[tuple[int, ...], list[str]]:
    """The shape and the elements of an array or nested list of `str`, or of UTF-8 `bytes`."""
    try:
        array = np.asarray(value, object)
        items = [it.decode() if isinstance(it, bytes) else it for it in array.ravel().tolist()]
        # This fails on anything but `str`, and on lone surrogates.
        "".join(items).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must hold strings: {error}") from error
    return array.shape, items


def string_array(items: list[str], shape: list[int]) -> Array:
    return np.array(items, object).reshape(shape)


def onnx_type(kind: str, dtype: str | None) -> str:
    """A port's type as ONNX Runtime prints it, such as `seq(tensor(float))`."""
    return kind.format(TYPES[dtype][1] if dtype else "?")


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def gpu_capsule(name: str, value: Any) -> Any:
    """Returns the DLPack capsule of `value` if it is on a GPU, and otherwise None."""
    try:
        if not is_on_gpu(value):
            return None
        # DLPack cannot describe a tensor that PyTorch has negated lazily.
        if hasattr(value, "resolve_neg"):
            value = value.resolve_neg().contiguous()
        # The producer makes the default stream wait for its work, and we wait for that stream.
        return value.__dlpack__(stream=1)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"`{name}` cannot be read as a tensor: {error}") from error


def _array(value: Any, wanted: str | None) -> Array:
    # Our `OrtValue` may hold a type that NumPy cannot pass through DLPack.
    if isinstance(value, np.ndarray | np.generic) or type(value).__module__ == "anyshape._binding":
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    array = np.asarray(value)
    if wanted is None or not isinstance(value, list | tuple | int | float):
        return array
    # Python's numbers have no width, but a fraction must not pass for an integer.
    is_float = wanted.startswith(("f", "bf"))
    fits = array.dtype.kind in ("biuf" if is_float else "biu")
    if not fits and array.size:
        return array
    converted = np.array(value, numpy_type(wanted))
    # NumPy checks the range of Python's integers, but wraps its own.
    if not is_float and converted.tolist() != array.tolist():
        raise OverflowError(f"it has an integer that does not fit {converted.dtype}")
    return converted


class Capsule:
    """Presents a bare DLPack capsule as a tensor, for NumPy."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule
        name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
        name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
        if name not in _TENSOR_OFFSETS:
            raise InputError("the capsule holds no DLPack tensor, or has been used")
        address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        # These lie in the DLTensor, after its data pointer and its rank.
        self.device = (ctypes.c_int32 * 2).from_address(address + _TENSOR_OFFSETS[name] + 8)
        self.code = ctypes.c_uint8.from_address(address + _TENSOR_OFFSETS[name] + 20)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device[0], self.device[1]

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def _from_dlpack(tensor: Any) -> Array:
    # PyTorch negates some views lazily, and DLPack gives their memory without the sign.
    if hasattr(tensor, "resolve_neg"):
        tensor = tensor.resolve_neg()
    try:
        return np.from_dlpack(tensor)
    except (RuntimeError, BufferError):
        # NumPy refuses bfloat16, so it gets the tensor as uint16.
        disguised: Any = Capsule(tensor.__dlpack__())
        if disguised.code.value != _BFLOAT:
            raise
        disguised.code.value = _UNSIGNED
    return np.from_dlpack(disguised).view(numpy_type("bf16"))


def to_dlpack(array: Any, options: dict[str, Any]) -> Any:
    """The capsule of an array on the host or on a GPU, even of bfloat16, which NumPy refuses."""
    if not isinstance(array, np.ndarray) or array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    disguised = Capsule(array.view(np.uint16).__dlpack__(**options))
    disguised.code.value = _BFLOAT
    return disguised.capsule

import ctypes
import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from models import model
from numpy.testing import assert_array_equal

import anyshape
from anyshape._arrays import TYPES

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def transposer(onnx_type="float"):
    return anyshape.load(model(f"m ({onnx_type}[a, b] x) => (y) {{ y = Transpose(x) }}"))


class Foreign:
    """A tensor of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ForeignBfloat:
    def __init__(self, array):
        self.bits = array.view(np.uint16)
        self.__dlpack_device__ = self.bits.__dlpack_device__

    def __dlpack__(self, **_):
        capsule, pointer = self.bits.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        # DLPack's code for bfloat follows a pointer, a device and a rank.
        ctypes.c_uint8.from_address(pointer(capsule, b"dltensor") + 8 + 8 + 4).value = 4
        return capsule


def test_any_layout_gives_the_same_result():
    transpose = transposer()
    unaligned = np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(4, 6)
    assert not unaligned.flags.aligned and not unaligned.flags.writeable
    layouts = [GRID.T, GRID[::-1, ::2], np.broadcast_to(GRID[0], (3, 6)), GRID[:0], GRID[:, :0]]
    for array in [*layouts, unaligned, GRID.astype(">f4"), GRID.astype(">f4").T]:
        assert_array_equal(transpose(array)["y"], array.T.astype(np.float32), strict=True)
    for array in layouts:
        assert_array_equal(transpose(Foreign(array))["y"], array.T, strict=True)


@pytest.mark.parametrize(("numpy_type", "onnx_type", "_"), TYPES.values())
def test_each_element_type_goes_in_and_out(numpy_type, onnx_type, _):
    array = (GRID.astype(int) + 1).astype(numpy_type)
    assert_array_equal(transposer(onnx_type)(array)["y"], array.T, strict=True)


def test_bfloat16_comes_through_dlpack():
    array = GRID.astype(ml_dtypes.bfloat16)
    assert_array_equal(transposer("bfloat16")(ForeignBfloat(array))["y"], array.T, strict=True)


def test_any_byte_but_zero_is_true():
    negate = anyshape.load(model("m (bool[n] x) => (y) { y = Not(x) }"))
    assert negate(np.array([0, 1, 2, 255], np.uint8).view(bool))["y"].tobytes() == b"\1\0\0\0"


def test_dense_inputs_and_outputs_are_not_copied():
    transpose, array = transposer(), np.ones((1000, 1000), np.float32)

    def allocated(value):
        tracemalloc.start()
        transpose(value)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert allocated(array) < 10_000 and allocated(Foreign(array)) < 10_000
    assert allocated(array.T) > array.nbytes


def test_each_output_has_memory_of_its_own_that_outlives_the_model():
    text = "m (float[a, b] x) => (same, y, z) { same = Identity(x)  y = Neg(x)  z = Identity(y) }"
    given = GRID.copy()
    same, y, z = anyshape.load(model(text))(given).values()
    gc.collect()
    same += 1
    y *= 0
    assert_array_equal(given, GRID)
    assert_array_equal(z, -GRID)

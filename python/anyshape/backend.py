"""anyshape as an `onnx.backend`. It needs the package onnx."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from . import _native
from ._errors import OptionsError
from ._model import Model, load
from ._options import Options, only

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a mapping, or one array."""
        outputs = self.model(*inputs) if isinstance(inputs, list | tuple) else self.model(inputs)
        return namedtupledict("Outputs", [*outputs])(*outputs.values())


class _Backend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0") or device in ("CUDA", "CUDA:0") and _native.has_driver()

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        """Takes the keyword arguments of `anyshape.load`, and ignores any others."""
        if not cls.supports_device(device):
            raise OptionsError(f"there is no device {device}")
        options = only({"fallback", *Options.__annotations__}, kwargs)
        options.setdefault("target", "cuda" if device.startswith("CUDA") else "cpu")
        options["onnx_only"] = True
        return _Prepared(load(model.SerializeToString(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        # An output that is not a tensor of numbers needs its type.
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device

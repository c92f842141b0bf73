"""Writes an encoder of any depth in plain operators: python -m bench.transformer LAYERS FILE."""

import sys
from typing import Any

import numpy as np
import onnx
from onnx import helper

WIDTH, HEADS = 128, 4


class Encoder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.random = np.random.default_rng(0)

    def op(self, kind: str, *operands: str, **attributes: Any) -> str:
        result = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, operands, [result], **attributes))
        return result

    def constant(self, value: object) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * shape[0] ** -0.5)

    def dense(self, x: str, rows: int = WIDTH, columns: int = WIDTH) -> str:
        product = self.op("MatMul", x, self.weight(rows, columns))
        return self.op("Add", product, self.weight(columns))

    def heads(self, x: str, order: list[int]) -> str:
        split = self.op("Reshape", self.dense(x), self.constant([0, 0, HEADS, WIDTH // HEADS]))
        return self.op("Transpose", split, perm=order)

    def attention(self, x: str) -> str:
        products = self.op("MatMul", self.heads(x, [0, 2, 1, 3]), self.heads(x, [0, 2, 3, 1]))
        scores = self.op("Mul", products, self.constant(np.float32((WIDTH / HEADS) ** -0.5)))
        context = self.op("MatMul", self.op("Softmax", scores), self.heads(x, [0, 2, 1, 3]))
        joined = self.op("Transpose", context, perm=[0, 2, 1, 3])
        return self.dense(self.op("Reshape", joined, self.constant([0, 0, WIDTH])))

    def add_and_norm(self, x: str, y: str) -> str:
        total = self.op("Add", x, y)
        return self.op("LayerNormalization", total, self.weight(WIDTH), self.weight(WIDTH))

    def layer(self, x: str) -> str:
        x = self.add_and_norm(x, self.attention(x))
        hidden = self.op("Gelu", self.dense(x, columns=4 * WIDTH))
        return self.add_and_norm(x, self.dense(hidden, rows=4 * WIDTH))


def main() -> None:
    encoder, y = Encoder(), "x"
    for _ in range(int(sys.argv[1])):
        y = encoder.layer(y)
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "seq", WIDTH])
        for name in ["x", y]
    )
    graph = helper.make_graph(encoder.nodes, "encoder", [source], [result], encoder.constants)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), sys.argv[2])


if __name__ == "__main__":
    main()

"""Layers as anyshape's text. Weights are inputs, so that no artifact has to hold them."""

from __future__ import annotations

from typing import NamedTuple


class Node(NamedTuple):
    name: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return self.name


class Text:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.lines = ["anyshape 1"]

    def node(self, operation: str, *shape: int | str, dtype: str = "") -> Node:
        name, sizes = f"%v{len(self.lines)}", ", ".join(map(str, shape))
        self.lines.append(f"{name}: {dtype or self.dtype}[{sizes}] = {operation}")
        return Node(name, shape)

    def finish(self, output: Node) -> str:
        return "\n".join([*self.lines, f"output y = {output}", ""])

    def weight(self, *shape: int) -> Node:
        return self.node(f"input w{len(self.lines)}", *shape)

    def permute(self, x: Node, axes: list[int], dtype: str = "") -> Node:
        return self.node(f"transpose {x} axes {axes}", *(x.shape[n] for n in axes), dtype=dtype)

    def embed(self, ids: Node, count: int, width: int) -> Node:
        return self.node(f"gather {self.weight(count, width)}, {ids} axis 0", *ids.shape, width)

    def dense(self, x: Node, inputs: int, outputs: int) -> Node:
        product = self.node(f"matmul {x}, {self.weight(inputs, outputs)}", *x.shape[:-1], outputs)
        return self.add(product, self.weight(outputs))

    def attend(self, joined: Node, width: int, heads: int) -> Node:
        batch, seq, _ = joined.shape
        head = (batch, seq, heads, width // heads)

        def part(number: int, axes: list[int]) -> Node:
            span = f"starts [0, 0, {number * width}] steps [1, 1, 1]"
            flat = self.node(f"slice {joined} {span}", batch, seq, width)
            moved = self.permute(self.node(f"reshape {flat}", *head), axes)
            return self.node(f"cast {moved}", *moved.shape, dtype="f32")

        q, k, v = part(0, [0, 2, 1, 3]), part(1, [0, 2, 3, 1]), part(2, [0, 2, 1, 3])
        score = f"mul($0[i0, i1, i2, i3], f32({(width // heads) ** -0.5}))"
        wide = self.node(f"attention {q}, {k}, {v} score {score}", *q.shape, dtype="f32")
        context = self.permute(self.node(f"cast {wide}", *q.shape), [0, 2, 1, 3])
        return self.node(f"reshape {context}", batch, seq, width)

    def norm(self, x: Node, width: int) -> Node:
        normal = self.node(f"layer_norm {x} epsilon 1e-5", *x.shape)
        scaled = self.node(f"mul {normal}, {self.weight(width)}", *x.shape)
        return self.add(scaled, self.weight(width))

    def conv(self, x: Node, inputs: int, outputs: int, side: int, stride: int) -> Node:
        # This is the order that the compiler would give constant filters when it loads them.
        if inputs == 3:
            filters = self.permute(self.weight(inputs, side, side, outputs), [3, 0, 1, 2])
        else:
            filters = self.permute(self.weight(side, side, inputs, outputs), [3, 2, 0, 1])
        sizes = [f"({size} + {stride - 1})/{stride}" for size in x.shape[2:]]
        walk = f"strides {[stride] * 2} dilations [1, 1] before {[side // 2] * 2} groups 1"
        y = self.node(f"conv {x}, {filters} {walk}", x.shape[0], outputs, *sizes)
        return self.add(y, self.node(f"reshape {self.weight(outputs)}", outputs, 1, 1))

    def max_pool(self, x: Node) -> Node:
        batch, channels, rows, cols = x.shape
        row, col = "2*i2 + i4 - 1", "2*i3 + i5 - 1"
        inside = f"{row} >= 0 and {row} < {rows} and {col} >= 0 and {col} < {cols}"
        tap = f"if({inside}, $0[i0, i1, {row}, {col}], {self.dtype}(-inf))"
        window = f"compute {x} as reduce(max, i4 < 3: reduce(max, i5 < 3: {tap}))"
        return self.node(window, batch, channels, f"({rows} + 1)/2", f"({cols} + 1)/2")

    def mean_pool(self, x: Node) -> Node:
        mean = self.node(f"mean {x} axes [2, 3]", *x.shape[:2], 1, 1)
        return self.node(f"reshape {mean}", *x.shape[:2])

    def add(self, a: Node, b: Node) -> Node:
        return self.node(f"add {a}, {b}", *a.shape)

    def gelu(self, x: Node) -> Node:
        return self.node(f"gelu {x}", *x.shape)

    def relu(self, x: Node) -> Node:
        return self.node(f"max {x}, {self.node('fill 0')}", *x.shape)

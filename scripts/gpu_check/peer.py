"""The same networks in eager PyTorch, whose products come from cuBLAS and cuDNN."""

from __future__ import annotations

import importlib
import statistics
import time
from typing import Any

from . import networks
from .cases import Case, Sizes

SECONDS = 0.5


class Eager:
    """Makes its weights in the first call, and takes them in the same order afterwards."""

    def __init__(self, torch: Any, dtype: Any, device: str) -> None:
        self.torch, self.functions = torch, torch.nn.functional
        self.where = {"dtype": dtype, "device": device}
        self.weights: list[Any] = []
        self.used = 0

    def weight(self, *shape: int) -> Any:
        if self.used == len(self.weights):
            values = self.torch.rand(shape, **self.where) * 2 - 1
            values *= min(1, (3 * shape[0] / values.numel()) ** 0.5)
            self.weights.append(self.laid_out(values))
        self.used += 1
        return self.weights[self.used - 1]

    def laid_out(self, x: Any) -> Any:
        """cuDNN's tensor cores want the channels last."""
        if x.dim() == 4 and x.dtype != self.torch.float32:
            return x.contiguous(memory_format=self.torch.channels_last)
        return x

    def embed(self, ids: Any, count: int, width: int) -> Any:
        return self.functions.embedding(ids, self.weight(count, width))

    def dense(self, x: Any, inputs: int, outputs: int) -> Any:
        return self.functions.linear(x, self.weight(outputs, inputs), self.weight(outputs))

    def attend(self, joined: Any, width: int, heads: int) -> Any:
        q, k, v = joined.unflatten(2, (3, heads, width // heads)).permute(2, 0, 3, 1, 4)
        return self.functions.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def norm(self, x: Any, width: int) -> Any:
        return self.functions.layer_norm(x, (width,), self.weight(width), self.weight(width))

    def conv(self, x: Any, inputs: int, outputs: int, side: int, stride: int) -> Any:
        filters = self.weight(outputs, inputs, side, side)
        return self.functions.conv2d(x, filters, self.weight(outputs), stride, side // 2)

    def max_pool(self, x: Any) -> Any:
        return self.functions.max_pool2d(x, 3, 2, 1)

    def mean_pool(self, x: Any) -> Any:
        return x.mean((2, 3))

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def gelu(self, x: Any) -> Any:
        return self.functions.gelu(x)

    def relu(self, x: Any) -> Any:
        return x.relu()


def load() -> Any:
    """PyTorch, or None if it is missing or broken, or finds no GPU."""
    try:
        torch = importlib.import_module("torch")
        return torch if torch.cuda.is_available() else None
    except (ImportError, AttributeError, OSError):
        return None


def median_ms(torch: Any, case: Case, sizes: Sizes, device: str = "cuda") -> float:
    """As for anyshape, a call starts with its inputs on the device and ends when that is done."""
    torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[case.dtype]
    make = Eager(torch, dtype, device)
    if case.kind == "bert":
        x = torch.randint(16, (sizes["batch"], sizes["seq"]), device=device)
    elif case.kind == "resnet":
        x = make.laid_out(torch.rand(sizes["batch"], 3, sizes["rows"], sizes["cols"], **make.where))
    else:
        x = torch.rand(sizes["m"], sizes["k"], **make.where) * 2 - 1

    def call() -> float:
        make.used, start = 0, time.perf_counter()
        if case.kind == "matmul":
            torch.matmul(x, make.weight(sizes["k"], sizes["n"]))
        else:
            (networks.bert if case.kind == "bert" else networks.resnet)(make, x)
        getattr(torch, device).synchronize()
        return time.perf_counter() - start

    with torch.inference_mode():
        for _ in range(3):
            call()
        times, end = [call() for _ in range(5)], time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            times.append(call())
    return statistics.median(times) * 1e3

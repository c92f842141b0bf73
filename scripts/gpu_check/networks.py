"""The networks, in PyTorch. They have the shapes of well-known models, and seeded weights."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


class Weights:
    """Makes the weights in a network's first call, and gives them in the same order afterwards."""

    def __init__(self, dtype: torch.dtype, tensors: list[Tensor]) -> None:
        self.dtype, self.tensors, self.used = dtype, tensors, 0

    def __call__(self, *shape: int, gain: float = 1, mean: float = 0) -> Tensor:
        if self.used == len(self.tensors):
            values = torch.empty(shape).uniform_(-gain, gain)
            # A layer then keeps the size of its values.
            scale = (3 / values[0].numel()) ** 0.5 if len(shape) > 1 else 0.1
            self.tensors.append((values * scale + mean).to(self.dtype))
        self.used += 1
        return self.tensors[self.used - 1]

    def dense(self, x: Tensor, inputs: int, outputs: int, bias: bool = True) -> Tensor:
        return functional.linear(x, self(outputs, inputs), self(outputs) if bias else None)

    def norm(self, x: Tensor, width: int) -> Tensor:
        return functional.layer_norm(x, (width,), self(width, mean=1), self(width))

    def rms_norm(self, x: Tensor, width: int) -> Tensor:
        wide = x.float()
        normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
        return self(width, mean=1) * normal.to(x.dtype)

    def conv(
        self, x: Tensor, inputs: int, outputs: int, side: int = 1, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """Its batch norm is folded into the bias."""
        filters = self(outputs, inputs // groups, side, side)
        return functional.conv2d(x, filters, self(outputs), stride, side // 2, groups=groups)


def heads(x: Tensor, count: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], count, 64).transpose(1, 2)


def joined(x: Tensor, width: int) -> Tensor:
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], width)


def matmul(make: Weights, x: Tensor) -> list[Tensor]:
    return [make.dense(x, 4096, 4096, bias=False)]


def attention(make: Weights, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [functional.scaled_dot_product_attention(q, k, v)]


def bert(make: Weights, ids: Tensor) -> list[Tensor]:
    """BERT-base. The token 0 is padding."""
    mask = ((ids == 0).to(make.dtype) * torch.finfo(make.dtype).min)[:, None, None]
    x = make.norm(functional.embedding(ids, make(30522, 768)), 768)
    for _ in range(12):
        q, k, v = (heads(make.dense(x, 768, 768), 12) for _ in range(3))
        context = joined(functional.scaled_dot_product_attention(q, k, v, mask), 768)
        x = make.norm(x + make.dense(context, 768, 768), 768)
        x = make.norm(x + make.dense(functional.gelu(make.dense(x, 768, 3072)), 3072, 768), 768)
    return [x]


LLAMA_LAYERS = 4


def llama(make: Weights, ids: Tensor, *past: Tensor) -> list[Tensor]:
    """Llama 3.2 1B, with a quarter of its layers and of its vocabulary."""
    x, outputs = functional.embedding(ids, make(32000, 2048)), []
    places = torch.arange(past[0].shape[2] + ids.shape[1], device=ids.device)
    own = places[past[0].shape[2] :, None]
    angles = own * 1e4 ** (torch.arange(64, device=ids.device) % 32 / -32)
    mask = (places > own).to(make.dtype) * torch.finfo(make.dtype).min
    cos, sin = angles.cos().to(make.dtype), angles.sin().to(make.dtype)

    def turned(x: Tensor) -> Tensor:
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    def shared(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, 4, -1, -1).reshape(x.shape[0], 32, x.shape[2], 64)

    for layer in range(LLAMA_LAYERS):
        y = make.rms_norm(x, 2048)
        q, k, v = (heads(make.dense(y, 2048, 64 * n, bias=False), n) for n in (32, 8, 8))
        k, v = torch.cat([past[2 * layer], turned(k)], 2), torch.cat([past[2 * layer + 1], v], 2)
        outputs += [k, v]
        y = functional.scaled_dot_product_attention(turned(q), shared(k), shared(v), mask)
        x = x + make.dense(joined(y, 2048), 2048, 2048, bias=False)
        y = make.rms_norm(x, 2048)
        gate, up = (make.dense(y, 2048, 8192, bias=False) for _ in range(2))
        x = x + make.dense(functional.silu(gate) * up, 8192, 2048, bias=False)
    return [make.dense(make.rms_norm(x[:, -1], 2048), 2048, 32000, bias=False), *outputs]


def resnet(make: Weights, image: Tensor) -> list[Tensor]:
    """ResNet-50."""
    x, channels = functional.max_pool2d(make.conv(image, 3, 64, 7, 2).relu(), 3, 2, 1), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = make.conv(make.conv(x, channels, width).relu(), width, width, 3, stride).relu()
            skipped = make.conv(x, channels, 4 * width, 1, stride) if block == 0 else x
            x, channels = (make.conv(y, width, 4 * width) + skipped).relu(), 4 * width
    return [make.dense(x.mean((2, 3)), channels, 1000)]


def mobilenet(make: Weights, image: Tensor) -> list[Tensor]:
    """MobileNetV2."""
    x, channels = functional.relu6(make.conv(image, 3, 32, 3, 2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, stride in stages:
        for block in range(blocks):
            wide = channels if width == 16 else 6 * channels
            y = x if width == 16 else functional.relu6(make.conv(x, channels, wide))
            y = functional.relu6(make.conv(y, wide, wide, 3, 1 if block else stride, groups=wide))
            y = make.conv(y, wide, width)
            x, channels = x + y if block else y, width
    return [make.dense(functional.relu6(make.conv(x, channels, 1280)).mean((2, 3)), 1280, 1000)]

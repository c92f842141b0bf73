"""The timed networks, written once in terms of layers that anyshape and PyTorch each provide."""

from typing import Protocol, TypeVar

T = TypeVar("T")

WIDTH, HEADS, VOCABULARY = 768, 12, 30522


class Layers(Protocol[T]):
    """Each layer makes its own weights."""

    def embed(self, ids: T, count: int, width: int) -> T: ...
    def dense(self, x: T, inputs: int, outputs: int) -> T: ...
    def attend(self, joined: T, width: int, heads: int) -> T: ...
    def norm(self, x: T, width: int) -> T: ...
    def conv(self, x: T, inputs: int, outputs: int, side: int, stride: int) -> T: ...
    def max_pool(self, x: T) -> T: ...
    def mean_pool(self, x: T) -> T: ...
    def add(self, a: T, b: T) -> T: ...
    def gelu(self, x: T) -> T: ...
    def relu(self, x: T) -> T: ...


def bert(make: Layers[T], ids: T) -> T:
    """The shapes of BERT-base, with queries, keys and values from one product."""
    x = make.norm(make.embed(ids, VOCABULARY, WIDTH), WIDTH)
    for _ in range(12):
        context = make.attend(make.dense(x, WIDTH, 3 * WIDTH), WIDTH, HEADS)
        x = make.norm(make.add(x, make.dense(context, WIDTH, WIDTH)), WIDTH)
        hidden = make.gelu(make.dense(x, WIDTH, 4 * WIDTH))
        x = make.norm(make.add(x, make.dense(hidden, 4 * WIDTH, WIDTH)), WIDTH)
    return x


def resnet(make: Layers[T], image: T) -> T:
    """The shapes of ResNet-50, with each batch norm folded into a bias."""
    x, channels = make.max_pool(make.relu(make.conv(image, 3, 64, 7, 2))), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = make.relu(make.conv(x, channels, width, 1, 1))
            y = make.relu(make.conv(y, width, width, 3, stride))
            y = make.conv(y, width, 4 * width, 1, 1)
            skipped = make.conv(x, channels, 4 * width, 1, stride) if block == 0 else x
            x, channels = make.relu(make.add(y, skipped)), 4 * width
    return make.dense(make.mean_pool(x), channels, 1000)

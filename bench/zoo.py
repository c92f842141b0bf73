"""Exports one of 15 architectures, with inputs at two shapes. Most have seeded weights."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from torch import nn

from bench import architectures, inputs
from bench.inputs import Feed, ids, normal
from bench.models import Sizes, export

Shape = tuple[int, ...]
ANY_IMAGE = {0: "batch", 2: "height", 3: "width"}


def first_output(net: Any, *tensors: Any) -> Any:
    result = net(*tensors)
    return result if isinstance(result, torch.Tensor) else result[0]


def store(folder: Path, calls: list[Feed]) -> None:
    for feed in calls:
        inputs.write(folder, "x".join(map(str, next(iter(feed.values())).shape)), feed)


def plain(folder: Path, net: Any, sizes: Sizes, sample: Feed, *calls: Feed) -> None:
    export(folder, net, first_output, sample, sizes, ["y"])
    store(folder, list(calls))


def images(folder: Path, net: Any, *shapes: Shape, sizes: dict[int, str] = ANY_IMAGE) -> None:
    # Seeded batch norms get real statistics, so that values neither vanish nor explode.
    sample = normal(4, 3, *((256, 288) if 2 in sizes else shapes[0][1:]))
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.7)
    with torch.no_grad():
        net.train()(torch.from_numpy(sample))
    calls = ({"x": normal(batch, 3, *image)} for batch, *image in shapes)
    plain(folder, net, {"x": sizes}, {"x": sample}, *calls)


def texts(folder: Path, net: Any, *shapes: Shape) -> None:
    def feed(batch: int, length: int) -> Feed:
        return {k: v for k, v in inputs.sentences(batch, length).items() if k != "token_type_ids"}

    sizes = {name: {0: "batch", 1: "seq"} for name in feed(2, 19)}
    plain(folder, net, sizes, feed(2, 19), *(feed(*shape) for shape in shapes))


def from_timm(name: str, folder: Path) -> None:
    images(folder, timm.create_model(name), (1, 224, 224), (2, 320, 416))


def swin_tiny(folder: Path) -> None:
    net = timm.create_model("swin_tiny_patch4_window7_224")
    images(folder, net, (1, 224, 224), (3, 224, 224), sizes={0: "batch"})


def detector(folder: Path) -> None:
    images(folder, architectures.Detector(), (1, 384, 640), (2, 320, 320))


def segformer(folder: Path) -> None:
    net = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    images(folder, net, (1, 256, 256), (1, 384, 512))


def upscaler(folder: Path) -> None:
    body = [layer for _ in range(6) for layer in (nn.Conv2d(24, 24, 3, padding=1), nn.PReLU(24))]
    end = [nn.Conv2d(24, 12, 3, padding=1), nn.PixelShuffle(2), nn.Conv2d(3, 3, 3, padding=1)]
    net = nn.Sequential(nn.Conv2d(3, 24, 5, padding=2), *body, *end)
    images(folder, net, (1, 120, 160), (1, 360, 640))


def whisper_encoder(folder: Path) -> None:
    net = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    sample, call = ({"mel": 0.5 * normal(batch, 80, 3000)} for batch in (2, 1))
    plain(folder, net, {"mel": {0: "batch"}}, sample, call)


def t5_encoder(folder: Path) -> None:
    net = transformers.T5EncoderModel.from_pretrained(
        "google-t5/t5-small", attn_implementation="eager"
    )
    texts(folder, net, (1, 24), (4, 200))


def deberta(folder: Path) -> None:
    config = transformers.DebertaV2Config(
        vocab_size=30000,
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    texts(folder, transformers.DebertaV2Model(config), (1, 24), (2, 300))


def modernbert(folder: Path) -> None:
    config = transformers.ModernBertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=6, intermediate_size=576
    )
    texts(folder, transformers.ModernBertModel(config), (1, 24), (1, 2000))


def bilstm(folder: Path) -> None:
    net = architectures.Recurrent(nn.LSTM(80, 256, 2, batch_first=True, bidirectional=True), 512)
    # The older exporter writes recurrent layers as ONNX's own operators.
    names: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "frames"}}}
    torch.onnx.export(
        net.eval(), (torch.randn(1, 200, 80),), folder / "model.onnx", dynamo=False, **names
    )
    store(folder, [{"x": normal(1, 200, 80)}, {"x": normal(16, 50, 80)}])


def ranker(folder: Path) -> None:
    def call(batch: int, length: int) -> Feed:
        return {
            "dense": normal(batch, 13),
            "ids": ids(batch, 26, 0, 20000),
            "history": ids(batch, length, 0, 20000),
        }

    sizes = {"dense": {0: "batch"}, "ids": {0: "batch"}, "history": {0: "batch", 1: "length"}}
    plain(folder, architectures.Ranker(), sizes, call(3, 7), call(1, 20), call(500, 50))


def graph_net(folder: Path) -> None:
    def call(nodes: int, edges: int) -> Feed:
        return {"x": normal(nodes, 64), "edges": ids(2, edges, 0, nodes)}

    sizes = {"x": {0: "nodes"}, "edges": {1: "edges"}}
    plain(folder, architectures.GraphNet(), sizes, call(9, 21), call(40, 90), call(5000, 60000))


def magika(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as wheels:
        download = ["download", "--quiet", "--no-deps", "--dest", wheels, "magika==1.0.3"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(wheels).iterdir())) as wheel:
            (folder / "model.onnx").write_bytes(
                wheel.read("magika/models/standard_v3_3/model.onnx")
            )
    store(folder, [{"bytes": ids(batch, 2048, 0, 257).astype(np.int32)} for batch in (1, 16)])


def make(name: str, folder: Path) -> None:
    own = [swin_tiny, detector, segformer, upscaler, whisper_encoder, t5_encoder, deberta]
    own += [modernbert, bilstm, ranker, graph_net, magika]
    makers: dict[str, Callable[[Path], None]] = {maker.__name__: maker for maker in own}
    torch.manual_seed(0)
    makers.get(name, partial(from_timm, name))(folder)

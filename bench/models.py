"""Downloads or exports one model, with inputs: python -m bench.models DIR/NAME."""

import shutil
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from bench import inputs
from bench.inputs import Feed

Sizes = dict[str, dict[int, str]]


def export(
    folder: Path,
    model: Any,
    forward: Callable[..., Any],
    sample: Feed,
    sizes: Sizes,
    outputs: list[str],
) -> None:
    # Imported late, because the downloaded models do without it.
    import torch

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> Any:
            return forward(self.model, *tensors)

    module = Positional()
    module.model = model
    torch.onnx.export(
        module.eval(),
        tuple(torch.from_numpy(array) for array in sample.values()),
        folder / "model.onnx",
        input_names=list(sample),
        output_names=outputs,
        dynamic_shapes=(tuple(sizes[name] for name in sample),),
        verbose=False,
    )


def minilm(folder: Path) -> None:
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(file, folder / "model.onnx")
    inputs.write_sentences(folder, [(1, 7), (1, 33), (1, 128), (8, 61), (2, 384)])


def piper(folder: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), folder / "model.onnx")
    for length in [3, 41, 130]:
        feed: Feed = {
            "input": inputs.ids(1, length, 3, 120),
            "input_lengths": np.array([length]),
            # Without noise, every engine makes a sound of the same length.
            "scales": np.array([0, 1, 0], np.float32),
        }
        inputs.write(folder, f"1x{length}", feed)


def bert(folder: Path) -> None:
    from transformers import AutoModel

    def forward(model: Any, ids: Any, mask: Any, types: Any) -> Any:
        return model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state

    model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    sample = inputs.sentences(2, 19)
    sizes = {name: {0: "batch", 1: "seq"} for name in sample}
    export(folder, model, forward, sample, sizes, ["last_hidden_state"])
    inputs.write_sentences(folder, [(1, 13), (1, 128), (4, 77), (1, 512)])


def resnet50(folder: Path) -> None:
    from transformers import AutoModelForImageClassification

    def images(batch: int, height: int, width: int) -> Feed:
        return {"pixel_values": inputs.normal(batch, 3, height, width)}

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    sizes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export(folder, model, lambda net, x: net(x).logits, images(2, 224, 256), sizes, ["logits"])
    for shape in [(1, 224, 224), (4, 160, 192), (1, 333, 487)]:
        inputs.write(folder, "x".join(map(str, shape)), images(*shape))


def smollm2(folder: Path, kept: int = 1) -> None:
    """`kept` is how many rows of logits are computed, where 0 is all. The last is the output."""
    from transformers import AutoModelForCausalLM, DynamicCache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config = model.config
    slots = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ["key", "value"]]

    def step(batch: int, new: int, past: int) -> Feed:
        cached = 0.3 * inputs.normal(batch, config.num_key_value_heads, past, config.head_dim)
        return {
            "input_ids": inputs.ids(batch, new),
            "attention_mask": np.ones((batch, past + new), np.int64),
            **{f"past_key_values.{slot}": cached.copy() for slot in slots},
        }

    def forward(model: Any, ids: Any, mask: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        result = model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=kept)
        present = [tensor for layer in cache.layers for tensor in [layer.keys, layer.values]]
        return result.logits if kept else result.logits[:, -1:], *present

    sample = step(2, 5, 11)
    sizes = {name: {0: "batch", 2: "past"} for name in sample}
    sizes |= {"input_ids": {0: "batch", 1: "seq"}, "attention_mask": {0: "batch", 1: "total"}}
    export(folder, model, forward, sample, sizes, ["logits", *(f"present.{s}" for s in slots)])
    for batch, new, past in [(1, 93, 0), (1, 1, 100), (1, 1, 900), (4, 1, 50)]:
        inputs.write(folder, f"{batch}x{new}+{past}", step(batch, new, past))


def smollm2_sliced(folder: Path) -> None:
    smollm2(folder, kept=0)


def original(folder: Path) -> Path:
    """Gives a quantised model the inputs of the one that it is made from, and returns that one."""
    source = folder.with_name(folder.stem.partition("_")[0])
    for call in inputs.stored(source):
        shutil.copytree(call, folder / call.name, dirs_exist_ok=True)
    return source / "model.onnx"


def minilm_int8(folder: Path) -> None:
    """Dynamic quantisation, as published."""
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    shutil.copyfile(file, folder / "model.onnx")
    inputs.write_sentences(folder, [(1, 7), (1, 128), (8, 61)])


def quantise(source: Path, folder: Path) -> None:
    """Static quantisation with a scale for each channel, calibrated on the benchmark's inputs."""
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = map(inputs.read, inputs.stored(folder))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    settings = {"per_channel": True, "activation_type": QuantType.QUInt8}
    quantize_static(source, folder / "model.onnx", reader, **settings)


def resnet50_int8(folder: Path) -> None:
    quantise(original(folder), folder)


def mobilenet_int8(folder: Path) -> None:
    """MobileNetV2, with seeded weights."""
    import timm
    import torch

    torch.manual_seed(0)
    shapes = [(1, 224, 224), (4, 160, 192), (1, 480, 640)]
    import_module("bench.zoo").images(folder, timm.create_model("mobilenetv2_100"), *shapes)
    quantise(folder / "model.onnx", folder)
    (folder / "model.onnx.data").unlink(missing_ok=True)


def smollm2_int4(folder: Path) -> None:
    """MatMulNBits in blocks of 32. Accuracy level 4 lets it round activations to int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(original(folder))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "model.onnx")


def main() -> None:
    folder = Path(sys.argv[1])
    every: list[Callable[[Path], None]] = [minilm, piper, bert, resnet50, smollm2, smollm2_sliced]
    every += [minilm_int8, resnet50_int8, mobilenet_int8, smollm2_int4]
    makers = {make.__name__: make for make in every}
    # Renamed at the end, so that an interrupted export is not taken for a model.
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    if folder.name in makers:
        makers[folder.name](partial)
    else:
        # Imported late, because the other models do without timm.
        import_module("bench.zoo").make(folder.name, partial)
    partial.rename(folder)


if __name__ == "__main__":
    main()

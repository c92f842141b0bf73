"""Models from transformers and timm, each with five shapes, for `torch.compile`.

The first two shapes cover a batch of one and a larger one, which Dynamo traces apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import transformers


@dataclass
class Case:
    """`call(shape)` runs `module` on seeded inputs, and returns a tensor."""

    module: Any
    call: Callable[[tuple[int, ...]], Any]
    shapes: list[tuple[int, ...]]

    def compile(self, backend: Any) -> None:
        self.module.forward = torch.compile(self.module.forward, backend=backend, dynamic=True)


def _seeded() -> Any:
    return torch.Generator().manual_seed(0)


def _text(batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(1000, 20000, (batch, length), generator=_seeded())
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _floats(*shape: int) -> Any:
    return torch.randn(shape, generator=_seeded())


def bert() -> Case:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    shapes: list[tuple[int, ...]] = [(2, 33), (1, 128), (1, 16), (4, 64), (3, 100)]
    return Case(model, lambda shape: model(**_text(*shape)).last_hidden_state, shapes)


def distilgpt2() -> Case:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}

    def generate(shape: tuple[int, ...]) -> Any:
        text = _text(*shape)
        result = model.generate(**text, **options, output_logits=True, return_dict_in_generate=True)
        return torch.stack(result.logits)

    return Case(model, generate, [(2, 19), (1, 33), (1, 7), (3, 40), (1, 100)])


def t5() -> Case:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

    def call(shape: tuple[int, ...]) -> Any:
        batch, source, target = shape
        decoded = _text(batch, target)["input_ids"]
        return model(**_text(batch, source), decoder_input_ids=decoded, use_cache=False).logits

    return Case(model, call, [(2, 33, 9), (1, 128, 20), (1, 16, 5), (4, 64, 16), (3, 100, 40)])


def whisper_encoder() -> Case:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    shapes: list[tuple[int, ...]] = [(2,), (1,), (3,), (4,), (5,)]
    return Case(model, lambda shape: model(_floats(*shape, 80, 3000)).last_hidden_state, shapes)


def vit() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    shapes: list[tuple[int, ...]] = [(2,), (1,), (3,), (4,), (5,)]
    return Case(model, lambda shape: model(_floats(*shape, 3, 224, 224)).logits, shapes)


def resnet50() -> Case:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    shapes: list[tuple[int, ...]] = [
        (2, 192, 256),
        (1, 224, 288),
        (1, 224, 224),
        (4, 160, 160),
        (1, 321, 427),
    ]
    return Case(model, lambda shape: model(_floats(shape[0], 3, *shape[1:])), shapes)


CASES = {it.__name__: it for it in (bert, distilgpt2, t5, whisper_encoder, vit, resnet50)}

"""Measures a decoder in anyshape as llama.cpp's tools do: python -m bench.generate MODEL OPTIONS [IDS].

OPTIONS are those of `anyshape.load`, in JSON. It prints the tokens a second of a prefill and of
decoding, or with a file of token ids, their perplexity.
"""

import json
import statistics
import sys
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import inputs

PROMPT, GENERATED, CONTEXT, REPEATS = 512, 128, 512, 3


class Conversation:
    """A batch of sequences that grow together."""

    def __init__(self, model: Any) -> None:
        self.model, self.state, self.length = model, model.new_state(), 0

    def feed(self, ids: NDArray[np.int64]) -> Any:
        """Appends tokens, and returns the logits of the last."""
        self.length += ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((len(ids), self.length), np.int64)}
        return self.model.run(feed, state=self.state)["logits"][:, -1]


def tokens_a_second(model: Any, steps: int, length: int) -> float:
    def once() -> float:
        conversation, ids, start = Conversation(model), inputs.ids(1, length), perf_counter()
        for _ in range(steps):
            conversation.feed(ids)
        return steps * length / (perf_counter() - start)

    return statistics.mean([once() for _ in range(1 + REPEATS)][1:])


def perplexity(model: Any, chunks: NDArray[np.int64]) -> float:
    """Over the second half of each chunk, which is what llama-perplexity scores."""
    conversation, losses, fed = Conversation(model), [], 0
    for position in range(CONTEXT // 2 + 1, CONTEXT):
        logits = conversation.feed(chunks[:, fed:position]).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(chunks)), chunks[:, position]]
        losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
        fed = position
    return float(np.exp(np.mean(losses)))


def main() -> None:
    file, options, *ids = sys.argv[1:]
    bind = {"present.*": "past_key_values.*"}
    model = import_module("anyshape").load(file, bind=bind, backend="llvm", **json.loads(options))
    if ids:
        print(perplexity(model, np.load(ids[0]).reshape(-1, CONTEXT)))
    else:
        print(json.dumps([tokens_a_second(model, 1, PROMPT), tokens_a_second(model, GENERATED, 1)]))


if __name__ == "__main__":
    main()

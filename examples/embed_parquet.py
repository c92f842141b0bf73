"""Embeds the `text` column of Parquet files with Ray Data.

    pip install anyshape 'ray[data]' tokenizers huggingface_hub
    python examples/embed_parquet.py texts/ embeddings/ --artifact /shared/minilm.anyshape

The model is compiled once. Every worker maps that one artifact, so the workers on a machine share
its weights, and none compiles or pads beyond the longest text of a batch. On a cluster, the
artifact and the folders must be at paths that every machine sees.
"""

import argparse
import os
from typing import Any

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import anyshape

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
Batch = dict[str, NDArray[Any]]


class Embedder:
    def __init__(self, artifact: str, tokenizer: Tokenizer) -> None:
        # Ray gives each worker one core.
        self.model = anyshape.load(artifact, threads=1, share_weights=True)
        self.tokenizer = tokenizer

    def __call__(self, batch: Batch) -> Batch:
        encoded = self.tokenizer.encode_batch([text or "" for text in batch["text"]])
        ids = np.array([one.ids for one in encoded])
        mask = np.array([one.attention_mask for one in encoded])
        outputs = self.model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        sums = (outputs["last_hidden_state"] * mask[..., None].astype(np.float32)).sum(axis=1)
        return {**batch, "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Embeds the `text` column of Parquet files.")
    parser.add_argument("texts", type=os.path.abspath)
    parser.add_argument("embeddings", type=os.path.abspath)
    parser.add_argument("--artifact", type=os.path.abspath, default="minilm.anyshape")
    parser.add_argument("--workers", type=int, default=1, help="Ray needs one more core")
    args = parser.parse_args()

    levels = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    anyshape.compile(model, args.artifact, target_cpu=levels)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not ray.is_initialized():
        ray.init(include_dashboard=False)
    embedded = ray.data.read_parquet(args.texts).map_batches(
        Embedder,
        fn_constructor_args=(args.artifact, tokenizer),
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        batch_size=32,
        num_cpus=1,
    )
    embedded.write_parquet(args.embeddings)


if __name__ == "__main__":
    main()

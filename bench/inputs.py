"""Seeded inputs, and their files: MODEL/test_data_set_LABEL/input_N.pb, as in ONNX's tests."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]
PREFIX = "test_data_set_"


def write(parent: Path, label: str, feed: Feed) -> Path:
    folder = parent / f"{PREFIX}{label}"
    folder.mkdir(parents=True, exist_ok=True)
    for position, (name, array) in enumerate(feed.items()):
        tensor = onnx.numpy_helper.from_array(array, name)
        (folder / f"input_{position}.pb").write_bytes(tensor.SerializeToString())
    return folder


def read(folder: Path) -> Feed:
    tensors = (onnx.load_tensor(str(file)) for file in folder.glob("input_*.pb"))
    # OpenVINO copies an array on every call unless it is writable.
    return {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors}


def label(folder: Path) -> str:
    return folder.name.removeprefix(PREFIX)


def stored(parent: Path) -> list[Path]:
    """The folders of a model's calls, the smallest input first."""
    folders = sorted(parent.glob(f"{PREFIX}*"))
    return sorted(folders, key=lambda f: sum(file.stat().st_size for file in f.glob("input_*")))


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def ids(batch: int, length: int, low: int = 1000, high: int = 28000) -> NDArray[np.int64]:
    return np.random.default_rng([batch, length]).integers(low, high, (batch, length))


def sentences(batch: int, length: int) -> Feed:
    """Inputs for BERT-like encoders. Later rows are padded more, by up to half."""
    lengths = length - np.arange(batch) * length // (2 * batch)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {
        "input_ids": ids(batch, length) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }


def write_sentences(parent: Path, shapes: Iterable[tuple[int, int]]) -> list[Path]:
    return [write(parent, f"{n}x{length}", sentences(n, length)) for n, length in shapes]


def traffic(parent: Path) -> list[Path]:
    """48 calls of 1 to 3 sentences, each of another length from 4 to 99."""
    random = np.random.default_rng(0)
    lengths = random.choice(range(4, 100), 48, replace=False)
    return write_sentences(parent, ((int(random.integers(1, 4)), int(n)) for n in lengths))

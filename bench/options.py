"""The command line of `bench/run`. It is read before any package is installed."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
HOME = TARGET / "bench"
MODELS = ["minilm", "bert", "resnet50", "smollm2", "piper"]
ZOO = ["efficientnet_b0", "convnext_atto", "regnety_008", "swin_tiny", "detector", "segformer"]
ZOO += ["upscaler", "whisper_encoder", "t5_encoder", "deberta", "modernbert", "bilstm", "ranker"]
ZOO += ["graph_net", "magika"]
# Quantised copies of some of MODELS, with the same inputs.
QUANTISED = {"minilm": "minilm_int8", "resnet50": "resnet50_int8", "smollm2": "smollm2_int4"}
BF16_MODELS = ["minilm", "bert", "resnet50"]
TORCH_MODELS = ["bert", "distilgpt2", "t5", "whisper_encoder", "vit", "resnet50"]
PARTS = {
    "race": "time per call, beside ONNX Runtime and OpenVINO",
    "zoo": "15 more architectures, with a chart",
    "skipping": "padded batches, products with zeros, and the batcher",
    "operators": "each operator alone, beside ONNX Runtime, with the worst first",
    "first": "first calls at shapes never seen before",
    "load": "time until a model is ready",
    "length": "a plot of time against sequence length",
    "callers": "throughput and tail latency with concurrent callers",
    "memory": "peak memory, and the workspace after a very large call",
    "programs": "programs written with the builder, beside NumPy and SciPy",
    "depth": "compile time against the number of layers",
    "quantised": "models quantised to int8 and int4, beside the peers",
    "bf16": "--precision bf16, beside OpenVINO in bf16",
    "int16": "--precision int16, beside the peers in f32",
    "llama": "SmolLM2 at 8 and 4 bits beside llama.cpp, which must be on PATH",
    "generation": "beam search and concurrent requests, with llama.cpp if it is on PATH",
    "python": "the cost of a call from Python",
    "provider": "calls through ONNX Runtime with anyshape as its provider, and through the fallback",
    "torch": "torch.compile beside eager mode and Inductor, which needs a C++ compiler",
    "kernels": "the tutorial's hand-written matmuls, beside the template",
    "precision": "MiniLM in lower precisions: speed, and cosines on real sentences",
    "fixed": "generic kernels against a compile with all sizes fixed",
}


@dataclass
class Options:
    parts: list[str]
    only: list[str] | None
    operators: str
    models: Path
    python: Path | None
    rounds: int
    threads: int
    profile: str
    plot: Path

    @property
    def raced(self) -> list[str]:
        """The models of the parts `race`, `load` and `fixed`."""
        return [name for name in self.only or MODELS if name in MODELS]

    @property
    def zoo(self) -> list[str]:
        """The models of the part `zoo`."""
        return [name for name in self.only or ZOO if name in ZOO]

    @property
    def quantised(self) -> list[str]:
        """The models of the part `quantised`."""
        names = [QUANTISED[name] for name in self.raced if name in QUANTISED]
        return names if self.only else [*names, "mobilenet_int8"]

    @property
    def bf16(self) -> list[str]:
        """The models of the parts `bf16` and `int16`."""
        return [name for name in self.raced if name in BF16_MODELS]

    @property
    def torch(self) -> list[str]:
        """The models of the part `torch`."""
        return [name for name in self.only or TORCH_MODELS if name in TORCH_MODELS]

    def program(self, name: str) -> Path:
        return TARGET / ("debug" if self.profile == "dev" else self.profile) / name


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Prints anyshape's benchmarks as Markdown. Run it on an idle machine.",
        epilog="parts:\n" + "\n".join(f"  {name:11}{job}" for name, job in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add(
        "--only",
        action="append",
        choices=dict.fromkeys(MODELS + ZOO + TORCH_MODELS),
        help="limit parts of several models; repeatable",
    )
    add("--operators", default="", metavar="REGEX", help="limit the part of that name")
    add("--models", type=Path, default=HOME / "models", metavar="DIR", help="missing ones are made")
    add("--python", type=Path, metavar="VENV", help="use this environment, and install nothing")
    add("--rounds", type=positive, default=3, metavar="N", help="the best counts; default: 3")
    add("--threads", type=positive, default=2, metavar="N", help="default: 2")
    add("--profile", default="release", metavar="NAME", help="Cargo's profile; default: release")
    add("--plot", type=Path, default=HOME / "length.svg", metavar="FILE", help="where it is drawn")
    options = Options(**vars(parser.parse_args()))
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(PARTS)}")
    options.parts = options.parts or list(PARTS)
    return options

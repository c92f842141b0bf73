"""Installs packages, fetches models and builds programs, and then starts the measurements."""

import os
import subprocess
import sys
from pathlib import Path

from bench.options import HOME, QUANTISED, ROOT, Options, parse

PEERS = ["onnx==1.24.0", "onnxruntime==1.32.0", "huggingface_hub==2.8.0", "scipy==1.17.1"]
PEERS += ["tokenizers==0.23.3"]
# Its dependencies are NumPy, which the others bring, and a telemetry client.
OPENVINO = ["--no-deps", "openvino==2026.5.1"]
EXPORTERS = ["torch==2.16.0", "transformers==5.27.1", "onnxscript==0.7.2", "timm==1.0.31"]
EXPORTERS += ["gguf==0.19.0"]
DOWNLOADED = {"minilm", "minilm_int8", "piper"}


def call(*command: str | Path) -> None:
    """Runs a command with its output on standard error, since standard output is for the tables."""
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def missing_models(options: Options) -> list[str]:
    needs = {"depth": [], "operators": [], "programs": [], "memory": ["bert"], "bf16": options.bf16}
    # A quantised model is made from its original, whose name sorts before its own.
    needs["quantised"] = [*options.quantised, *(n for n in options.raced if n in QUANTISED)]
    needs |= dict.fromkeys(["first", "length", "callers", "python", "precision"], ["minilm"])
    needs |= {"torch": [], "kernels": []}
    needs |= {"zoo": options.zoo, "skipping": ["minilm", "t5_encoder", "smollm2_sliced"]}
    needs |= {"load": options.raced + options.zoo, "int16": options.bf16, "llama": ["smollm2"]}
    names = {name for part in options.parts for name in needs.get(part, options.raced)}
    return sorted(name for name in names if not (options.models / name).is_dir())


def environment(options: Options, exports: bool) -> Path:
    """Returns a Python that has the packages, after installing them if needed."""
    if options.python:
        return options.python / "bin/python" if options.python.is_dir() else options.python
    python = HOME / "venv/bin/python"
    if not python.exists():
        call(sys.executable, "-m", "venv", HOME / "venv")
    for packages in [PEERS + EXPORTERS if exports else PEERS, OPENVINO]:
        call(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages)
    return python


def main() -> None:
    options = parse()
    missing = missing_models(options)
    needs_torch = {"llama", "generation", "torch"} & {*options.parts} or not DOWNLOADED.issuperset(
        missing
    )
    python = environment(options, exports=bool(needs_torch))
    for name in missing:
        call(python, "-m", "bench.models", options.models / name)
    build = ["cargo", "build", "--profile", options.profile, "-p", "anyshape"]
    call(*build, "-p", "anyshape-bench", "--manifest-path", ROOT / "Cargo.toml")
    os.execv(python, [str(python), "-m", "bench.measure", *sys.argv[1:]])


if __name__ == "__main__":
    main()

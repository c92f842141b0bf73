"""Checks and times the CUDA path against PyTorch.

prepare   On any machine with Rust: writes a folder with the Python package, libLLVM and this script.
run       On a machine with a GPU, PyTorch and onnx. In that folder it needs nothing else.
"""

from __future__ import annotations

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HOME = Path(__file__).resolve().parent.parent

# Both are carried compressed.
NATIVE, LLVM = "_native.abi3.so", "libLLVM-22.so"


def compress(source: Path, target: Path) -> None:
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2}]
    target.write_bytes(lzma.compress(source.read_bytes(), filters=filters))


def prepare(folder: Path) -> None:
    build = "cargo build --release --workspace --lib --message-format json-render-diagnostics"
    built = subprocess.check_output(build.split(), cwd=HOME.parent).splitlines()
    files = (name for line in built for name in json.loads(line).get("filenames", []))
    native = next(name for name in files if name.endswith("lib_native.so"))
    skipped = shutil.ignore_patterns("__pycache__", "*.so")
    for source in [HOME / "gpu_check", HOME.parent / "python/anyshape"]:
        shutil.copytree(source, folder / source.name, ignore=skipped, dirs_exist_ok=True)
    shutil.copy(HOME / "gpu-check", folder)
    with tempfile.NamedTemporaryFile() as stripped:
        subprocess.run(["strip", "-o", stripped.name, native], check=True)
        compress(Path(stripped.name), folder / f"{NATIVE}.xz")
    # This takes minutes, so an earlier one is kept.
    if not (folder / f"{LLVM}.xz").exists():
        sysroot = Path(subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip())
        compress(max(sysroot.glob("lib/libLLVM.so.*")), folder / f"{LLVM}.xz")
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    print(f"wrote {folder}: {size / 1e6:.0f} MB")


def unpack() -> None:
    for name in (NATIVE, LLVM):
        packed, target = HOME / f"{name}.xz", HOME / "anyshape" / name
        if packed.exists() and not target.exists():
            target.write_bytes(lzma.decompress(packed.read_bytes()))


def main() -> None:
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, formatter_class=plain)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("-o", "--output", type=Path, help="the folder, or the results as JSON")
    parser.add_argument("--target", default="cuda", help="what to compile for")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    args = parser.parse_args()
    if args.step == "prepare":
        return prepare(args.output or HOME.parent / "target/gpu-check")
    unpack()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from . import race

    sys.exit(not race.run(args.target, args.only, args.output))


main()

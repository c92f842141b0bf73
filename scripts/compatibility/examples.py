"""Builds and runs the old commit's examples in Rust, C and Python."""

import re
import shlex
import sys
from pathlib import Path

from checkout import ROOT

from . import fixtures
from .session import BUILT, Session


def check_rust(session: Session, source: Path, folder: Path) -> None:
    """Runs an example with the required arguments that its own comment shows."""
    title, program = f"examples/{source.name}", folder / source.stem
    shown = re.search(rf"--example {source.stem} -- ([^`[\n]*)", source.read_text())
    # The examples keep their downloads in target/models under this folder.
    command = session.rustc(source, program)
    if session.run(f"{title} compiles", command, folder, CARGO_MANIFEST_DIR=str(ROOT)):
        arguments = shlex.split(shown[1] if shown else "")
        if extra := session.example_arguments.get(source.stem):
            arguments.append(extra)
        session.run(f"{title} runs", [program, *arguments], folder)


def check_c(session: Session, source: Path, folder: Path) -> None:
    """The new header checks source compatibility, and the old one binary compatibility."""
    artifact = session.old / "runtime/tests/stored/version1.anyshape"
    for age, tree in [("old", session.old), ("new", ROOT)]:
        title, program = f"capi/examples/{source.name} with the {age} header", folder / age
        command: list[str | Path] = ["cc", "-Werror", f"-I{tree}/capi/include", source]
        command += [BUILT / "libanyshape_c.a", "-lpthread", "-ldl", "-lm", "-s", "-o", program]
        if session.run(f"{title} compiles", command, folder):
            session.run(f"{title} runs", [program, artifact, "1", "7", "128"], folder)


def check_operator(session: Session, source: Path, folder: Path) -> None:
    """Builds a library of native operators, in C with the old header, and registers it."""
    title, library = f"plugin/examples/{source.name}", folder / f"lib{source.stem}.so"
    command: list[str | Path] = ["cc", "-shared", "-fPIC", f"-I{session.old}/plugin/include"]
    command += [source, "-lm", "-o", library]
    if source.suffix == ".rs":
        command = session.rustc(source, library, "--crate-type=cdylib")
    if session.run(f"{title} compiles", command, folder):
        run: list[str | Path] = ["anyshape", "run", "model.onnx", "--inputs", "sample"]
        session.run(f"{title} loads", [*run, "--ops", library], folder)


def check(session: Session) -> None:
    for pattern, checker in [
        ("examples/*.rs", check_rust),
        ("capi/examples/*.c", check_c),
        ("plugin/examples/*.*", check_operator),
    ]:
        for source in sorted(session.old.glob(pattern)):
            checker(session, source, fixtures.new_folder())
    # The test gives this example a Ray that stays on the loopback address.
    test: list[str | Path] = [sys.executable, "-m", "pytest", "python/tests/test_ray.py"]
    variables = {"ANYSHAPE_EXAMPLES": str(session.old / "examples"), "CI": "1"}
    session.run("examples/embed_parquet.py runs", test, ROOT, **variables)

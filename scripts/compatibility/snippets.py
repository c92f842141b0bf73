"""Runs the fenced code blocks of the old commit's user docs."""

import doctest
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import fixtures
from .names import code_words, excused_text
from .session import BUILT, Session

# Variables that fragments of code use without defining them.
RUST_PRELUDE = """
    let x = anyshape::Tensor::new(&[1, 7, 64], &[0.5f32; 7 * 64])?;
    let next_model = anyshape::Model::load("model.onnx")?;
"""
PYTHON_PRELUDE = """
import numpy, anyshape
x, memory = numpy.load("x.npy"), numpy.empty((1, 7, 64), "float32")
ids = mask = numpy.ones((1, 3), "int64")
"""

# Changes that make a command line quick and independent of the hardware, and give it inputs.
SUBSTITUTIONS = [
    (r"^cargo run --release -- ", "anyshape "),
    (r"--seconds \d+", "--seconds 1"),
    (r"--target cuda(?= |$)", "--target cuda-sim"),
    (r"^anyshape run (?!.*--(at|input))", "anyshape run --inputs sample "),
]


@dataclass
class Snippet:
    title: str
    language: str
    code: str


def snippets(session: Session) -> Iterator[Snippet]:
    for page in session.pages:
        text = page.read_text()
        for block in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, block.start()) + 1
            yield Snippet(f"{page.relative_to(session.old)}:{line}", block[1], block[2])


def check_rust(session: Session, snippet: Snippet, folder: Path) -> None:
    # As in a doctest, `# ` hides a line from the reader.
    code = re.sub(r"^# ", "", snippet.code, flags=re.MULTILINE)
    body = f"{code}?;" if code.rstrip().endswith("(())") else code
    result = "Result<(), Box<dyn std::error::Error>>"
    source, program = folder / "snippet.rs", folder / "snippet"
    source.write_text(f"fn main() -> {result} {{ {RUST_PRELUDE} {{ {body} }} Ok(()) }}")
    if not session.run(f"{snippet.title} compiles", session.rustc(source, program), folder):
        return
    if "Target::Cuda" in code:
        session.skip(f"{snippet.title} runs", "it needs a GPU")
    else:
        session.run(f"{snippet.title} runs", [program], folder)
    program.unlink()


def check_python(session: Session, snippet: Snippet, folder: Path) -> None:
    code = snippet.code
    methods = set(re.findall(r"\.(\w+)\(\)", code))
    if code.startswith(">>>") and methods & code_words(excused_text(session)):
        session.skip(f"what {snippet.title} prints", "CHANGELOG.md lists it")
        code = doctest.script_from_examples(code)
    elif code.startswith(">>>"):
        (folder / "transcript.txt").write_text(code)
        code = """import doctest
assert not doctest.testfile("transcript.txt", False, globs=globals()).failed"""
    session.run(snippet.title, [sys.executable, "-c", PYTHON_PRELUDE + code], folder)


def check_shell(session: Session, snippet: Snippet, folder: Path) -> None:
    is_transcript = snippet.code.startswith("$ ")
    for line in snippet.code.splitlines():
        if is_transcript and not line.startswith("$ "):
            continue
        command = line.removeprefix("$ ").partition(" #")[0].strip()
        title = f"{snippet.title} `{command}`"
        for pattern, replacement in SUBSTITUTIONS:
            command = re.sub(pattern, replacement, command)
        if command.startswith("cd ") and (folder / command[3:]).is_dir():
            folder /= command[3:]
            fixtures.write(folder)
        elif command.startswith(("anyshape ", "make ")):
            session.run(title, ["sh", "-c", command], folder, PYTHON=sys.executable)
        else:
            session.skip(title, "it builds or tests the repository, or runs an example")


def check_model(session: Session, snippet: Snippet, folder: Path) -> None:
    (folder / "snippet.any").write_text(snippet.code)
    defines_operators = "\noperator " in snippet.code
    arguments = ["model.onnx", "--ops", "snippet.any"] if defines_operators else ["snippet.any"]
    session.run(snippet.title, ["anyshape", "compile", *arguments], folder)


def check(session: Session) -> None:
    assert session.libraries, "the build gave no libraries"
    checkers = {"rust": check_rust, "python": check_python, "sh": check_shell}
    # A page shows a file of operators, and then a command that names it.
    operators = ""
    for snippet in snippets(session):
        checker = checkers.get(snippet.language)
        if snippet.code.startswith("$ "):
            checker = check_shell
        elif re.match(r"anyshape \d+\n", snippet.code):
            checker, operators = check_model, snippet.code
        if checker is None:
            continue
        folder = fixtures.new_folder(snippet.code)
        (folder / "examples").symlink_to(session.old / "examples")
        for name in re.findall(r"--ops (\w+\.any)", snippet.code):
            (folder / name).write_text(operators)
        compile_artifact = [str(BUILT / "anyshape"), "compile", "model.onnx"]
        subprocess.run(compile_artifact, cwd=folder, capture_output=True, check=True)
        checker(session, snippet, folder)

"""What the checks share: the old commit's files, this tree's build, and the count of results."""

import json
import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

from checkout import ROOT, TARGET

WORK = TARGET / "compatibility"
BUILT = TARGET / "debug"

# These pages are for contributors, and promise users nothing.
INTERNAL_PAGES = {"architecture.md", "testing.md"}

# The crates that examples and code in the docs may name.
CRATES = "anyshape anyshape_runtime anyshape_plugin nalgebra ndarray tokenizers ureq".split()


class Session:
    """One comparison of this tree with the source tree `old`."""

    def __init__(self, old: Path, example_arguments: dict[str, str]) -> None:
        self.old = old
        self.example_arguments = example_arguments
        self.passed = 0
        self.failed: list[str] = []

    @property
    def pages(self) -> list[Path]:
        """The old commit's user docs."""
        pages = [self.old / "README.md", *sorted(self.old.glob("docs/*.md"))]
        return [page for page in pages if page.name not in INTERNAL_PAGES]

    @cached_property
    def libraries(self) -> dict[str, str]:
        """Builds this tree as scripts/test does, and returns the rlib of each of `CRATES`."""
        command = "cargo build --workspace --lib --bins --tests".split()
        command += ["--message-format", "json-render-diagnostics"]
        printed = subprocess.check_output(command, cwd=ROOT, text=True)
        native = ROOT / "python/anyshape/_native.abi3.so"
        native.unlink(missing_ok=True)
        shutil.copy(BUILT / "lib_native.so", native)
        return {
            message["target"]["name"]: file
            for message in map(json.loads, printed.splitlines())
            for file in message.get("filenames", [])
            if file.endswith(".rlib") and message["target"]["name"] in CRATES
        }

    def rustc(self, source: Path, output: Path, *flags: str) -> list[str | Path]:
        """The command that compiles `source` against this tree."""
        externs = [f"--extern={name}={file}" for name, file in self.libraries.items()]
        flags += ("--edition=2024", "--cap-lints=allow", "-Cstrip=debuginfo", f"-L{BUILT}/deps")
        return ["rustc", source, "-o", output, *externs, *flags]

    def record(self, title: str, problem: str | None) -> bool:
        """Reports one check, which passed if there is no `problem`."""
        print(f"ok      {title}" if problem is None else f"FAILED  {title}\n{problem}", flush=True)
        if problem is None:
            self.passed += 1
        else:
            self.failed.append(title)
        return problem is None

    def skip(self, title: str, why: str) -> None:
        print(f"skipped {title}: {why}", flush=True)

    def run(self, title: str, command: list[str | Path], folder: Path, **variables: str) -> bool:
        """Checks that `command` succeeds, with this tree's `anyshape` first on the path.

        As in the tests, a failed download is a failure only in CI.
        """
        assert self.libraries, "the build gave no libraries"
        variables["PATH"] = f"{BUILT}:{os.environ['PATH']}"
        environment = os.environ | variables
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode and "cannot download" in done.stderr and not environment.get("CI"):
            self.skip(title, f"NOT TESTED: {done.stderr.splitlines()[-1]}")
            return False
        return self.record(title, (done.stdout + done.stderr)[-3000:] if done.returncode else None)

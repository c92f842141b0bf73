"""Unpacks the source of a commit under target/, for scripts that compare it with this tree."""

import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


def git(*arguments: str) -> str:
    """Runs git in this repository and returns what it prints."""
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def checkout(commit: str) -> Path:
    """Returns a folder with the files of `commit`. The folder's name is the commit's hash."""
    tree = TARGET / "checkouts" / git("rev-parse", "--verify", f"{commit}^{{commit}}")
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=tree.parent))
        archive = subprocess.check_output(["git", "archive", tree.name], cwd=ROOT)
        # Fresh times make cargo rebuild what an earlier commit left in a shared build folder.
        subprocess.run(["tar", "--extract", "--touch"], cwd=partial, input=archive, check=True)
        partial.rename(tree)
    return tree

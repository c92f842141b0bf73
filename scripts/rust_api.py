"""Lists the public Rust API of a source tree, from rustdoc's JSON output."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

from checkout import ROOT, TARGET

PUBLIC_CRATES = ["anyshape", "anyshape_runtime", "anyshape_plugin"]

# The path before an item of any of the workspace's crates.
OWN_PATH = r"anyshape\w*::(?:[a-z_0-9]+::)*"

# Only rustdoc gets RUSTC_BOOTSTRAP, since cargo would rebuild dependencies if it saw the variable.
RUSTDOC = """#!/bin/sh
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format json --cap-lints allow
"""


def write_rustdoc_json(tree: Path, target: Path) -> Path:
    """Documents each library of `tree`, and returns the folder that has a JSON file for each."""
    wrapper = TARGET / "list-api/rustdoc"
    wrapper.parent.mkdir(parents=True, exist_ok=True)
    wrapper.write_text(RUSTDOC)
    wrapper.chmod(0o755)
    command = ["cargo", "doc", "--quiet", "--workspace", "--no-deps", "--lib"]
    variables = {"RUSTDOC": str(wrapper), "CARGO_TARGET_DIR": str(target)}
    subprocess.run(command, cwd=tree, env=os.environ | variables, check=True)
    return target / "doc"


@cache
def items(json_file: Path) -> list[str]:
    """One line for each public item of a crate. A re-export from another crate is only named."""
    command: list[str | Path] = ["cargo", "run", "--quiet", "--locked"]
    command += ["--manifest-path", ROOT / "scripts/list-api/Cargo.toml"]
    command += ["--target-dir", TARGET / "list-api", json_file]
    return subprocess.check_output(command, text=True).splitlines()


def subject(line: str) -> str:
    """The name of the workspace's type, trait or function that a line of a listing belongs to."""
    if not line.startswith("impl"):
        found = re.match(rf"(?:#\[.*?\] )*pub (?:\w+ )*(?:&(?:'\w+ )?)?{OWN_PATH}(\w+)", line)
        return found[1] if found else ""
    head = line.partition(" where ")[0]
    # An impl for a foreign type belongs to the last of the workspace's names that it mentions.
    names = re.findall(rf" for &?{OWN_PATH}(\w+)", head) or re.findall(rf"{OWN_PATH}(\w+)", head)
    return str(names[-1]) if names else ""


def reexports(folder: Path, crate: str) -> dict[str, tuple[str, str]]:
    """The items that `crate` takes from the workspace's others, by the names that it gives them.

    Each has the crate that defines it, and its name there.
    """
    document = json.loads((folder / f"{crate}.json").read_text())
    uses = [item["inner"]["use"] for item in document["index"].values() if "use" in item["inner"]]
    paths = [(it["name"], document["paths"].get(str(it["id"]), {}).get("path", [])) for it in uses]
    return {
        name: (path[0], path[-1])
        for name, path in sorted(paths)
        if len(path) > 1 and path[0] != crate and path[0].startswith("anyshape")
    }


def lines_of(folder: Path, crate: str, name: str, alias: str) -> list[str]:
    """The lines of the listing of `crate` that belong to the item `name`, which they call `alias`."""
    lines = (line for line in items(folder / f"{crate}.json") if subject(line) == name)
    return [re.sub(rf"({OWN_PATH}){name}\b", rf"\g<1>{alias}", line) for line in lines]


def listing(folder: Path, crate: str) -> list[str]:
    """The public API of `crate`, including what it re-exports from internal crates.

    Paths within other crates of the workspace are left out, so that moving an item changes nothing.
    """
    lines = list(items(folder / f"{crate}.json"))
    for alias, (source, name) in reexports(folder, crate).items():
        if source not in PUBLIC_CRATES:
            lines += lines_of(folder, source, name, alias)
    return [re.sub(rf"(?!{crate}::){OWN_PATH}", "", line) for line in lines]

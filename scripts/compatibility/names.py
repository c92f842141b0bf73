"""Checks that the Rust items and command-line flags that the old docs name are unchanged.

A break is excused if a line that CHANGELOG.md has gained since names the item.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from checkout import ROOT, TARGET
from rust_api import OWN_PATH, PUBLIC_CRATES, lines_of, reexports, write_rustdoc_json

from .session import BUILT, WORK, Session

SEMVER_CHECKS = "cargo-semver-checks@0.51.0"


def code_words(markdown: str) -> set[str]:
    """The identifiers and flags within the code spans and code blocks of a page."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", markdown, re.DOTALL))
    return set(re.findall(r"--[a-z][\w-]*|\w+", code))


def promised_names(session: Session) -> set[str]:
    shown = set().union(*(code_words(page.read_text()) for page in session.pages))
    for example in session.old.glob("**/examples/*.rs"):
        shown |= set(re.findall(r"\w+", example.read_text()))
    return shown


def excused_text(session: Session) -> str:
    old = session.old / "CHANGELOG.md"
    known = old.read_text().splitlines() if old.exists() else []
    lines = (ROOT / "CHANGELOG.md").read_text().splitlines()
    return "\n".join(line for line in lines if line not in known)


def old_rustdoc_json(session: Session) -> Path:
    folder = WORK / "rustdoc" / session.old.name
    if not folder.exists():
        shutil.copytree(write_rustdoc_json(session.old, WORK / "build"), folder)
    return folder


def semver_breaks(old: Path, new: Path) -> list[str]:
    """One line for each break that cargo-semver-checks finds between two rustdoc JSON files."""
    tool = TARGET / "tools/bin/cargo-semver-checks"
    install = ["cargo", "install", "--quiet", "--debug", "--locked", SEMVER_CHECKS]
    variables = os.environ | {"CARGO_PROFILE_DEV_DEBUG": "false"}
    subprocess.run([*install, "--root", str(TARGET / "tools")], cwd="/", env=variables, check=True)
    command: list[str | Path] = [tool, "semver-checks", "--release-type=minor", "--color=never"]
    command += ["--baseline-rustdoc", old, "--current-rustdoc", new]
    done = subprocess.run(command, capture_output=True, text=True)
    sections = re.findall(
        r"^--- failure (\w+).*?^Failed in:\n(.*?)(?:\n\n|\Z)", done.stdout, re.M | re.S
    )
    if done.returncode and not sections:
        raise RuntimeError(f"cargo-semver-checks failed:\n{done.stderr}")
    # A struct with a public field that this lint finds fails another lint too.
    sections = [it for it in sections if it[0] != "tuple_struct_to_plain_struct"]
    return [f"{line.strip()} ({lint})" for lint, lines in sections for line in lines.splitlines()]


def reexport_breaks(old: Path, new: Path, crate: str) -> list[str]:
    """The lost lines of the listing for items that are defined in another crate, before or now.

    cargo-semver-checks looks at one crate, so it cannot see into these. An item that stays in one
    public crate is checked with that crate.
    """
    sources = [reexports(folder, crate) for folder in (old, new)]
    lost = []
    for name in sorted({*sources[0], *sources[1]}):
        origins = [known.get(name, (crate, name)) for known in sources]
        if origins[0] == origins[1] and origins[0][0] in PUBLIC_CRATES:
            continue
        before, now = (
            {re.sub(OWN_PATH, "", line) for line in lines_of(folder, *origin, name)}
            for folder, origin in zip((old, new), origins)
        )
        lost += sorted(before - now)
    return lost


def item_path(line: str) -> list[str]:
    """The names of the item that a line reports: a type, and perhaps its method or variant."""
    line = re.sub(OWN_PATH, "", line)
    found = re.search(r"\b[A-Z]\w*(?:<[^>]*>)?(?:::?\w+|\.\w+)?", line)
    if re.match(r"(pub fn|function|pub mod|mod|macro|pub use) [a-z]", line) or not found:
        return re.findall(r"\w+", line.removeprefix("pub "))[1:2]
    return re.findall(r"\w+", re.sub(r"<.*>", "", found[0]))


def check_rust(session: Session) -> None:
    promised, excused = promised_names(session), code_words(excused_text(session))
    old, new = old_rustdoc_json(session), write_rustdoc_json(ROOT, TARGET)
    for crate in PUBLIC_CRATES:
        breaks = semver_breaks(old / f"{crate}.json", new / f"{crate}.json")
        # It takes an item that is now re-exported from another crate for a missing one.
        moved = [[name] for name in reexports(new, crate)]
        breaks = [line for line in breaks if item_path(line) not in moved]
        problems = []
        for line in breaks + reexport_breaks(old, new, crate):
            path = item_path(line)
            if not promised.issuperset(path[-1:]):
                session.skip(line, "the docs did not show it")
            elif excused.issuperset(path):
                session.skip(line, "CHANGELOG.md lists it")
            else:
                problems.append(line)
        session.record(f"the Rust API of {crate}", "\n".join(problems) or None)


def check_flags(session: Session) -> None:
    def help_text(*command: str) -> str:
        return subprocess.check_output([BUILT / "anyshape", *command, "--help"], text=True)

    assert session.libraries, "the build gave no libraries"
    page = (session.old / "docs/cli.md").read_text()
    commands = re.findall(r"^  ([a-z-]+)  ", help_text(), re.MULTILINE)
    texts = " ".join(help_text(command) for command in commands if command != "help")
    offered = {*commands, *re.findall(r"--[a-z][\w-]*", texts)}
    shown = {word for word in code_words(page) if word.startswith("--")}
    shown |= set(re.findall(r"^\| `([a-z][a-z-]*)[ `]", page, re.MULTILINE))
    missing = " ".join(sorted(shown - offered))
    session.record(f"{len(shown)} commands and flags of docs/cli.md", missing or None)


def check(session: Session) -> None:
    check_flags(session)
    check_rust(session)

"""Checks that the code in a commit's user docs and examples still works against this tree."""

import argparse
import shutil
import sys

from checkout import checkout

from . import examples, names, snippets
from .session import WORK, Session

PARTS = {
    "docs": snippets.check,
    "examples": examples.check,
    "names": names.check,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-compatibility", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; repeatable")
    parser.add_argument(
        "--argument",
        action="append",
        default=[],
        metavar="EXAMPLE=TEXT",
        help="give a Rust example one more argument, as in generate=model.onnx; repeatable",
    )
    arguments = parser.parse_args()
    shutil.rmtree(WORK / "runs", ignore_errors=True)
    session = Session(
        checkout(arguments.commit), dict(it.split("=", 1) for it in arguments.argument)
    )
    for part in arguments.only or PARTS:
        PARTS[part](session)
    print(f"{session.passed} passed, {len(session.failed)} failed")
    if session.failed:
        sys.exit("failed:\n  " + "\n  ".join(session.failed))


if __name__ == "__main__":
    main()

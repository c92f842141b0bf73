"""Runs the chosen parts, once everything that they need is in place."""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from bench import machine
from bench.engines import Bench, Failed
from bench.options import HOME, parse


def main() -> None:
    options = parse()
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        os.environ["ANYSHAPE_CACHE_DIR"] = f"{scratch}/cache"
        print(machine.describe(options), end="\n\n", flush=True)
        failed = []
        for part in options.parts:
            try:
                import_module(f"bench.parts.{part}").run(Bench(options, Path(scratch)))
            except Failed as error:
                print(error, file=sys.stderr)
                failed.append(part)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

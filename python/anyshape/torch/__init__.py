"""anyshape for PyTorch. `torch.compile(model, backend="anyshape")` finds it without this import."""

from ._backend import backend
from ._custom import custom_op
from ._report import REPORT

__all__ = ["backend", "custom_op", "stats", "summary", "wait_until_optimized"]


def stats() -> dict[str, int]:
    """Counts for this process.

    They are of Dynamo's `graphs`, their `nodes`, the `fallbacks` among those that PyTorch runs, our
    `programs`, and the `compiles` of those that the disk cache did not have.
    """
    counts = {name: REPORT.counts[name] for name in ("graphs", "nodes", "programs", "compiles")}
    return counts | {"fallbacks": REPORT.fallbacks.total()}


def summary() -> str:
    """Describes how many nodes run in anyshape, and which operators run in PyTorch and why."""
    counts = stats()
    ours = counts["nodes"] - counts["fallbacks"]
    lines = [f"anyshape: {ours} of {counts['nodes']} nodes, in {counts['graphs']} graphs"]
    lines += (
        f"PyTorch: {count} of {name}: {why}"
        for (name, why), count in REPORT.fallbacks.most_common()
    )
    return "\n".join(lines)


def wait_until_optimized() -> None:
    """Waits until LLVM's code has replaced Cranelift's in every program. Only the speed changes."""
    for model in [*REPORT.models]:
        model.wait_until_optimized()

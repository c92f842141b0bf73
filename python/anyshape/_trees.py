"""Flattens nested tuples, lists and dicts, which traced functions take and return."""

from collections.abc import Hashable, Iterator
from typing import Any


def flatten(tree: Any, name: str, leaves: dict[str, Any]) -> Hashable:
    """Puts each leaf in `leaves` under its path from `name`, and returns the structure."""
    if isinstance(tree, dict):
        paths = [f"{name}.{key}" if name else str(key) for key in tree]
        parts = (flatten(it, path, leaves) for it, path in zip(tree.values(), paths))
        return dict, tuple(tree), tuple(parts)
    if isinstance(tree, tuple | list):
        parts = (flatten(it, f"{name}.{at}", leaves) for at, it in enumerate(tree))
        return type(tree), None, tuple(parts)
    # The keys `1` and `"1"` give one path.
    while name in leaves:
        name += "_"
    leaves[name] = tree
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [unflatten(part, leaves) for part in parts]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)

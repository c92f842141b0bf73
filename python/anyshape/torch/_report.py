"""The record of what the back end has compiled in this process, and what it has left to PyTorch."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._model import Model


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    # How many nodes PyTorch runs, by their operator and the reason.
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    models: weakref.WeakSet[Model] = field(default_factory=weakref.WeakSet)

    def add_graph(self, nodes: int, fallbacks: Iterable[tuple[str, str]]) -> None:
        self.counts.update(graphs=1, nodes=nodes)
        self.fallbacks.update(fallbacks)

    def add_model(self, model: Model) -> None:
        self.counts.update(programs=1, compiles=model.stats()["compiles"])
        self.models.add(model)


REPORT = Report()

"""The back end that `torch.compile(backend="anyshape")` calls for each graph that Dynamo captures."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .._errors import OptionsError
from .._options import OF_ANY_PART, normalised
from . import _decompositions
from ._partition import Partition
from ._program import Program
from ._report import REPORT

# The others name a model's inputs and sizes, which Dynamo chooses, or a GPU.
_OPTIONS = (OF_ANY_PART | {"keep_f32", "layer_precision"}) - {
    "target",
    "device",
    "tf32",
    "ops",
    "onnx_only",
}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Any:
    """Compiles a graph from Dynamo. `options` are those of `anyshape.load` that do not name inputs."""
    chosen = normalised({"threads": torch.get_num_threads(), "cache": True, **(options or {})})
    for option in sorted(chosen.keys() - _OPTIONS):
        raise OptionsError(f"`torch.compile` does not take `{option}`; it takes {sorted(_OPTIONS)}")
    if mode is not None:
        raise OptionsError(f"`mode={mode!r}` is for Inductor; give anyshape `options` instead")
    if _needs_gradients(module):
        _warn_of_gradients()
        REPORT.add_graph(1, [("a whole graph", "it needs gradients")])
        return module.forward
    compiler = functools.partial(_compile, options=chosen)
    with _decompositions.keeping_layers_whole():
        trace = aot_autograd(fw_compiler=compiler, decompositions=_decompositions.table())
        return trace(module, example_inputs)


def _needs_gradients(module: GraphModule) -> bool:
    """Whether autograd records any operator of the graph or its bodies."""
    graphs = (it.graph for it in module.modules() if isinstance(it, GraphModule))
    values = (
        it.meta.get("example_value")
        for graph in graphs
        for it in graph.nodes
        if it.op.startswith("call")
    )
    return any(getattr(it, "grad_fn", None) is not None for it in tree_leaves([*values]))


@functools.cache
def _warn_of_gradients() -> None:
    advice = "call the model under `torch.no_grad()` or `torch.inference_mode()`"
    warnings.warn(
        f"anyshape computes no gradients, so this call runs in PyTorch; {advice}", stacklevel=1
    )


def _compile(module: GraphModule, _: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compiles a functional graph. AOTAutograd applies its updates and rebuilds its aliases."""
    about, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    weights = {
        inputs[at] for at in about.static_input_indices if not about.input_info[at].mutates_data
    }
    partition = Partition(module)
    REPORT.add_graph(
        len(partition.calls), ((str(it.target), why) for it, why in partition.refused.items())
    )
    return make_boxed_func(partition.stitch(lambda stage: Program(stage, weights, options)).forward)

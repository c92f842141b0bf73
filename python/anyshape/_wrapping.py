"""Lets ONNX Runtime load a model that has nodes of the user's anyshape operators.

It refuses an operator that it has no schema for. So each such node is wrapped in an EPContext node,
which may have any inputs and outputs, and which the provider unwraps. ONNX Runtime cannot infer the
types of those outputs, so they are stated.
"""

from typing import Any

import onnx
from onnx import helper

from . import _native
from ._arrays import TYPES
from ._errors import UnsupportedError
from ._foreign import CPU, OrtSettings, new_session

# An initializer with more elements decides no shape, so a trial can do without them.
_SMALL = 1024


def wrap_own_operators(
    model: onnx.ModelProto, source: _native.Source, options: dict[str, Any], settings: OrtSettings
) -> None:
    if not options.get("ops"):
        return
    lacked, still = ({it[0] for it in source.unsupported(given, False)} for given in ({}, options))
    graph, wrapped = model.graph, list[onnx.ValueInfoProto]()
    others: list[onnx.NodeProto] = []
    # Some exporters put a Constant after its users.
    for node in sorted(graph.node, key=lambda it: it.op_type != "Constant"):
        if ".".join(filter(None, [node.domain, node.op_type])) not in lacked - still:
            others.append(node)
            continue
        operands = _operand_types(model, others, wrapped, node, settings)
        results = _result_types(model, node, operands, options)
        wrapped += results
        attributes = {"source": "anyshape.operator", "ep_cache_context": node.SerializeToString()}
        node.CopyFrom(
            helper.make_node(
                "EPContext", node.input, node.output, node.name, domain="com.microsoft"
            )
        )
        node.attribute.extend(helper.make_attribute(*it) for it in attributes.items())
    types = {it.name: it.type for it in wrapped}
    for value in [*graph.value_info, *graph.output]:
        if value.name in types:
            value.type.CopyFrom(types.pop(value.name))
    graph.value_info.extend(helper.make_value_info(*it) for it in types.items())
    if wrapped and all(it.domain != "com.microsoft" for it in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)


def _trial(model: onnx.ModelProto, nodes: Any, inputs: Any, outputs: Any) -> bytes:
    """A model of some of the nodes, in which large initializers are inputs."""
    graph = onnx.GraphProto(name="trial", node=nodes, input=inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for stored in model.graph.initializer:
        if stored.ByteSize() <= _SMALL and not stored.external_data:
            graph.initializer.append(stored)
        else:
            graph.input.append(
                helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims)
            )
    same = {name: getattr(model, name) for name in ["ir_version", "opset_import", "functions"]}
    return bytes(onnx.ModelProto(graph=graph, **same).SerializeToString())


def _operand_types(
    model: onnx.ModelProto,
    earlier: list[onnx.NodeProto],
    wrapped: list[onnx.ValueInfoProto],
    node: onnx.NodeProto,
    settings: OrtSettings,
) -> list[onnx.ValueInfoProto]:
    """Has ONNX Runtime infer the types of a node's operands, from the nodes before it."""
    stored = {"", *(it.name for it in model.graph.initializer)}
    names = [name for name in dict.fromkeys(node.input) if name not in stored]
    if not names:
        return []
    trial, options = _trial(model, earlier, [*model.graph.input, *wrapped], names), settings.bare()
    numbers = {f"tensor({name})": number for _, name, number in TYPES.values()}
    try:
        found = new_session(trial, options, [CPU]).outputs_meta
        sizes = [[size if isinstance(size, int) else None for size in it.shape] for it in found]
        return [
            helper.make_tensor_value_info(it.name, numbers[it.type], shape)
            for it, shape in zip(found, sizes)
        ]
    except Exception as error:
        problem = f"cannot infer the operand types of {node.op_type} `{node.name or node.output[0]}`: {error}"
        raise UnsupportedError(problem) from error


def _result_types(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    operands: list[onnx.ValueInfoProto],
    options: dict[str, Any],
) -> list[onnx.ValueInfoProto]:
    """Has anyshape infer the types of a node's results."""
    trial = _trial(model, [node], operands, filter(None, node.output))
    alone = _native.Source(trial, {"onnx_only": True}, True).load({"ops": options["ops"]}, None)
    results = []
    for name, dtype, shape, _ in alone.outputs:
        if dtype is None:
            raise UnsupportedError(f"cannot infer the type of `{name}` before the first call")
        sizes = None if shape is None else [it if isinstance(it, int) else None for it in shape]
        results.append(helper.make_tensor_value_info(name, TYPES[dtype][2], sizes))
    return results

"""In Dynamo's graph, a 4-bit linear layer of bitsandbytes or torchao becomes `linear(x, unpack(...))`.

All other rules then see a plain GEMM. A library's `autograd.Function` goes only if its backward is just what
autograd derives for that.
"""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from coda_compile.ops.unpack import TORCHAO, unpack
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, callable_of, example
from coda_compile.passes.graph.guards import has_rows
from coda_compile.passes.graph.nodes import arg
from coda_compile.torch_internals import (
    enable_python_dispatcher,
    inductor_config,
    is_subgraph,
    set_grad_enabled,
)

_TORCHAO_PARTS = "quantized_data", "quantized_scalers", "quantization_factor", "nf4", "scaler_mean"
_NESTED_BLOCK = 256  # which `gemm_4bit` takes for granted


class _Weight(NamedTuple):
    """As `unpack` takes it; but torchao's tensor holds its own statistics."""

    packed: Node
    statistics: tuple[Node, ...]
    form: str
    shape: tuple[int, ...]
    blocks: tuple[int, ...]


class _Linear(NamedTuple):
    x: Node
    weight: _Weight
    bias: Node | None


def open_linears(graph: Graph, context: Context) -> None:
    # Freezing would store the weights unpacked. Inductor first shows each subgraph on its own.
    if inductor_config.freezing or is_subgraph(graph) or dynamo_graphs.is_transformed(graph):
        return
    opened = []
    for block, outer in list(dynamo_graphs.with_blocks(graph)):
        for call in list(block.nodes):
            with context.attempt(call):
                found = _of_function(call) if _is_function(call) else _of_call(call, {})
                if found and _pays(found, context):
                    _replace(call, found, graph, outer, context)
                    opened.append(block)
    if opened:
        dynamo_graphs.drop_unread_inputs(graph)
        for block in dict.fromkeys([graph, *opened]):
            block.owning_module.recompile()


def _pays(linear: _Linear, context: Context) -> bool:
    """For decoding, a library has kernels that read the packed weight."""
    rows = example(linear.x).numel() // linear.weight.shape[1]
    return torch.is_grad_enabled() or has_rows(rows, context.options.min_rows)


def _is_function(node: Node) -> bool:
    return node.op == "call_function" and nodes.op_name(node) == "autograd_function_apply"


def _arguments(node: Any, name: str) -> dict[str, Any] | None:
    """By name, if the node calls this operator of bitsandbytes."""
    if not isinstance(node, Node) or str(node.target) != f"bitsandbytes.{name}.default":
        return None
    schema: Any = node.target._schema  # type: ignore[union-attr]
    return {x.name: arg(node, place, x.name) for place, x in enumerate(schema.arguments)}


def _numbers(sizes: Any) -> tuple[int, ...]:
    """A weight's sizes do not change, even if Dynamo allows for that."""
    values: Any = map_arg(sizes, example)
    return tuple(map(int, values))


def _is_method(node: Any, name: str) -> bool:
    return isinstance(node, Node) and (node.op, node.target) == ("call_method", name)


def _source(node: Any, given: Outer, views: bool = False) -> Any:
    """Outside of the `Function`, and before calls that change nothing, or with `views`, only the shape."""
    while node in given or _is_method(node, "to") or (views and _is_method(node, "view")):
        inner = given.get(node) or arg(node, 0)
        before, after = example(inner), example(node)
        if node not in given and (before.dtype, before.device) != (after.dtype, after.device):
            break
        node = inner
    return node


def _is_nf4(node: Any) -> bool:
    value: Any = example(node) if isinstance(node, Node) and node.op == "placeholder" else None
    is_torchaos = type(value).__name__ == "NF4Tensor" and type(value).__module__.startswith("torchao.")
    return is_torchaos and value.dim() == 2 and value.is_contiguous() and not value.requires_grad


def _unpacked(node: Any, given: Outer) -> _Weight | None:
    """Match a weight that its library dequantises."""
    if _is_method(node, "to") and example(node).dtype in nodes.FLOATS:
        node = arg(node, 0)
    if _is_nf4(whole := _source(node, given)):
        value = example(whole)
        return _Weight(
            whole, (), TORCHAO, tuple(map(int, value.shape)), (value.block_size, value.scaler_block_size)
        )
    if not (call := _arguments(node, "dequantize_4bit")):
        return None
    statistics, blocks = [total := call["absmax"]], [call["blocksize"]]
    if total.target is operator.iadd and (inner := _arguments(arg(total, 0), "dequantize_blockwise")):
        statistics, blocks = (
            [inner["A"], inner["absmax"], inner["code"], arg(total, 1)],
            [*blocks, inner["blocksize"]],
        )
    return _weight(call["A"], statistics, call["quant_type"], call["shape"], blocks, given)


def _weight(
    packed: Node, statistics: list[Node], form: str, shape: Any, blocks: Any, given: Outer
) -> _Weight:
    own = tuple(_source(x, given) for x in statistics)
    return _Weight(_source(packed, given, views=True), own, form, _numbers(shape), _numbers(blocks))


def _of_call(node: Node, given: Outer) -> _Linear | None:
    if call := _arguments(node, "gemm_4bit"):
        statistics, blocks = [call["absmax"]], [call["blocksize"]]
        if call["absmax_8bit"]:
            statistics = [call["absmax_8bit"], *statistics, call["absmax_code"], call["absmax_offset"]]
            blocks.append(_NESTED_BLOCK)
        weight = _weight(call["B"], statistics, call["quant_type"], call["shapeB"], blocks, given)
        return _Linear(given.get(call["A"], call["A"]), weight, given.get(call["bias"], call["bias"]))
    if node.target is F.linear and (found := _unpacked(arg(node, 1, "weight"), given)):
        x, bias = arg(node, 0, "input"), arg(node, 2, "bias")
        return _Linear(given.get(x, x), found, given.get(bias, bias)) if found.form == TORCHAO else None
    return None


def _of_function(call: Node) -> _Linear | None:
    forward, backward = (
        operator.attrgetter(arg(call, i).target)(call.graph.owning_module).graph for i in (0, 1)
    )
    inputs: Any = call.args[2:]
    given = dict(zip(forward.find_nodes(op="placeholder"), inputs))
    results, saved = arg(forward.output_node(), 0)
    if not (isinstance(results, (tuple, list)) and results and (linear := _of_call(results[0], given))):
        return None
    incoming, *others = backward.find_nodes(op="placeholder")
    given |= dict(zip(reversed(others), reversed(saved)))
    gradients = dict(zip(inputs, arg(backward.output_node(), 0)))

    def is_plain(operand: Node) -> bool:
        gradient = gradients.get(operand)
        if not getattr(example(operand), "requires_grad", False):
            return gradient is None
        if gradient is None or arg(gradient, 0) is not incoming:
            return False
        if operand is linear.bias:
            return _is_method(gradient, "sum") and arg(gradient, 1) == 0
        is_product = gradient.target in (torch.matmul, operator.matmul)
        return operand is linear.x and is_product and _unpacked(arg(gradient, 1), given) == linear.weight

    read = [linear.x, linear.bias, linear.weight.packed, *linear.weight.statistics]
    is_whole = _has_only(forward, results[:1]) and _has_only(backward, filter(None, gradients.values()))
    gives_more = call.kwargs.get("non_differentiable_idx") or any(x.users and arg(x, 1) for x in call.users)
    if gives_more or not (
        is_whole and all(x.graph is call.graph for x in read if x) and all(map(is_plain, inputs))
    ):
        raise Decline("the 4-bit layer is in an autograd.Function that does more than its product")
    return linear


def _has_only(body: Graph, results: Any) -> bool:
    """Whether it makes nothing but these, and sizes."""
    needed = nodes.reach(results, lambda node: node.all_input_nodes)
    rest = (x for x in body.nodes if x.op.startswith("call") and x not in needed)
    return all(
        x.target is set_grad_enabled or isinstance(example(x), (int, torch.SymInt, torch.SymBool, torch.Size))
        for x in rest
    )


def _replace(call: Node, linear: _Linear, graph: Graph, outer: Outer, context: Context) -> None:
    block, (x, weight, bias) = call.graph, linear
    ends = [user for user in call.users if not arg(user, 1)] if _is_function(call) else [call]
    if not ends:
        return
    if any(example(part).device != example(x).device for part in (weight.packed, *weight.statistics)):
        raise Decline("the parts of the 4-bit weight are on several devices")

    def emit(target: Any, *args: Any) -> Node:
        with block.inserting_before(call):
            node = block.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args
            )
        with example(x).fake_mode, enable_python_dispatcher():
            node.meta = call.meta | {"example_value": callable_of(node)(*map_arg(args, example))}
        return node

    packed, *statistics = (
        _parts(weight.packed, graph, outer) if weight.form == TORCHAO else (weight.packed, *weight.statistics)
    )
    if example(packed).dtype != torch.uint8:
        packed = emit("view", packed, torch.uint8)
    unpacked = emit(unpack, packed, statistics, weight.form, weight.shape, weight.blocks, example(x).dtype)
    if weight.form == TORCHAO and bias:  # which autocast then leaves as it is
        result = emit(operator.add, emit(F.linear, x, unpacked), emit("to", bias, example(bias).dtype))
    else:
        result = emit(F.linear, x, unpacked, *filter(None, [bias and emit("to", bias, example(x).dtype)]))
    result = emit("to", result, example(ends[0]).dtype)
    context.rewrote(call, "4bit", "the weight is unpacked just before each GEMM, and never saved")
    for end in ends:
        result.meta["example_value"] = example(end)
        end.replace_all_uses_with(result)
    _erase(call)


def _parts(whole: Node, graph: Graph, outer: Outer) -> list[Node]:
    """Of torchao's tensor. They are read at the start of the graph, and passed to where it is used."""
    source, parts = whole, []
    while source in outer:
        source = outer[source]
    for name in _TORCHAO_PARTS:
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            part = graph.call_function(getattr, (source, name))
        part.meta["example_value"] = getattr(example(source), name)
        parts.append(
            dynamo_graphs.passed_in(part, dynamo_graphs.blocks_around(graph, whole.graph) or [], whole.graph)
        )
    return parts


def _erase(call: Node) -> None:
    """With a `Function`'s bodies, and the views that only it read."""
    graph, operands = call.graph, call.all_input_nodes
    for node in (*call.users, call):
        graph.erase_node(node)
    for node in (x for x in operands if not x.users and (x.op == "get_attr" or _is_method(x, "view"))):
        graph.erase_node(node)

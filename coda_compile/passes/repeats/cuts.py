"""Where Dynamo's graph may be cut in two.

No epilogue reaches across attention, so a cut after it costs no fusion. Checkpointed blocks are cut apart.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from coda_compile.passes.analysis import streams
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.torch_internals import (
    FakeTensor,
    attention_kernels,
    autocast_calls,
    inductor_config,
    is_written,
    memory_budget,
    set_attention_kernels,
    set_grad_enabled,
    tree_leaves,
)

_FEWEST_CUTS = 3
_LAYOUTS = {"getitem", "transpose", "permute", "contiguous", "reshape", "view", "flatten", "to", "type_as"}
_PRODUCTS = {"matmul", "bmm", "einsum"}
_SWITCHES = (set_grad_enabled, set_attention_kernels)
_IDLE = {"_log_api_usage_once", "_backend_from_string"}
ENTER, EXIT = autocast_calls


def may_cut(graph: Graph) -> bool:
    return len(list(_ends_of_blocks(graph))) >= _FEWEST_CUTS and not why_whole(graph)


def why_whole(graph: Graph) -> str | None:
    module: Any = graph.owning_module
    everything = [node for node, _ in dynamo_graphs.in_order(graph)]
    if inductor_config.triton.cudagraphs or inductor_config.freezing or inductor_config.cpp_wrapper:
        return "CUDA graphs, freezing and cpp_wrapper need the graph whole"
    if memory_budget(graph) < 1:
        return "a memory budget is shared out over the whole graph"
    if "DDPOptimizer" in str(getattr(module, "compile_subgraph_reason", "")) or list(module.parameters()):
        return "it is not a graph as Dynamo makes them"
    if torch.is_inference_mode_enabled() or dynamo_graphs.is_transformed(graph) or streams.odd_calls(graph):
        return "it uses inference mode, torch.func or several streams"
    if not all(_is_plain(example(x)) for x in graph.find_nodes(op="placeholder")):
        return "an input is neither a plain tensor nor a size"
    if any(isinstance(example(x), torch.SymFloat) or "as_strided" in nodes.op_name(x) for x in everything):
        return "it has a changing float, or reads strides"
    odd = next(filter(_changes_other_state, graph.nodes), None)
    return odd and f"{nodes.op_name(odd)} may change a global setting"


def _is_plain(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = type(value) in (FakeTensor, Tensor, nn.Parameter) and value.layout == torch.strided
        return is_dense and not free_unbacked_symbols(value)
    return isinstance(value, int) or (isinstance(value, torch.SymInt) and not free_unbacked_symbols(value))


def _changes_other_state(node: Node) -> bool:
    """A call that gives nothing, and takes nothing that it could write to or check."""
    is_known = node.target in (ENTER, EXIT, *_SWITCHES) or nodes.op_name(node) in _IDLE
    has_values = any(example(x) is not None for x in (node, *node.all_input_nodes))
    return node.op.startswith("call") and not (is_known or has_values or _is_block(node))


def _is_block(node: Node) -> bool:
    return nodes.op_name(node) == "tag_activation_checkpoint"


def _ends_of_blocks(graph: Graph) -> Iterator[Node]:
    """The last node of each attention, once its heads are side by side, and of each checkpointed block."""
    for node in graph.nodes:
        if _is_block(node):
            yield max(node.users, default=node)
        elif nodes.is_attention(node) or nodes.op_name(node) in _PRODUCTS:
            last = node
            while len(users := _readers(last)) == 1 and nodes.op_name(users[0]) in _LAYOUTS:
                (last,) = users
            ranks = [getattr(example(x), "ndim", 0) for x in (node, last)]
            if nodes.is_attention(node) or (ranks[0] == 4 and ranks[1] < 4):
                yield last


def _readers(node: Node) -> list[Node]:
    """Its users, but for those that only ask its size, and parts of it that nothing reads."""
    return [x for x in node.users if x.users and any(map(torch.is_tensor, tree_leaves(example(x))))]


def find(module: GraphModule) -> list[Node]:
    """The nodes after which a cut is exact: what crosses it is plain, and is never written to."""
    graph, ends = module.graph, set(_ends_of_blocks(module.graph))
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    has_writes = any(
        is_written(x) for node in calls for x in tree_leaves(example(node)) if torch.is_tensor(x)
    )

    def can_cross(node: Node) -> bool:
        value = example(node)
        if not isinstance(value, Tensor):
            return node.target is ENTER or _is_plain(value)
        # It crosses as a contiguous tensor, which a write could tell from the original.
        return _is_plain(value) and not is_written(value) and not (has_writes and not _is_contiguous(value))

    allowed = {kernel.name for kernel in attention_kernels()}
    found, live, kernels, grad_mode = [], dict[Node, Node](), allowed, torch.is_grad_enabled()
    for node in calls:
        live[node] = max((x for x in node.users if x.op != "output"), default=node)
        if node.target is set_grad_enabled:
            grad_mode = nodes.arg(node, 0)
        elif node.target is set_attention_kernels:
            kernels = {nodes.arg(name, 0) for name in nodes.arg(node, 0)}
        if node in ends and (grad_mode, kernels) == (torch.is_grad_enabled(), allowed):
            live = {x: last for x, last in live.items() if node < last}
            found += [node] * all(map(can_cross, live))
    return found


def _is_contiguous(value: Tensor) -> bool:
    expected = itertools.accumulate(value.shape[:0:-1], lambda a, b: a * b, initial=1)
    steps = zip(value.shape[::-1], value.stride()[::-1], expected)
    return all(nodes.same(size, 1) or nodes.same(stride, dense) for size, stride, dense in steps)

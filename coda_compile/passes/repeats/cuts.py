"""Where Dynamo's graph may be cut in two.

No epilogue reaches across attention, so a cut after it costs no fusion. Checkpointed blocks are cut apart.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from coda_compile.passes.analysis import streams, writes
from coda_compile.passes.cost import CostModel
from coda_compile.passes.graph import dynamo_graphs, nodes, tags
from coda_compile.passes.graph.dynamo_graphs import body_of, example
from coda_compile.torch_internals import (
    FakeTensor,
    OpOverload,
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
_LAYOUTS = {
    "getitem",
    "transpose",
    "permute",
    "contiguous",
    "clone",
    "reshape",
    "view",
    "flatten",
    "to",
    "type_as",
}
_PRODUCTS = {"matmul", "bmm", "einsum"}
_GEMMS = {"linear", "addmm", "mm", "matmul", "_grouped_mm"}
_SWITCHES = (set_grad_enabled, set_attention_kernels)
_IDLE = {"_log_api_usage_once", "_backend_from_string"}
# These change memory or autograd's state in ways that an example's version counter does not show.
_UNSEEN = re.compile(
    r"_foreach_.*_|_get_data_attr|data|.*(batch|instance)_norm.*|.*_mutation|register_hook|detach_|requires_grad_"
)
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
    written = [
        x
        for x in graph.find_nodes(op="placeholder")
        if torch.is_tensor(example(x)) and is_written(example(x))
    ]
    if any(map(_changes_unseen, everything)) or (written and writes.first_write(graph.nodes, written)):
        return "it may write to an input, or change a tensor's hooks or history"
    odd = next(filter(_changes_other_state, graph.nodes), None)
    return odd and f"{nodes.op_name(odd)} may change a global setting"


def _is_plain(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = type(value) in (FakeTensor, Tensor, nn.Parameter) and value.layout == torch.strided
        return is_dense and not free_unbacked_symbols(value)
    return isinstance(value, int) or (isinstance(value, torch.SymInt) and not free_unbacked_symbols(value))


def _changes_unseen(node: Node) -> bool:
    target: Any = node.target
    is_library = str(target).partition(".")[0] not in ("aten", "prims")
    overloads = [getattr(target, x) for x in target.overloads()] if hasattr(target, "overloads") else [target]
    is_mutable = is_library and any(isinstance(x, OpOverload) and x._schema.is_mutable for x in overloads)
    name = nodes.arg(node, 1) if target is getattr else nodes.op_name(node)
    return node.op.startswith("call") and bool(is_mutable or _UNSEEN.fullmatch(name))


def _changes_other_state(node: Node) -> bool:
    """A call that gives nothing, and takes nothing that it could write to or check."""
    is_known = node.target in (ENTER, EXIT, *_SWITCHES) or nodes.op_name(node) in _IDLE
    has_values = any(example(x) is not None for x in (node, *node.all_input_nodes))
    return node.op.startswith("call") and not (is_known or has_values or body_of(node))


def _ends_of_blocks(graph: Graph) -> Iterator[Node]:
    """The last node of each attention, once its heads are side by side, and of each checkpointed block."""
    for node in graph.nodes:
        if body_of(node):
            yield max(node.users, default=node)
        elif nodes.is_attention(node) or nodes.op_name(node) in _PRODUCTS:
            last = node
            while len(users := _readers(last)) == 1 and is_layout(users[0]):
                (last,) = users
            ranks = [getattr(example(x), "ndim", 0) for x in (node, last)]
            if nodes.is_attention(node) or (ranks[0] == 4 and ranks[1] < 4):
                yield last


def is_layout(node: Node) -> bool:
    """It only lays out or casts the elements of one tensor."""
    tensors = [x for x in node.all_input_nodes if torch.is_tensor(example(x))]
    return nodes.op_name(node) in _LAYOUTS and not (nodes.is_getitem(node) and len(tensors) > 1)


def _readers(node: Node) -> list[Node]:
    """Its users, but for those that only ask its size, and parts of it that nothing reads."""
    return [x for x in node.users if x.users and any(map(torch.is_tensor, tree_leaves(example(x))))]


def _ends_that_pay(graph: Graph, cost: CostModel) -> list[Node]:
    ends, flops = list(_ends_of_blocks(graph)), [0]
    for node in graph.nodes:
        flops[-1] += _gemm_flops(node)
        flops += [0] * (node in ends)
    return ends[:: cost.blocks_per_piece(flops, tags.FOLLOWS_A_WAIT in graph.owning_module.meta)]


def _gemm_flops(node: Node) -> Any:
    if body := body_of(node):
        return sum(map(_gemm_flops, body.nodes))
    if not node.op.startswith("call") or nodes.op_name(node) not in _GEMMS:
        return 0
    left = nodes.arg(node, int(nodes.op_name(node) == "addmm"))
    is_known = isinstance(left, Node) and torch.is_tensor(example(node))
    return 2 * example(node).numel() * example(left).shape[-1] if is_known else 0


def find(module: GraphModule, cost: CostModel) -> list[Node]:
    """The nodes after which a cut pays and is exact: what crosses it is plain, and is never written to."""
    graph, ends = module.graph, set(_ends_that_pay(module.graph, cost))
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    has_writes = any(
        is_written(x) for node in calls for x in tree_leaves(example(node)) if torch.is_tensor(x)
    )

    differentiated = _differentiated(graph)

    def can_cross(node: Node) -> bool:
        value = example(node)
        if not isinstance(value, Tensor):
            return node.target is ENTER or _is_plain(value)
        if not _is_plain(value) or is_written(value) or value.is_conj():
            return False
        # It crosses as a contiguous tensor. A gradient that never comes would be zeros, and 0 * inf is NaN.
        if value.requires_grad:
            return _is_contiguous(value) and node in differentiated
        return _is_contiguous(value, may_broadcast=not has_writes)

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


def _differentiated(graph: Graph) -> set[Node]:
    """The nodes that a gradient of the graph's results can reach."""
    passed = {own: given for _, outer in dynamo_graphs.with_blocks(graph) for own, given in outer.items()}

    def sources(node: Node) -> list[Node]:
        if nodes.is_getitem(node) and (body := isinstance(call := node.args[0], Node) and body_of(call)):
            return [nodes.arg(body.output_node(), 0)[nodes.arg(node, 1)]]
        takes_only_a_form = nodes.op_name(node).endswith(("_as", "_like")) or node.target == "to"
        return [passed[node]] if node in passed else node.all_input_nodes[: 1 if takes_only_a_form else None]

    def takes_gradient(node: Node) -> bool:
        tensors = filter(torch.is_tensor, tree_leaves(example(node)))
        # A view that was made without gradients still says that it requires one.
        return any(x.requires_grad and (is_written(x) or x.grad_fn or x._base is None) for x in tensors)

    return nodes.reach([graph.output_node()], lambda node: filter(takes_gradient, sources(node)))


def _is_contiguous(value: Tensor, may_broadcast: bool = False) -> bool:
    steps = [x for x in zip(value.shape, value.stride()) if not (may_broadcast and nodes.same(x[1], 0))][::-1]
    expected = itertools.accumulate((size for size, _ in steps), lambda a, b: a * b, initial=1)
    return all(
        nodes.same(size, 1) or nodes.same(stride, dense) for (size, stride), dense in zip(steps, expected)
    )

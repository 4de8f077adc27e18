"""Running a graph that is planned but not compiled, in whole or in part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.hints import hint

_MOST_ELEMENTS = 2**20  # enough for lengths and positions, and too few for a dense mask


def eager_copy(module: GraphModule) -> GraphModule:
    """Inductor may count in unsigned types, as in `torch.eye`, for which eager has no kernels."""
    graph = Graph()
    nodes.copy_nodes(module.graph, graph)
    for count in nodes.find(graph, nodes.prims.iota.default):
        if count.kwargs["dtype"] in (torch.uint16, torch.uint32):
            count.update_kwarg("dtype", torch.int64)
    return GraphModule(module, graph)


def results_from_integers(module: GraphModule) -> Callable[[Sequence[Any]], list[Any]]:
    """Small values that follow from integers are computed, since Python may read them after a break."""
    graph = module.graph
    *steps, output = graph.nodes

    def call(arguments: Sequence[Any]) -> list[Any]:
        runner, inputs = Interpreter(module), graph.find_nodes(op="placeholder")
        known = runner.env = {node: x for node, x in zip(inputs, arguments) if not _is_float(x)}
        for node in steps:
            if node.op != "placeholder" and _is_cheap(node) and all(x in known for x in node.all_input_nodes):
                known[node] = runner.run_node(node)
        return [
            x if not isinstance(x, Node) else known[x] if x in known else _blank(x)
            for x in nodes.arg(output, 0)
        ]

    return call


def _is_float(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.is_floating_point()


def _is_cheap(node: Node) -> bool:
    is_large = nodes.is_tensor(node) and hint(nodes.numel(node)) > _MOST_ELEMENTS
    # A custom operator may do any amount of work for a small result.
    is_custom = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return not (is_large or is_custom or nodes.is_impure(node))


def _blank(node: Node) -> Any:
    """Untouched memory costs nothing. Integers are zeros, since they may serve as indices."""
    like = node.meta.get("val")
    if not isinstance(like, torch.Tensor):
        return hint(like)
    sizes, strides = (list(map(hint, values)) for values in (like.shape, like.stride()))
    blank = torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
    return blank.zero_() if like.dtype in nodes.INDICES else blank

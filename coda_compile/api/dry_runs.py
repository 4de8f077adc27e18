"""Running a graph that is planned but not compiled, in whole or in part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.hints import hint
from coda_compile.torch_internals import TorchDispatchMode, real_tensors, tree_leaves, tree_map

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
            x if not isinstance(x, Node) else known[x] if x in known else _blank(x.meta.get("val"))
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


def _blank(like: Any, device: torch.device | None = None) -> Any:
    """Untouched memory costs nothing. What may serve as an index, or decide a branch, is zero."""
    if not isinstance(like, torch.Tensor):
        return hint(like)
    sizes, strides = (list(map(hint, values)) for values in (like.shape, like.stride()))
    blank = torch.empty_strided(sizes, strides, dtype=like.dtype, device=device or like.device)
    return blank.zero_() if like.dtype in nodes.INDICES or blank.numel() <= _MOST_ELEMENTS else blank


class WithoutLargeWork(TorchDispatchMode):
    """For code that runs eagerly, between graphs: an operator on large floats gives blank results."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        large = [
            x for x in tensors if _is_float(x) and x.layout == torch.strided and x.numel() > _MOST_ELEMENTS
        ]
        if (
            types
            or not large
            or not hasattr(op, "_schema")
            or op.is_view
            or torch.Tag.inplace_view in op.tags
        ):
            return op(*args, **kwargs)
        stand_ins = {id(x): _blank(x, torch.device("meta")) for x in tensors}
        given, named = tree_map(lambda x: stand_ins.get(id(x), x), (args, kwargs))
        try:
            results = op(*given, **named | ({"device": "meta"} if named.get("device") else {}))
        except (NotImplementedError, RuntimeError):  # its results' sizes depend on values, or it is misused
            return op(*args, **kwargs)
        written, device = {id(stand_ins[id(x)]): x for x in tensors}, kwargs.get("device") or large[0].device
        return tree_map(lambda x: written[id(x)] if id(x) in written else _blank(x, device), results)


def undisturbed(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Outside that mode, since a call may trace a graph for packed rows."""

    def call(*arguments: Any) -> Any:
        with real_tensors():
            return compiled(*arguments)

    return call

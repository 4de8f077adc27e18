"""Drop no-ops and merge duplicate nodes, so that rules can compare values by identity."""

import contextlib
import itertools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, erase_if_dead
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, is_tensor, same, shape, static
from coda_compile.torch_internals import remove_noop_ops


def simplify(graph: Graph, context: Context) -> None:
    returned = nodes.returned_storages(graph)
    for node in list(graph.nodes):
        if not is_tensor(node):
            continue
        if simpler := _as_slice(node) or (nodes.storage(node) not in returned and _simpler(node)):
            node.replace_all_uses_with(simpler)
    graph.eliminate_dead_code()
    remove_noop_ops(graph)
    merge_duplicates(graph, context)


def detach_sizes(graph: Graph, context: Context) -> None:
    """Take sizes from the graph's inputs, so that no tensor is kept only for its shape."""
    for node in nodes.find(graph, aten.sym_size.int):
        source = arg(node, 0)
        if source.op != "placeholder":
            with contextlib.suppress(Decline):
                if isinstance(size := Emitter(node, source).size_node(node.meta["val"]), Node):
                    node.replace_all_uses_with(size)
                    erase_if_dead(node)


def merge_duplicates(graph: Graph, context: Context) -> None:
    returned = nodes.returned_storages(graph)
    first: dict[str, Node] = {}
    for node in list(graph.nodes):
        if nodes.is_mutation(node):
            first.clear()
        elif _is_mergeable(node):
            twin = first.setdefault(repr((node.target, _key(node.args), _key(node.kwargs))), node)
            # Results that the caller gets must not come to share memory.
            if twin is not node and not (is_tensor(node) and nodes.storage(node) in returned):
                node.replace_all_uses_with(twin)
                erase_if_dead(node)
    graph.eliminate_dead_code()


def _is_mergeable(node: Node) -> bool:
    if node.op != "call_function" or str(node.meta.get("partitioner_tag")).startswith("must_be"):
        return False
    if isinstance(node.meta.get("val"), torch.SymInt):
        return bool(node.users) and "unbacked_bindings" not in node.meta
    simple = (
        *nodes.REDUCTIONS,
        *nodes.CONSTANTS,
        nodes.prims.iota,
        aten.constant_pad_nd,
        aten.index,
        aten.gather,
        aten.view_as_real,
    )
    is_small_product = is_op(node, aten.mm) and tags.GLUE in node.meta
    return is_tensor(node) and (nodes.is_light(node) or is_op(node, *simple) or is_small_product)


def _key(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda x: f"%{x.name}" if isinstance(x, Node) else x)


def _as_slice(node: Node) -> Node | None:
    """One result of `split` or `unbind`, as a view of its own."""
    if nodes.is_getitem(node) and is_op(split := arg(node, 0), aten.split, aten.split_with_sizes):
        dim = arg(split, 2, "dim", 0)
        sizes = [piece.shape[dim] for piece in split.meta["val"]]
        if all(static(size) is not None for size in sizes):
            starts = [0, *itertools.accumulate(map(fixed, sizes))]
            return Emitter(node).slice(arg(split, 0), dim, starts[arg(node, 1)], starts[arg(node, 1) + 1])
    if nodes.is_getitem(node) and is_op(unbind := arg(node, 0), aten.unbind):
        dim = arg(unbind, 1, "dim", 0) % len(shape(arg(unbind, 0)))
        return Emitter(node)(aten.select.int, arg(unbind, 0), dim, arg(node, 1))
    return None


def _simpler(node: Node) -> Node | None:
    if is_op(node, aten._efficientzerotensor):
        # It has no memory, yet Inductor may hand it to a launch as a free buffer.
        return Emitter(node).full(arg(node, 0), 0, fake(node).dtype)
    if is_op(node, aten.cat) and fake(node).dtype == torch.float32:
        # CUDA's autocast leaves these casts to `cat`, as where a partial RoPE's halves meet.
        node.update_arg(0, [Emitter(node).cast(part) for part in arg(node, 0)])
    if is_op(node, aten.slice_scatter) and same(nodes.numel(arg(node, 1)), 0):
        return arg(node, 0)
    if node.target is aten.add.Tensor and not node.kwargs:
        for zero, other in itertools.permutations(node.args):
            if is_tensor(zero) and nodes.constant_of(zero) == 0 and _is_like(other, node):
                return other  # type: ignore[return-value]
    return None


def _is_like(other: Any, node: Node) -> bool:
    return (
        is_tensor(other)
        and fake(other).dtype == fake(node).dtype
        and nodes.same_shape(shape(other), shape(node))
    )

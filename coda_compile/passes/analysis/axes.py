"""How operators carry an axis from their operands to their result.

An axis is a run of dimensions, such as the [B, S] that number the rows of [B, S, N].
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from torch.fx import Node

from coda_compile.passes.graph import gemms, grouped, nodes
from coda_compile.passes.graph.nodes import Size, arg, aten, is_op, same, shape

# The operators that work along some dimensions, with the position and the default of that argument.
ALONG = {
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin, aten.argmax), (1, None)),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_add, aten.cat, aten.slice, aten.select), (1, 0)),
    **dict.fromkeys((aten.slice_scatter, aten.select_scatter), (2, 0)),
    aten.topk: (2, -1),
}


def sizes_of(node: Node) -> tuple[Size, ...]:
    """Of a tensor, or of each result of `topk`."""
    return tuple(node.meta["val"][0].shape) if is_op(node, aten.topk) else shape(node)


def extent(sizes: Sequence[Size], dims: range) -> Size:
    return math.prod(sizes[dims.start : dims.stop])


def find(sizes: Sequence[Size], outer: Size, positions: Size) -> range | None:
    """The axis of so many positions, where the dimensions before it have `outer` together."""
    counts = list(itertools.accumulate(sizes, operator.mul, initial=1))
    stop = next((dim for dim, count in enumerate(counts) if same(count, outer * positions)), 0)
    return next((range(dim, stop) for dim in reversed(range(stop)) if same(counts[dim], outer)), None)


def rows(node: Node, count: Size) -> range | None:
    return find(sizes_of(node), 1, count)


def reshaped(node: Node) -> Node | None:
    """The operand whose elements a node has, in the same order."""
    views = *nodes.RESHAPES, aten.alias, aten.detach, aten.select, aten.expand, aten.select_scatter
    source = arg(node, int(is_op(node, aten.select_scatter))) if is_op(node, *views) else None
    return source if source and same(nodes.numel(source), nodes.numel(node)) else None


def mixed_dims(node: Node) -> list[int] | None:
    """The dimensions of its first operand along which an operator moves or combines elements."""
    if not is_op(node, *ALONG):
        return None
    position, default = ALONG[node.target.overloadpacket]  # type: ignore[union-attr]
    rank, dims = len(shape(node.all_input_nodes[0])), arg(node, position, "dim", default)
    if not rank or dims in (None, []):
        return list(range(rank))
    return sorted(dim % rank for dim in (dims if isinstance(dims, Sequence) else [dims]))


def _dims_read(node: Node, source: Node) -> Sequence[int | None] | None:
    """For each dimension of a result, the one of an operand that it runs along, if any."""
    rank, own = len(sizes_of(node)), len(sizes_of(source))
    if nodes.is_pointwise(node) or nodes.is_getitem(node) or is_op(node, aten.expand):
        return [dim if dim >= 0 else None for dim in range(own - rank, own)]
    if is_op(node, aten.permute):
        return [dim % own for dim in arg(node, 1)]
    if (node.target is gemms.MM or grouped.is_by_rows(node)) and node.args.count(source) == 1:
        # An expert's rows are told by their place.
        has_rows = node.target is gemms.MM and source is arg(node, 0)
        return [0 if has_rows else None, own - 1 if source is arg(node, 1) else None]
    if (mixed := mixed_dims(node)) is None:
        return None
    if own > rank:
        return [dim for dim in range(own) if dim not in mixed]
    return [None if dim in mixed else dim - (own < rank and dim > mixed[0]) for dim in range(rank)]


def behind(node: Node, dims: range, source: Node) -> range | None:
    """The axis of an operand from whose same position, and no other, each position of `dims` is made."""
    sizes, own = sizes_of(node), sizes_of(source)
    if reshaped(node) is source:
        return find(own, math.prod(sizes[: dims.start]), extent(sizes, dims))
    read = _dims_read(node, source) or [None] * len(sizes)
    long = [dim for dim in dims if not same(sizes[dim], 1)] or dims
    found = [x for dim in long if (x := read[dim]) is not None and same(own[x], sizes[dim])]
    if not found or len(found) < len(long) or found != sorted(found):
        return None
    axis = range(found[0], found[-1] + 1)
    return axis if same(extent(own, axis), extent(sizes, dims)) else None


def ahead(node: Node, source: Node, dims: range) -> range | None:
    """The one dimension of a result that has this axis of an operand behind it."""
    each = (range(dim, dim + 1) for dim in range(len(sizes_of(node))))
    return next((own for own in each if behind(node, own, source) == dims), None)


def keeps_rows(node: Node, sources: Iterable[Node], count: Size) -> bool:
    """Whether each row of a node reads only the same row of these operands.

    Rows are equal runs of elements, so they outlast a reshape that leaves them no dimensions of their own.
    """

    def keeps(source: Node) -> bool:
        if reshaped(node) is source or (
            nodes.is_pointwise(node) and nodes.same_shape(shape(source), shape(node))
        ):
            return True
        dims = rows(node, count)
        own = dims and behind(node, dims, source)
        return own is not None and own == rows(source, count)

    return all(map(keeps, sources))

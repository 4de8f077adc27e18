"""Rows that a sort has shuffled are put back by a gather, and not by a scatter.

With `order = argsort(experts)` over `k` choices for each token, `zeros.index_add(0, order // k, rows)` is
`rows[inverse(order)].view(-1, k, N).sum(1)`. That needs no zeros and no atomics, and adds in a fixed order.
"""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape

_PUTS = (aten.index_put, aten._unsafe_index_put)


class _Scatter(NamedTuple):
    """`base[rows] = values`, or `+=`."""

    base: Node
    rows: Node
    values: Node
    accumulates: bool


def gather_instead(graph: Graph, context: Context) -> None:
    for node in list(graph.nodes) if grouped.eligible(graph, context) else ():
        scatter = None if node._erased else _as_scatter(node)
        if not scatter or fake(node).dtype not in nodes.FLOATS:
            continue
        order, choices = _as_quotient(_without_views(scatter.rows))
        covers_all = _is_permutation(order) and same(shape(node)[0] * choices, nodes.numel(order))
        if covers_all and (scatter.accumulates or choices == 1):
            with context.attempt(node):
                _rewrite(node, scatter, order, choices, context)


def _as_scatter(node: Node) -> _Scatter | None:
    if is_op(node, *_PUTS) and len(arg(node, 1)) == 1 and len(shape(arg(node, 1)[0])) == 1:
        rows, values, accumulates = arg(node, 1)[0], arg(node, 2), arg(node, 3, "accumulate", False)
    elif node.target is aten.index_add.default and arg(node, 1) == 0 and not node.kwargs:
        rows, values, accumulates = arg(node, 2), arg(node, 3), True
    elif node.target in (aten.scatter_add.default, aten.scatter.src) and arg(node, 1) == 0:
        index, values, accumulates = arg(node, 2), arg(node, 3), is_op(node, aten.scatter_add)
        rows = grouped.row_numbers(index) if nodes.same_shape(shape(index), shape(values)) else None
    else:
        return None
    if not rows or not nodes.same_shape(shape(values), (shape(rows) or (0,))[:1] + shape(node)[1:]):
        return None
    return _Scatter(arg(node, 0), rows, values, accumulates)


def _without_views(index: Node) -> Node:
    """Strip reshapes, copies, and casts between index types."""
    while is_op(index, *nodes.RESHAPES, *nodes.COPIES) or (
        index.target is nodes.CAST and fake(index).dtype in nodes.INDICES
    ):
        index = arg(index, 0)
    return index


def _as_quotient(index: Node) -> tuple[Node, int]:
    """Match `x // k`; return `(x, k)`, or else `(index, 1)`."""
    is_quotient = is_op(index, aten.floor_divide) or (
        is_op(index, aten.div) and index.kwargs.get("rounding_mode")
    )
    if is_quotient and isinstance(arg(index, 1), int):
        return _without_views(arg(index, 0)), arg(index, 1)
    return index, 1


def _is_permutation(order: Node) -> bool:
    if len(shape(order)) != 1 or fake(order).dtype not in nodes.INDICES:
        return False
    is_sorting = nodes.is_getitem(order) and is_op(arg(order, 0), aten.sort) and arg(order, 1) == 1
    return is_sorting or _inverted_by(order) is not None


def _inverted_by(node: Node) -> Node | None:
    """Match `inverse[order] = arange(M)`; return `order`."""
    if not (scatter := _as_scatter(node)) or scatter.accumulates:
        return None
    counts, order = _without_views(scatter.values), _without_views(scatter.rows)
    is_whole = nodes.same_shape(shape(node), shape(order)) and _is_permutation(order)
    return order if nodes.is_counting(counts) and is_whole else None


def are_inverses(one: Node, other: Node) -> bool:
    return _inverted_by(one) is other or _inverted_by(other) is one


def _inverse(emit: Emitter, order: Node) -> Node:
    known = (user for user in order.users if user < emit.before and _inverted_by(user) is order)
    if inverse := _inverted_by(order) or next(known, None):
        return inverse
    count = nodes.numel(order)
    return emit(aten.index_put.default, emit.full([count], 0, torch.int64), [order], emit.arange(count))


def _rewrite(node: Node, scatter: _Scatter, order: Node, choices: int, context: Context) -> None:
    emit = Emitter(node)
    result = emit(aten.index.Tensor, scatter.values, [_inverse(emit, order)])
    if choices > 1:
        by_token = emit.reshape(emit.cast(result), [shape(node)[0], choices, *shape(node)[1:]])
        result = emit(aten.sum.dim_IntList, by_token, [1])
    if scatter.accumulates and nodes.constant_of(scatter.base) != 0:
        result = emit(aten.add.Tensor, emit.cast(scatter.base), emit.cast(result))
    context.rewrote(node, "experts", "sorted rows are put back by a gather, with no atomics")
    replace(node, emit.like(result, node))

"""Grouped GEMMs. `x [M, K] @ W [E, K, N]` gives each run of rows, up to `offsets[e]`, to expert `e`.

Torch leaves the results of rows past the last offset uninitialised.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape

GROUPED_MM = aten._grouped_mm.default


def offsets_of(gemm: Node) -> Node | None:
    return arg(gemm, 2, "offs") if gemm.target is GROUPED_MM else None


def _ranks(node: Node) -> tuple[int, ...]:
    """Of the two operands, if this is a grouped GEMM with offsets and nothing more."""
    if not offsets_of(node) or arg(node, 3, "bias") or fake(node).dtype != fake(arg(node, 0)).dtype:
        return ()
    return len(shape(arg(node, 0))), len(shape(arg(node, 1)))


def is_by_rows(node: Node) -> bool:
    """A forward GEMM or a dgrad."""
    return _ranks(node) == (2, 3)


def is_weight_gradient(node: Node) -> bool:
    """`x.T [K, M] @ g [M, N]` over each expert's rows, as [E, K, N]."""
    return _ranks(node) == (2, 2)


def check(gemm: Node, context: Context) -> None:
    """Raises `Decline` unless the experts rule and our kernel can take a forward GEMM, a dgrad or a wgrad."""
    gemms.check_operands(gemm, arg(gemm, 0), arg(gemm, 1), context, token_axis=int(is_weight_gradient(gemm)))
    if fake(gemm).dtype != torch.bfloat16:
        raise Decline("the experts are not bfloat16; use bfloat16")
    if (nodes.static(shape(gemm)[-1]) or 1) % 8:
        raise Decline("the experts' width is not a fixed multiple of 8")


def is_eligible(node: Node, context: Context) -> bool:
    return is_by_rows(node) and accepts(check, node, context)


def eligible(graph: Graph, context: Context) -> list[Node]:
    return [node for node in nodes.find(graph, GROUPED_MM) if is_eligible(node, context)]


def as_masked(node: Node) -> tuple[Node, Node | None]:
    """Match `where(mask [M, 1], 0, x)` behind any casts; return `(x, mask)`, or else `(node, None)`."""
    choice = nodes.origin(node)
    if choice.target is aten.where.self and nodes.constant_of(arg(choice, 1)) == 0:
        mask, x = arg(choice, 0), arg(choice, 2)
        is_by_row = nodes.same_shape(shape(mask), (*shape(choice)[:-1], 1))
        if is_by_row and nodes.same_shape(shape(x), shape(choice)):
            return x, mask
    return node, None


def row_numbers(index: Any) -> Node | None:
    """Match the index [M, N] of a `gather` or `scatter` that repeats one number along each row."""
    if is_op(index, aten.expand) and len(shape(index)) == 2:
        column = arg(index, 0)
        if nodes.same_shape(shape(column), (shape(index)[0], 1)):
            return column
    return None


def as_lookup(node: Node) -> tuple[Node, Node] | None:
    """Match `table [R, N][rows [M]]`; return `(table, rows)`."""
    if not nodes.is_tensor(node) or len(shape(node)) != 2:
        return None
    if is_op(node, aten.index) and len(arg(node, 1)) == 1:
        rows = arg(node, 1)[0]
    elif is_op(node, aten.gather) and arg(node, 1) % 2 == 0:
        rows = row_numbers(arg(node, 2))
    else:
        return None
    table = arg(node, 0)
    is_whole = nodes.same_shape(shape(table)[1:], shape(node)[1:])
    return (table, rows) if rows and is_whole and fake(rows).dtype in nodes.INDICES else None

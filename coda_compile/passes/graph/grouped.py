"""Grouped GEMMs. `x [M, K] @ W [E, K, N]` gives each run of rows, up to `offsets[e]`, to expert `e`.

Torch leaves the results of rows past the last offset uninitialised.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, prims, shape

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


def has_our_gemms(graph: Graph, context: Context) -> bool:
    """Whether any GEMM, plain or grouped, is ours to take."""
    dense = gemms.eligible(graph, context, gemms.is_large) or gemms.single_products(graph, context)
    return bool(dense or eligible(graph, context))


def as_masked(node: Node) -> tuple[Node, Node | None]:
    """Match `where(mask [M, 1], 0, x)` behind any casts; return `(x, mask)`, or else `(node, None)`."""
    choice = nodes.origin(node)
    if choice.target is aten.where.self and nodes.constant_of(arg(choice, 1)) == 0:
        mask, x = arg(choice, 0), arg(choice, 2)
        is_by_row = nodes.same_shape(shape(mask), (*shape(choice)[:-1], 1))
        if is_by_row and nodes.same_shape(shape(x), shape(choice)):
            return x, mask
    return node, None


def masked(emit: Emitter, node: Node, mask: Node | None) -> Node:
    if mask is None:
        return node
    rows = emit.reshape(mask, [shape(node)[0], 1])
    return emit(aten.where.self, rows, emit.full([], 0, fake(node).dtype), node)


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


def are_numbers(experts: Node, offsets: Node) -> bool:
    """Whether each row's number is that of its group. Rows past the last offset may name the last expert."""
    count = shape(offsets)[0]
    if is_op(experts, aten.clamp_max) and _is_number(arg(experts, 1), count - 1):
        experts = arg(experts, 0)
    is_sorted = nodes.is_getitem(experts) and _sorts_upwards(arg(experts, 0)) and arg(experts, 1) == 0
    return is_sorted and _counted_by(offsets, count) is experts


def _is_number(value: object, wanted: nodes.Size) -> bool:
    return isinstance(value, int) and nodes.same(value, wanted)


def _sorts_upwards(sort: Node) -> bool:
    return is_op(sort, aten.sort) and not arg(sort, 2, "descending") and _is_never_negative(arg(sort, 0))


def _is_never_negative(numbers: Node) -> bool:
    """A histogram leaves negative numbers out, which would shift every group."""
    numbers = nodes.strip(numbers, lambda x: is_op(x, *nodes.VIEWS, *nodes.COPIES))
    if is_op(numbers, aten.clamp_min, aten.remainder):
        return isinstance(arg(numbers, 1), int) and arg(numbers, 1) >= 0
    return nodes.is_getitem(numbers) and is_op(arg(numbers, 0), aten.topk) and arg(numbers, 1) == 1


def _counted_by(offsets: Node, count: nodes.Size) -> Node | None:
    """Match `cumsum(histc(experts, E, 0, E - 1))`; return `experts`."""
    if not is_op(offsets, aten.cumsum) or not is_op(histogram := arg(offsets, 0), aten.histc):
        return None
    if len(histogram.args) != 4 or not all(map(_is_number, histogram.args[1:], (count, 0, count - 1))):
        return None
    experts = arg(histogram, 0)
    is_exact = is_op(experts, prims.convert_element_type) and nodes.fake(experts).element_size() >= 4
    return arg(experts, 0) if is_exact else experts

"""The gradient of a bias for each expert is a wgrad, whose other operand is a column of ones.

Autograd adds each row to its expert's entry. Inductor does that with atomics, and rounds after every row.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.passes.graph import grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, shape
from coda_compile.passes.rules.experts.routing_weights import as_weighted

_COPIES = ALIGNMENT // torch.bfloat16.itemsize  # of the column, since no operand may be narrower


def sum_by_expert(graph: Graph, context: Context) -> None:
    if not context.fuses_experts:
        return
    groupings = dict.fromkeys(arg(gemm, 2, "offs") for gemm in grouped.eligible(graph, context))
    for total in filter(_sums_rows, nodes.find(graph, aten.index_put.default)):
        (experts,) = arg(total, 1)
        for offsets in groupings:
            is_sized = nodes.same(shape(offsets)[0], shape(total)[0])
            if is_sized and not total._erased and offsets < total and grouped.are_numbers(experts, offsets):
                with context.attempt(total):
                    _rewrite(total, offsets, context)


def _sums_rows(node: Node) -> bool:
    """Match `index_put(zeros [E, N], [experts [M]], rows [M, N], accumulate=True)` in bfloat16."""
    indices, rows = arg(node, 1), arg(node, 2)
    return (
        nodes.is_backward(node)
        and nodes.constant_of(arg(node, 0)) == 0
        and arg(node, 3, "accumulate", False)
        and (len(indices), len(shape(node))) == (1, 2)
        and nodes.same_shape(shape(rows), (*shape(indices[0]), shape(node)[1]))
        and fake(rows).dtype == torch.bfloat16
        and fake(rows).is_contiguous()
        and (nodes.static(shape(node)[1]) or 1) % _COPIES == 0
    )


def _rewrite(total: Node, offsets: Node, context: Context) -> None:
    emit, rows = Emitter(total), arg(total, 2)
    count, (experts, _) = shape(rows)[0], shape(total)
    rows, factors = _factored(emit, rows) or (rows, emit.full([count, 1], 1, torch.bfloat16))
    # Rows past the last offset name the last expert.
    is_last = emit(aten.eq.Scalar, emit.arange(experts), experts - 1)
    ends = emit(aten.where.self, is_last, emit.full([], count, torch.int32), offsets)
    left = emit.permute(emit.contiguous(emit.expand(factors, [count, _COPIES])), [1, 0])
    sums = emit(aten.select.int, emit(grouped.GROUPED_MM, left, rows, ends), 1, 0)
    context.rewrote(total, "experts", "a bias's gradient is summed by a GEMM, with no atomics")
    replace(total, emit.contiguous(sums))


def _factored(emit: Emitter, rows: Node) -> tuple[Node, Node] | None:
    """Match `where(mask, 0, gradient * weights [M, 1])`. The weights then stand in for the ones."""
    if not (weighted := as_weighted(rows)):
        return None
    factors, mask = (weighted.gradient, nodes.narrowest(weighted.weights)), weighted.mask
    if any(fake(x).dtype != torch.bfloat16 for x in factors):
        return None
    gradient, weights = emit.like(factors[0], rows), emit.reshape(factors[1], [shape(rows)[0], 1])
    if not nodes.is_plain(gradient):
        return None
    return grouped.masked(emit, gradient, mask), grouped.masked(emit, weights, mask)

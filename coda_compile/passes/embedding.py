"""The embedding rule: sum a table's gradient in a matrix with a row for each token, not for each entry.

Autograd fills a float32 table with zeros, adds the tokens' gradients to it and rounds all of it.
Most of a large vocabulary does not occur in a batch.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from coda_compile.passes import gemms, nodes
from coda_compile.passes.context import Context
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, aten, fake, hint, prims, shape

_PUT = aten.index_put.default
_LEAST_ENTRIES_PER_TOKEN = 2


def sum_by_token(graph: Graph, context: Context) -> None:
    for table in filter(_is_table_gradient, nodes.find(graph, _PUT, aten._unsafe_index_put.default)):
        tokens = hint(nodes.numel(arg(table, 1)[0]))
        if not context.thrifty or hint(shape(table)[0]) >= _LEAST_ENTRIES_PER_TOKEN * tokens:
            with context.attempt(table):
                _rewrite(table, context)


def _is_table_gradient(node: Node) -> bool:
    zeros, (ids, *more), values = (arg(node, index) for index in range(3))
    return (
        nodes.is_backward(node)
        and arg(node, 3, "accumulate", False)
        and nodes.constant_of(zeros) == 0
        and len(shape(node)) == 2
        and not more
        and fake(ids).dtype == torch.int64
        and not nodes.is_data_dependent(ids)
        and hint(nodes.numel(ids)) > 0
        and nodes.same_shape(shape(values), (*shape(ids), shape(node)[1]))
        and len(node.users) == 1
        and all(nodes.is_float_cast(user) and not nodes.is_widening(user) for user in node.users)
    )


def _rewrite(table: Node, context: Context) -> None:
    (rounded,) = table.users
    end, rest = _sum_with(rounded)
    emit = Emitter(end, table)
    (entries, width), tokens = shape(table), nodes.numel(arg(table, 1)[0])
    ids, values = emit.reshape(arg(table, 1)[0], [tokens]), emit.reshape(arg(table, 2), [tokens, width])
    places = emit(
        prims.iota.default,
        tokens,
        start=0,
        step=1,
        dtype=torch.int64,
        device=emit.device,
        requires_grad=False,
    )
    # One occurrence of each entry, whichever is written last, collects the sum.
    collectors = emit(_PUT, emit.full([entries], 0, torch.int64), [ids], places)
    zeros = emit.full([tokens, width], 0, fake(table).dtype)
    sums = emit(_PUT, zeros, [emit(aten.index.Tensor, collectors, [ids])], values, True)
    # The other occurrences add zero, so the narrow type rounds no more often than in eager.
    start = rest or emit.full([entries, width], 0, fake(end).dtype)
    result = emit(_PUT, start, [ids], emit.cast(sums, fake(end).dtype), True)
    context.rewrote(table, "embedding", "the gradient is summed only for the entries that occur")
    replace(end, result)


def _sum_with(gradient: Node) -> tuple[Node, Node | None]:
    """Where a tied weight's other gradient is added to this one: the sum, and that other gradient."""
    (user, *more) = gradient.users
    if not more and gemms.is_plain_sum(user):
        for other in user.all_input_nodes:
            if other is not gradient and fake(other).dtype == fake(gradient).dtype:
                return user, other
    return gradient, None

"""The embedding rule: sum a table's gradient in a matrix with a row for each token, not for each entry.

Autograd fills a float32 table with zeros, adds the tokens' gradients to it and rounds all of it.
Most of a large vocabulary does not occur in a batch.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import arg, aten, fake, shape

_PUT = aten.index_put.default
_MASKED_PUT = aten._unsafe_masked_index_put_accumulate.default  # newer versions of torch use this


def sum_by_token(graph: Graph, context: Context) -> None:
    for table in nodes.find(graph, _PUT, aten._unsafe_index_put.default, _MASKED_PUT):
        is_masked = table.target is _MASKED_PUT
        (ids, *more), values = arg(table, 1 + is_masked), arg(table, 2 + is_masked)
        accumulates = is_masked or arg(table, 3, "accumulate", False)
        if more or not accumulates or not _is_table_gradient(table, ids, values):
            continue
        if context.cost.sums_by_token(shape(table)[0], nodes.numel(ids)):
            with context.attempt(table):
                if is_masked:
                    ids, values = _unmasked(table, ids, values)
                _rewrite(table, ids, values, context)


def _is_table_gradient(node: Node, ids: Node, values: Node) -> bool:
    """Match `cast(index_put(zeros [V, D], ids, values, accumulate=True))` in the backward pass."""
    return (
        nodes.is_backward(node)
        and nodes.constant_of(arg(node, 0)) == 0
        and len(shape(node)) == 2
        and fake(ids).dtype == torch.int64
        and not nodes.is_data_dependent(ids)
        and holds(nodes.numel(ids) > 0)
        and nodes.same_shape(shape(values), (*shape(ids), shape(node)[1]))
        and len(node.users) == 1
        and all(nodes.is_float_cast(user) and not nodes.is_widening(user) for user in node.users)
    )


def _unmasked(table: Node, ids: Node, values: Node) -> tuple[Node, Node]:
    """Ids and values that need no mask: ids are clamped into range, and masked values become zero."""
    emit, mask, entries = Emitter(table), arg(table, 1), shape(table)[0]
    inside = emit(aten.clamp_max.default, emit(aten.clamp_min.default, ids, -entries), entries - 1)
    return inside, emit(aten.where.self, mask, values, emit.full([], 0, fake(values).dtype))


def _rewrite(table: Node, ids: Node, values: Node, context: Context) -> None:
    (rounded,) = table.users
    end, rest = _sum_with(rounded)
    emit = Emitter(end, table)
    (entries, width), tokens = shape(table), nodes.numel(ids)
    ids, values = emit.reshape(ids, [tokens]), emit.reshape(values, [tokens, width])
    places = emit.arange(tokens)
    # One occurrence of each entry, whichever is written last, collects the sum.
    collectors = emit(_PUT, emit.full([entries], 0, torch.int64), [ids], places)
    zeros = emit.full([tokens, width], 0, fake(table).dtype)
    sums = emit(_PUT, zeros, [emit(aten.index.Tensor, collectors, [ids])], values, True)
    # The other occurrences add zero, so the narrow type rounds no more often than in eager.
    start = rest or emit.full([entries, width], 0, fake(end).dtype)
    result = emit(_PUT, start, [ids], emit.cast(sums, fake(end).dtype), True)
    result.meta[tags.SUMMED_BY_ENTRY] = True
    context.rewrote(table, "embedding", "the gradient is summed only for the entries that occur")
    replace(end, result)


def _sum_with(gradient: Node) -> tuple[Node, Node | None]:
    """Match `gradient + other`, as a tied weight has; return `(sum, other)`, or else `(gradient, None)`."""
    (user, *more) = gradient.users
    if not more and gemms.is_plain_sum(user):
        for other in user.all_input_nodes:
            if other is not gradient and fake(other).dtype == fake(gradient).dtype:
                return user, other
    return gradient, None

"""`coda.low_memory_loss` for a loss that is a mean or a sum: the head runs on one chunk of rows at a time.

Each row's gradient is then known in the forward pass, but for the one number that arrives in the backward
pass. So a chunk's dgrad and wgrad run at once, as if that number were 1, and its logits are freed. The
backward pass only scales their results. No GEMM runs twice.
"""

import functools

import torch
from torch.fx import Graph, Node

from coda_compile.notices import warn_once
from coda_compile.ops.sequencing import after
from coda_compile.passes.analysis.linearity import proportional_nodes
from coda_compile.passes.graph import gemms, grouped, nodes, saving, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.guards import has_rows, holds
from coda_compile.passes.graph.nodes import aten, fake
from coda_compile.passes.rules.loss.early_copies import EarlyCopies
from coda_compile.passes.rules.loss.row_copies import RowChunk
from coda_compile.passes.rules.loss.row_regions import RowRegion
from coda_compile.passes.rules.loss.shares import add_share


def count_for(region: RowRegion, context: Context) -> int:
    """Into how many chunks a region is cut, or 0 if it cannot be."""
    try:
        region.check()
        proportional_nodes(region.results)
    except Decline:
        return 0
    head = region.heads[0]
    forward = [x for x in nodes.find(head.graph, gemms.MM, grouped.GROUPED_MM) if not nodes.is_backward(x)]
    logits, everything = (sum(nodes.numel(x) for x in own) for own in (region.heads, forward))
    depth = nodes.shape(gemms.left_operand(head))[1]
    count = context.cost.row_chunks(region.rows, depth, logits, everything - logits)
    # float16 gradients would underflow without the loss scale, which is that one number.
    is_float16 = any(fake(head).dtype == torch.float16 for head in region.heads)
    rows = region.rows // count
    return count if not is_float16 and has_rows(rows, context.options.min_rows) and holds(rows >= 2) else 0


def chunk_rows(graph: Graph, context: Context) -> None:
    counts = {
        plan.group: plan.row_chunks for plan in context.notes[Fact.HEAD_PLANS].values() if plan.row_chunks
    }
    for heads, count in counts.items():
        try:
            _chunk(RowRegion(heads), count, context)
        except Decline as decline:
            context.declined(heads[0], reason := f"coda.low_memory_loss keeps the logits, since {decline}")
            warn_once(reason)


def _chunk(region: RowRegion, count: int, context: Context) -> None:
    region.check()
    results, before = region.results, region.earliest_place()
    tangent, multiples = proportional_nodes(results)
    emit = Emitter(before, region.heads[0]).as_glue()
    early = EarlyCopies(emit, {tangent: emit.full([], 1, fake(tangent).dtype)})
    starts = [number * (region.rows // count) for number in range(count)]
    pieces: dict[Node, list[Node]] = {result: [] for result in results}
    for start, stop in zip(starts, [*starts[1:], region.rows]):
        chunk = RowChunk(region, early, start, stop, [own[-1] for own in pieces.values() if own])
        for node in sorted(region.nodes):
            if not gemms.is_transpose(node):
                chunk.of(node)
        for result, own in pieces.items():
            piece = chunk.of(result)
            if region.sums_rows(result):
                piece = add_share(Emitter(before, piece), own.pop() if own else None, piece)
                if stop is region.rows and tags.SHARE not in result.meta:
                    piece = Emitter(before, piece).cast(piece, fake(result).dtype)
            own.append(piece)
    joined = {
        result: own[0] if len(own) == 1 else emit(aten.cat.default, own, chunk.axis(result).start)
        for result, own in pieces.items()
    }
    gradients = [joined[result] for result in results if nodes.is_backward(result)]
    # The partitioner leaves to the backward pass whatever no output of the forward pass depends on.
    if read := [x for x in results if not all(map(nodes.is_backward, x.users.keys() - region.nodes))]:
        joined[read[-1]] = emit(after, joined[read[-1]], gradients)
    for gradient in gradients:
        saving.advise(gradient)
    context.rewrote(region.heads[0], "loss", f"the head and its gradients run on {count} chunks of rows")
    nodes.delay_users(region.heads, before.prev)
    for result, whole in joined.items():
        later = Emitter(result)
        whole = _scaled(later, whole, tangent) if result in multiples else whole
        result.replace_all_uses_with(later.like(whole, result))


def _scaled(emit: Emitter, gradient: Node, tangent: Node) -> Node:
    """A mean over no labels has an infinite tangent, and still a gradient of zero."""
    wide = emit.cast(gradient)
    choose = functools.partial(emit, aten.where.self, emit(aten.eq.Scalar, wide, 0), wide)
    return choose(emit(aten.mul.Tensor, wide, emit.cast(tangent)))

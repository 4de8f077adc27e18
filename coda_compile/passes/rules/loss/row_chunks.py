"""`coda.low_memory_loss` for a loss that is a mean or a sum: the head runs on one chunk of rows at a time.

Each row's gradient is then known in the forward pass, but for the one number that arrives in the backward
pass. So a chunk's dgrad and wgrad run at once, as if that number were 1, and its logits are freed. The
backward pass only scales their results. No GEMM runs twice.
"""

from __future__ import annotations

import contextlib
import functools

import torch
from torch.fx import Graph, Node

from coda_compile.notices import warn_once
from coda_compile.ops.sequencing import after
from coda_compile.passes.analysis.heads import find_heads
from coda_compile.passes.analysis.linearity import proportional_nodes
from coda_compile.passes.graph import gemms, grouped, nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import has_rows, holds
from coda_compile.passes.graph.nodes import aten, fake
from coda_compile.passes.rules import recompute
from coda_compile.passes.rules.loss.early_copies import EarlyCopies
from coda_compile.passes.rules.loss.row_copies import RowChunk
from coda_compile.passes.rules.loss.row_regions import RowRegion
from coda_compile.passes.rules.loss.shares import add_share


def choose_row_chunks(graph: Graph, context: Context) -> None:
    """The other loss rules treat these heads as if their logits were stored. The rest go to `chunked`."""
    heads = find_heads(graph, context) if context.options.low_memory_loss else []
    for number, region in enumerate(_regions(heads)):
        with contextlib.suppress(Decline):
            region.check()
            proportional_nodes(region.results)
            # float16 gradients would underflow without the loss scale, which is that one number.
            is_float16 = any(fake(head).dtype == torch.float16 for head in region.heads)
            rows = region.rows // _chunk_count(region, context)
            if not is_float16 and has_rows(rows, context.options.min_rows) and holds(rows >= 2):
                for head in region.heads:
                    head.meta[tags.IN_ROW_CHUNKS] = number


def chunk_rows(graph: Graph, context: Context) -> None:
    groups: dict[int, list[Node]] = {}
    for gemm in nodes.find(graph, gemms.MM):
        if tags.IN_ROW_CHUNKS in gemm.meta:
            groups.setdefault(gemm.meta.pop(tags.IN_ROW_CHUNKS), []).append(gemm)
    for region in map(RowRegion, groups.values()):
        try:
            _chunk(region, context)
        except Decline as decline:
            context.declined(
                region.heads[0], reason := f"coda.low_memory_loss keeps the logits, since {decline}"
            )
            warn_once(reason)


def _regions(heads: list[Node]) -> list[RowRegion]:
    """Heads whose logits meet, as a student's and a teacher's do, share a region."""
    regions: list[RowRegion] = []
    for head in heads:
        own = RowRegion([head]).nodes
        meeting = [region for region in regions if region.nodes & own]
        regions = [region for region in regions if region not in meeting]
        regions.append(RowRegion([*(x for region in meeting for x in region.heads), head]))
    return regions


def _chunk_count(region: RowRegion, context: Context) -> int:
    head = region.heads[0]
    forward = [x for x in nodes.find(head.graph, gemms.MM, grouped.GROUPED_MM) if not nodes.is_backward(x)]
    logits, everything = (sum(nodes.numel(x) for x in own) for own in (region.heads, forward))
    depth = nodes.shape(gemms.left_operand(head))[1]
    return context.cost.row_chunks(region.rows, depth, logits, everything - logits)


def _chunk(region: RowRegion, context: Context) -> None:
    region.check()
    results, before = region.results, region.earliest_place()
    tangent, multiples = proportional_nodes(results)
    emit = Emitter(before, region.heads[0]).as_glue()
    early = EarlyCopies(emit, {tangent: emit.full([], 1, fake(tangent).dtype)})
    count = _chunk_count(region, context)
    starts = [number * (region.rows // count) for number in range(count)]
    pieces: dict[Node, list[Node]] = {result: [] for result in results}
    for start, stop in zip(starts, [*starts[1:], region.rows]):
        chunk = RowChunk(region, early, before, start, stop, [own[-1] for own in pieces.values() if own])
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
        result: own[0] if len(own) == 1 else emit(aten.cat.default, own) for result, own in pieces.items()
    }
    gradients = [joined[result] for result in results if nodes.is_backward(result)]
    # The partitioner leaves to the backward pass whatever no output of the forward pass depends on.
    if read := [x for x in results if not all(map(nodes.is_backward, x.users.keys() - region.nodes))]:
        joined[read[-1]] = emit(after, joined[read[-1]], gradients)
    for gradient in gradients:
        recompute.advise_saving(gradient)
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

"""`coda.low_memory_loss`: the backward pass makes the logits again, a chunk of the vocabulary at a time.

Each chunk's gradient comes out of that GEMM's epilogue. A chunk's weight gradient is one GEMM over
all tokens, so it is summed in float32, and the input gradient is carried in float32 between chunks.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.ir.sizes import ceil_div
from coda_compile.ops.pin import pin
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, is_op, same, shape, static
from coda_compile.passes.rules import merged, recompute, rounding
from coda_compile.passes.rules.loss.heads import find_heads

_CHUNKS = 8
_TILE_COLUMNS = 768  # a whole number of tiles of any width


def chunk_losses(graph: Graph, context: Context) -> None:
    for head in find_heads(graph, context) if context.options.low_memory_loss else ():
        with context.attempt(head):
            _chunk(head, context)


def suitable_heads(graph: Graph, context: Context) -> set[Node]:
    found = set()
    for head in find_heads(graph, context):
        with contextlib.suppress(Decline):
            _family_and_uses(head)
            found.add(head)
    return found


def _is_elementwise(node: Node) -> bool:
    return nodes.is_pointwise(node) or nodes.is_transparent(node)


def _chunk(head: Node, context: Context) -> None:
    width = static(shape(head)[1])
    if width is None:
        raise Decline("coda.low_memory_loss needs a fixed vocabulary size")
    family, uses = _family_and_uses(head)
    if not uses:
        return
    for pinned in [node for node in family if node.target is pin]:
        rounding.pin_before_rounding(pinned)
    # The last norm's statistic must see the very numbers that the gradient's GEMMs read.
    for gradient in {
        nodes.narrowest(x) for use, _, _ in uses if use.target is gemms.MM for x in family & {*use.args}
    }:
        rounding.pin_in_place(gradient)
    head.graph.eliminate_dead_code()
    family, uses = _family_and_uses(head)
    # Recomputed operands would be rounded otherwise, and the logits would not fit their log-sum-exp.
    for operand in nodes.tensor_inputs(head):
        recompute.advise_saving(nodes.without_views(operand))
    grain = _TILE_COLUMNS if width >= _CHUNKS * _TILE_COLUMNS else 64
    step = ceil_div(ceil_div(width, _CHUNKS), grain) * grain
    starts = [start for start in range(0, width, step) if start == 0 or width - start >= 8]
    # Everything that the chunks need exists by the last use, and a chunk is done before the next starts.
    last = uses[-1][0]
    nodes.delay_users([use for use, _, _ in uses], last)
    shares: dict[Node, list[merged.Piece]] = {use: [] for use, _, _ in uses}
    for start, stop in zip(starts, [*starts[1:], width]):
        chunk = _Chunk(head, family, last, start, stop)
        for use, whole, split in uses:
            emit = Emitter(last, use, **{tags.KEEP_APART: True})
            share = split(emit, (start, stop, chunk.of(whole)))
            if merged.sums_over_columns(use, whole):
                share = emit.total([*(piece[2] for piece in shares[use]), emit.cast(share)])
                shares[use].clear()
            shares[use].append((start, stop, share))
    results = [merged.assemble(Emitter(last, use), use, whole, shares[use]) for use, whole, _ in uses]
    context.rewrote(last, "loss", f"the logits' gradient is made in {len(starts)} chunks")
    for (use, _, _), result in zip(uses, results):
        replace(use, result)


def _family_and_uses(head: Node) -> tuple[set[Node], list[tuple[Node, Node, Any]]]:
    """The logit-sized nodes; and each backward use of one, with that one and the way to chunk the use."""
    family = {head}

    def follows(user: Node) -> bool:
        if _is_elementwise(user):
            family.add(user)
        return _is_elementwise(user) or gemms.is_transpose(user)

    ends = sorted(nodes.users_through(head, follows))
    if any(end.op == "output" for end in ends):
        raise Decline("coda.low_memory_loss cannot drop logits that are returned; return only the loss")
    uses = list(filter(nodes.is_backward, ends))
    splitters = [(use, *_splitter(use, family)) for use in uses]
    if any(use in nodes.ancestors_after(other.all_input_nodes, use) for use in uses for other in uses):
        raise Decline("coda.low_memory_loss cannot chunk a gradient that needs a sum over all logits first")
    return family, splitters


def _splitter(use: Node, family: set[Node]) -> tuple[Node, Any]:
    for operand in nodes.tensor_inputs(use):
        whole = nodes.origin(arg(operand, 0) if gemms.is_transpose(operand) else operand)
        if whole in family and (split := merged.column_splitter(use, whole)):
            return whole, split
    raise Decline(f"coda.low_memory_loss cannot cut {nodes.op_name(use)} of the logits into chunks")


class _Chunk:
    """Copies of logit-sized nodes that cover only some columns."""

    def __init__(self, head: Node, family: set[Node], before: Node, start: int, stop: int) -> None:
        self._head, self._family, self._before, self._start, self._stop = head, family, before, start, stop
        self._copies: dict[Node, Node] = {}

    def of(self, node: Any) -> Any:
        if not nodes.is_tensor(node) or not shape(node) or not same(shape(node)[-1], shape(self._head)[1]):
            return node
        if node not in self._copies:
            self._copies[node] = self._copy(node)
        return self._copies[node]

    def _copy(self, node: Node) -> Node:
        emit = Emitter(
            self._before, node, partitioner_tag="is_backward", recompute=CheckpointPolicy.MUST_RECOMPUTE
        )
        emit.tags[tags.KEEP_APART] = True
        emit.tags.pop("ac_graph_id", None)
        sizes = (*shape(node)[:-1], self._stop - self._start)
        if node is self._head:
            return emit(gemms.MM, arg(node, 0), emit.slice(arg(node, 1), 1, self._start, self._stop))
        columns: Any = arg(node, 1) if node.target is aten.eq.Tensor else None
        is_one_hot = is_op(columns, nodes.prims.iota) and not same(
            nodes.numel(arg(node, 0)), nodes.numel(node)
        )
        if is_one_hot and all(nodes.fake(x).dtype in nodes.INDICES for x in nodes.tensor_inputs(node)):
            # The labels move instead of the columns, so that all chunks share one kernel.
            labels = emit(aten.sub.Tensor, self.of(arg(node, 0)), self._start * columns.kwargs["step"])
            return emit(node.target, labels, emit(columns.target, sizes[-1], **columns.kwargs))
        if is_op(node, aten.expand):
            return emit.expand(self.of(arg(node, 0)), sizes)
        if is_op(node, *nodes.RESHAPES) and nodes.is_transparent(node):
            return emit.reshape(self.of(arg(node, 0)), sizes)
        if _is_elementwise(node):
            return emit(node.target, *map(self.of, node.args), **node.kwargs)
        return emit.slice(node, -1, self._start, self._stop)

"""`coda.low_memory_loss`: the logits are made again where needed, a chunk of the vocabulary at a time.

The head itself gives what one sweep can: each row's maximum, its softmax's sums and picked elements.
Whatever needs those first, such as a KL or the gradient, comes from the epilogues of a round of chunks.
A chunk's weight gradient is one GEMM over all tokens, and sums over the chunks are carried in float32.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from coda_compile.ir.sizes import ceil_div
from coda_compile.notices import warn_once
from coda_compile.passes.analysis.heads import AT_MOST_ZERO, TOTAL, WEIGHTED_TOTAL
from coda_compile.passes.analysis.restriction import ColumnRun
from coda_compile.passes.graph import gemms, nodes, saving, tags
from coda_compile.passes.graph.columns import Columns, Piece, assemble, splitter, sums_over_columns
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, is_op, same, shape, static
from coda_compile.passes.rules import rounding
from coda_compile.passes.rules.loss.ranges import at_most_zero

_CHUNKS = 8
_TILE_COLUMNS = 768  # a whole number of tiles of any width


class _Use(NamedTuple):
    """A GEMM or sum that reads the logit-sized node `whole`, and how it does so for some columns."""

    node: Node
    whole: Node
    split: Callable[[Emitter, Piece], Node]


def chunk_losses(graph: Graph, context: Context) -> None:
    plans = context.notes[Fact.HEAD_PLANS].values()
    for heads in dict.fromkeys(plan.group for plan in plans if plan.keeps == "nothing"):
        try:
            _chunk(heads, context)
        except Decline as decline:
            context.declined(heads[0], str(decline))
            warn_once(str(decline))


def family_of(heads: Sequence[Node]) -> set[Node]:
    """The heads, and the logit-sized nodes that follow from them."""
    return nodes.followed(heads, nodes.is_elementwise)


def _chunk(heads: Sequence[Node], context: Context) -> None:
    if not (rounds := rounds_of(heads)):
        return
    family = family_of(heads)
    # The last norm's statistic must see the very numbers that the gradient's GEMMs read.
    products = [use.node for uses in rounds for use in uses if use.node.target is gemms.MM]
    for gradient in sorted({nodes.narrowest(x) for gemm in products for x in family & {*gemm.args}}):
        rounding.pin_in_place(gradient)
    heads[0].graph.eliminate_dead_code()
    # Recomputed operands would be rounded otherwise, and the logits would not fit their log-sum-exp.
    for operand in (x for head in heads for x in nodes.tensor_inputs(head)):
        saving.advise(nodes.without_views(operand))
    rounds = rounds_of(heads)
    for number, uses in enumerate(rounds):
        _run_round(heads, uses, _chunk_starts(fixed(shape(heads[0])[1]), len(rounds) - 1 - number), context)


def _chunk_starts(width: int, number: int) -> list[int]:
    """Each round cuts elsewhere. Equal chunks would be merged, and so be kept from one round to the next."""
    grain = _TILE_COLUMNS if width >= _CHUNKS * _TILE_COLUMNS else 64
    step = (ceil_div(ceil_div(width, _CHUNKS), grain) + number) * grain
    return [start for start in range(0, width, step) if start == 0 or width - start >= 8]


def _run_round(heads: Sequence[Node], uses: list[_Use], starts: list[int], context: Context) -> None:
    # Everything that the chunks need exists by the last use, and a chunk is done before the next starts.
    last = max(use.node for use in uses)
    nodes.delay_users([use.node for use in uses], last)
    shares: dict[Node, list[Piece]] = {use.node: [] for use in uses}
    for start, stop in zip(starts, [*starts[1:], fixed(shape(heads[0])[1])]):
        chunk = _Chunk(heads, last, start, stop)
        for use, whole, split in uses:
            emit = Emitter(last, use, **{tags.KEEP_APART: True})
            share = split(emit, (Columns(start, stop), chunk.of(whole)))
            if sums_over_columns(use, whole):
                share = emit.total([*(piece[1] for piece in shares[use]), emit.cast(share)])
                shares[use].clear()
            shares[use].append((Columns(start, stop), share))
    results = [assemble(Emitter(last, use), use, whole, shares[use]) for use, whole, _ in uses]
    context.rewrote(last, "loss", f"the logits are made again in {len(starts)} chunks")
    for (use, _, _), result in zip(uses, results):
        if not nodes.is_backward(use):
            saving.advise(nodes.without_views(result))
        use.replace_all_uses_with(result)


def rounds_of(heads: Sequence[Node]) -> list[list[_Use]]:
    """The uses that the heads' own epilogues cannot serve. Each round needs only those before it."""
    if static(shape(heads[0])[1]) is None:
        raise Decline("coda.low_memory_loss needs a fixed vocabulary size")
    family = family_of(heads)

    def follows(user: Node) -> bool:
        return nodes.is_elementwise(user) or gemms.is_transpose(user)

    ends = sorted({end for head in heads for end in nodes.users_through(head, follows)})
    if any(end.op == "output" for end in ends):
        raise Decline(
            "coda.low_memory_loss cannot drop logits that are returned; "
            "return only the loss, or call coda_compile.prepare(model)"
        )
    levels: dict[Node, int] = {}
    for end in ends:
        if nodes.is_backward(end) or not _fits_one_sweep(end, heads, family, set(ends)):
            before = nodes.ancestors_after(end.all_input_nodes, heads[0])
            earlier = [level for use, level in levels.items() if use in before or _is_earlier_pass(use, end)]
            levels[end] = max(earlier, default=-1) + 1
    return [
        [_use(end, family) for end in levels if levels[end] == level]
        for level in sorted(set(levels.values()))
    ]


def _is_earlier_pass(first: Node, second: Node) -> bool:
    return nodes.is_backward(second) and not nodes.is_backward(first)


def _fits_one_sweep(end: Node, heads: Sequence[Node], family: set[Node], ends: set[Node]) -> bool:
    """Whether a forward reduction needs just one head, and no statistic of it but for its log-sum-exp."""
    if not (
        nodes.reduces_last(end, aten.amax, aten.sum, aten.mean)
        or nodes.is_row_argmax(end)
        or is_op(end, aten.gather)
    ):
        return False
    source = found["logits"] if (found := (TOTAL | WEIGHTED_TOTAL).match(end)) else arg(end, 0)
    steps = family & nodes.ancestors_after([source], heads[0])
    others = {x for step in steps for x in step.all_input_nodes} - family
    return len(steps & {*heads}) == 1 and ends.isdisjoint(nodes.ancestors_after(others, heads[0]))


def _use(node: Node, family: set[Node]) -> _Use:
    for operand in nodes.tensor_inputs(node):
        whole = nodes.origin(arg(operand, 0) if gemms.is_transpose(operand) else operand)
        if whole in family and (split := splitter(node, whole)):
            return _Use(node, whole, split)
    raise Decline(f"coda.low_memory_loss cannot cut {nodes.op_name(node)} of the logits into chunks")


class _Chunk(ColumnRun):
    """Copies of logit-sized nodes, which the backward pass makes again."""

    def __init__(self, heads: Sequence[Node], before: Node, start: int, stop: int) -> None:
        super().__init__(start, stop, heads)
        self._before = before

    def emitter(self, node: Node) -> Emitter:
        emit = Emitter(self._before, node, partitioner_tag=self._before.meta.get("partitioner_tag"))
        saving.forget(emit.tags)
        emit.tags |= saving.RECOMPUTED | {tags.KEEP_APART: True}
        return emit

    def repeats(self, node: Node, dims: range) -> bool:
        is_weight = any(node is arg(head, 1) for head in self.steps)
        return node in self.steps or (
            not is_weight and (nodes.is_elementwise(node) or is_op(node, aten.expand))
        )

    def repeat(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        columns: Any = arg(node, 1) if node.target is aten.eq.Tensor else None
        is_one_hot = is_op(columns, nodes.prims.iota) and not same(
            nodes.numel(arg(node, 0)), nodes.numel(node)
        )
        if is_one_hot and all(nodes.fake(x).dtype in nodes.INDICES for x in nodes.tensor_inputs(node)):
            # The labels move instead of the columns, so that all chunks share one kernel.
            labels = self.operand(emit, arg(node, 0), node, dims)
            labels = emit(aten.sub.Tensor, labels, self.start * columns.kwargs["step"])
            return emit(node.target, labels, emit(columns.target, self.count, **columns.kwargs))
        copy = super().repeat(emit, node, dims)
        return at_most_zero(emit, copy) if is_op(node, aten.sub) and AT_MOST_ZERO.match(node) else copy

"""One plan for each head. The rules that carry it out run after the adjoint rule, which must know it."""

from collections.abc import Callable

from torch.fx import Graph, Node

from coda_compile.notices import warn_once
from coda_compile.passes.analysis.heads import HeadPlan, feeds_softmax, find_heads
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import arg, aten
from coda_compile.passes.rules.loss import chunked, exponent, row_chunks
from coda_compile.passes.rules.loss.row_regions import RowRegion


def plan_heads(graph: Graph, context: Context) -> None:
    heads = find_heads(graph, context)
    plans = context.notes[Fact.HEAD_PLANS] = {head: HeadPlan((head,)) for head in heads}
    if context.options.low_memory_loss:
        _plan_chunks(plans, context)
        if not heads:
            _warn_of_missing_head(graph)
    in_one_piece = [x for x in heads if plans[x].row_chunks or not context.options.low_memory_loss]
    takes_exponents = context.enabled("exponent") and context.cost.has_epilogues
    for _, head, _ in exponent.candidates(in_one_piece if takes_exponents else []):
        plans[head] = plans[head]._replace(keeps="exponentials")
    for gemm in gemms.eligible(graph, context, gemms.may_be_a_head):
        # Logits may also be a sum of GEMMs, as with an adapter.
        is_head = not nodes.is_backward(gemm) and feeds_softmax(gemms.outermost_sum(gemm))
        is_stored = gemm not in plans or plans[gemm].keeps == "logits"
        if is_head and is_stored and nodes.fake(gemm).element_size() == 2:
            gemm.meta[tags.ROUNDED_LOGITS] = True


def _plan_chunks(plans: dict[Node, HeadPlan], context: Context) -> None:
    """Chunks of rows run no GEMM twice, so they come first."""
    for group in _meeting(list(plans), lambda heads: RowRegion(heads).nodes):
        if count := row_chunks.count_for(RowRegion(group), context):
            plans |= dict.fromkeys(group, HeadPlan(group, row_chunks=count))
    for group in _meeting([head for head in plans if not plans[head].row_chunks], chunked.family_of):
        try:
            chunked.rounds_of(group)
        except Decline as decline:
            context.declined(group[0], str(decline))
            warn_once(str(decline))
        else:
            plans |= dict.fromkeys(group, HeadPlan(group, "nothing"))


def _meeting(heads: list[Node], reach: Callable[[tuple[Node, ...]], set[Node]]) -> list[tuple[Node, ...]]:
    """Heads whose logits meet, as a student's and a teacher's do, are cut into the same chunks."""
    groups: list[tuple[Node, ...]] = []
    for head in heads:
        met = [group for group in groups if reach(group) & reach((head,))]
        groups = [*(group for group in groups if group not in met), (*sum(met, ()), head)]
    return groups


def _warn_of_missing_head(graph: Graph) -> None:
    picked = (arg(pick, 0) for pick in nodes.find(graph, aten.gather.default))
    if any(nodes.is_op(x, aten.amax) for matrix in picked for x in nodes.light_ancestors(matrix)):
        warn_once(
            "coda.low_memory_loss does nothing here: the loss does not read a fused GEMM's result "
            "row by row; coda_compile.explain says why"
        )


def tag_stored_logits(graph: Graph, context: Context) -> None:
    """If they are saved, their gradient becomes a memory pass of ours, which can overwrite them."""
    for head in find_heads(graph, context):
        gemms.stored_result(head).meta[tags.LOGITS] = True

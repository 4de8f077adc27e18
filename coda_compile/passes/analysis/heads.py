"""Finding the heads: GEMMs whose result goes into a softmax over its columns."""

import math
from typing import Any, Literal, NamedTuple

from torch.fx import Graph, Node

from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.match import call, full, inside, row, value
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape

_LEAST_WIDENING = 4  # of a GEMM whose result is taken for logits, with no softmax to show it


class HeadPlan(NamedTuple):
    """What becomes of a head's result. The heads of a `group` share their chunks."""

    group: tuple[Node, ...]
    # With "nothing", the logits are made again in chunks of the vocabulary.
    keeps: Literal["logits", "exponentials", "nothing"] = "logits"
    row_chunks: int = 0


def _unguarded(node: Node) -> Node | None:
    """Match `where(abs(x) == inf, 0, x)`, as `logsumexp` guards its maximum; return `x`."""
    if not is_op(node, aten.where) or nodes.constant_of(arg(node, 1)) != 0:
        return None
    test, peak = arg(node, 0), arg(node, 2)
    is_guard = is_op(test, aten.eq) and arg(test, 1) == math.inf and is_op(arg(test, 0), aten.abs)
    return peak if is_guard and arg(arg(test, 0), 0) is peak else None


_MAXIMUM = call(aten.amax, value("logits"))
_LESS_PEAK = full("logits") - row("peak").that(_MAXIMUM | inside(_unguarded, _MAXIMUM))
POWERS = call(aten.exp, _LESS_PEAK)
TOTAL = call(aten.sum, POWERS).named("total")
WEIGHTED_TOTAL = call(aten.sum, POWERS * _LESS_PEAK)
LOG_TOTAL = call(aten.log, TOTAL)
_LOG_SUM_EXP = inside(nodes.without_reshapes, LOG_TOTAL + inside(nodes.without_reshapes, value("peak")))
_LESS_LOG_SUM_EXP = full("logits") - row("offset").that(_LOG_SUM_EXP)
AT_MOST_ZERO = _LESS_PEAK | _LESS_LOG_SUM_EXP
LOG_PROBABILITIES = (_LESS_PEAK - LOG_TOTAL) | _LESS_LOG_SUM_EXP
PROBABILITIES = call(aten.exp, LOG_PROBABILITIES)


def without_offsets(node: Node) -> tuple[Node, list[Node]]:
    """Match `x - r1 - r2 ...`, each `r` of shape [M, 1]; return `(x, [r1, r2, ...])`."""
    offsets: list[Node] = []
    while found := (full("x") - row("offset")).match(node):
        node = found["x"]
        offsets.insert(0, found["offset"])
    return node, offsets


def find_heads(graph: Graph, context: Context) -> list[Node]:
    return [
        gemm
        for gemm in gemms.eligible(graph, context, gemms.may_be_a_head)
        if not nodes.is_backward(gemm) and feeds_softmax(gemm)
    ]


def note_heads(graph: Graph, context: Context) -> None:
    context.notes[Fact.HEADS] = find_heads(graph, context)


def feeds_softmax(node: Node) -> bool:
    return any(_is_softmax_peak(user, node) for user in nodes.users_through(node, _is_same_size(node)))


def _is_same_size(gemm: Node) -> Any:
    def follows(user: Node) -> bool:
        if nodes.is_backward(user) or not nodes.is_elementwise(user):
            return False
        # A residual sum leads on through the whole model.
        return not gemms.is_plain_sum(user) and nodes.same(nodes.numel(user), nodes.numel(gemm))

    return follows


def _is_softmax_peak(user: Node, gemm: Node) -> bool:
    return nodes.reduces_last(user, aten.amax) and nodes.same(shape(arg(user, 0))[-1], shape(gemm)[-1])


def is_row_view(node: Node) -> bool:
    """Whether a node takes a run of positions along any dimension but the last."""
    if not is_op(node, aten.slice, aten.select) or arg(node, 4, "step", 1) != 1:
        return False
    rank = len(shape(arg(node, 0)))
    return arg(node, 1, "dim", 0) % rank != rank - 1


def readers_of_rows(gemm: Node) -> list[Node]:
    """The first nodes that do more with a forward GEMM's result than pick rows and map elements."""

    def follows(user: Node) -> bool:
        is_step = nodes.is_elementwise(user) or is_row_view(user)
        return is_step and not nodes.is_backward(user) and not gemms.is_plain_sum(user)

    return sorted(nodes.users_through(gemm, follows))


def has_row_maxima(gemm: Node) -> bool:
    """Whether the forward pass takes the maxima of some of its rows, as a softmax does."""
    return any(nodes.reduces_last(x, aten.amax) and not nodes.is_backward(x) for x in readers_of_rows(gemm))


def widens_like_a_head(gemm: Node) -> bool:
    return cost.is_smaller(_LEAST_WIDENING * shape(gemms.left_operand(gemm))[1], shape(gemm)[1])


def returned_results(graph: Graph) -> list[Node]:
    """The GEMMs whose results the caller gets, after at most a bias, a temperature or a softcap."""
    results = [x for x in nodes.tensor_inputs(graph.output_node()) if not nodes.is_backward(x)]
    return list(dict.fromkeys(filter(None, map(_gemm_behind, results))))


def _gemm_behind(result: Node) -> Node | None:
    node, is_scaled = result, False
    while nodes.is_elementwise(node):
        sources = [x for x in nodes.tensor_arguments(node) if nodes.same(nodes.numel(x), nodes.numel(node))]
        is_affine = nodes.is_transparent(node) or is_op(node, aten.add, aten.sub, aten.mul, aten.div)
        if len(sources) != 1 or not (is_affine or (is_scaled and is_op(node, aten.tanh))):
            return None
        is_scaled |= is_op(node, aten.mul)
        (node,) = sources
    return node if node.target in (gemms.MM, aten.addmm.default) else None

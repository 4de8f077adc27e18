"""One softmax's mean of another's log-probabilities, in the form that the other head's epilogue can sum.

With `a = t - log_sum_exp(t)` and `b = z - log_sum_exp(z)`:
`sum(exp(a) * (a - b)) = sum(exp(a) * (t - z)) - log_sum_exp(t) + log_sum_exp(z)`.
"""

import itertools

from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import LOG_PROBABILITIES, PROBABILITIES, without_offsets
from coda_compile.passes.graph import nodes, products
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.match import full
from coda_compile.passes.graph.nodes import arg, aten, fake


def sum_in_the_later_head(graph: Graph, context: Context) -> None:
    heads = context.notes[Fact.HEADS]
    for total in nodes.find(graph, aten.sum.dim_IntList) if len(heads) > 1 else ():
        if not nodes.is_backward(total) and nodes.reduces_last(total, aten.sum) and _rewrite(total, heads):
            context.rewrote(total, "loss", "the sum over one softmax is taken in the other head's epilogue")


def _rewrite(total: Node, heads: list[Node]) -> bool:
    """Match `sum(p * (a - b))`, times any factors of shape [M, 1]."""
    pair, rest = products.as_pair(arg(total, 0))
    for weight, value in itertools.permutations(pair, 2):
        found = (full("a") - full("b")).match(value)
        if not found or not PROBABILITIES.match(weight) or fake(weight).element_size() < 4:
            continue
        if not all(LOG_PROBABILITIES.match(found[name]) for name in "ab"):
            continue
        (first, first_offsets), (second, second_offsets) = (without_offsets(found[name]) for name in "ab")
        before = nodes.ancestors_after([weight], min(heads))
        later = [x for x in heads if x in nodes.ancestors_after([first, second], x) and x not in before]
        if len(later) != 1 or len(first_offsets) != len(second_offsets):
            continue
        emit = Emitter(total)

        def difference(x: Node, y: Node, emit: Emitter = emit) -> Node:
            return emit(aten.sub.Tensor, emit.cast(emit.matrix(x)), emit.cast(emit.matrix(y)))

        mean = emit.row_sum(emit(aten.mul.Tensor, emit.matrix(weight), difference(first, second)))
        # Offsets are subtracted in pairs, so that two equal heads give exactly zero.
        mean = emit.total([mean, *map(difference, second_offsets, first_offsets)])
        _run_after(later[0], nodes.origin(weight))
        replace(total, emit.like(products.multiply(emit, mean, rest), total))
        return True
    return False


def _run_after(head: Node, point: Node) -> None:
    if head < point:
        nodes.delay_users([head], point)
        point.append(head)

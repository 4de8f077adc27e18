"""A softmax's mean of its own logits or log-probabilities, in the form that the head's epilogue can sum.

With `d = z - max(z)` and `S = sum(exp(d))`: `sum(p * log(p)) = sum(exp(d) * d) / S - log(S)`.
"""

import itertools

import torch
from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import LOG_PROBABILITIES, POWERS, PROBABILITIES, TOTAL
from coda_compile.passes.graph import nodes, products
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import arg, aten, fake, shape


def sum_before_normalising(graph: Graph, context: Context) -> None:
    widths = [shape(head)[1] for head in context.notes[Fact.HEADS]]
    for total in nodes.find(graph, aten.sum.dim_IntList):
        if nodes.is_backward(total) or not nodes.reduces_last(total, aten.sum):
            continue
        if any(nodes.same(shape(arg(total, 0))[-1], width) for width in widths) and (result := _mean(total)):
            context.rewrote(total, "loss", "the sum over the softmax is taken before its normalisation")
            replace(total, result)


def _mean(total: Node) -> Node | None:
    """Match `sum(p * log(p))` or `sum(p * z)`, times any factors of shape [M, 1]."""
    pair, rest = products.as_pair(arg(total, 0))
    for weight, value in itertools.permutations(pair, 2):
        if not (found := PROBABILITIES.match(weight) or POWERS.match(weight)):
            continue
        power = nodes.origin(arg(nodes.origin(found["total"]), 0) if "total" in found else weight)
        normaliser = next((user for user in power.users if user < total and TOTAL.match(user)), None)
        logarithm = LOG_PROBABILITIES.match(value)
        is_logarithm = logarithm and nodes.origin(logarithm["total"]) is normaliser
        is_logits = nodes.origin(value) is nodes.origin(found["logits"])
        if not normaliser or fake(power).dtype != torch.float32 or not (is_logarithm or is_logits):
            continue
        emit = Emitter(total)
        sums, peak = (emit.cast(emit.reshape(x, [nodes.numel(x), 1])) for x in (normaliser, found["peak"]))
        weighted = emit.matrix(emit.row_sum(emit(aten.mul.Tensor, power, arg(power, 0))))
        offset = emit(aten.neg.default, emit(aten.log.default, sums)) if is_logarithm else peak
        mean = emit(aten.add.Tensor, emit(aten.div.Tensor, weighted, sums), offset)
        result = mean if "total" in found else emit(aten.mul.Tensor, mean, sums)
        return emit.like(products.multiply(emit, result, rest), total)
    return None

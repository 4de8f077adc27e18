"""Finding the heads: GEMMs whose result goes into a softmax over its columns."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.match import call, full, value
from coda_compile.passes.graph.nodes import arg, aten, shape

_LESS_PEAK = full("logits") - call(aten.amax, value("logits")).named("peak")
POWERS = call(aten.exp, _LESS_PEAK)
LOG_TOTAL = call(aten.log, call(aten.sum, POWERS).named("total"))
PROBABILITIES = call(aten.exp, _LESS_PEAK - LOG_TOTAL)


def find_heads(graph: Graph, context: Context) -> list[Node]:
    return [
        gemm
        for gemm in gemms.eligible(graph, context)
        if not nodes.is_backward(gemm) and _feeds_softmax(gemm)
    ]


def _feeds_softmax(node: Node) -> bool:
    return any(_is_softmax_peak(user, node) for user in nodes.users_through(node, _is_same_size(node)))


def _is_same_size(gemm: Node) -> Any:
    def follows(user: Node) -> bool:
        if nodes.is_backward(user) or not (nodes.is_pointwise(user) or nodes.is_transparent(user)):
            return False
        # A residual sum leads on through the whole model.
        return not gemms.is_plain_sum(user) and nodes.same(nodes.numel(user), nodes.numel(gemm))

    return follows


def _is_softmax_peak(user: Node, gemm: Node) -> bool:
    return nodes.reduces_last(user, aten.amax) and nodes.same(shape(arg(user, 0))[-1], shape(gemm)[-1])

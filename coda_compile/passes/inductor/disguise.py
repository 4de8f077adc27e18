"""Keep Inductor's own joint patterns, which run between our two joint stages, off nodes where they
do harm.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import find_heads, readers_of_rows
from coda_compile.passes.graph import gemms, nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def hide_from_inductor(graph: Graph, context: Context) -> None:
    # It would take the maximum before a temperature, and the head could no longer sum the exponentials.
    for head in find_heads(graph, context):
        for peak in readers_of_rows(head):
            if peak.target is aten.amax.default:
                _hide_maximum(peak)
    # It would pad these by copying their weights, which TMA makes needless.
    for gemm in filter(gemms.is_ragged, gemms.eligible(graph, context)):
        replace(gemm, Emitter(gemm, **{**gemm.meta, tags.HIDDEN: True})(aten.matmul.default, *gemm.args))
    # It would fold these into the next cast, and then save float32, or round only where it saves.
    for cast in nodes.find(graph, nodes.CAST):
        is_rounding = (
            nodes.is_float_cast(cast) and not nodes.is_widening(cast) and not nodes.is_backward(cast)
        )
        if is_rounding or saving.is_saved(cast):
            emit = Emitter(cast, **{**cast.meta, tags.HIDDEN: True})
            replace(cast, emit(aten._to_copy.default, arg(cast, 0), dtype=arg(cast, 1)))


def hide_other_softmaxes(graph: Graph, context: Context) -> None:
    """Its attention patterns would take a softmax over any dimension for one over the last."""
    for peak in nodes.find(graph, aten.amax.default):
        if not nodes.reduces_last(peak, aten.amax):
            _hide_maximum(peak)


def _hide_maximum(peak: Node) -> None:
    replace(peak, Emitter(peak, **{**peak.meta, tags.HIDDEN: True})(torch.amax, *peak.args))


def reveal(graph: Graph, context: Context) -> None:
    targets = {
        aten.matmul.default: gemms.MM,
        aten._to_copy.default: nodes.CAST,
        torch.amax: aten.amax.default,
    }
    for node in nodes.find(graph, *targets):
        if node.meta.pop(tags.HIDDEN, False):
            target = targets[node.target]
            replace(node, Emitter(node, **node.meta)(target, *node.args, *node.kwargs.values()))

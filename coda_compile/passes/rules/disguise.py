"""Keep Inductor's own joint patterns, which run between our two joint stages, off nodes where they
do harm.
"""

from __future__ import annotations

from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def hide_from_inductor(graph: Graph, context: Context) -> None:
    # It would pad these by copying their weights, which TMA makes needless.
    for gemm in filter(gemms.is_ragged, gemms.eligible(graph, context)):
        replace(gemm, Emitter(gemm, **{**gemm.meta, tags.HIDDEN: True})(aten.matmul.default, *gemm.args))
    # It would fold these into the next cast, and then save float32.
    for cast in nodes.find(graph, nodes.CAST):
        if cast.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            emit = Emitter(cast, **{**cast.meta, tags.HIDDEN: True})
            replace(cast, emit(aten._to_copy.default, arg(cast, 0), dtype=arg(cast, 1)))


def reveal(graph: Graph, context: Context) -> None:
    for node in nodes.find(graph, aten.matmul.default, aten._to_copy.default):
        if node.meta.pop(tags.HIDDEN, False):
            target = gemms.MM if node.target is aten.matmul.default else nodes.CAST
            replace(node, Emitter(node, **node.meta)(target, *node.args, *node.kwargs.values()))

"""Small edits around the launches, once all are in the graph."""

from __future__ import annotations

from torch.fx import Graph

from coda_compile.ops.launch import run
from coda_compile.ops.short_sum import short_sum
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, hint


def patch_results_in_place(graph: Graph, context: Context) -> None:
    """Inductor would do so too, but would then copy a result whose rows are padded."""
    for node in nodes.find(graph, aten.index_put.default):
        matrix = arg(node, 0)
        is_our_result = nodes.is_getitem(matrix) and tags.GLUE in matrix.meta
        if tags.IN_PLACE in node.meta and is_our_result and len(matrix.users) == 1:
            replace(node, Emitter(node).as_glue()(aten.index_put_.default, *node.args))


def spare_shared_operands(graph: Graph, context: Context) -> None:
    """A launch must not overwrite an operand that a node outside it still reads."""
    for launch in nodes.find(graph, run):
        operands, reusable = arg(launch, 0), arg(launch, 4)
        is_private = [
            i >= 0 and nodes.consumers(nodes.without_views(operands[i])) == [launch] for i in reusable
        ]
        launch.update_arg(4, [index if allowed else -1 for index, allowed in zip(reusable, is_private)])


def keep_short_sums_whole(graph: Graph, context: Context) -> None:
    """Only sums of our own making; the user's are lowered as ever."""
    for total in nodes.find(graph, aten.sum.dim_IntList):
        sizes = hint(nodes.numel(arg(total, 0))), hint(nodes.numel(total))
        if tags.GLUE in total.meta and context.cost.is_short_sum(*sizes):
            replace(total, Emitter(total).as_glue()(short_sum, *total.args))

"""A short sum takes one kernel, where Inductor would split it in two."""

from torch.fx import Graph

from coda_compile.ops.short_sum import short_sum
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def keep_short_sums_whole(graph: Graph, context: Context) -> None:
    """Only sums of our own making; the user's are lowered as ever."""
    for total in nodes.find(graph, aten.sum.dim_IntList):
        sizes = nodes.numel(arg(total, 0)), nodes.numel(total)
        if tags.GLUE in total.meta and context.cost.is_short_sum(*sizes):
            replace(total, Emitter(total).as_glue()(short_sum, *total.args))

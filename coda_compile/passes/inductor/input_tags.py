"""Inductor's joint patterns can hand a checkpointed block's tags on to a size that is an input."""

from torch.fx import Graph

from coda_compile.passes.graph import saving
from coda_compile.passes.graph.context import Context


def forget_recomputed_inputs(graph: Graph, context: Context) -> None:
    """The partitioner would not save it, and then fail."""
    for node in filter(saving.is_recomputed, graph.find_nodes(op="placeholder")):
        saving.forget(node.meta)

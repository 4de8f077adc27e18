"""Which nodes of the joint graph belong to the backward pass."""

from torch.fx import Graph

from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import is_backward


def tag_custom_backward(graph: Graph, context: Context) -> None:
    """torch leaves the backward of an `autograd.Function` untagged, so rules would take it for forward."""
    untagged = [x for x in graph.nodes if x.op == "call_function" and not x.meta.get("partitioner_tag")]
    for node in untagged:
        if any(map(is_backward, node.all_input_nodes)):
            node.meta["partitioner_tag"] = "is_backward"
    for node in reversed(untagged):
        if node.users and all(map(is_backward, node.users)):
            node.meta["partitioner_tag"] = "is_backward"

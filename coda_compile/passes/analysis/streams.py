"""Graphs that use several CUDA streams go to Inductor.

Rules and launches move work between nodes, and so could carry it to another stream or ahead of a wait.
"""

from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.dynamo_graphs import with_blocks


def odd_calls(graph: Graph) -> list[Node]:
    calls = [node for block, _ in with_blocks(graph) for node in block.nodes if node.op.startswith("call")]
    working = [node for node in calls if node.all_input_nodes and not nodes.is_getitem(node)]
    return [node for node in working if _stream(node) != _stream(working[0])] + list(filter(_waits, calls))


def declines(graph: Graph, context: Context, is_reported: bool) -> bool:
    if (odd := odd_calls(graph)) and is_reported:
        context.declined(odd[0], "the graph uses several CUDA streams; compile each stream's work on its own")
    return bool(odd)


def _stream(node: Node) -> int | None:
    return node.meta.get("custom", {}).get("stream")


def _waits(node: Node) -> bool:
    is_stream_op = str(node.target).startswith("streams.") and nodes.op_name(node) not in ("fork", "join")
    return is_stream_op or nodes.op_name(node) == "control_deps"

"""Queries that are concatenated, as under a partial RoPE, keep each token's heads side by side.

`cat` lays its result out head by head, and torch's attention follows its query. The result would then
be copied for the output projection, in both passes.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.nodes import arg
from coda_compile.passes.rules.attention.calls import OPERANDS, Call, attention_calls


def join_by_token(graph: Graph, context: Context) -> None:
    for call in attention_calls(graph):
        query = call.arguments["query"]
        if not (_joins_columns(query) and _is_read_by_token(call.node) and call.has_plain_tensors):
            continue
        if call.is_transformed or call.why_no_tiles(context) or _is_by_token(example(call.node)):
            continue
        # Where the model joins them: later, a part may be overwritten, or autograd turned on.
        emit = replace(call, node=query).emit
        parts = [emit("transpose", x, 1, 2) for x in arg(query, 0, "tensors")]
        joined = emit("transpose", emit(torch.cat, parts, -1), 1, 2)
        with example(query).fake_mode:
            joined.meta["example_value"] = example(query).transpose(1, 2).contiguous().transpose(1, 2)
        trial = call.try_with(query=joined)
        if trial and _is_by_token(trial.result):
            _attend(call, joined, trial.result)
            if not query.users:  # or it is the key too
                query.graph.erase_node(query)
        else:
            for node in (joined, arg(joined, 0), *parts):
                node.graph.erase_node(node)
        query.graph.owning_module.recompile()


def _joins_columns(node: Node) -> bool:
    parts = arg(node, 0, "tensors") if node.target is torch.cat and "out" not in node.kwargs else ()
    is_plain = isinstance(parts, (list, tuple)) and all(example(x).dim() == 4 for x in parts)
    return bool(parts) and is_plain and arg(node, 1, "dim") in (-1, 3) and len(node.users) == 1


def _is_read_by_token(result: Node) -> bool:
    return all(x.target == "transpose" and {*x.args[1:]} == {1, 2} for x in result.users)


def _is_by_token(tensor: torch.Tensor) -> bool:
    return nodes.memory_order(tensor) == [0, 2, 1, 3]


def _attend(call: Call, query: Node, layout: torch.Tensor) -> None:
    arguments = call.arguments | {"query": query}
    operands = [arguments.pop(name) for name in OPERANDS]
    call.replace_with(call.emit(F.scaled_dot_product_attention, *operands, **arguments), layout)

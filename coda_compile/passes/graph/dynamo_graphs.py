"""Questions about Dynamo's graph, which has Python-level calls and keeps checkpointed blocks apart."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes

Outer = dict[Node, Node]  # what the enclosing graphs pass for a checkpointed block's inputs


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def callable_of(call: Node) -> Any:
    return getattr(torch.Tensor, call.target) if isinstance(call.target, str) else call.target


def with_blocks(graph: Graph, outer: Outer | None = None) -> Iterator[tuple[Graph, Outer]]:
    """A graph, and each checkpointed block in it."""
    outer = outer or {}
    yield graph, outer
    for node in graph.nodes:
        if nodes.op_name(node) == "tag_activation_checkpoint":
            body: Graph = operator.attrgetter(node.args[0].target)(graph.owning_module).graph
            yield from with_blocks(body, outer | dict(zip(body.find_nodes(op="placeholder"), node.args[1:])))

"""Questions about Dynamo's graph, which has Python-level calls and keeps checkpointed blocks apart."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.torch_internals import enters_a_transform, is_inside_a_transform

Outer = dict[Node, Node]  # what the enclosing graphs pass for a checkpointed block's inputs


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def callable_of(call: Node) -> Any:
    return getattr(torch.Tensor, call.target) if isinstance(call.target, str) else call.target


def with_blocks(graph: Graph, outer: Outer | None = None) -> Iterator[tuple[Graph, Outer]]:
    """A graph, and each checkpointed block in it."""
    yield graph, outer or {}
    for node in graph.nodes:
        if block := _block_of(node, outer or {}):
            yield from with_blocks(*block)


def in_order(graph: Graph, outer: Outer | None = None) -> Iterator[tuple[Node, Outer]]:
    """The nodes of a graph and of its checkpointed blocks, as they run."""
    for node in graph.nodes:
        block = _block_of(node, outer or {})
        yield from in_order(*block) if block else [(node, outer or {})]


def _block_of(node: Node, outer: Outer) -> tuple[Graph, Outer] | None:
    if nodes.op_name(node) != "tag_activation_checkpoint":
        return None
    body: Graph = operator.attrgetter(nodes.arg(node, 0).target)(node.graph.owning_module).graph
    inputs: Any = node.args[1:]
    return body, outer | dict(zip(body.find_nodes(op="placeholder"), inputs))


def is_transformed(graph: Graph) -> bool:
    """Whether tensors may carry tangents, or the hidden dimensions and levels of `torch.func`."""
    return is_inside_a_transform() or any(enters_a_transform(node) for node, _ in in_order(graph))

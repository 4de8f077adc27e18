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


def body_of(node: Node) -> Graph | None:
    """Of the call of a checkpointed block."""
    if nodes.op_name(node) != "tag_activation_checkpoint":
        return None
    return operator.attrgetter(nodes.arg(node, 0).target)(node.graph.owning_module).graph


def _block_of(node: Node, outer: Outer) -> tuple[Graph, Outer] | None:
    if (body := body_of(node)) is None:
        return None
    inputs: Any = node.args[1:]
    return body, outer | dict(zip(body.find_nodes(op="placeholder"), inputs))


def is_transformed(graph: Graph) -> bool:
    """Whether tensors may carry tangents, or the hidden dimensions and levels of `torch.func`."""
    return is_inside_a_transform() or any(enters_a_transform(node) for node, _ in in_order(graph))


def blocks_around(graph: Graph, inner: Graph) -> list[Node] | None:
    """The calls of checkpointed blocks that lead from a graph to one within it."""
    if graph is inner:
        return []
    for node in graph.nodes:
        if (body := body_of(node)) and (rest := blocks_around(body, inner)) is not None:
            return [node, *rest]
    return None


def passed_in(node: Node, blocks: list[Node], graph: Graph) -> Node:
    """A node as a graph within these blocks sees it. They get new inputs where they lack it."""
    for call in blocks:
        if node.graph is call.graph and node.graph is not graph and (body := body_of(call)):
            inputs = body.find_nodes(op="placeholder")
            if node not in call.args:
                call.args = (*call.args, node)
                with body.inserting_before(next(x for x in body.nodes if x.op != "placeholder")):
                    inputs.append(body.placeholder(f"passed_{len(inputs)}"))
                inputs[-1].meta["example_value"] = example(node)
            node = inputs[call.args.index(node) - 1]
    return node


def drop_unread_inputs(graph: Graph) -> None:
    """Of the checkpointed blocks in a graph."""
    for call in graph.nodes:
        if body := body_of(call):
            drop_unread_inputs(body)
            inputs = body.find_nodes(op="placeholder")
            unread = [x for x in inputs if not x.users and torch.is_tensor(example(x))]
            call.args = (
                call.args[0],
                *(given for given, own in zip(call.args[1:], inputs) if own not in unread),
            )
            for node in unread:
                body.erase_node(node)
            body.owning_module.recompile()

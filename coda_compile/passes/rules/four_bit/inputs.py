"""A tensor subclass of which the graph only reads the inner tensors gives way to those."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.torch_internals import as_dynamos_graph, is_static_input

Flatten = Callable[[Sequence[Any]], list[Any]]


def with_inner_tensors(module: GraphModule) -> tuple[GraphModule, Flatten] | None:
    """Another graph, and what makes its inputs of this one's. Dynamo still needs its own as they are."""
    inputs = module.graph.find_nodes(op="placeholder")
    parts = {node: list(node.users) for node in inputs if _is_only_opened(node)}
    if not parts:
        return None
    graph, copies = Graph(), dict[Node, Node]()
    recipe, models = list[tuple[int, str | None]](), list[Node]()
    for place, node in enumerate(inputs):
        for own in parts.get(node, [node]):
            copies[own] = graph.placeholder(own.name)
            copies[own].meta = {key: x for key, x in (node.meta | own.meta).items() if key != "grapharg"}
            recipe.append((place, None if own is node else nodes.arg(own, 1)))
            models.append(own)
    for node in module.graph.nodes:
        if node not in copies and node not in parts:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    opened = GraphModule(module, graph)
    opened.meta |= module.meta
    as_dynamos_graph(opened, module, models)
    return opened, lambda given: [
        getattr(given[place], name) if name else given[place] for place, name in recipe
    ]


def _is_only_opened(node: Node) -> bool:
    value = example(node)
    if not (hasattr(value, "__tensor_flatten__") and is_static_input(node) and not value.requires_grad):
        return False
    names = value.__tensor_flatten__()[0]
    return bool(node.users) and all(x.target is getattr and nodes.arg(x, 1) in names for x in node.users)

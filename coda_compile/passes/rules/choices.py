"""A choice that the forward pass makes from floats, such as a router's, is saved and never made again.

Recomputed values are rounded otherwise, so a close call would go the other way in the backward pass: a token
would train an expert that it never went to, or shift every later row of a saved result. So this overrides
checkpointing and a memory budget.
"""

import math

from torch.fx import Graph, Node

from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import aten, fake, is_op

_RANKINGS = (
    *(aten.topk, aten.sort, aten.argsort, aten.argmax, aten.argmin, aten.max, aten.min),
    *(aten.kthvalue, aten.median, aten.bucketize, aten.searchsorted, aten.multinomial),
)


def save_choices(graph: Graph, context: Context) -> None:
    for choice in find_choices(graph):
        if nodes.is_tensor(choice):
            saving.save(choice)
            continue
        # The partitioner ignores the tag on a part of a tuple, and may try to save a tagged tuple whole.
        saving.forget(choice.meta)
        for part in list(choice.users):
            saving.forget(part.meta)
            copy = Emitter(part.next, part, **saving.SAVED)(aten.clone.default, part)
            for user in [x for x in part.users if x is not copy and x.op != "output"]:
                user.replace_input_with(part, copy)


def leave_unrounded(graph: Graph, context: Context) -> None:
    """The steps to a mask, such as dropout's: either pass may take them in an epilogue, unrounded."""
    for node in graph.nodes:
        if nodes.is_pointwise(node) and not nodes.is_backward(node) and _is_discrete(node):
            for step in nodes.light_ancestors(node):
                step.meta[tags.PRECISE] = True


def find_choices(graph: Graph) -> list[Node]:
    """In the forward half of a joint graph."""
    if not any(map(nodes.is_backward, graph.nodes)):
        return []
    found = []
    widths: dict[Node, int] = {}  # the elements of the largest activation that each node was drawn from
    for node in graph.nodes:
        if node.op != "call_function" or nodes.is_backward(node):
            continue
        widths[node] = _width(node, widths)
        if _is_discrete(node) and (is_op(node, *_RANKINGS) or _is_threshold(node, widths[node])):
            found.append(node)
    return found


def _width(node: Node, widths: dict[Node, int]) -> int:
    if is_op(node, *nodes.GEMMS):
        return cost.element_count(gemms.left_operand(node))
    own = [cost.element_count(x) for x in nodes.tensor_inputs(node) if is_op(node, *nodes.REDUCTIONS)]
    return max([0, *own, *(widths.get(x, 0) for x in node.all_input_nodes)])


def _is_discrete(node: Node) -> bool:
    """Whether a node turns floats into whole numbers."""
    if is_op(node, aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign):
        return fake(node).is_floating_point()
    results = [x for x in (node, *filter(nodes.is_getitem, node.users)) if nodes.is_tensor(x)]
    return any(fake(x).is_floating_point() for x in nodes.tensor_inputs(node)) and not all(
        fake(x).is_floating_point() or fake(x).is_complex() for x in results
    )


def _is_threshold(node: Node, width: int) -> bool:
    """A comparison or a rounding of a few scores for each token.

    One as wide as an activation, like a leaky ReLU's, decides only its own element, and is costly to save.
    """
    is_arithmetic = tags.GLUE in node.meta or nodes.constant_of(nodes.arg(node, 1)) == math.inf
    return nodes.is_pointwise(node) and not is_arithmetic and cost.element_count(node) < width

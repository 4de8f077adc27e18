"""Where to start an epilogue that has no GEMM before it.

RoPE's backward follows no GEMM, but the adjoint rule takes a row statistic from its result. As a memory
pass of ours, it writes both at once. A loss's backward, as one too, overwrites the saved logits.
"""

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from coda_compile.passes.fusion import elementwise
from coda_compile.passes.graph import frames, nodes, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import arg, aten, fake, shape


def roots(graph: Graph) -> list[list[tuple[Node, Frame]]]:
    """The tensor that each remaining statistic starts from. Results of one operator share a launch."""
    groups: dict[Node, dict[Node, Frame]] = {}
    for total in nodes.find(graph, aten.sum.dim_IntList):
        if total.meta.get(tags.STATISTIC):
            product = arg(total, 0)
            stored = list(_stored_sources(product, frames.of_matrix(*shape(product)), set()))
            # The first factor is the gradient, and a computed tensor is nearer to it than a saved one.
            if found := min(stored, key=lambda source: source[0].op == "placeholder", default=None):
                root, frame = found
                groups.setdefault(arg(root, 0) if nodes.is_getitem(root) else root, {})[root] = frame
    for logits in graph.find_nodes(op="placeholder"):
        if tags.LOGITS in logits.meta:
            width = shape(logits)[-1]
            groups[logits] = {
                logits: frames.of_matrix(nodes.numel(logits) // width, width).reshape(shape(logits))
            }
    return [sorted(group.items()) for group in groups.values()]


def _stored_sources(node: Node, frame: Frame, seen: set[Node]) -> Iterator[tuple[Node, Frame]]:
    if node in seen or not frame.is_whole:
        return
    seen.add(node)
    if before := frames.before_view(node, frame):
        yield from _stored_sources(arg(node, 0), before, seen)
    elif elementwise.is_known(node):
        for operand in nodes.tensor_inputs(node):
            yield from _stored_sources(operand, frame.of_operand(shape(operand)), seen)
    elif nodes.is_op(node, *nodes.JOINS):
        # Any frame is right for a tile that is loaded; this one is likely to lead back here.
        for whole in _before_slicing(node):
            with contextlib.suppress(Decline):
                yield from _stored_sources(whole, frame.reshape(shape(whole)), seen)
    elif (
        not (nodes.is_light(node) or nodes.is_op(node, *nodes.GENERATED)) and fake(node).dtype in nodes.FLOATS
    ):
        yield node, frame


def _before_slicing(join: Node) -> list[Node]:
    """The tensors of a join's size whose slices it is made from."""
    found, pending, seen = [], nodes.tensor_inputs(join), set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if nodes.same(nodes.numel(node), nodes.numel(join)):
                found.append(node)
            elif nodes.is_light(node):
                pending += nodes.tensor_inputs(node)
    return found

"""The maxima rule: the gradient of `max(x, dim)` as a comparison with the winner's place.

Autograd scatters it into zeros, which is a matrix of its own. A comparison joins the steps that follow it.
"""

from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape


def compare_with_winners(graph: Graph, context: Context) -> None:
    for scatter in nodes.find(graph, aten.scatter.src):
        zeros, dim, places, gradient = (arg(scatter, index) for index in range(4))
        if nodes.constant_of(zeros) != 0 or not shape(scatter) or not nodes.is_plain(scatter):
            continue
        sizes = list(shape(scatter))
        count, sizes[dim] = sizes[dim], 1
        is_whole = all(nodes.same_shape(shape(x), sizes) for x in (places, gradient))
        if not is_whole or not _are_winners_among(places, count):
            continue
        with context.attempt(scatter):
            emit = Emitter(scatter)
            along = [count if axis == dim % len(sizes) else 1 for axis in range(len(sizes))]
            is_winner = emit(aten.eq.Tensor, emit.reshape(emit.arange(count), along), places)
            picked = emit(aten.where.self, is_winner, gradient, emit.full([], 0, fake(scatter).dtype))
            replace(scatter, picked if nodes.is_plain(picked) else emit.contiguous(picked))
            context.rewrote(picked, "maxima", "its gradient goes by a comparison, and is not scattered")


def _are_winners_among(places: Node, count: nodes.Size) -> bool:
    """Any other index could be out of range, which must raise."""
    half = nodes.strip(places, nodes.is_view)
    if not nodes.is_getitem(half) or arg(half, 1) != 1 or not is_op(pair := arg(half, 0), aten.max, aten.min):
        return False
    return nodes.same((shape(arg(pair, 0)) or [1])[arg(pair, 1, "dim")], count)

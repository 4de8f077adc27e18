"""`einsum` writes a plain GEMM as a `bmm` with a batch of one, among permutations that move no element.

The other rules know it as `mm`, with at most a reshape and a transpose on each side.
"""

import contextlib

from torch.fx import Graph, Node

from coda_compile.passes.graph import frames, gemms, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape

_REARRANGEMENTS = (*nodes.RESHAPES, aten.permute)


def as_matrices(graph: Graph, context: Context) -> None:
    for product in gemms.single_products(graph, context):
        with context.attempt(product):
            for old, new in reversed(_replacements(product)):
                if not old._erased:
                    replace(old, new)


def _replacements(product: Node) -> list[tuple[Node, Node]]:
    """For the product, and for each view that only reshapes or transposes it."""
    inner, found = gemms.inner_emitter(product), []
    result = Emitter(product)(gemms.MM, *(_matrix(inner, arg(product, side)) for side in (0, 1)))
    for view, frame in _views(product, frames.of_stack(shape(product))):
        if (is_transposed := _is_transposed(frame)) is not None:
            emit = inner if view is product else Emitter(view)
            found.append((view, emit.like(emit.permute(result, [1, 0] if is_transposed else []), view)))
    return found


def _matrix(emit: Emitter, stack: Node) -> Node:
    """From the earliest tensor that it is a view of. A transpose stays outermost, as that tells a wgrad."""
    source, is_transposed = stack, False
    node, frame = stack, frames.of_stack(shape(stack))
    while is_op(node, *_REARRANGEMENTS) and (before := frames.before_view(node, frame)):
        node, frame = arg(node, 0), before
        if (found := _is_transposed(frame)) is not None:
            source, is_transposed = node, found
    rows, columns = shape(stack)[1:]
    if is_transposed:
        return emit.permute(emit.reshape(source, [columns, rows]), [1, 0])
    return emit.reshape(source, [rows, columns])


def _views(node: Node, frame: Frame) -> list[tuple[Node, Frame]]:
    """A node, and then its rearrangements."""
    found = [(node, frame)]
    for user in node.users:
        with contextlib.suppress(Decline):
            if is_op(user, *_REARRANGEMENTS):
                found += _views(user, frames.after_view(user, frame))
    return found


def _is_transposed(frame: Frame) -> bool | None:
    """Whether a tensor is a reshape of the matrix's transpose, or of the matrix. None if it is neither."""
    if frames.is_ordered(frame):
        return False
    by_column = frame.along("column") + frame.along("row")
    return by_column == sorted(by_column) or None

"""Merged projections (`qkv`, `gate_up`) become sibling GEMMs on views of the one weight.

Other rules then need only know separate projections, and the siblings still share a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.gemms import MM
from coda_compile.passes.graph.nodes import arg, aten, fake, hint, is_op, shape, static

Piece = tuple[int, int, Node]  # first column, end, and what lies there
_MOST_PIECES = 4


def split_merged(graph: Graph, context: Context) -> None:
    kept_whole: set[Node] = set()
    for gemm in gemms.eligible(graph, context):
        if gemm._erased or gemm.kwargs or gemms.is_weight_gradient(gemm):
            continue
        with context.attempt(gemm):
            if not nodes.is_backward(gemm):
                _split_projection(gemm, kept_whole, context)
            elif _weight(gemm) not in kept_whole:
                _split_gradient(gemm, context)


def _weight(gemm: Node) -> Node:
    return nodes.without_views(arg(gemm, -1))


def _column_range(node: Node, first: int) -> tuple[int, int] | None:
    """The columns that a slice or slice_scatter names; its `dim` is argument `first`."""
    sizes = shape(arg(node, 0))
    dim, start, stop, step = (
        arg(node, first + i, default=default) for i, default in enumerate((0, 0, None, 1))
    )
    width = static(sizes[-1])
    if (
        width is None
        or dim % len(sizes) != len(sizes) - 1
        or step != 1
        or isinstance(start, Node)
        or isinstance(stop, Node)
    ):
        return None
    return slice(start, stop).indices(width)[:2]


def _are_separable(ranges: list[tuple[int, int]]) -> bool:
    ordered = sorted(ranges)
    return (
        0 < len(ordered) <= _MOST_PIECES
        and all(start % 8 == 0 and stop - start >= 8 for start, stop in ordered)
        and all(left[1] <= right[0] for left, right in itertools.pairwise(ordered))
    )


def _only_attention_reads(piece: Node) -> bool:
    readers = nodes.users_through(piece, lambda user: is_op(user, *nodes.VIEWS, *nodes.COPIES))
    return all(map(nodes.is_attention, readers))


def _split_projection(gemm: Node, kept_whole: set[Node], context: Context) -> None:
    users = list(nodes.users_through(gemm, nodes.is_transparent))
    ranges = [_column_range(user, 1) if is_op(user, aten.slice) else None for user in users]
    if None in ranges or not _are_separable(ranges):  # type: ignore[arg-type]
        return
    bias = arg(gemm, 0) if len(gemm.args) == 3 else None
    if bias and not nodes.same_shape(shape(bias)[-1:], shape(gemm)[-1:]):
        return
    returned = nodes.returned_storages(gemm.graph)
    if any(nodes.storage(user) in returned for user in users):
        return
    if all(map(_only_attention_reads, users)) and not context.cost.splits_projection(hint(nodes.numel(gemm))):
        kept_whole.add(_weight(gemm))
        raise Decline("the projection stays merged: at this size, more launches cost more than a copy")
    emit, parts = Emitter(gemm), []
    for (start, stop), user in sorted(zip(ranges, users)):  # type: ignore[misc]
        biases = [emit.slice(bias, -1, start, stop)] if bias else []
        parts.append(
            (user, emit(gemm.target, *biases, arg(gemm, -2), emit.slice(arg(gemm, -1), 1, start, stop)))
        )
    context.rewrote(gemm, "merged", f"{len(parts)} projections from one weight")
    for user, part in parts:
        replace(user, Emitter(user).like(part, user))


def _pieces(node: Node) -> list[Piece] | None:
    """Match a gradient [M, N] that autograd assembled from those of column slices; return the slices."""
    node = nodes.origin(node)
    if is_op(node, aten.cat) and arg(node, 1, "dim", 0) % len(shape(node)) == len(shape(node)) - 1:
        pieces, start = [], 0
        for part in arg(node, 0):
            if (width := static(shape(part)[-1])) is None:
                return None
            pieces.append((start, start + width, part))
            start += width
        return pieces
    pieces = []
    for term in gemms.summands(node):
        placed = is_op(term, aten.slice_scatter) and nodes.constant_of(arg(term, 0)) == 0
        if not placed or not (columns := _column_range(term, 2)):
            return None
        pieces.append((*columns, arg(term, 1)))
    return sorted(pieces)


def _split_gradient(dgrad: Node, context: Context) -> None:
    whole = nodes.origin(arg(dgrad, -2))
    pieces = _pieces(whole)
    if not pieces or not _are_separable([piece[:2] for piece in pieces]):
        return
    uses = list(
        nodes.users_through(whole, lambda user: nodes.is_transparent(user) or gemms.is_transpose(user))
    )
    rebuilders = [column_splitter(use, whole) for use in uses]
    if None not in rebuilders:
        context.rewrote(dgrad, "merged", f"gradients of {len(pieces)} projections, not concatenated")
        for use, rebuild in zip(uses, rebuilders):
            assert rebuild
            emit = Emitter(use)
            results = [(start, stop, rebuild(emit, (start, stop, part))) for start, stop, part in pieces]
            replace(use, assemble(emit, use, whole, results))


def _operand_axis(operand: Node, whole: Node) -> int | None:
    """The axis of an operand along which `whole`'s columns run."""
    if nodes.origin(operand) is whole:
        return 1
    operand = nodes.origin(operand)
    return 0 if gemms.is_transpose(operand) and nodes.origin(arg(operand, 0)) is whole else None


def column_splitter(use: Node, whole: Node) -> Callable[[Emitter, Piece], Node] | None:
    """For a GEMM or sum that uses `whole` [M, N]: a function that does the same to some of its columns."""
    if is_op(use, aten.sum) and _operand_axis(arg(use, 0), whole) == 1:
        rank, dims = len(shape(arg(use, 0))), nodes.reduced_dims(use)
        if dims not in ({rank - 1}, set(range(rank - 1))):
            return None
        axis = int(rank - 1 in dims)
        return lambda emit, piece: emit(aten.sum.dim_IntList, emit.cast(emit.matrix(piece[2])), [axis], True)
    if use.target is not MM:
        return None
    axes = [_operand_axis(operand, whole) for operand in use.args]  # type: ignore[arg-type]
    if axes not in ([1, None], [0, None], [None, 1]):
        return None

    def multiply(emit: Emitter, piece: Piece) -> Node:
        part = emit.cast(emit.matrix(piece[2]), fake(use).dtype)
        if axes == [1, None]:
            return emit(MM, part, emit.slice(arg(use, 1), 0, *piece[:2]))
        return (
            emit(MM, emit.permute(part, [1, 0]), arg(use, 1)) if axes[0] == 0 else emit(MM, arg(use, 0), part)
        )

    return multiply


def sums_over_columns(use: Node, whole: Node) -> bool:
    return _operand_axis(arg(use, 0), whole) == 1 and (use.target is MM or nodes.reduces_last(use, aten.sum))


def assemble(emit: Emitter, use: Node, whole: Node, results: list[Piece]) -> Node:
    """Rebuild `use` from its results for each piece: add them up, or put them side by side."""
    if sums_over_columns(use, whole):
        return emit.like(emit.total([result for _, _, result in results]), use)
    axis = int(_operand_axis(arg(use, 0), whole) != 0)
    model, parts, done = results[0][2], [], 0
    for start, stop, result in [*results, (static(shape(whole)[-1]), 0, None)]:
        if start != done:
            sizes = list(shape(model))
            sizes[axis] = start - done  # type: ignore[operator]
            parts.append(emit.full(sizes, 0, fake(model).dtype))
        parts += [result] if result else []
        done = stop
    return emit.like(emit(aten.cat.default, parts, axis), use)

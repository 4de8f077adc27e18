"""Merged projections (`qkv`, `gate_up`) become sibling GEMMs on parts of the one weight.

Other rules then need only know separate projections, and the siblings still share a launch. The parts are
views, unless the projections alternate head by head.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from coda_compile.passes.graph import cleanup, columns, frames, gemms, nodes
from coda_compile.passes.graph.columns import Columns
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape

_MOST_PARTS = 4


class _Part(NamedTuple):
    columns: Columns
    node: Node
    frame: Frame


def split_merged(graph: Graph, context: Context) -> None:
    is_split: dict[Node, bool] = {}  # by weight
    for gemm in gemms.eligible(graph, context):
        if gemm._erased or gemms.is_weight_gradient(gemm):
            continue
        with context.attempt(gemm):
            if not nodes.is_backward(gemm):
                _split_projection(gemm, is_split, context)
            elif is_split.get(_weight(gemm), True):
                _split_gradient(gemm, _weight(gemm) in is_split, context)
    if any(is_split.values()):
        # The adjoint rule must see that both passes read the same copy of a weight.
        cleanup.merge_duplicates(graph, context)


def _weight(gemm: Node) -> Node:
    return nodes.without_views(arg(gemm, -1))


def _parts(placed: Iterator[tuple[Node, Frame]]) -> list[_Part]:
    """In the order of their columns, or none if they cannot be GEMMs of their own."""
    parts = []
    with contextlib.suppress(Decline):
        for node, frame in placed:
            if not (covered := columns.covered_by(frame)):
                return []
            parts.append(_Part(covered, node, columns.frame_within(frame)))
        parts.sort(key=lambda part: part.columns)
        ranges = [part.columns for part in parts]
        if (
            0 < len(ranges) <= _MOST_PARTS
            and all(x.start % 8 == 0 and x.stop - x.start >= 8 for x in ranges)
            and all(a.stop <= b.start and a.period == b.period for a, b in itertools.pairwise(ranges))
        ):
            return parts
    return []


def _slices(node: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
    """Match a result that is only read in slices, after any casts and views; return those."""
    for user in node.users:
        if is_op(user, aten.slice, aten.select):
            yield user, frames.after_view(user, frame)
        elif is_op(user, aten.clone) and not frames.is_ordered(frame):
            raise Decline("the result is copied into another layout")
        elif nodes.is_transparent(user) or is_op(user, *nodes.RESHAPES, aten.permute):
            yield from _slices(user, frames.after_view(user, frame))
        elif not is_op(user, *nodes.SIZE_READERS):
            raise Decline("the result is read whole")


def _only_attention_reads(part: _Part) -> bool:
    readers = nodes.users_through(part.node, lambda user: is_op(user, *nodes.VIEWS, *nodes.COPIES))
    return all(map(nodes.is_attention, readers))


def _are_joined_again(parts: Sequence[_Part]) -> bool:
    """As the halves of a head are in RoPE, which one epilogue does better."""
    joins: list[Node] = []
    for part in parts:
        reached = nodes.followed([part.node], lambda x: nodes.is_light(x) and not nodes.is_backward(x))
        joins += [node for node in reached if is_op(node, *nodes.JOINS)]
    return len(set(joins)) < len(joins)


def _split_projection(gemm: Node, is_split: dict[Node, bool], context: Context) -> None:
    parts = _parts(_slices(gemm, frames.of_matrix(*shape(gemm))))
    is_plain = all(nodes.origin(arg(part.node, 0)) is gemm for part in parts)
    if not parts or (not is_plain and _are_joined_again(parts)):
        return
    bias = arg(gemm, 0) if len(gemm.args) == 3 else None
    if bias and not nodes.same_shape(shape(bias)[-1:], shape(gemm)[-1:]):
        return
    # Results that the caller gets as views of one tensor must stay so.
    if sum(gemm.graph.output_node() in nodes.consumers(part.node) for part in parts) > 1:
        return
    is_split[_weight(gemm)] = False
    if all(map(_only_attention_reads, parts)) and not context.cost.splits_projection(nodes.numel(gemm)):
        raise Decline("the projection stays merged: at this size, more launches cost more than a copy")
    if parts[0].columns.period and not context.cost.copies_weight(*shape(arg(gemm, -2))):
        raise Decline("the projection stays merged: at this size, regrouping its weight by head does not pay")
    is_split[_weight(gemm)] = True
    emit, results = Emitter(gemm), {}
    for part in parts:
        biases = [part.columns.of(emit, bias, -1)] if bias else []
        weight = part.columns.of(emit, arg(gemm, -1), 1)
        results[part.node] = emit(gemm.target, *biases, arg(gemm, -2), weight, **gemm.kwargs), part.frame
    context.rewrote(gemm, "merged", f"{len(parts)} projections from one weight")
    for node, (result, frame) in results.items():
        emit = Emitter(node)
        replace(node, emit.like(frames.from_matrix(emit, result, frame), node))


def _stacked_dim(node: Node) -> int | None:
    """Match `stack(parts, dim)`, which is traced as a view of `cat`."""
    if not is_op(node, *nodes.RESHAPES) or not is_op(cat := arg(node, 0), aten.cat):
        return None
    parts, dim = arg(cat, 0), arg(cat, 1, "dim", 0) % len(shape(cat))
    stacks = [(*shape(part)[:dim], len(parts), *shape(part)[dim:]) for part in parts]
    return dim if all(nodes.same_shape(sizes, shape(node)) for sizes in stacks) else None


def _joined(node: Node, frame: Frame, through_views: bool) -> Iterator[tuple[Node, Frame]]:
    """Match a gradient that autograd assembled from those of slices; return the slices."""
    frame = frame.reshape(shape(node))
    if through_views and (dim := _stacked_dim(node)) is not None:
        parts = [(part, range(index, index + 1)) for index, part in enumerate(arg(arg(node, 0), 0))]
    elif is_op(node, *nodes.JOINS):
        dim, base, parts = frames.parts_of_join(node)
        if base and nodes.constant_of(base) != 0:
            raise Decline("a slice is written over another gradient")
    elif gemms.is_plain_sum(node) or nodes.is_transparent(node):
        for source in nodes.tensor_arguments(node):
            yield from _joined(source, frame, through_views)
        return
    elif through_views and (before := frames.before_view(node, frame)):
        yield from _joined(arg(node, 0), before, through_views)
        return
    else:
        raise Decline("the gradient is made whole")
    for part, taken in parts:
        if nodes.constant_of(part) != 0:
            yield part, frame.slice(dim, taken.start, taken.stop, taken.step).reshape(shape(part))


def _split_gradient(dgrad: Node, follows_a_split: bool, context: Context) -> None:
    whole = nodes.origin(arg(dgrad, -2))
    frame = frames.of_matrix(*shape(arg(dgrad, -2)))
    # Behind other views, the slices may just be those of RoPE.
    if not (parts := _parts(_joined(whole, frame, through_views=follows_a_split))):
        return
    uses = list(
        nodes.users_through(whole, lambda user: nodes.is_transparent(user) or gemms.is_transpose(user))
    )
    rebuilders = [columns.splitter(use, whole) for use in uses]
    if None in rebuilders:
        return
    context.rewrote(dgrad, "merged", f"gradients of {len(parts)} projections, not concatenated")
    emit = Emitter(whole)
    pieces = [(part.columns, _as_rows(emit, part)) for part in parts]
    for use, rebuild in zip(uses, rebuilders):
        assert rebuild
        emit = Emitter(use)
        replace(use, columns.assemble(emit, use, whole, [(x[0], rebuild(emit, x)) for x in pieces]))


def _as_rows(emit: Emitter, part: _Part) -> Node:
    if part.frame.along("column") == [len(part.frame.dims) - 1] and frames.is_ordered(part.frame):
        return part.node
    ordered = emit.permute(part.node, part.frame.order)
    ordered = ordered if frames.is_row_major(part.node, part.frame) else emit.contiguous(ordered)
    return emit.reshape(ordered, [part.frame.rows, part.frame.columns])

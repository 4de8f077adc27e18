"""A GEMM whose heads are each joined with columns that all heads share, as latent attention's keys are.

Zeros in its weight make room for those columns, so that the epilogue writes the joined heads.
"""

import contextlib
import itertools

from torch.fx import Graph, Node

from coda_compile.passes.graph import frames, gemms, nodes, quantized
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, erase_if_dead
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape, static


def make_room_for_shared_columns(graph: Graph, context: Context) -> None:
    for cat in nodes.find(graph, aten.cat.default):
        for part in arg(cat, 0):
            if steps := _steps_from_gemm(part, context):
                with contextlib.suppress(Decline):
                    _widen(cat, steps, context)


def _is_rearrangement(node: Node) -> bool:
    return is_op(node, *nodes.RESHAPES, aten.permute, aten.clone, aten.alias)


def _steps_from_gemm(node: Node, context: Context) -> list[Node]:
    """Match a GEMM, arithmetic with one number for each row, and views, of which nothing else is read."""
    steps = [node]
    while _is_rearrangement(steps[0]):
        steps.insert(0, arg(steps[0], 0))
    while nodes.is_pointwise(steps[0]) and len(shape(steps[0])) == 2:
        wide = [x for x in nodes.tensor_inputs(steps[0]) if shape(x) and not same(shape(x)[-1], 1)]
        if len(wide) != 1 or not nodes.same_shape(shape(wide[0]), shape(steps[0])):
            return []
        steps.insert(0, wide[0])
    is_ours = steps[0].target is gemms.MM and gemms.is_eligible(steps[0], context)
    is_private = all(len(step.users) == 1 for step in steps)
    return steps if is_ours and is_private and not quantized.scaling_of(steps[0]) else []


def _widen(cat: Node, steps: list[Node], context: Context) -> None:
    gemm, part = steps[0], steps[-1]
    frame = frames.of_matrix(*shape(gemm))
    for view in filter(_is_rearrangement, steps):
        frame = frames.after_view(view, frame)
    dim, _, parts = frames.parts_of_join(cat)
    places = [taken for x, taken in parts if x is part]
    columns, weight = frame.along("column"), arg(gemm, 1)
    if len(places) != 1 or len(columns) != 2 or columns[1] != dim or fake(part).dtype != fake(cat).dtype:
        return
    (taken,), heads, size = places, static(frame.shape[columns[0]]), fixed(shape(cat)[dim])
    is_shared = all(same(fake(x).stride(columns[0]), 0) for x, _ in parts if x is not part)
    fits = context.target.can_merge(taken, size) and context.target.table_period(size)
    # A copy of a parameter would cost what the wider GEMM saves.
    is_copy = gemms.is_transpose(weight) and is_op(nodes.without_views(weight), aten.clone)
    if not (heads and is_shared and fits and is_copy):
        return
    if not context.cost.makes_room(shape(weight)[0], len(taken), size - len(taken)):
        return
    emit = Emitter(gemm)
    by_head = emit.reshape(arg(weight, 0), [heads, len(taken), shape(weight)[0]])
    padded = emit(aten.constant_pad_nd.default, by_head, [0, 0, taken.start, size - taken.stop])
    wide = emit(gemms.MM, arg(gemm, 0), emit.permute(emit.matrix(emit.contiguous(padded)), [1, 0]))
    for before, step in itertools.pairwise(steps):
        if not _is_rearrangement(step):
            wide = Emitter(step)(step.target, *(wide if x is before else x for x in step.args), **step.kwargs)
    dims = list(frame.dims)
    dims[columns[0]], dims[dim] = frames.dim_of("column", size, heads), frames.dim_of("column", 1, size)
    emit = Emitter(cat, part)
    joined = frames.from_matrix(emit, wide, Frame(tuple(dims), frame.rows, heads * size))
    cat.replace_input_with(part, emit.slice(joined, dim, taken.start, taken.stop))
    erase_if_dead(part)

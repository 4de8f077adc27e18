"""A maximum, or its place, over a row, a group of columns, or a sample's rows.

The launch gives each part's maximum and where in the part it lies. Inductor picks the first best part.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from coda_compile.ir.kinds import GROUP_PARTS, ROW_BLOCK
from coda_compile.ir.sections import Output
from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.fusion import samples
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.fusion.tracer import Tracer
from coda_compile.passes.graph import frames, nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.frames import UNIT, Frame
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape, static

# A reduction's result, up to shape and type, from a launch's outputs and its tile's width.
Finish = Callable[[Emitter, list[Node], int], Node]


class _Parts(NamedTuple):
    """How the reduced dimension is cut. `stack` gives its outputs as [outer, parts, inner]."""

    kind: str  # the outputs are this with "_max" and "_argmax"
    values: list[int]
    width: int  # 0 for a tile's
    stack: Callable[[Emitter, list[Node]], Node]


def split_pairs(graph: Graph) -> None:
    """`max(x, dim)` becomes `amax` and `argmax`, which is how Inductor computes it too."""
    for pair in nodes.find(graph, aten.max.dim):
        source, dim, keeps = arg(pair, 0), arg(pair, 1, "dim"), arg(pair, 2, "keepdim", False)
        if fake(source).dtype in nodes.FLOATS and shape(source) and all(map(nodes.is_getitem, pair.users)):
            for half in list(pair.users):
                op, dims = (aten.argmax.default, dim) if arg(half, 1) else (aten.amax.default, [dim])
                replace(half, Emitter(pair, half)(op, source, dims, keeps))


def find(node: Node, tracer: Tracer, schedule: Schedule) -> tuple[list[Output], Finish] | None:
    """For an `amax` or an `argmax` of a traced node."""
    source, is_place = tracer.traced[arg(node, 0)], is_op(node, aten.argmax)
    if (is_place and arg(node, 1, "dim") is None) or not shape(arg(node, 0)):
        return None
    dims = {arg(node, 1, "dim") % len(source.frame.dims)} if is_place else nodes.reduced_dims(node)
    moving = [index for index in dims if source.frame.dims[index].axis]
    if len(moving) != 1 or not same(source.frame.dims[moving[0]].step, 1):
        return None
    along, kept = source.frame.dims[moving[0]], source.frame.with_dim(moving[0], UNIT)
    # Rounding makes ties, which a reader of the stored matrix must see broken in the same way.
    stored = nodes.narrowest(nodes.strip(arg(node, 0), lambda x: is_op(x, *nodes.RESHAPES, aten.permute)))
    dtype = fake(stored).dtype
    if dtype not in nodes.FLOATS:
        return None
    value = tracer.ops.pinned(source.value, dtype)
    if along.axis == "column":
        parts = _of_columns(value, kept, along.extent)
    else:
        parts = _of_rows(node, value, kept, along.extent, tracer, schedule)

    def finish(emit: Emitter, outputs: list[Node], tile_width: int) -> Node:
        peaks = parts.stack(emit, outputs[: len(parts.values)])
        if is_place:
            best = emit(aten.argmax.default, peaks, 1, True)
            within = emit(aten.gather.default, parts.stack(emit, outputs[len(parts.values) :]), 1, best)
            start = emit(aten.mul.Tensor, best, parts.width or tile_width)
            result = emit(aten.add.Tensor, start, emit.cast(within, torch.int64))
            if len(parts.values) > 1:
                result = samples.from_first_row(emit, result, along.extent)
        else:
            result = emit(aten.amax.default, peaks, [1], True)
        matrix = emit(aten.select.int, result, 1, 0)
        result = frames.from_matrix(
            emit, emit.permute(matrix, [1, 0] if along.axis == "column" else []), kept
        )
        return result if fake(result).is_contiguous() else emit.contiguous(result)

    # A row's maxima are float32, since a softmax may share them.
    own = "float32" if parts.kind == "row" else dtype_name(dtype)
    period = parts.width if parts.kind == "group" else 0
    kinds = [f"{parts.kind}_max", f"{parts.kind}_argmax"][: 1 + is_place]
    return [Output(kind, x, own, period) for kind in kinds for x in parts.values], finish


def _of_columns(value: int, kept: Frame, size: nodes.Size) -> _Parts:
    def stack(emit: Emitter, outputs: list[Node]) -> Node:
        (count, rows), groups = shape(outputs[0]), kept.count("column")
        return emit.reshape(outputs[0], [groups, count // groups, rows])

    if same(size, kept.columns):
        return _Parts("row", [value], 0, stack)
    if not (width := next((x for x in GROUP_PARTS if (static(size) or 1) % x == 0), 0)):
        raise Decline(f"a maximum's groups of columns are not a fixed multiple of {GROUP_PARTS[-1]}")
    return _Parts("group", [value], width, stack)


def _of_rows(
    node: Node, value: int, kept: Frame, length: nodes.Size, tracer: Tracer, schedule: Schedule
) -> _Parts:
    if not kept.along("row"):
        return _Parts("block", [value], ROW_BLOCK, lambda emit, x: emit(aten.unsqueeze.default, x[0], 0))
    if not holds(length >= ROW_BLOCK) or kept.sample_rows is None:
        raise Decline(f"a maximum's samples have fewer than {ROW_BLOCK} rows")

    def stack(emit: Emitter, outputs: list[Node]) -> Node:
        return samples.blocks_by_sample(emit, outputs, kept.count("row"), length, -torch.inf)

    values = samples.kept_apart(node, value, kept, -torch.inf, tracer, schedule)
    return _Parts("block", values, ROW_BLOCK, stack)

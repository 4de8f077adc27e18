"""A matrix in pieces of columns: taking a piece, running GEMMs and sums on it, and joining the results."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from coda_compile.passes.graph import gemms, nodes, saving
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.gemms import MM
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape, static


@dataclass(frozen=True, order=True)
class Columns:
    """From `start` to `stop`; with a `period`, those of every period."""

    start: int
    stop: int
    period: int = 0

    def of(self, emit: Emitter, node: Node, axis: int) -> Node:
        """These positions along an axis of a weight or bias. With a period they are a copy."""
        if not self.period:
            return emit.slice(node, axis, self.start, self.stop)
        axis %= len(shape(node))
        if gemms.is_transpose(node):
            return emit.permute(self.of(emit, arg(node, 0), 1 - axis), [1, 0])
        # A saved copy would keep a sharded weight whole until the backward pass.
        emit = Emitter(emit.before, node, **emit.tags | saving.RECOMPUTED)
        before, after = shape(node)[:axis], shape(node)[axis + 1 :]
        periods = emit.reshape(node, [*before, fixed(shape(node)[axis]) // self.period, self.period, *after])
        taken = emit.contiguous(emit.slice(periods, axis + 1, self.start, self.stop))
        return emit.reshape(taken, [*before, shape(taken)[axis] * (self.stop - self.start), *after])


Piece = tuple[Columns, Node]


def covered_by(frame: Frame) -> Columns | None:
    """The columns of a frame, if they are one run, or one run in each period."""
    dims = [frame.dims[index] for index in reversed(frame.along("column"))]
    if not dims or any(
        static(size) is None for dim in dims for size in (frame.columns, dim.step, dim.extent)
    ):
        return None
    run = 1
    while dims and fixed(dims[0].step) == run:
        run *= fixed(dims.pop(0).extent)
    period = reach = fixed(dims[0].step) if dims else 0
    while dims and fixed(dims[0].step) == reach:
        reach *= fixed(dims.pop(0).extent)
    if period and (dims or reach != fixed(frame.columns)):
        return None
    return Columns(frame.offset, frame.offset + run, period)


def first_of_alternate(node: Node) -> int | None:
    """Match `x[:, first::2]` of a matrix with aligned halves, or a `slice_scatter` there; return `first`."""
    is_scatter = node.target is aten.slice_scatter.default
    if not (is_scatter or is_op(node, aten.slice)) or len(shape(node)) != 2:
        return None
    names = {"dim": 0, "start": None, "end": None, "step": 1}
    dim, *bounds = (arg(node, 1 + is_scatter + index, *named) for index, named in enumerate(names.items()))
    width = static(shape(arg(node, 0))[1]) or 1
    if dim % 2 != 1 or width % 16 or any(isinstance(x, Node) for x in bounds):
        return None
    return next((x for x in (0, 1) if range(width)[slice(*bounds)] == range(x, width, 2)), None)


def frame_within(frame: Frame) -> Frame:
    """The same tensor's frame in a matrix of only the columns that it covers."""
    dims, step = list(frame.dims), 1
    for index in reversed(frame.along("column")):
        dims[index] = dataclasses.replace(dims[index], step=step)
        step *= dims[index].extent
    return Frame(tuple(dims), frame.rows, step)


def _operand_axis(operand: Node, whole: Node) -> int | None:
    """The axis of an operand along which `whole`'s columns run."""
    if nodes.origin(operand) is whole:
        return 1
    operand = nodes.origin(operand)
    return 0 if gemms.is_transpose(operand) and nodes.origin(arg(operand, 0)) is whole else None


def splitter(use: Node, whole: Node) -> Callable[[Emitter, Piece], Node] | None:
    """For a GEMM or sum that uses `whole` [M, N]: a function that does the same to some of its columns."""
    if is_op(use, aten.sum) and _operand_axis(arg(use, 0), whole) == 1:
        rank, dims = len(shape(arg(use, 0))), nodes.reduced_dims(use)
        if dims not in ({rank - 1}, set(range(rank - 1))):
            return None
        axis = int(rank - 1 in dims)
        return lambda emit, piece: emit(aten.sum.dim_IntList, emit.cast(emit.matrix(piece[1])), [axis], True)
    if use.target is not MM:
        return None
    axes = [_operand_axis(operand, whole) for operand in use.args]  # type: ignore[arg-type]
    if axes not in ([1, None], [0, None], [None, 1]):
        return None

    def multiply(emit: Emitter, piece: Piece) -> Node:
        part = emit.cast(emit.matrix(piece[1]), fake(use).dtype)
        if axes == [1, None]:
            return emit(MM, part, piece[0].of(emit, arg(use, 1), 0))
        return (
            emit(MM, emit.permute(part, [1, 0]), arg(use, 1)) if axes[0] == 0 else emit(MM, arg(use, 0), part)
        )

    return multiply


def sums_over_columns(use: Node, whole: Node) -> bool:
    return _operand_axis(arg(use, 0), whole) == 1 and (use.target is MM or nodes.reduces_last(use, aten.sum))


def assemble(emit: Emitter, use: Node, whole: Node, results: Sequence[Piece]) -> Node:
    """Rebuild `use` from its results for each piece: add them up, or put them side by side."""
    if sums_over_columns(use, whole):
        return emit.like(emit.total([result for _, result in results]), use)
    axis, width = int(_operand_axis(arg(use, 0), whole) != 0), fixed(shape(whole)[-1])
    (first, model), parts, done = results[0], [], 0
    before, after = shape(model)[:axis], shape(model)[axis + 1 :]
    if first.period:
        before, width = (*before, width // first.period), first.period
    for columns, result in [*results, (Columns(width, width), None)]:
        if columns.start != done:
            parts.append(emit.full([*before, columns.start - done, *after], 0, fake(model).dtype))
        if result:
            parts.append(emit.reshape(result, [*before, columns.stop - columns.start, *after]))
        done = columns.stop
    return emit.like(emit(aten.cat.default, parts, len(before)), use)

"""Where each element of a tensor lies in a GEMM's M x N result, whatever views come between them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_compile.ir.kinds import ROW_BLOCK
from coda_compile.passes import cost
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape, static

Axis = Literal["row", "column"]


@dataclass(frozen=True, eq=False)
class Dim:
    """One more along this dimension is `step` more along the matrix's `axis`."""

    axis: Axis | None
    step: Size
    extent: Size


UNIT = Dim(None, 0, 1)


def dim_of(axis: Axis | None, step: Size, extent: Size) -> Dim:
    return UNIT if same(extent, 1) else Dim(axis, step, extent)


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame with a `period` covers only some of each `period` columns, from `offset` on.

    A frame with a `group` has one element for each `group` adjacent columns.
    """

    dims: tuple[Dim, ...]
    rows: Size
    columns: Size
    offset: int = 0
    period: int = 0
    group: int = 0

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(dim.extent for dim in self.dims)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.offset, *((dim.axis, str(dim.step), str(dim.extent)) for dim in self.dims)

    def along(self, axis: Axis) -> list[int]:
        """The dimensions that run along an axis, outermost first."""
        found = [index for index, dim in enumerate(self.dims) if dim.axis == axis]
        return [found[place] for place in cost.largest_first([self.dims[index].step for index in found])]

    def count(self, axis: Axis) -> Size:
        return math.prod(dim.extent for dim in self.dims if dim.axis == axis)

    @property
    def is_whole(self) -> bool:
        return same(self.count("row"), self.rows) and same(self.count("column"), self.columns)

    @property
    def order(self) -> list[int]:
        """The permutation after which the dimensions are in the matrix's order."""
        units = [index for index, dim in enumerate(self.dims) if dim.axis is None]
        return units + self.along("row") + self.along("column")

    @property
    def sample_rows(self) -> Size | None:
        """`S`, if the frame has every column, and one row for each run of `S` rows that kernels can serve."""
        rows = self.along("row")
        if not rows or not same(self.count("column"), self.columns):
            return None
        length = self.dims[rows[-1]].step
        is_long = statically_known_true(length >= ROW_BLOCK)
        return length if is_long and same(self.count("row") * length, self.rows) else None

    def residues(self, period: int) -> set[int]:
        """The columns that the frame may cover, modulo a period."""
        covered = {self.offset % period}
        for dim in (self.dims[index] for index in self.along("column")):
            step, steps = fixed(dim.step % period), range(min(static(dim.extent) or period, period))
            covered = {(column + i * step) % period for column in covered for i in steps}
        return covered

    def with_dims(self, dims: Sequence[Dim], **changes: int) -> Frame:
        frame = dataclasses.replace(self, dims=tuple(dims), **changes)
        return dataclasses.replace(frame, period=0) if frame.period and frame.is_whole else frame

    def with_dim(self, index: int, dim: Dim, **changes: int) -> Frame:
        dims = list(self.dims)
        dims[index] = dim
        return self.with_dims(dims, **changes)

    def without(self, axis: Axis) -> Frame:
        return self.with_dims([UNIT if dim.axis == axis else dim for dim in self.dims])

    def permute(self, order: Sequence[int]) -> Frame:
        return self.with_dims([self.dims[index] for index in order])

    def reshape(self, sizes: Sequence[Size]) -> Frame:
        runs: list[Dim] = []
        for dim in self.dims:
            if runs and runs[-1].axis == dim.axis and same(runs[-1].step, dim.step * dim.extent):
                runs[-1] = Dim(dim.axis, dim.step, runs[-1].extent * dim.extent)
            elif dim.axis:
                runs.append(dim)
        dims, run, used = [], UNIT, 1
        for size in reversed(sizes):
            if not same(size, 1) and same(used, run.extent) and runs:
                run, used = runs.pop(), 1
            dims.append(dim_of(run.axis, run.step * used, size))
            used *= size
        if runs or not same(used, run.extent):
            raise Decline("a view mixes the GEMM's rows with its columns")
        return self.with_dims(dims[::-1])

    def slice(self, index: int, start: Any, stop: Any, step: Any) -> Frame:
        dim = self.dims[index]
        if dim.axis != "column" or self.group:
            raise Decline("a slice takes only some of the GEMM's rows")
        extent, stride = static(dim.extent), static(dim.step)
        if extent is None or stride is None or any(isinstance(x, Node) for x in (start, stop, step)):
            raise Decline("a slice's bounds are not fixed")
        taken = range(extent)[start:stop:step]
        period = math.lcm(self.period or 1, 1 if stride * extent <= self.period else stride * extent)
        if not taken or not same(self.columns % period, 0):
            raise Decline("a slice is empty, or does not repeat evenly along the GEMM's columns")
        sliced = dim_of("column", stride * taken.step, len(taken))
        return self.with_dim(index, sliced, offset=self.offset + taken.start * stride, period=period)

    def spread(self, sizes: Sequence[Size]) -> Frame:
        """The frame after a broadcast, which can only undo a sum over groups of columns."""
        dims = [UNIT] * (len(sizes) - len(self.dims)) + list(self.dims)
        grown = [index for index, size in enumerate(sizes) if not same(size, dims[index].extent)]
        if not grown:
            return self.with_dims(dims)
        if len(grown) > 1 or not same(sizes[grown[0]], self.group):
            raise Decline("a broadcast repeats the GEMM's result")
        dims[grown[0]] = Dim("column", 1, self.group)
        return self.with_dims(dims, group=0)

    def of_operand(self, sizes: Sequence[Size]) -> Frame:
        """The frame of a tensor that broadcasts against this one."""
        own = self.dims[len(self.dims) - len(sizes) :]
        return dataclasses.replace(self, dims=tuple(UNIT if same(n, 1) else d for d, n in zip(own, sizes)))


def of_matrix(rows: Size, columns: Size) -> Frame:
    return Frame((dim_of("row", 1, rows), dim_of("column", 1, columns)), rows, columns)


def of_stack(sizes: Sequence[Size]) -> Frame:
    """Of a matrix, or of several that lie one under the other."""
    return of_matrix(math.prod(sizes[:-1]), sizes[-1]).reshape(sizes)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda index: order[index] % len(order))


def before_view(node: Node, frame: Frame) -> Frame | None:
    """The frame of a view's argument, if the view only rearranges it."""
    if is_op(node, aten.permute):
        return frame.permute(inverse(arg(node, 1)))
    try:
        return frame.reshape(shape(arg(node, 0))) if is_op(node, *nodes.RESHAPES, aten.alias) else None
    except Decline:
        return None


def after_view(node: Node, frame: Frame) -> Frame:
    """The frame of a view, a copy or a cast, from that of its argument."""
    if is_op(node, aten.permute):
        return frame.permute(arg(node, 1))
    if is_op(node, aten.expand):
        return frame.spread(shape(node))
    if is_op(node, aten.slice):
        bounds = arg(node, 2, "start"), arg(node, 3, "end"), arg(node, 4, "step", 1)
        frame = frame.slice(arg(node, 1, "dim", 0), *bounds)
    elif is_op(node, aten.select):
        position = arg(node, 2)
        frame = frame.slice(
            arg(node, 1), position, position + 1 or None if isinstance(position, int) else None, 1
        )
    return frame.reshape(shape(node))


def parts_of_join(node: Node) -> tuple[int, Node | None, list[tuple[Node, range]]]:
    """A join's dimension, what lies under its parts, and the positions that each part takes."""
    is_cat = is_op(node, aten.cat)
    index = arg(node, 1 if is_cat else 2, "dim", 0) % len(shape(node))
    extent = static(shape(node)[index])
    if extent is None or any(isinstance(x, Node) for x in node.args[2:]):
        raise Decline(f"{nodes.op_name(node)} has bounds that are not fixed")
    if is_cat:
        parts = [part for part in arg(node, 0) if not same(nodes.numel(part), 0)]
        starts = [0, *itertools.accumulate(fixed(shape(part)[index]) for part in parts)]
        return index, None, [(part, range(*starts[i : i + 2])) for i, part in enumerate(parts)]
    if is_op(node, aten.select_scatter):
        taken = range(arg(node, 3) % extent, arg(node, 3) % extent + 1)
    else:
        taken = range(extent)[arg(node, 3, "start") : arg(node, 4, "end") : arg(node, 5, "step", 1)]
    return index, arg(node, 0), [(arg(node, 1), taken)]


def to_matrix(emit: Emitter, node: Node, frame: Frame) -> Node:
    """A node's elements as a matrix of the rows and columns over which it varies."""
    return emit.reshape(_reorder(emit, node, frame, frame.order), [frame.count("row"), frame.count("column")])


def from_matrix(emit: Emitter, matrix: Node, frame: Frame) -> Node:
    if is_ordered(frame):
        return emit.reshape(matrix, frame.shape)
    return emit.permute(emit.reshape(matrix, frame.permute(frame.order).shape), inverse(frame.order))


def is_matrix(frame: Frame) -> bool:
    """Whether a tensor is the result itself, [M, N]."""
    return frame.key == of_matrix(frame.rows, frame.columns).key


def is_row_major(node: Node, frame: Frame) -> bool:
    """Whether `to_matrix` is a view whose columns are adjacent in memory."""
    strides = fake(node).stride()
    pitch = strides[frame.along("row")[-1]]
    return all(
        same(stride, dim.step * (pitch if dim.axis == "row" else 1))
        for stride, dim in zip(strides, frame.dims)
        if dim.axis
    )


def is_ordered(frame: Frame) -> bool:
    moving = frame.along("row") + frame.along("column")
    return moving == sorted(moving)


def _reorder(emit: Emitter, node: Node, frame: Frame, order: Sequence[int]) -> Node:
    return node if is_ordered(frame) else emit.permute(node, order)

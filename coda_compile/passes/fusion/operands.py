"""Tensors that an epilogue reads: their kind, told by how they broadcast, and their form in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from coda_compile.ir import fp8
from coda_compile.ir.kinds import SAMPLE_ALIGNMENT, SAMPLE_KINDS
from coda_compile.ir.sections import Input
from coda_compile.ir.sizes import dtype_name
from coda_compile.ir.target import Target
from coda_compile.passes.graph import frames, nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import Dim, Frame
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, same, static


@dataclass(frozen=True, eq=False)
class Operand:
    node: Node  # a tensor, or a symbolic number
    frame: Frame
    row_dims: tuple[Dim, ...]  # all of the user's, outermost first; the node may vary along fewer
    spec: Input
    holds_pairs: bool = False  # the node is twice as wide as the frame, and is read as float32

    @property
    def source(self) -> tuple[Any, ...]:
        """Equal for two operands that read one tensor as the same matrix."""
        return self.node, (*self.frame.along("row"), *self.frame.along("column")), *_row_keys(self.frame)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two operands that hold the same elements."""
        is_gathered = self.spec.period and not self.spec.traits.is_grouped
        return *self.source, self.spec, *(self.indices() if is_gathered else self.frame.key)

    def materialize(self, emit: Emitter) -> Node:
        """The tensor to pass to the kernel."""
        if not nodes.is_tensor(self.node):
            return emit.full([1], self.node)
        frame, kind = self.frame, self.spec.kind
        if self.holds_pairs:
            return emit(aten.view.dtype, self.node, torch.float32)
        is_fp8 = self.spec.dtype == fp8.BYTES
        node = arg(self.node, 0) if is_fp8 else emit.cast(self.node, getattr(torch, self.spec.dtype))
        if kind == "expert":
            return node
        matrix = frames.to_matrix(emit, node, frame)
        if kind in ("column", "table") and self.spec.period:
            matrix = self._repeat_columns(emit, matrix)
        if kind in ("scalar", "column"):
            return emit.reshape(matrix, [nodes.numel(matrix)])
        if kind not in SAMPLE_KINDS and not same(frame.count("row"), frame.rows):
            own = {str(frame.dims[index].step) for index in frame.along("row")}
            width = nodes.shape(matrix)[1]
            sizes = [dim.extent if str(dim.step) in own else 1 for dim in self.row_dims]
            repeated = emit.expand(
                emit.reshape(matrix, [*sizes, width]), [*(d.extent for d in self.row_dims), width]
            )
            matrix = emit.reshape(emit.contiguous(repeated), [frame.rows, width])
        elif kind == "table" and not fake(matrix).is_contiguous():
            matrix = emit.contiguous(matrix)
        return emit.reshape(matrix, [frame.rows]) if kind == "row" else matrix

    def _index(self, column: Any) -> Any:
        """Map a column of the period to the node's own column. Columns that no op reads map anywhere."""
        frame = self.frame
        dims = [frame.dims[index] for index in frame.along("column")]
        start = frame.offset - frame.offset % fixed(dims[-1].step)
        index = 0
        for dim in dims:
            digit = (column + (-start % self.spec.period)) % self.spec.period // fixed(dim.step)
            index = index * fixed(dim.extent) + digit % fixed(dim.extent)
        return index

    def indices(self) -> list[int]:
        return list(map(self._index, range(self.spec.period)))

    def _repeat_columns(self, emit: Emitter, matrix: Node) -> Node:
        if self.indices() == list(range(fixed(nodes.shape(matrix)[1]))):
            return matrix
        columns = emit.arange(self.spec.period)
        return emit(aten.index.Tensor, matrix, [None, self._index(_Integers(emit, columns)).node])


@dataclass(frozen=True)
class _Integers:
    """Lets `Operand._index` emit its arithmetic."""

    emit: Emitter
    node: Node

    def _apply(self, target: Any, other: Any, **kwargs: Any) -> _Integers:
        other = other.node if isinstance(other, _Integers) else other
        return _Integers(self.emit, self.emit(target, self.node, other, **kwargs))

    def __add__(self, other: Any) -> _Integers:
        return self._apply(aten.add.Tensor, other)

    def __mul__(self, other: int) -> _Integers:
        return self._apply(aten.mul.Tensor, other)

    def __mod__(self, other: int) -> _Integers:
        return self._apply(aten.remainder.Scalar, other)

    def __floordiv__(self, other: int) -> _Integers:
        return self._apply(aten.div.Tensor_mode, other, rounding_mode="floor")

    __radd__ = __add__


def describe(node: Node, frame: Frame, user: Frame, target: Target, is_index: bool = False) -> Operand:
    """`frame` is the node's own, and `user` that of the whole value which it meets."""
    row_dims = tuple(user.dims[index] for index in user.along("row"))
    if not nodes.is_tensor(node):
        return Operand(node, frame, row_dims, Input("scalar", "float32"))
    kind, period = _classify(frame, target)
    dtype = fake(node).dtype
    if not lines_up(frame, user):
        raise Decline("an operand's rows do not line up with the GEMM's")
    if kind == "tile" and _views_bytes_as_fp8(node):
        return Operand(node, frame, row_dims, Input(kind, fp8.BYTES))
    if dtype not in (*nodes.FLOATS, torch.bool) and not is_index:
        if kind == "tile" or dtype.is_complex:
            raise Decline(f"an epilogue cannot read a {dtype_name(dtype)} tensor")
        dtype = torch.float32
    return Operand(node, frame, row_dims, Input(kind, dtype_name(dtype), period))


def _views_bytes_as_fp8(node: Node) -> bool:
    is_view = node.target is aten.view.dtype and fake(node).dtype == torch.float8_e4m3fn
    return is_view and dtype_name(fake(arg(node, 0)).dtype) == fp8.BYTES


def is_per_group(frame: Frame, target: Target) -> bool:
    columns = frame.along("column")
    if not columns or not frame.along("row"):
        return False
    size = static(frame.dims[columns[-1]].step) or 1
    return size % target.column_step == 0 and same(frame.count("column") * size, frame.columns)


def lines_up(frame: Frame, user: Frame) -> bool:
    """Whether a frame has all the rows or all samples, or varies along some of the user's very dimensions."""
    return (
        frame.sample_rows is not None
        or same(frame.count("row"), frame.rows)
        or set(_row_keys(frame)) <= set(_row_keys(user))
    )


def _row_keys(frame: Frame) -> list[tuple[str, str]]:
    return [(str(frame.dims[index].step), str(frame.dims[index].extent)) for index in frame.along("row")]


def _classify(frame: Frame, target: Target) -> tuple[str, int]:
    """The kind of input and its period, from the way that the operand broadcasts."""
    by_row, columns = bool(frame.along("row")), frame.along("column")
    if not columns:
        return "row" if by_row else "scalar", 0
    if frame.is_whole:
        return "tile", 0
    if not by_row and same(frame.count("column"), frame.columns):
        return "column", 0
    if frame.sample_rows is not None:
        return "aligned_sample" if same(frame.sample_rows % SAMPLE_ALIGNMENT, 0) else "sample", 0
    if is_per_group(frame, target):
        return "group", fixed(frame.dims[columns[-1]].step)
    outer = frame.dims[columns[0]]
    span = static(outer.step * outer.extent)
    if span is None:
        raise Decline("an operand repeats along the columns with a period that is not fixed")
    period = math.lcm(span, frame.period or 1) if span > frame.period else frame.period
    if not by_row:
        return "column", period
    if repeated := target.table_period(period):
        return "table", repeated
    raise Decline("an operand is as wide as the result but has fewer rows, and would have to be copied out")

"""Graph nodes as ops of an epilogue, each with the frame that places it in the GEMM's result."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from coda_compile.ir.sections import Input
from coda_compile.ir.target import Target
from coda_compile.ops.pin import pin
from coda_compile.passes.fusion import elementwise, experts, interleaved, operands
from coda_compile.passes.fusion.op_table import Ops
from coda_compile.passes.graph import frames, nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.frames import UNIT, Dim, Frame
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape, static
from coda_compile.torch_internals import real_tensors


@dataclass(frozen=True)
class Traced:
    value: int
    frame: Frame


class Tracer:
    """`recomputes(node)` says whether to compute a pointwise operand from its inputs, or to load it."""

    def __init__(
        self, target: Target, recomputes: Callable[[Node], bool], ops: Ops, grouped_gemm: Node | None = None
    ) -> None:
        self._target, self.ops, self._grouped_gemm = target, ops, grouped_gemm
        self.traced: dict[Node, Traced] = {}
        self.recomputes = recomputes
        self.odd_samples: dict[Any, Node] = {}  # by frame, for sums over samples
        self._outside: dict[Any, int] = {}
        self._device: torch.device | None = None

    def seed_accumulator(self, node: Node, frame: Frame, index: int) -> None:
        value = elementwise.rounded(self.ops, self.ops("accumulator", attrs=(index,)), fake(node).dtype)
        self.traced[node], self._device = Traced(value, frame), fake(node).device

    def seed_tile(self, node: Node, frame: Frame) -> None:
        self._device = fake(node).device
        self.traced[node] = Traced(self._load(node, frame, frame), frame)

    def seed_recomputed(self, node: Node, frame: Frame) -> None:
        """From the tensors that the node is cheap arithmetic on, if a memory pass can read those."""
        self._device = fake(node).device
        value = self.value(node, frame)
        is_readable = 0 < len(self.ops.tiles(value)) <= self._target.most_tile_inputs
        self.traced[node] = Traced(value if is_readable else self._load(node, frame, frame), frame)

    def absorb(self, node: Node) -> None:
        self.traced[node] = self.trace(node)

    def trace(self, node: Node) -> Traced:
        """A user of traced nodes, as an op. Raises `Decline` if no epilogue can compute it."""
        if not nodes.is_tensor(node) or node.meta.get("unbacked_bindings"):
            raise Decline(f"{nodes.op_name(node)} is not an epilogue primitive")
        if nodes.is_view(node):
            source = self.traced[arg(node, 0)]
            return Traced(source.value, self._within_a_tile(frames.after_view(node, source.frame)))
        if node.target is pin:
            source = self.traced[arg(node, 0)]
            if source.frame.period:
                raise Decline("a pinned value covers only some of the GEMM's columns")
            return Traced(self.ops.pinned(source.value, fake(node).dtype), source.frame)
        if is_op(node, *nodes.JOINS):
            return self._join(node)
        if is_op(node, aten.sum, aten.mean):
            return self._group_sum(node)
        if not nodes.is_pointwise(node):
            raise Decline(f"{nodes.op_name(node)} is not an epilogue primitive")
        inputs = [self.traced[x].frame for x in node.all_input_nodes if x in self.traced]
        frame = min(inputs, key=lambda frame: frame.group).spread(shape(node))
        return Traced(elementwise.translate(self.ops, node, lambda x: self.value(x, frame)), frame)

    def value(self, argument: Any, frame: Frame, user: Frame | None = None) -> int:
        """The op for an argument that broadcasts to a frame."""
        if isinstance(argument, Node) and argument in self.traced:
            return self._aligned(self.traced[argument], frame)
        if (number := nodes.constant_of(argument)) is not None:
            return self._constant(number, argument)
        if not isinstance(argument, Node):
            raise Decline(f"an argument is {argument!r}")
        own = frame.of_operand(shape(argument) if nodes.is_tensor(argument) else ())
        key = (argument, own.key)
        if key not in self._outside:
            self._outside[key] = self._outside_value(argument, own, user or frame)
        return self._outside[key]

    def recomputed(self, node: Node, frame: Frame, user: Frame | None = None) -> int:
        return elementwise.translate(self.ops, node, lambda x: self.value(x, frame, user))

    def is_column(self, index: Node, frame: Frame, user: Frame) -> int:
        """Whether an element's column is the one that its row's index names."""
        own = frame.of_operand(shape(index))
        if own.along("column") or fake(index).dtype not in nodes.INDICES:
            raise Decline("an index is not one integer for each row")
        return self.ops("is_column", self._load(index, own, user, is_index=True))

    def _within_a_tile(self, frame: Frame) -> Frame:
        if self._grouped_gemm and interleaved.has_alternate_columns(frame):
            return replace(frame, period=2)
        if frame.period > self._target.widest_tile:
            raise Decline("a slice pairs up columns that are further apart than a tile is wide")
        return frame

    def _constant(self, number: float, argument: Any) -> int:
        if not nodes.is_tensor(argument):
            return self.ops.constant(number)
        with real_tensors():
            stored = torch.tensor(number, dtype=torch.float64, device="cpu").to(fake(argument).dtype).item()
        value = self.ops.constant(stored)
        return self.ops("ne", value, self.ops.constant(0)) if isinstance(stored, bool) else value

    def _outside_value(self, node: Node, own: Frame, user: Frame) -> int:
        if nodes.is_tensor(node):
            if is_op(node, aten.expand) or nodes.is_widening(node):
                return self.value(arg(node, 0), own, user)
            if nodes.is_float_arithmetic(node, aten.neg) and _is_a_table(own):  # one table serves both signs
                return self.ops("neg", self.value(arg(node, 0), own, user))
            if (before := frames.before_view(node, own)) and operands.lines_up(before, user):
                return self.value(arg(node, 0), before, user)
            if self._grouped_gemm and frames.is_matrix(own) and (found := interleaved.pairs_read_by(node)):
                pairs = operands.Operand(found[0], own, (), Input("tile", "float32"), holds_pairs=True)
                return self.ops("half", self.ops.load(pairs), attrs=found[1:])
            if own.is_whole and (index := compared_index(node, own)):
                return self.is_column(index, own, user)
            # Arithmetic on group operands is nearly free here, and a pass of its own in Inductor.
            is_cheap = operands.is_per_group(own, self._target) and elementwise.is_known(node)
            if is_cheap or (own.is_whole and self.recomputes(node)):
                with contextlib.suppress(Decline):
                    return self.recomputed(node, own, user)
        return self._load(node, own, user)

    def _load(self, node: Node, own: Frame, user: Frame, is_index: bool = False) -> int:
        if nodes.is_tensor(node) and fake(node).device != self._device:
            raise Decline("an operand is on another device")
        operand = operands.describe(node, own, user, self._target, is_index)
        return self.ops.load(experts.as_input(operand, self._grouped_gemm) if self._grouped_gemm else operand)

    def _aligned(self, source: Traced, frame: Frame) -> int:
        """Move a traced value to the columns of `frame`, as RoPE does with the other half of a head."""
        own = source.frame.spread(frame.shape)
        if own.key[1:] != frame.key[1:]:
            raise Decline("an operation combines elements of different rows, or of distant columns")
        delta = own.offset - frame.offset
        if delta == 0:
            return source.value
        step = self._target.column_step
        period = math.lcm(own.period or 1, frame.period or 1, step)
        columns = frame.residues(period)
        if all(column ^ 1 == column + delta for column in columns):
            return self.ops("swap", source.value)
        stays_inside = all(0 <= column + delta < period for column in columns)
        if delta % step or not stays_inside or not same(frame.columns % period, 0):
            raise Decline(f"columns that pair up must be adjacent, or a multiple of {step} apart")
        return self.ops("roll", source.value, attrs=(delta % period, period))

    def _group_sum(self, node: Node) -> Traced:
        source, dims = self.traced[arg(node, 0)], nodes.reduced_dims(node)
        frame = source.frame
        if (
            not frame.is_whole
            or dims != set(frame.along("column")[-1:])
            or fake(node).dtype not in nodes.FLOATS
        ):
            raise Decline(
                "a sum runs over neither whole rows, columns or samples, nor groups of adjacent columns"
            )
        (index,) = dims
        size = static(frame.dims[index].extent) or 1
        step, widest = self._target.column_step, self._target.widest_tile
        if size % step or size > widest or fake(arg(node, 0)).dtype not in nodes.FLOATS:
            raise Decline(f"a sum's groups of columns are not a multiple of {step} up to {widest}")
        value = self.ops("group_sum", source.value, attrs=(size,))
        if is_op(node, aten.mean):
            value = self.ops("mul", value, self.ops.constant(1 / size))
        collapsed = frame.with_dim(index, UNIT, group=size).reshape(shape(node))
        return Traced(elementwise.rounded(self.ops, value, fake(node).dtype), collapsed)

    def _join(self, node: Node) -> Traced:
        """Concatenations and scatters choose, column by column, among their parts."""
        if any(fake(x).dtype != fake(node).dtype for x in nodes.tensor_inputs(node)):
            raise Decline(f"{nodes.op_name(node)} joins tensors of different types")
        index, base, parts = frames.parts_of_join(node)
        frame = self.traced[base].frame if base in self.traced else self._joined_frame(node, index, parts)
        result = self.value(base, frame) if base else None
        for part, taken in parts:
            place = self._within_a_tile(frame.slice(index, taken.start, taken.stop, taken.step)).reshape(
                shape(part)
            )
            value = self.value(part, place)
            result = value if result is None else self._merged(value, result, place)
        assert result is not None
        return Traced(result, frame)

    def _merged(self, chosen: int, other: int, place: Frame) -> int:
        if not place.period:
            return chosen
        covered = place.residues(place.period)
        if not self._target.can_merge(covered, place.period):
            raise Decline(
                f"joined parts must alternate, or be a multiple of {self._target.column_step} columns wide"
            )
        return self.ops("merge", chosen, other, attrs=(sum(1 << column for column in covered), place.period))

    def _joined_frame(self, node: Node, index: int, parts: list[tuple[Node, range]]) -> Frame:
        part, taken = next((part, taken) for part, taken in parts if part in self.traced)
        sizes = list(shape(node))
        extent, sizes[index] = fixed(sizes[index]), len(taken)
        frame = self.traced[part].frame.reshape(sizes)
        for step in _steps(frame, index, taken) if frame.period else ():
            start = frame.offset - frame.offset % (step * extent) + frame.offset % step
            joined = frame.with_dim(index, Dim("column", step, extent), offset=start)
            covered = len(joined.residues(frame.period))
            # No two elements may share a column, and none may leave its period.
            is_distinct = same(covered * frame.columns, frame.period * joined.count("column"))
            fills_periods = start < step and step * extent % frame.period == 0
            if is_distinct and (fills_periods or start + step * (extent - 1) < frame.period):
                return joined
        raise Decline(f"{nodes.op_name(node)} makes something other than the GEMM's columns in a new order")


def compared_index(node: Node, frame: Frame) -> Node | None:
    """Match `index [M, 1] == arange(N)`; return `index`."""
    if node.target is aten.eq.Tensor and frame.along("column") == [len(frame.dims) - 1]:
        for index, columns in itertools.permutations(nodes.tensor_inputs(node), 2):
            if nodes.is_counting(columns) and same(nodes.numel(columns), frame.columns):
                return index
    return None


def _is_a_table(frame: Frame) -> bool:
    return bool(frame.along("row") and frame.along("column")) and not frame.is_whole


def _steps(frame: Frame, index: int, taken: range) -> Iterator[int]:
    """The steps that a joined dimension could have, given one part's frame."""
    own = frame.dims[index]
    if own.axis == "column" and fixed(own.step) % taken.step == 0:
        yield fixed(own.step) // taken.step
    elif own.axis is None:
        yield 1
        yield from (fixed(dim.step * dim.extent) for dim in frame.dims if dim.axis == "column")

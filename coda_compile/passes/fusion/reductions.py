"""Reductions that end an epilogue. A launch finishes its column sums; Inductor finishes each row's parts."""

import math
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from coda_compile.ir.kinds import OUTPUT_KINDS
from coda_compile.ir.sections import Output
from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.fusion import maxima, samples
from coda_compile.passes.fusion.maxima import Finish
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.fusion.tracer import Tracer
from coda_compile.passes.graph import frames, gemms, nodes
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import UNIT, Axis, Frame
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape

_KINDS: dict[tuple[str | None, str], str] = {
    (x.reduces, x.operator): name for name, x in OUTPUT_KINDS.items() if x.operator
}


@dataclass(frozen=True)
class Reduction:
    node: Node  # the reduction that is replaced
    source: Node  # the traced node that is reduced
    outputs: list[Output]
    finish: Finish
    covers: tuple[Node, ...] = ()  # the nodes between the two
    is_finished: bool = False  # whether `finish` only views the output

    @property
    def result(self) -> Node:
        """The node whose value the launch gives: the reduction, or the cast that is its only use."""
        node = self.node
        while self.is_finished and fake(node).dtype == torch.float32 and len(node.users) == 1:
            (node,) = node.users
            if nodes.is_float_cast(node):
                return node
            if not is_op(node, *nodes.RESHAPES):
                break
        return self.node

    @property
    def stored(self) -> list[Output]:
        """The outputs, in the type that spares a cast after the launch."""
        dtype = dtype_name(fake(self.result).dtype)
        return [replace(output, dtype=dtype) for output in self.outputs] if self.is_finished else self.outputs


def find(user: Node, tracer: Tracer, schedule: Schedule) -> list[Reduction]:
    """The reductions that this user of a traced node is, or that it leads to."""
    source = arg(user, 0)
    if (
        not isinstance(source, Node)
        or source not in tracer.traced
        or not tracer.traced[source].frame.is_whole
    ):
        return []
    found = None
    if is_op(user, aten.argmax):
        found = _maximum(user, tracer, schedule)
    elif not nodes.is_tensor(user) or not {fake(user).dtype, fake(source).dtype} <= set(nodes.FLOATS):
        return []
    elif is_op(user, aten.mean, *(getattr(aten, operator) for _, operator in _KINDS)):
        partial = _maximum if is_op(user, aten.amax) else _sum_by_sample
        found = _reduction(user, tracer) or partial(user, tracer, schedule)
    elif is_op(user, aten.gather):
        found = _pick(user, tracer, schedule)
    elif user.target is aten.sub.Tensor and not user.kwargs:
        return _sums_of_exponentials(user, tracer, schedule)
    return [found] if found else []


def merge_sums(found: list[Reduction], tracer: Tracer) -> list[Reduction]:
    """Two sums that are only added to each other become one, which takes fewer registers and stores."""
    merged: list[Reduction] = []
    for reduction in found:
        if other := next((x for x in merged if _are_added(x, reduction, tracer)), None):
            merged.remove(other)
            first, second = other.outputs[0], reduction.outputs[0]
            output = replace(first, value=tracer.ops("add", first.value, second.value))
            (total,) = reduction.node.users
            reduction = replace(reduction, node=total, outputs=[output], covers=(other.node, reduction.node))
        merged.append(reduction)
    return merged


def _are_added(first: Reduction, second: Reduction, tracer: Tracer) -> bool:
    if not all(is_op(x.node, aten.sum) and len(x.outputs) == len(x.node.users) == 1 for x in (first, second)):
        return False
    (total,) = first.node.users
    forms = [
        (tracer.traced[x.source].frame.key, nodes.reduced_dims(x.node), fake(x.node).dtype)
        for x in (first, second)
    ]
    return total in second.node.users and gemms.is_plain_sum(total) and forms[0] == forms[1]


def _reduced_axis(node: Node, frame: Frame) -> Axis | None:
    axes: tuple[Axis, ...] = ("column", "row")
    return next((axis for axis in axes if set(frame.along(axis)) <= nodes.reduced_dims(node)), None)


def _reduction(node: Node, tracer: Tracer) -> Reduction | None:
    source = tracer.traced[arg(node, 0)]
    axis, operator = (
        _reduced_axis(node, source.frame),
        "sum" if is_op(node, aten.mean) else nodes.op_name(node),
    )
    kind = _KINDS.get((f"{axis}s", operator))
    if axis is None or kind is None:
        return None
    packet = getattr(aten, operator)
    target = packet.dim_IntList if packet is aten.sum else packet.default
    dims, kept = nodes.reduced_dims(node), source.frame.without(axis)
    others = [index for index in sorted(dims) if kept.dims[index].axis]

    def finish(emit: Emitter, outputs: list[Node], width: int) -> Node:
        result = frames.from_matrix(
            emit, outputs[0] if axis == "row" else emit(target, outputs[0], [0]), kept
        )
        if others:
            result = emit(target, result, others, True)
        if is_op(node, aten.mean):
            result = emit(aten.div.Tensor, result, math.prod(source.frame.shape[index] for index in dims))
        return result

    is_finished = axis == "row" and not others and is_op(node, aten.sum)
    return Reduction(node, arg(node, 0), [Output(kind, source.value)], finish, is_finished=is_finished)


def _sum_by_sample(node: Node, tracer: Tracer, schedule: Schedule) -> Reduction | None:
    """A sum over `S` of [B, S, N]."""
    source, dims = tracer.traced[arg(node, 0)], nodes.reduced_dims(node)
    kept = source.frame.with_dims([UNIT if i in dims else dim for i, dim in enumerate(source.frame.dims)])
    if not is_op(node, aten.sum) or (length := kept.sample_rows) is None:
        return None
    values = samples.kept_apart(node, source.value, kept, 0, tracer, schedule)

    def finish(emit: Emitter, sums: list[Node], width: int) -> Node:
        blocks = samples.blocks_by_sample(emit, sums, kept.count("row"), length, 0)
        return frames.from_matrix(emit, emit(aten.sum.dim_IntList, blocks, [1]), kept)

    return Reduction(node, arg(node, 0), [Output("block_sum", value) for value in values], finish)


def _maximum(node: Node, tracer: Tracer, schedule: Schedule) -> Reduction | None:
    found = maxima.find(node, tracer, schedule)
    return found and Reduction(node, arg(node, 0), *found)


def _pick(node: Node, tracer: Tracer, schedule: Schedule) -> Reduction | None:
    """One element of each row, such as the label's logit."""
    source, index = tracer.traced[arg(node, 0)], arg(node, 2)
    if not nodes.picks_one_column(node) or source.frame.along("column") != [len(shape(node)) - 1]:
        return None
    schedule.check_ready([index])
    is_picked = tracer.is_column(index, source.frame, source.frame)
    value = tracer.ops("where", is_picked, source.value, tracer.ops.constant(0))
    kept = source.frame.without("column")

    def finish(emit: Emitter, partials: list[Node], width: int) -> Node:
        columns = emit.permute(frames.to_matrix(emit, arg(node, 2), kept), [1, 0])
        tiles = emit(aten.div.Tensor_mode, columns, width, rounding_mode="floor")
        # An index outside the row must fail the gather's bounds check, as it does in eager.
        in_row = emit(aten.lt.Scalar, columns, source.frame.columns), emit(aten.ge.Scalar, columns, 0)
        beyond = emit.full([], shape(partials[0])[0], fake(columns).dtype)
        tiles = emit(aten.where.self, emit(aten.logical_and.default, *in_row), tiles, beyond)
        return frames.from_matrix(emit, emit(aten.gather.default, partials[0], 0, tiles), kept)

    return Reduction(node, arg(node, 0), [Output("row_sum", value)], finish)


def _sums_of_exponentials(difference: Node, tracer: Tracer, schedule: Schedule) -> list[Reduction]:
    """Match `sum(exp(d))` and `sum(exp(d) * d)` with `d = x - offset`.

    The offset [M, 1] is known only later, as the row's maximum is.
    """
    source, offset = tracer.traced[arg(difference, 0)], arg(difference, 1)
    if not nodes.is_tensor(offset) or offset in tracer.traced or schedule.is_ready([offset]):
        return []
    kept = source.frame.without("column")
    if not nodes.same_shape(shape(offset), kept.shape):
        return []
    powers = [user for user in difference.users if is_op(user, aten.exp)]
    products = [x for y in powers for x in y.users if is_op(x, aten.mul) and {*x.args} == {y, difference}]
    steps, columns = (difference, *powers, *products), set(source.frame.along("column"))
    totals = [
        total
        for step in steps[1:]
        for total in step.users
        if is_op(total, aten.sum) and nodes.reduced_dims(total) == columns and fake(total).is_floating_point()
    ]
    is_private = all(user in steps or user in totals for step in steps for user in step.users)

    def finish(emit: Emitter, partials: list[Node], width: int) -> Node:
        peaks, sums, *weighted = partials
        row = emit.permute(frames.to_matrix(emit, emit.cast(arg(difference, 1)), kept), [1, 0])
        gaps = emit(aten.sub.Tensor, peaks, row)
        weights = emit(aten.exp.default, gaps)
        terms = emit(aten.mul.Tensor, sums, emit(aten.mul.Tensor, weights, gaps) if weighted else weights)
        terms = emit.total([terms, *(emit(aten.mul.Tensor, x, weights) for x in weighted)])
        return frames.from_matrix(emit, emit(aten.sum.dim_IntList, terms, [0]), kept)

    found = []
    for total in totals:
        schedule.check_reach(total)
        kinds = ["row_max", "row_sumexp"] + ["row_weighted_sum"] * (arg(total, 0) in products)
        outputs = [Output(kind, source.value) for kind in kinds]
        found.append(Reduction(total, arg(difference, 0), outputs, finish, steps if is_private else ()))
    return found

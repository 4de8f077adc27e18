"""From what a launch gives for each block of rows, to a sum or a maximum for each sample.

If a block can straddle two samples, the launch reduces even and odd samples apart.
"""

from torch.fx import Node

from coda_compile.ir.kinds import ROW_BLOCK
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.fusion.tracer import Tracer
from coda_compile.passes.graph import frames
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, same, shape


def _is_odd(emit: Emitter, samples: Size) -> Node:
    """Of each sample, as [B, 1, 1]."""
    numbers = emit.reshape(emit.arange(samples), [samples, 1, 1])
    return emit(aten.eq.Scalar, emit(aten.remainder.Scalar, numbers, 2), 1)


def kept_apart(
    reduction: Node, value: int, kept: Frame, identity: float, tracer: Tracer, schedule: Schedule
) -> list[int]:
    """What to reduce by blocks: the value, or its even and its odd samples. `kept` has a row for each."""
    assert kept.sample_rows is not None
    if same(kept.sample_rows % ROW_BLOCK, 0):
        return [value]
    if kept.key not in tracer.odd_samples:
        emit = Emitter(schedule.point, reduction).as_glue()
        flags = _is_odd(emit, kept.count("row"))
        tracer.odd_samples[kept.key] = frames.from_matrix(emit, flags, kept.without("column"))
    is_odd = tracer.value(tracer.odd_samples[kept.key], tracer.traced[arg(reduction, 0)].frame)
    nothing = tracer.ops.constant(identity)
    return [tracer.ops("where", is_odd, nothing, value), tracer.ops("where", is_odd, value, nothing)]


def blocks_by_sample(
    emit: Emitter, partials: list[Node], samples: Size, length: Size, identity: float
) -> Node:
    """Each sample's, as [B, blocks, N], filled up with the identity."""
    if len(partials) == 1:
        return emit.reshape(partials[0], [samples, length // ROW_BLOCK, shape(partials[0])[1]])
    starts = _starts(emit, samples, length)
    first, last = (
        emit(aten.div.Tensor_mode, row, ROW_BLOCK, rounding_mode="floor")
        for row in (starts, emit(aten.add.Tensor, starts, length - 1))
    )
    blocks = emit(aten.add.Tensor, first, emit.arange(length // ROW_BLOCK + 2))
    even, odd = (emit(aten.index.Tensor, x, [emit(aten.minimum.default, blocks, last)]) for x in partials)
    is_inside = emit(aten.unsqueeze.default, emit(aten.le.Tensor, blocks, last), 2)
    own = emit(aten.where.self, _is_odd(emit, samples), odd, even)
    return emit(aten.where.self, is_inside, own, emit.full([], identity, fake(own).dtype))


def from_first_row(emit: Emitter, places: Node, length: Size) -> Node:
    """Places [B, 1, N] that count from a sample's first block. If it is all -inf, its first row wins."""
    lead = emit(aten.remainder.Scalar, _starts(emit, shape(places)[0], length), ROW_BLOCK)
    rows = emit(aten.sub.Tensor, places, emit(aten.unsqueeze.default, lead, 2))
    return emit(aten.clamp_min.default, rows, 0)


def _starts(emit: Emitter, samples: Size, length: Size) -> Node:
    return emit(aten.mul.Tensor, emit.reshape(emit.arange(samples), [samples, 1]), length)

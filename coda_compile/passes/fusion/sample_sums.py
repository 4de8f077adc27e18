"""From the sums of row blocks that a launch gives, to those of samples.

If a block can straddle two samples, the launch sums even and odd samples apart.
"""

from torch.fx import Node

from coda_compile.ir.kinds import ROW_BLOCK
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, aten, shape


def is_odd(emit: Emitter, samples: Size) -> Node:
    """Of each sample, as [B, 1, 1]."""
    numbers = emit.reshape(emit.arange(samples), [samples, 1, 1])
    return emit(aten.eq.Scalar, emit(aten.remainder.Scalar, numbers, 2), 1)


def blocks_by_sample(emit: Emitter, sums: list[Node], samples: Size, length: Size) -> Node:
    """The block sums of each sample, as [B, blocks, N], filled up with zeros."""
    if len(sums) == 1:
        return emit.reshape(sums[0], [samples, length // ROW_BLOCK, shape(sums[0])[1]])
    starts = emit(aten.mul.Tensor, emit.reshape(emit.arange(samples), [samples, 1]), length)
    first, last = (
        emit(aten.div.Tensor_mode, row, ROW_BLOCK, rounding_mode="floor")
        for row in (starts, emit(aten.add.Tensor, starts, length - 1))
    )
    blocks = emit(aten.add.Tensor, first, emit.arange(length // ROW_BLOCK + 2))
    even, odd = (emit(aten.index.Tensor, x, [emit(aten.minimum.default, blocks, last)]) for x in sums)
    is_inside = emit(aten.unsqueeze.default, emit(aten.le.Tensor, blocks, last), 2)
    return emit(
        aten.where.self, is_inside, emit(aten.where.self, is_odd(emit, samples), odd, even), emit.full([], 0)
    )

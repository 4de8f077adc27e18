"""The ring of shared-memory stages through which the loader feeds the mainloop."""

from __future__ import annotations

import math
from typing import Any

from cutlass import Int32, Int64, cute, pipeline

from coda_compile.ir.program import Program, Tiling
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable
from coda_compile.kernels.sm90.tiling import GATHERING_WARPS, STAGE_ROW_BYTES, k_tile, stage_bytes
from coda_compile.kernels.sm90.tma import SharedTile, shared_pointer


class Stages:
    """Where the tiles of A and B lie in shared memory: all stages of A, then all stages of B."""

    def __init__(self, program: Program) -> None:
        self._program, tiling = program, program.tiling
        self.count = tiling.stages
        self.depth = k_tile(program)
        self.a_tile = SharedTile(
            program.operand_dtype, (tiling.rows, self.depth), int(program.left.is_k_major)
        )
        self.a_bytes, self.b_bytes = tiling.rows * STAGE_ROW_BYTES, tiling.columns * STAGE_ROW_BYTES
        self.b_offset = self.count * self.a_bytes
        self.bytes = self.count * stage_bytes(tiling)

    def b_tile(self, accumulators: int = 1) -> SharedTile:
        """One accumulator's part of the B tile. The parts lie end to end, so one WGMMA covers them all."""
        program = self._program
        shape = (program.tiling.columns // accumulators, self.depth)
        if program.weight.is_k_major:
            return SharedTile(program.operand_dtype, shape)
        return SharedTile(
            program.dtype, shape, major=0, slab=math.gcd(*map(program.tile_width, program.sections))
        )

    def order_gathered_copies(self) -> None:
        """After the wait for a stage: `cp.async` wrote in the generic proxy, and WGMMA reads in the async."""
        if self._program.gathers:
            cute.arch.fence_view_async_shared()

    def barriers(self, address: Int32) -> Any:
        """Sets up a "full" and an "empty" barrier for each stage, and waits for the whole cluster."""
        tiling = self._program.tiling
        gatherers = GATHERING_WARPS * bool(self._program.gathers)
        gathered = {"": 0, "left": self.a_bytes, "weight": self.b_bytes}[self._program.gathers]
        releases = tiling.warps * (sum(tiling.cluster) - 1)
        return pipeline.PipelineTmaAsync.create(
            num_stages=self.count,
            producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 1 + 32 * gatherers),
            consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, releases),
            tx_count=stage_bytes(tiling) - gathered,
            barrier_storage=shared_pointer(Int64, address, 8),
            cta_layout_vmnk=cute.make_layout((1, *tiling.cluster, 1)),
        )


class DirectBarriers:
    """The barriers of `Stages.barriers`, with no branch and no read of a special register."""

    def __init__(self, tiling: Tiling, address: Int32) -> None:
        self._full, self._empty = address, address + 8 * tiling.stages
        self._blocks = math.prod(tiling.cluster)

    def wait(self, stage: Any) -> None:
        cute.arch.mbarrier_wait(shared_pointer(Int64, self._full + 8 * stage.index, 8), stage.phase)

    def release(self, stage: Any) -> None:
        ptx.arrive_in_blocks(self._empty + 8 * stage.index, self._blocks)

    def wait_until_free(self, stage: Any) -> None:
        cute.arch.mbarrier_wait(shared_pointer(Int64, self._empty + 8 * stage.index, 8), stage.phase)

    def arrive_after_copies(self, stage: Any) -> None:
        ptx.arrive_after_copies(self._full + 8 * stage.index)


class Cursor:
    """A position in the ring of mainloop stages."""

    def __init__(self, stages: int, position: Any) -> None:
        self._stages = stages
        self._index, self._phase = Variable(position % stages), Variable(position // stages & 1)

    def take(self) -> Any:
        """The current stage; the cursor moves to the next."""
        index, phase = self._index.get(), self._phase.get()
        wraps = index == self._stages - 1
        self._index.set(ptx.select(wraps, Int32(0), index + 1))
        self._phase.set(ptx.select(wraps, phase ^ 1, phase))
        return stage_at(self._stages, index, phase)


def stage_at(stages: int, index: Int32, phase: Any = 0) -> Any:
    return pipeline.PipelineState(stages, Int32(0), index, Int32(phase))

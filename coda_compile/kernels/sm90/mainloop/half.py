"""The GEMM's mainloop: one warpgroup multiplies the stages of a tile with WGMMA."""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from coda_compile.ir.program import Program
from coda_compile.kernels.sm90.control import Variable, loop, when
from coda_compile.kernels.sm90.mainloop.ring import Cursor, Stages, stage_at
from coda_compile.kernels.sm90.place import Place
from coda_compile.kernels.sm90.schedule.mailbox import Job
from coda_compile.kernels.sm90.tma import ELEMENT_TYPES


class Mainloop:
    def __init__(self, program: Program, ring: Any, shared: Int32, group: Int32) -> None:
        self.program, self.tiling, self._stages = program, program.tiling, Stages(program)
        self._ring, self._shared, self._group = ring, shared, group
        self.pingpong = self.tiling.schedule == "pingpong"
        if self.pingpong:
            with when(group == 1):
                self._pass_turn()

    def _pass_turn(self) -> None:
        cute.arch.barrier_arrive(barrier_id=2 - self._group, number_of_threads=256)

    def _mma(self) -> Any:
        a_major = OperandMajorMode.K if self.program.left.is_k_major else OperandMajorMode.MN
        b_major = OperandMajorMode.K if self.program.weight.is_k_major else OperandMajorMode.MN
        shape, source = (64, self.tiling.columns, 16), warpgroup.OperandSource.SMEM
        operation = warpgroup.MmaF16BF16Op(
            ELEMENT_TYPES[self.program.dtype], Float32, shape, source, a_major, b_major
        )
        return cute.make_tiled_mma(cute.make_mma_atom(operation))

    def run(self, job: Job, section: int, place: Place) -> Any:
        """The accumulators of one tile."""
        ring, group, cursor = self._ring, self._group, Cursor(self.tiling.stages, job.position)
        stages, mma = self.tiling.stages, self._mma()
        rows = self.tiling.rows if self.pingpong else self.tiling.rows // 2
        a = self._stages.a_tile.at(self._shared, stages)
        if not self.pingpong:
            a = cute.local_tile(a, (rows, self._stages.depth, stages), (group, 0, 0))
        b = self._stages.b_tile().at(self._shared + self._stages.b_offset, stages)
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        accumulator = cute.make_rmem_tensor(mma.partition_shape_C((rows, self.tiling.columns)), Float32)

        def multiply(accumulate: bool) -> Int32:
            stage = cursor.take()
            ring.consumer_wait(stage)
            self._stages.order_gathered_copies()
            warpgroup.fence()
            for k in range(self._stages.depth // 16):
                step = self._mma()
                step.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
                cute.gemm(
                    step,
                    accumulator,
                    a[None, None, k, stage.index],
                    b[None, None, k, stage.index],
                    accumulator,
                )
            warpgroup.commit_group()
            return stage.index

        if self.pingpong:
            cute.arch.barrier(barrier_id=1 + group, number_of_threads=256)
        in_flight = Variable(multiply(accumulate=False))
        with loop(1, job.k_tiles):
            newest = multiply(accumulate=True)
            warpgroup.wait_group(1)
            ring.consumer_release(stage_at(stages, in_flight.get()))
            in_flight.set(newest)
        if self.pingpong:
            self._pass_turn()
        warpgroup.wait_group(0)
        ring.consumer_release(stage_at(stages, in_flight.get()))
        return accumulator

"""The persistent, warp-specialised SM90 GEMM: one TMA producer warp and two WGMMA warpgroups.

Cooperative warpgroups split each tile. Ping-pong warpgroups take alternate tiles, so that one's
epilogue runs during the other's mainloop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int16, Int32, Int64, cute, pipeline
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, loop, when
from coda_compile.kernels.sm90.epilogue import Epilogue
from coda_compile.kernels.sm90.kernel import Arguments, Kernel
from coda_compile.kernels.sm90.staging import Staging
from coda_compile.kernels.sm90.tma import ELEMENT_TYPES, SharedTile, shared_pointer
from coda_compile.program import Program, ceil_div
from coda_compile.tiling import BARRIER_BYTES, K_TILE, stage_bytes

_CONSUMER_WARPS = 8
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24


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
        return _stage(self._stages, index, phase)


def _stage(stages: int, index: Int32, phase: Any = 0) -> Any:
    return pipeline.PipelineState(stages, Int32(0), index, Int32(phase))


class Gemm(Kernel):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        tiling = program.tiling
        self.pingpong = tiling.schedule == "pingpong"
        self.cluster_size = math.prod(tiling.cluster)
        self.a_tile = SharedTile(program.dtype, (tiling.rows, K_TILE), int(program.a_major == "k"))
        self.b_tile = self._weight_tile(1)
        self.a_bytes, self.b_bytes = tiling.rows * K_TILE * 2, tiling.columns * K_TILE * 2
        self.b_offset = tiling.stages * self.a_bytes
        self.staging_offset = tiling.stages * stage_bytes(tiling)
        self.barrier_offset = self.staging_offset + _CONSUMER_WARPS * self.staging_bytes

    def _weight_tile(self, lanes: int) -> SharedTile:
        """One lane's part of the B tile. The parts lie end to end, so one WGMMA covers them all."""
        shape = (self.tiling.columns // lanes, K_TILE)
        if self.program.b_major == "k":
            return SharedTile(self.program.dtype, shape)
        slab = math.gcd(*map(self.program.section_columns, self.program.sections))
        return SharedTile(self.program.dtype, shape, major=0, slab=slab)

    def describe_left(self, matrix: Any) -> Any:
        return self.a_tile.describe(matrix, sharers=self.tiling.cluster[1])

    def describe_weight(self, matrix: Any, lanes: int) -> Any:
        transposed = cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))
        return self._weight_tile(lanes).describe(transposed, sharers=self.tiling.cluster[0])

    def launch_options(self, arguments: Arguments, processors: Int32) -> dict[str, Any]:
        down, across = self._cluster_grid(arguments)
        clusters = cutlass.min(down * across, processors // self.cluster_size)
        return {
            "grid": [clusters * self.cluster_size, 1, 1],
            "block": [32 * _CONSUMER_WARPS + 128, 1, 1],
            "cluster": [self.cluster_size, 1, 1],
            "smem": self.barrier_offset + BARRIER_BYTES,
            "min_blocks_per_mp": 1,
        }

    def run(self, arguments: Arguments, epilogues: Sequence[Epilogue]) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        cluster_rows, cluster_columns = self.tiling.cluster
        releases = self.tiling.warps * (cluster_rows + cluster_columns - 1)
        ring = pipeline.PipelineTmaAsync.create(
            num_stages=self.tiling.stages,
            producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
            consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, releases),
            tx_count=stage_bytes(self.tiling),
            barrier_storage=shared_pointer(Int64, self.shared_memory() + self.barrier_offset, 8),
            cta_layout_vmnk=cute.make_layout((1, cluster_rows, cluster_columns, 1)),
        )
        # All of the above may overlap the previous kernel, since it touches no global memory.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        cutlass.if_generate(
            warp >= _CONSUMER_WARPS,
            lambda: self._produce(arguments, ring, warp),
            lambda: self._consume(arguments, epilogues, ring, warp),
        )

    def _cluster_grid(self, arguments: Arguments) -> tuple[Int32, Int32]:
        down = ceil_div(self.row_tiles(arguments), self.tiling.cluster[0])
        return down, ceil_div(sum(self.column_tiles(arguments)), self.tiling.cluster[1])

    def _rank(self) -> tuple[Int32, Int32]:
        rank = cute.arch.block_idx()[0] % self.cluster_size
        return rank % self.tiling.cluster[0], rank // self.tiling.cluster[0]

    def _turns(self, arguments: Arguments) -> Int32:
        """How many tiles this block computes."""
        down, across = self._cluster_grid(arguments)
        first = cute.arch.block_idx()[0] // self.cluster_size
        turns = ceil_div(down * across - first, cute.arch.grid_dim()[0] // self.cluster_size)
        if not self.program.is_conditional:
            return turns
        return ptx.select(ptx.is_set(arguments.operands[-1]), Int32(turns), Int32(0))

    def _tile(self, arguments: Arguments, turn: Int32) -> tuple[Int32, Int32]:
        """Clusters sweep down and up bands of columns, so that a band's weights stay in L2."""
        down, across = self._cluster_grid(arguments)
        work = (cute.arch.block_idx()[0] + turn * cute.arch.grid_dim()[0]) // self.cluster_size
        band = work // (arguments.band * down)
        first = band * arguments.band
        width = cutlass.min(arguments.band, across - first)
        within = work - first * down
        row = within // width
        column = first + within - row * width
        row = ptx.select((band & 1) == 1, down - 1 - row, row)
        rank_row, rank_column = self._rank()
        return row * self.tiling.cluster[0] + rank_row, column * self.tiling.cluster[1] + rank_column

    def _produce(self, arguments: Arguments, ring: Any, warp: Int32) -> None:
        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        with when(warp == _CONSUMER_WARPS):
            # One lap ahead, so that the first lap finds every stage free.
            cursor = Cursor(self.tiling.stages, self.tiling.stages)
            with loop(0, self._turns(arguments)) as turn:
                row_tile, column = self._tile(arguments, turn)
                for index, inside, column_tile in self.sections_at(arguments, column):
                    with when(inside):
                        self._load_tile(arguments, index, (row_tile, column_tile), ring, cursor)
            # A block must not exit while its cluster can still signal its barriers.
            ring.producer_tail(cursor.take())

    def _load_tile(
        self, arguments: Arguments, index: int, at: tuple[Int32, Int32], ring: Any, cursor: Cursor
    ) -> None:
        left, shares = self.program.split(arguments.operands)
        lanes = self.program.sections[index].lanes
        part = self._weight_tile(lanes)
        (cluster_rows, cluster_columns), (rank_row, rank_column) = self.tiling.cluster, self._rank()
        same_row = sum(1 << cluster_rows * column for column in range(cluster_columns))
        a_share = (rank_column, cluster_columns, Int16(Int32(same_row) << rank_row))
        b_share = (
            rank_row,
            cluster_rows,
            Int16(Int32((1 << cluster_rows) - 1) << rank_column * cluster_rows),
        )
        for term, depth in enumerate(arguments.depths):
            with loop(0, depth, K_TILE) as k:
                stage = cursor.take()
                ring.producer_acquire(stage)
                barrier = ring.producer_get_barrier(stage)
                a_address = self.shared_memory() + stage.index * self.a_bytes
                self.a_tile.load(left[term], (at[0] * self.tiling.rows, k), a_address, barrier, a_share)
                b_address = self.shared_memory() + self.b_offset + stage.index * self.b_bytes
                for lane, weights in enumerate(shares[index].weights):
                    address = b_address + lane * self.b_bytes // lanes
                    part.load(weights[term], (at[1] * part.shape[0], k), address, barrier, b_share)

    def _consume(self, arguments: Arguments, epilogues: Sequence[Epilogue], ring: Any, warp: Int32) -> None:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        group, shared = warp >> 2, self.shared_memory()
        barriers = shared + self.barrier_offset + 16 * self.tiling.stages
        staging = Staging(self.program, warp, shared + self.staging_offset, barriers)
        k_tiles = sum(ceil_div(depth, K_TILE) for depth in arguments.depths)
        if self.pingpong:
            with when(group == 1):
                self._pass_turn(group)
        first, step = (group, 2) if self.pingpong else (0, 1)
        with loop(first, self._turns(arguments), step) as turn:
            row_tile, column = self._tile(arguments, turn)
            for index, inside, column_tile in self.sections_at(arguments, column):
                with when(inside):
                    at = (row_tile, column_tile, warp & (self.tiling.warps - 1))
                    tile = self.begin_tile(arguments, index, epilogues[index], at, staging)
                    cursor = Cursor(self.tiling.stages, turn * k_tiles)
                    tile.finish(self._mainloop(ring, cursor, k_tiles, group))
        staging.drain()

    def _pass_turn(self, group: Int32) -> None:
        cute.arch.barrier_arrive(barrier_id=2 - group, number_of_threads=256)

    def _mma(self) -> Any:
        a_major = OperandMajorMode.K if self.program.a_major == "k" else OperandMajorMode.MN
        b_major = OperandMajorMode.K if self.program.b_major == "k" else OperandMajorMode.MN
        shape, source = (64, self.tiling.columns, 16), warpgroup.OperandSource.SMEM
        operation = warpgroup.MmaF16BF16Op(
            ELEMENT_TYPES[self.program.dtype], Float32, shape, source, a_major, b_major
        )
        return cute.make_tiled_mma(cute.make_mma_atom(operation))

    def _mainloop(self, ring: Any, cursor: Cursor, k_tiles: Int32, group: Int32) -> Any:
        stages, mma = self.tiling.stages, self._mma()
        rows = self.tiling.rows if self.pingpong else self.tiling.rows // 2
        a = self.a_tile.at(self.shared_memory(), stages)
        if not self.pingpong:
            a = cute.local_tile(a, (rows, K_TILE, stages), (group, 0, 0))
        b = self.b_tile.at(self.shared_memory() + self.b_offset, stages)
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        accumulator = cute.make_rmem_tensor(mma.partition_shape_C((rows, self.tiling.columns)), Float32)

        def multiply(accumulate: bool) -> Int32:
            stage = cursor.take()
            ring.consumer_wait(stage)
            warpgroup.fence()
            for k in range(K_TILE // 16):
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
        with loop(1, k_tiles):
            newest = multiply(accumulate=True)
            warpgroup.wait_group(1)
            ring.consumer_release(_stage(stages, in_flight.get()))
            in_flight.set(newest)
        if self.pingpong:
            self._pass_turn(group)
        warpgroup.wait_group(0)
        ring.consumer_release(_stage(stages, in_flight.get()))
        return accumulator

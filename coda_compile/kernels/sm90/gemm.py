"""The persistent, warp-specialised SM90 GEMM. One block runs on each multiprocessor, in clusters of two.

Warps    Role        Registers  Code
0-3      consumer 0  240        `mainloop` or `fp8_mainloop`, then `epilogue`
4-7      consumer 1  240        the same
8        producer    24         `loader`
9        scheduler   24         `scheduler`, in the cluster's first block
10-11    gatherers   24         `gatherer`, if an operand is gathered

Barrier             Signalled by                    Awaited by
sent, each job      the scheduler (see `mailbox`)   the producer and the job's consumers, in both blocks
read                those warps                     the scheduler, before it draws another tile
full, each stage    TMA and gatherers, when landed  the consumers of this block
empty, each stage   the cluster's consumer warps    the producer
turn 1, turn 2      one consumer, after a mainloop  the other, before its own (ping-pong only)
box, each slot      TMA, when an input has landed   the warp that owns the slot (see `staging`)
exchange            all consumer warps              the same, for each FP8 block (see `quantizer`)

Cooperative consumers split each tile by rows. Ping-pong consumers take alternate tiles:

    scheduler  | 0 | 1     | 2      | 3      | 4      |
    producer     | load 0 | load 1 | load 2 | load 3 |
    consumer 0      | mma 0  | epi 0  | mma 2  | epi 2  |
    consumer 1               | mma 1  | epi 1  | mma 3  | epi 3  |

Shared memory holds the stages, then each consumer warp's staging slots, then the barriers and the mailbox,
and last what the warps exchange to make FP8 blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.program import Argument, Program
from coda_compile.kernels.sm90.control import when
from coda_compile.kernels.sm90.epilogue.staging import Staging
from coda_compile.kernels.sm90.epilogue.tile import Epilogue
from coda_compile.kernels.sm90.experts import Share, tiles_of
from coda_compile.kernels.sm90.kernel import Arguments, Kernel
from coda_compile.kernels.sm90.mainloop.fp8 import Fp8Mainloop
from coda_compile.kernels.sm90.mainloop.gatherer import Gatherer
from coda_compile.kernels.sm90.mainloop.half import Mainloop
from coda_compile.kernels.sm90.mainloop.loader import Loader, describe_operand
from coda_compile.kernels.sm90.mainloop.ring import Stages
from coda_compile.kernels.sm90.schedule.mailbox import MAILBOX_BYTES, Job, Mailbox, cluster_rank
from coda_compile.kernels.sm90.schedule.scheduler import Scheduler, cluster_grid
from coda_compile.kernels.sm90.tiling import BARRIER_BYTES, GATHERING_WARPS

_CONSUMER_WARPS = 8
_PRODUCER_WARP, _SCHEDULER_WARP, _FIRST_GATHERER = 8, 9, 10
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24


class Gemm(Kernel):
    def __init__(self, program: Program) -> None:
        if program.by_expert and program.tiling.cluster[0] > 1:
            raise ValueError("a GEMM by expert has clusters one tile high")
        self.stages = Stages(program)
        super().__init__(program, self.stages.bytes, _CONSUMER_WARPS)

    def row_tiles(self, arguments: Arguments) -> Int32:
        if self.program.by_expert == "depth":
            return tiles_of(self.program, arguments).count()
        return super().row_tiles(arguments)

    def describe(self, argument: Argument, tensor: Any) -> Any:
        if argument.role in ("left", "weight"):
            return describe_operand(self.program, argument, tensor)
        return super().describe(argument, tensor)

    def launch_options(self, arguments: Arguments, processors: Int32) -> dict[str, Any]:
        size = math.prod(self.tiling.cluster)
        clusters = cutlass.min(math.prod(cluster_grid(self, arguments)), processors // size)
        return {
            "grid": [clusters * size, 1, 1],
            "block": [32 * _CONSUMER_WARPS + 128, 1, 1],
            "cluster": [size, 1, 1],
            "smem": self.shared_bytes,
            "min_blocks_per_mp": 1,
        }

    def run(self, arguments: Arguments, epilogues: Sequence[Epilogue]) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        with when(warp == _SCHEDULER_WARP):
            self._mailbox().set_up()
        ring = self.stages.barriers(self.shared_memory() + self.barrier_offset)
        # All of the above may overlap the previous kernel, since it touches no global memory.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        cutlass.if_generate(
            warp >= _CONSUMER_WARPS,
            lambda: self._produce(arguments, ring, warp),
            lambda: self._consume(arguments, epilogues, ring, warp),
        )

    def _mailbox(self) -> Mailbox:
        address = self.shared_memory() + (self.barrier_offset + BARRIER_BYTES - MAILBOX_BYTES)
        return Mailbox(self.tiling, address, producers=1 + GATHERING_WARPS * bool(self.program.gathers))

    def _opened(self, job: Job, arguments: Arguments) -> tuple[Job, Share | None]:
        if not self.program.by_expert:
            return job, None
        share = tiles_of(self.program, arguments).share(job.row, job.k_tiles)
        return job._replace(k_tiles=share.k_tiles), share

    def _produce(self, arguments: Arguments, ring: Any, warp: Int32) -> None:
        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        rank = cluster_rank(self.tiling)
        with when((warp == _SCHEDULER_WARP) & (sum(rank) == 0)):
            Scheduler(self, arguments).run(self._mailbox())
        with when(warp == _PRODUCER_WARP):
            loader = Loader(self.program, arguments, ring, self.shared_memory(), rank)
            with self._mailbox().jobs() as sent:
                job, share = self._opened(sent, arguments)
                for index, inside, column_tile in self.sections_at(arguments, job.column):
                    with when(inside):
                        loader.load_tile(index, job._replace(column=column_tile), share)
            loader.finish()
        if self.program.gathers:
            with when(warp >= _FIRST_GATHERER):
                self._gather(arguments, warp - _FIRST_GATHERER)

    def _gather(self, arguments: Arguments, warp: Int32) -> None:
        gatherer = Gatherer(self.program, arguments, self.shared_memory(), self.barrier_offset, warp)
        with self._mailbox().jobs() as job:
            gatherer.load_tile(job, tiles_of(self.program, arguments).share(job.row, job.k_tiles))
        gatherer.finish()

    def _consume(self, arguments: Arguments, epilogues: Sequence[Epilogue], ring: Any, warp: Int32) -> None:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        group, shared = warp >> 2, self.shared_memory()
        barriers = shared + self.barrier_offset + 16 * self.stages.count
        staging = Staging(self.program, warp, shared + self.stages.bytes, barriers)
        mainloop = (
            Fp8Mainloop(self.program, arguments, shared, self.barrier_offset, group)
            if self.program.scaling
            else Mainloop(self.program, ring, shared, group)
        )
        first, step = (group, 2) if self.tiling.schedule == "pingpong" else (0, 1)
        with self._mailbox().jobs(first, step) as sent:
            job, share = self._opened(sent, arguments)
            for index, inside, column_tile in self.sections_at(arguments, job.column):
                with when(inside):
                    at = (job.row, column_tile, warp & (self.tiling.warps - 1))
                    tile = self.begin_tile(arguments, index, epilogues[index], at, staging, share)
                    tile.finish(mainloop.run(job, index, tile.place))
        staging.drain()

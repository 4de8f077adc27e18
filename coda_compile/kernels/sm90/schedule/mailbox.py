"""How the scheduler tells the loaders and the consumers of its cluster which tile is next.

Job `n` goes into slot `n % 2` of every block, so a ping-pong consumer has a slot to itself. Its readers then
arrive on one barrier in the cluster's first block. Only after that does the scheduler send another.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from coda_compile.ir.program import Tiling
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, repeat_while, when
from coda_compile.kernels.sm90.tma import shared_pointer

MAILBOX_BYTES = 64
_JOB_BYTES = 16


class Job(NamedTuple):
    row: Int32
    column: Int32
    k_tiles: Int32  # 0 if no tile is left
    position: Int32  # how many stages the cluster's earlier jobs have used


def cluster_rank(tiling: Tiling) -> tuple[Int32, Int32]:
    """This block's row and column within its cluster."""
    rank = cute.arch.block_idx()[0] % math.prod(tiling.cluster)
    return rank % tiling.cluster[0], rank // tiling.cluster[0]


class Mailbox:
    """Two slots, a "sent" barrier for each, and the "read" barrier, from `address` in shared memory."""

    def __init__(self, tiling: Tiling, address: Int32, producers: int) -> None:
        self._tiling, self._address, self._blocks = tiling, address, math.prod(tiling.cluster)
        self._readers = (tiling.warps + producers) * self._blocks
        self._read = _barrier(address + 2 * _JOB_BYTES + 16)

    def _slot(self, turn: Any) -> Int32:
        return self._address + _JOB_BYTES * (turn & 1)

    def _sent(self, turn: Any) -> Int32:
        return self._address + 2 * _JOB_BYTES + 8 * (turn & 1)

    def set_up(self) -> None:
        """By one warp of each block, before the cluster synchronises."""
        with cute.arch.elect_one():
            for turn in range(2):
                cute.arch.mbarrier_init(_barrier(self._sent(turn)), 1)
            cute.arch.mbarrier_init(self._read, self._readers)

    def send(self, turn: Int32, job: Job) -> None:
        """`job` counts rows and columns in clusters."""
        block = ptx.lane()
        with when(block < self._blocks):
            ptx.send_to_block(block, self._slot(turn), self._sent(turn), list(map(Int32, job)))

    def wait_until_read(self, turn: Int32) -> None:
        cute.arch.mbarrier_wait(self._read, turn & 1)

    def close(self, turn: Int32) -> None:
        """Nobody answers this, since the first block may have exited by then."""
        for later in range(2 if self._tiling.schedule == "pingpong" else 1):
            self.send(turn + later, Job(0, 0, 0, 0))

    @contextmanager
    def jobs(self, first: Any = 0, step: int = 1) -> Iterator[Job]:
        """Runs the block for every `step`th job, with the row and column of this block's own tile."""
        turn, fields = Variable(first), [Variable(0) for _ in Job._fields]

        def receive() -> Any:
            now = ptx.afresh(turn.get())
            cute.arch.mbarrier_wait(_barrier(self._sent(now)), (now >> 1) & 1)
            job = Job(*map(cute.arch.make_warp_uniform, ptx.load_shared_words(self._slot(now))))
            for field, value in zip(fields, job):
                field.set(value)
            return job.k_tiles > 0

        with repeat_while(receive):
            # The slot's next job arrives through the async proxy, so order these reads before it.
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(self._read, 0)
            turn.set(turn.get() + step)
            row, column, *rest = (field.get() for field in fields)
            (rows, columns), (rank_row, rank_column) = self._tiling.cluster, cluster_rank(self._tiling)
            yield Job(row * rows + rank_row, column * columns + rank_column, *rest)


def _barrier(address: Int32) -> Any:
    return shared_pointer(Int64, address, 8)

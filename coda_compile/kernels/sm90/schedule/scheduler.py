"""The warp that hands out tiles at run time, so that a cluster which starts late or is slow takes fewer.

A cluster's first tile follows from its number. It draws each later one from a counter in global memory.
There is one draw after each tile, and the last of them wraps the counter to zero for the next launch.

A mainloop cannot be empty, so a tile with nothing live gets one k-tile, which the loader fills with zeros.
"""

from __future__ import annotations

import math
from typing import Any

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.program import LIVE_BLOCK
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import experts, ptx
from coda_compile.kernels.sm90.control import Variable, loop, repeat_while, when
from coda_compile.kernels.sm90.kernel import Arguments, Kernel
from coda_compile.kernels.sm90.schedule.k_tiles import LiveTiles, all_k_tiles, is_live
from coda_compile.kernels.sm90.schedule.mailbox import Job, Mailbox


def cluster_grid(kernel: Kernel, arguments: Arguments) -> tuple[Int32, Int32]:
    """How many clusters of tiles cover the result, down and across. With experts, at least so many."""
    rows, columns = kernel.tiling.cluster
    return ceil_div(kernel.row_tiles(arguments), rows), ceil_div(sum(kernel.column_tiles(arguments)), columns)


class Scheduler:
    def __init__(self, kernel: Kernel, arguments: Arguments) -> None:
        self._program, self._arguments = kernel.program, arguments
        self._given = kernel.program.group(arguments.tensors)
        self._down, self._across = cluster_grid(kernel, arguments)
        self._experts = experts.tiles_of(kernel.program, arguments) if kernel.program.by_expert else None
        if self._experts:
            self._down = self._experts.count()

    def run(self, mailbox: Mailbox) -> None:
        size, total = math.prod(self._program.tiling.cluster), self._down * self._across
        first = cute.arch.block_idx()[0] // size
        if self._given.flags:
            first = ptx.select(ptx.is_set(self._given.flags[0]), Int32(first), Int32(total))
        k_tiles = self._k_tiles()
        work, turn, position = Variable(first), Variable(0), Variable(0)
        with repeat_while(lambda: work.get() < total):
            row, column = self._place(work.get())
            own = ptx.select(self._has_live_rows(row), k_tiles, Int32(1)) if self._skips("rows") else k_tiles
            word = own
            if self._experts:
                row, word = self._experts.find(row)
                own = self._experts.share(row, word).k_tiles
            mailbox.send(turn.get(), Job(row, column, word, position.get()))
            position.set(position.get() + own)
            # Drawing any earlier would keep a tile from a cluster that has nothing to do.
            mailbox.wait_until_read(turn.get())
            turn.set(turn.get() + 1)
            with when(ptx.lane() == 0):
                work.set(cute.arch.grid_dim()[0] // size + ptx.count_up(self._arguments.counter, total - 1))
            work.set(cute.arch.make_warp_uniform(work.get()))
        mailbox.close(turn.get())

    def _skips(self, what: str) -> bool:
        return self._program.skips == what

    def _k_tiles(self) -> Int32:
        if not self._skips("depth"):
            return all_k_tiles(self._program, self._arguments)
        count, tiles = Variable(0), LiveTiles(self._program, self._arguments)
        with loop(0, tiles.count, 32) as first:
            count.set(count.get() + cute.arch.popc(tiles.bits(first)))
        return cutlass.max(count.get(), 1)

    def _has_live_rows(self, row: Int32) -> Any:
        blocks = self._program.tiling.rows * self._program.tiling.cluster[0] // LIVE_BLOCK
        block = row * blocks + cutlass.min(ptx.lane(), blocks - 1)
        return ptx.ballot(is_live(self._given.live[0], block)) != 0

    def _place(self, work: Int32) -> tuple[Int32, Int32]:
        """Clusters sweep down and up bands of columns, so that a band's weights stay in L2."""
        down, band_width = self._down, self._arguments.band
        band = work // (band_width * down)
        first = band * band_width
        width = cutlass.min(band_width, self._across - first)
        within = work - first * down
        row = within // width
        return ptx.select((band & 1) == 1, down - 1 - row, row), first + within - row * width

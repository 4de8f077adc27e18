"""Which tiles each block of the GEMM computes, and in what order."""

from __future__ import annotations

import math

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.kernel import Arguments, Kernel


class Scheduler:
    def __init__(self, kernel: Kernel, arguments: Arguments) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._cluster = kernel.tiling.cluster
        self.cluster_size = math.prod(self._cluster)

    def grid(self) -> tuple[Int32, Int32]:
        """How many clusters of tiles cover the result, down and across."""
        down = ceil_div(self._kernel.row_tiles(self._arguments), self._cluster[0])
        return down, ceil_div(sum(self._kernel.column_tiles(self._arguments)), self._cluster[1])

    def rank(self) -> tuple[Int32, Int32]:
        """This block's row and column within its cluster."""
        rank = cute.arch.block_idx()[0] % self.cluster_size
        return rank % self._cluster[0], rank // self._cluster[0]

    def turns(self) -> Int32:
        """How many tiles this block computes."""
        down, across = self.grid()
        first = cute.arch.block_idx()[0] // self.cluster_size
        turns = ceil_div(down * across - first, cute.arch.grid_dim()[0] // self.cluster_size)
        flags = self._kernel.program.group(self._arguments.tensors).flags
        return ptx.select(ptx.is_set(flags[0]), Int32(turns), Int32(0)) if flags else turns

    def tile(self, turn: Int32) -> tuple[Int32, Int32]:
        """Clusters sweep down and up bands of columns, so that a band's weights stay in L2."""
        (down, across), band_width = self.grid(), self._arguments.band
        work = (cute.arch.block_idx()[0] + turn * cute.arch.grid_dim()[0]) // self.cluster_size
        band = work // (band_width * down)
        first = band * band_width
        width = cutlass.min(band_width, across - first)
        within = work - first * down
        row = within // width
        column = first + within - row * width
        row = ptx.select((band & 1) == 1, down - 1 - row, row)
        rank_row, rank_column = self.rank()
        return row * self._cluster[0] + rank_row, column * self._cluster[1] + rank_column

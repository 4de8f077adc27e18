"""Where the tiles of a GEMM by expert lie. Each expert's rows start a new tile, so no tile has two weights.

The rows past the last offset count as one more expert. Its products are zero, and its epilogue still runs.
The scheduler finds a tile's rows from the offsets, and sends them in the job's `row` and `k_tiles`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, loop
from coda_compile.kernels.sm90.place import address

_COUNT_BITS = 9  # for the number of a tile's rows, which is from 1 to 256


class Share(NamedTuple):
    """The rows of one tile that belong to its expert."""

    expert: Int32
    first_row: Int32
    end: Int32
    is_unassigned: Any  # they lie past the last offset

    def k_tiles(self, all_k_tiles: Int32) -> Int32:
        return ptx.select(self.is_unassigned, Int32(1), all_k_tiles)


class ExpertTiles:
    def __init__(self, program: Program, tensors: list[Any], rows: Int32) -> None:
        (self._offsets,) = program.group(tensors).offsets
        self._experts, self._rows, self._height = Int32(self._offsets.shape[0]), rows, program.tiling.rows

    def count(self) -> Int32:
        """How many tiles high the result is. By a whole warp, as is `find`."""
        total = Variable(0)
        with loop(0, self._experts + 1, 32) as first:
            start, end = self._bounds(first + ptx.lane())
            total.set(total.get() + ptx.shuffle("idx", _running_sum(ceil_div(end - start, self._height)), 31))
        return total.get()

    def find(self, tile: Int32) -> tuple[Int32, Int32]:
        """A tile's first row, and the word, above zero, that `share` reads."""
        left, row, word = Variable(tile), Variable(0), Variable(0)
        with loop(0, self._experts + 1, 32) as first:
            expert = first + ptx.lane()
            start, end = self._bounds(expert)
            tiles = ceil_div(end - start, self._height)
            through = _running_sum(tiles)
            within = left.get() - (through - tiles)
            is_mine, own = (within >= 0) & (within < tiles), start + within * self._height
            row.set(ptx.select(is_mine, own, row.get()))
            packed = (expert << _COUNT_BITS) | cutlass.min(end - own, self._height)
            word.set(ptx.select(is_mine, packed, word.get()))
            left.set(left.get() - ptx.shuffle("idx", through, 31))
        owner = cute.arch.popc(ptx.ballot(word.get() > 0) - 1)
        return ptx.shuffle("idx", row.get(), owner), ptx.shuffle("idx", word.get(), owner)

    def share(self, row: Int32, word: Int32) -> Share:
        expert = word >> _COUNT_BITS
        return Share(expert, row, row + (word & (2**_COUNT_BITS - 1)), expert >= self._experts)

    def _bounds(self, expert: Int32) -> tuple[Int32, Int32]:
        """Whatever the offsets hold, these lie within the matrix."""
        start, end = self._end(expert - 1), self._end(expert)
        return start, cutlass.max(start, end)

    def _end(self, expert: Int32) -> Int32:
        nearest = cutlass.max(cutlass.min(expert, self._experts - 1), 0)
        offset = ptx.load_global("int32", address(self._offsets, "int32", nearest))
        inside = cutlass.max(cutlass.min(offset, self._rows), 0)
        return ptx.select(expert < 0, Int32(0), ptx.select(expert < self._experts, inside, self._rows))


def _running_sum(x: Int32) -> Int32:
    """Over this lane and those before it."""
    lane = ptx.lane()
    for distance in (1, 2, 4, 8, 16):
        x = x + ptx.select(lane >= distance, ptx.shuffle("idx", x, (lane - distance) & 31), Int32(0))
    return x

"""Where the tiles of a GEMM by expert lie. No tile belongs to two experts.

The scheduler asks `find` for a tile, and sends the answer in the job's `row` and `k_tiles`. From those,
`share` tells the other warps their part.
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
from coda_compile.kernels.sm90.tiling import k_tile

_COUNT_BITS = 9  # for the number of a tile's rows, which is from 1 to 256


class Share(NamedTuple):
    """The rows of the result that one tile stores."""

    expert: Int32
    first_row: Int32
    end: Int32
    k_tiles: Int32


class _Tiles:
    def __init__(self, program: Program, arguments: Any, tokens: Int32) -> None:
        (self._offsets,) = program.group(arguments.tensors).offsets
        self._experts, self._tokens = Int32(self._offsets.shape[0]), tokens
        self._height, self._step = program.tiling.rows, k_tile(program)

    def tokens_of(self, expert: Int32) -> tuple[Int32, Int32]:
        """The start and the end. Whatever the offsets hold, these lie within the matrix."""
        start, end = self._end(expert - 1), self._end(expert)
        return start, cutlass.max(start, end)

    def _end(self, expert: Int32) -> Int32:
        nearest = cutlass.max(cutlass.min(expert, self._experts - 1), 0)
        offset = ptx.load_global("int32", address(self._offsets, "int32", nearest))
        inside = cutlass.max(cutlass.min(offset, self._tokens), 0)
        return ptx.select(expert < 0, Int32(0), ptx.select(expert < self._experts, inside, self._tokens))


class RowTiles(_Tiles):
    """Of a forward GEMM or a dgrad. Each expert's rows start a new tile.

    The rows past the last offset count as one more expert. Its products are zero, but its epilogue runs.
    """

    def __init__(self, program: Program, arguments: Any) -> None:
        super().__init__(program, arguments, arguments.rows)
        self._k_tiles = Int32(sum(ceil_div(depth, self._step) for depth in arguments.depths))

    def count(self) -> Int32:
        """How many tiles high the result is. By a whole warp, as is `find`."""
        total = Variable(0)
        with loop(0, self._experts + 1, 32) as first:
            start, end = self.tokens_of(first + ptx.lane())
            total.set(total.get() + ptx.shuffle("idx", _running_sum(ceil_div(end - start, self._height)), 31))
        return total.get()

    def find(self, tile: Int32) -> tuple[Int32, Int32]:
        """A tile's first row, and a word above zero that holds its expert and its number of rows."""
        left, row, word = Variable(tile), Variable(0), Variable(0)
        with loop(0, self._experts + 1, 32) as first:
            expert = first + ptx.lane()
            start, end = self.tokens_of(expert)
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
        k_tiles = ptx.select(expert < self._experts, self._k_tiles, Int32(1))
        return Share(expert, row, row + (word & (2**_COUNT_BITS - 1)), k_tiles)

    def is_unassigned(self, share: Share) -> Any:
        return share.expert >= self._experts


class DepthTiles(_Tiles):
    """Of a wgrad. The experts' results lie one under the other, and each sums over its own tokens."""

    def __init__(self, program: Program, arguments: Any) -> None:
        super().__init__(program, arguments, arguments.depths[0])
        self._rows = Int32(program.group(arguments.tensors).lefts[0][-1].shape[0])  # of one expert
        self._down = ceil_div(self._rows, self._height)
        self._is_fp8 = bool(program.scaling)

    def _end(self, expert: Int32) -> Int32:
        return super()._end(expert) & -self._step if self._is_fp8 else super()._end(expert)

    def count(self) -> Int32:
        return self._experts * self._down

    def find(self, tile: Int32) -> tuple[Int32, Int32]:
        """The tile's number, and its k-tiles. An expert without tokens gets one, of zeros."""
        start, end = self.tokens_of(tile // self._down)
        return tile, cutlass.max(ceil_div(end - start, self._step), 1)

    def share(self, tile: Int32, k_tiles: Int32) -> Share:
        expert = tile // self._down
        first = expert * self._rows
        return Share(expert, first + (tile - expert * self._down) * self._height, first + self._rows, k_tiles)

    def left_row(self, row: Int32, expert: Int32) -> Int32:
        """The row of the left operand that a row of the result comes from."""
        return row - expert * self._rows


def tiles_of(program: Program, arguments: Any) -> RowTiles | DepthTiles:
    return (RowTiles if program.by_expert == "rows" else DepthTiles)(program, arguments)


def _running_sum(x: Int32) -> Int32:
    """Over this lane and those before it."""
    lane = ptx.lane()
    for distance in (1, 2, 4, 8, 16):
        x = x + ptx.select(lane >= distance, ptx.shuffle("idx", x, (lane - distance) & 31), Int32(0))
    return x

"""Which k-tiles a job multiplies. The scheduler counts them; the loader and an FP8 mainloop walk them."""

from __future__ import annotations

import functools
import operator
from typing import Any

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.program import LIVE_BLOCK, Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, repeat_while
from coda_compile.kernels.sm90.kernel import Arguments
from coda_compile.kernels.sm90.place import address
from coda_compile.kernels.sm90.tiling import k_tile


def all_k_tiles(program: Program, arguments: Arguments) -> Int32:
    return Int32(sum(ceil_div(depth, k_tile(program)) for depth in arguments.depths))


def is_live(flags: Any, block: Int32) -> Any:
    """Blocks past the end repeat the last one."""
    inside = cutlass.min(block, Int32(flags.shape[0]) - 1)
    return ptx.decode("bool", ptx.load_global("bool", address(flags, "bool", inside)))


class LiveTiles:
    """The k-tiles of a GEMM that skips blocks of K. One is live if any of its blocks is."""

    def __init__(self, program: Program, arguments: Arguments) -> None:
        (self._flags,) = program.group(arguments.tensors).live
        self._blocks = k_tile(program) // LIVE_BLOCK

    @property
    def count(self) -> Int32:
        """Live or not."""
        blocks = Int32(self._flags.shape[0])
        return blocks if self._blocks == 1 else ceil_div(blocks, self._blocks)

    def bits(self, first: Int32) -> Int32:
        """Bit `i` tells whether to multiply k-tile `first + i`."""
        tile = first + ptx.lane()
        own = [is_live(self._flags, tile * self._blocks + block) for block in range(self._blocks)]
        return ptx.ballot(functools.reduce(operator.or_, own) & (tile < self.count))

    def rewind(self) -> None:
        self._first, self._left = Variable(-32), Variable(0)

    def take(self) -> Int32:
        """The number of the next live k-tile, or one past the end."""
        first, left = self._first, self._left
        with repeat_while(lambda: (left.get() == 0) & (first.get() < self.count)):
            first.set(first.get() + 32)
            left.set(self.bits(first.get()))
        bits = left.get()
        left.set(bits & (bits - 1))
        return first.get() + cute.arch.popc((bits & -bits) - 1)

"""Where a thread's registers lie in the output, and direct accesses to small operands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cutlass import Boolean, Int32, Int64

from coda_compile.ir.sizes import ITEM_BYTES
from coda_compile.kernels.sm90 import ptx


@dataclass
class Place:
    rows: Int32  # M, or where the tile's rows of its expert end
    columns: Int32  # the section's N
    first_row: Int32  # of this warp's first block; later blocks follow 64 rows apart
    blocks: int
    width: int
    ragged: bool
    column_tile: Int32
    partial_row: Int32  # this warp's row in the workspace of column sums
    in_range: Boolean  # false for the tiles that only fill up a cluster
    warp: Int32  # among those of the tile
    exchange: Int32  # the address of the shared memory that those warps have in common
    lane: Int32 = field(default_factory=ptx.lane)
    expert: Int32 | None = None

    @property
    def first_column(self) -> Int32:
        return self.column_tile * self.width

    @property
    def thread_column(self) -> Int32:
        """What to add to a `Value`'s column to get the output's."""
        return self.first_column + (self.lane & 3) * 2

    def block_row(self, block: int) -> Int32:
        return self.first_row + 64 * block

    def row(self, row: int) -> Int32:
        return self.first_row + (self.lane >> 2) + (64 * (row // 2) + 8 * (row % 2))

    def leads_row(self, row: int) -> Boolean:
        """Whether this thread is the one that stores a row's results."""
        return self.in_range & (self.row(row) < self.rows) & ((self.lane & 3) == 0)


def address(tensor: Any, dtype: str, *indices: Any) -> Int64:
    offset = sum(Int64(index) * Int64(stride) for index, stride in zip(indices, tensor.stride))
    return Int64(tensor.iterator.toint()) + offset * ITEM_BYTES[dtype]

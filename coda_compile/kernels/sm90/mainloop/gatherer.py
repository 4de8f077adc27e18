"""Two more producer warps, which gather an operand's tokens from a table. On Hopper, TMA cannot.

In a stage, a token takes one line of 128 bytes in each slab of columns. Each warp copies half of the
tokens with `cp.async`, four lines at a time, and swizzles them as TMA would.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Int32, Int64

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ITEM_BYTES
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, loop
from coda_compile.kernels.sm90.experts import DepthTiles, RowTiles, Share
from coda_compile.kernels.sm90.kernel import Arguments
from coda_compile.kernels.sm90.mainloop.ring import Cursor, DirectBarriers, Stages
from coda_compile.kernels.sm90.place import address
from coda_compile.kernels.sm90.schedule.mailbox import Job
from coda_compile.kernels.sm90.tiling import GATHERING_WARPS, STAGE_ROW_BYTES, k_tile

_PIECE_BYTES = 16  # that one lane copies


class Gatherer:
    def __init__(
        self, program: Program, arguments: Arguments, shared: Int32, barrier_offset: int, warp: Int32
    ) -> None:
        given, tiling, stages = program.group(arguments.tensors), program.tiling, Stages(program)
        self._program, self._arguments, self._warp = program, arguments, warp
        (self._indices,) = given.indices
        is_left = program.gathers == "left"
        self._table = (given.lefts[0] if is_left else given.sections[0].weights[0][0])[-1]
        self._token_axis = int(is_left and program.by_expert == "depth")
        self._bytes = stages.a_bytes if is_left else stages.b_bytes
        self._start = shared if is_left else shared + stages.b_offset
        self._lines = tiling.rows if program.by_expert == "rows" else stages.depth
        self._ring = DirectBarriers(tiling, shared + barrier_offset)
        self._cursor = Cursor(stages.count, stages.count)

    def load_tile(self, job: Job, share: Share) -> None:
        first = self._warp * (self._lines // GATHERING_WARPS) + ptx.lane()
        if self._program.by_expert == "rows":
            self._load_rows(share.first_row + first, share)
        else:
            self._load_depth(first, job, share)

    def _load_rows(self, first: Int32, share: Share) -> None:
        """The same tokens in every k-tile."""
        is_unassigned = RowTiles(self._program, self._arguments).is_unassigned(share)
        end = ptx.select(is_unassigned, Int32(0), share.end)
        tokens = [first + offset for offset in range(0, self._lines // GATHERING_WARPS, 32)]
        sources = [self._source(token, token < end) for token in tokens]
        step = k_tile(self._program)
        with loop(0, share.k_tiles * step, step) as k:
            self._fill_stage(sources, k)

    def _load_depth(self, first: Int32, job: Job, share: Share) -> None:
        """The same columns in every k-tile. As in the loader, the last one ends with the expert's tokens."""
        tiles = DepthTiles(self._program, self._arguments)
        start, end = tiles.tokens_of(share.expert)
        is_left, tiling = self._program.gathers == "left", self._program.tiling
        column = tiles.left_row(share.first_row, share.expert) if is_left else job.column * tiling.columns
        token = end - share.k_tiles * self._lines + first
        ahead = Variable(self._source(token, token >= start))
        with loop(0, share.k_tiles) as number:
            source, token = ahead.get(), end - (share.k_tiles - 1 - number) * self._lines + first
            ahead.set(self._source(token, token < end))
            self._fill_stage([source], column)

    def _source(self, token: Int32, is_wanted: object) -> Int32:
        """Its place in the table, or -1."""
        return ptx.load_word_or(self._indices, token * Int32(self._indices.stride[0]), is_wanted, -1)

    def _fill_stage(self, sources: Sequence[Int32], column: Int32) -> None:
        """Lane `i` of `sources[j]` has the source of the warp's line `32 * j + i`."""
        stage = self._cursor.take()
        self._ring.wait_until_free(stage)
        self._copy(sources, column, self._start + stage.index * self._bytes)
        self._ring.arrive_after_copies(stage)

    def _copy(self, sources: Sequence[Int32], column: Int32, target: Int32) -> None:
        table, lane, own = self._table, ptx.lane(), self._lines // GATHERING_WARPS
        tokens, width = (Int32(table.shape[axis]) for axis in (self._token_axis, 1 - self._token_axis))
        item, line, piece = ITEM_BYTES[self._program.operand_dtype], lane >> 3, lane & 7
        pitch, byte = Int32(item * table.stride[self._token_axis]), item * column + piece * _PIECE_BYTES
        base = address(table, self._program.operand_dtype) + Int64(byte)
        target = target + (self._warp * own + line) * STAGE_ROW_BYTES + (piece ^ line) * _PIECE_BYTES
        sources = [ptx.select(source < tokens, source, Int32(-1)) for source in sources]
        for first in range(0, own, 4):
            source = ptx.shuffle("idx", sources[first // 32], line + first % 32)
            start, place = base + Int64(source) * Int64(pitch), target ^ (first & 4) * _PIECE_BYTES
            for offset in range(0, self._bytes // self._lines, STAGE_ROW_BYTES):
                is_wanted = (source >= 0) & (item * width - byte > offset)
                ptx.copy_or_clear(
                    place + (offset * self._lines + first * STAGE_ROW_BYTES), start + offset, is_wanted
                )

    def finish(self) -> None:
        ptx.wait_for_copies()

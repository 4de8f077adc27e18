"""The GEMM's producer: one warp that fills the ring of stages by TMA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import Int16, Int32, cute

from coda_compile.ir.program import Argument, Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import loop
from coda_compile.kernels.sm90.experts import DepthTiles, RowTiles, Share
from coda_compile.kernels.sm90.kernel import Arguments
from coda_compile.kernels.sm90.mainloop.ring import Cursor, Stages
from coda_compile.kernels.sm90.schedule.k_tiles import LiveTiles, all_k_tiles
from coda_compile.kernels.sm90.schedule.mailbox import Job


def describe_operand(program: Program, argument: Argument, matrix: Any) -> Any:
    """On the host: the TMA descriptor of a left operand [M, K] or a weight [K, N] or [E, K, N].

    In a GEMM by expert, it ends with the matrix itself. One that is gathered has nothing else.
    """
    if program.gathers == argument.role:
        return (matrix,)
    stages, (cluster_rows, cluster_columns) = Stages(program), program.tiling.cluster
    layout, tile, sharers = matrix.layout, stages.a_tile, cluster_columns
    if argument.role == "weight":
        layout = cute.select(layout, [2, 1, 0] if program.by_expert == "rows" else [1, 0])
        tile, sharers = stages.b_tile(program.sections[argument.section].accumulators), cluster_rows
    if program.by_expert == "depth" and not program.scaling:
        # Element (i, k, start) is that of token `start + k`, and TMA writes zeros where k is negative.
        layout = cute.make_layout((*layout.shape, layout.shape[1]), stride=(*layout.stride, layout.stride[1]))
    described = tile.describe(cute.make_tensor(matrix.iterator, layout), sharers=sharers)
    return (*described, matrix) if program.by_expert else described


class Loader:
    def __init__(
        self, program: Program, arguments: Arguments, ring: Any, shared: Int32, rank: tuple[Int32, Int32]
    ) -> None:
        self._program, self._arguments, self._ring, self._shared = program, arguments, ring, shared
        self._stages, self._rank = Stages(program), rank
        # One lap ahead, so that the first lap finds every stage free.
        self._cursor = Cursor(self._stages.count, self._stages.count)

    def load_tile(self, section: int, job: Job, share: Share | None) -> None:
        """Blocks of a cluster that need the same tile each fetch a part of it, and send that to all."""
        program, stages, ring = self._program, self._stages, self._ring
        given = program.group(self._arguments.tensors)
        weights = given.sections[section].weights
        part = stages.b_tile(len(weights))
        (cluster_rows, cluster_columns), (rank_row, rank_column) = program.tiling.cluster, self._rank
        same_row = Int32(sum(1 << cluster_rows * column for column in range(cluster_columns))) << rank_row
        same_column = Int32((1 << cluster_rows) - 1) << rank_column * cluster_rows
        a_share = (rank_column, cluster_columns, Int16(same_row))
        b_share = (rank_row, cluster_rows, Int16(same_column))
        row, left_stack, stack, end = self._origins(job, share)
        for term in range(program.terms):
            with self._depths(term, job, share, end) as k:
                stage = self._cursor.take()
                ring.producer_acquire(stage)
                barrier = ring.producer_get_barrier(stage)
                a_address = self._shared + stage.index * stages.a_bytes
                if program.gathers != "left":
                    stages.a_tile.load(given.lefts[term], (row, k, *left_stack), a_address, barrier, a_share)
                b_address = self._shared + stages.b_offset + stage.index * stages.b_bytes
                for index, own in enumerate(weights if program.gathers != "weight" else ()):
                    address = b_address + index * stages.b_bytes // len(weights)
                    part.load(own[term], (job.column * part.shape[0], k, *stack), address, barrier, b_share)

    def _origins(self, job: Job, share: Share | None) -> tuple[Int32, list[Int32], list[Int32], Int32 | None]:
        """The left operand's row, each operand's third coordinate if it has one, and a wgrad's end."""
        if share is None:
            return job.row * self._program.tiling.rows, [], [], None
        if self._program.by_expert == "rows":
            return share.first_row, [], [share.expert], None
        tiles = DepthTiles(self._program, self._arguments)
        start, end = tiles.tokens_of(share.expert)
        row = tiles.left_row(share.first_row, share.expert)
        if self._program.scaling:
            return row, [], [], ptx.select(start < end, end, Int32(0))
        return row, [start], [start], end - start

    @contextmanager
    def _depths(self, term: int, job: Job, share: Share | None, end: Any) -> Iterator[Int32]:
        """Runs the block for the start of each of a term's k-tiles that the job multiplies.

        A job with nothing live gets one past the end of K, where TMA reads nothing and writes zeros. The
        k-tiles of an expert's wgrad finish at `end`, so that only the first is cut short.
        """
        start, stop, skips = Int32(0), self._arguments.depths[term], self._program.skips
        step = self._stages.depth
        if skips == "depth":
            tiles = LiveTiles(self._program, self._arguments)
            tiles.rewind()
            with loop(0, job.k_tiles):
                yield tiles.take() * step
            return
        if end is not None:
            start, stop = end - job.k_tiles * step, end
        elif skips == "rows" or share:
            is_dead = (
                RowTiles(self._program, self._arguments).is_unassigned(share)
                if share
                else job.k_tiles < all_k_tiles(self._program, self._arguments)
            )
            past_end = ceil_div(stop, step) * step
            start = ptx.select(is_dead, past_end, start)
            stop = ptx.select(is_dead, past_end + int(term == 0), stop)
        with loop(start, stop, step) as k:
            yield k

    def finish(self) -> None:
        """A block must not exit while its cluster can still signal its barriers."""
        self._ring.producer_tail(self._cursor.take())

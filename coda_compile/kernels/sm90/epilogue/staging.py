"""A warp's own shared-memory buffers, through which tile inputs and outputs pass in 16-row boxes.

No warp waits for another during an epilogue: each issues its own transfers and has its own barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ITEM_BYTES
from coda_compile.kernels.sm90 import place, ptx, tiling
from coda_compile.kernels.sm90.control import Variable, loop, when
from coda_compile.kernels.sm90.epilogue.values import Value
from coda_compile.kernels.sm90.tma import SharedTile, shared_pointer


@dataclass(frozen=True)
class Box:
    """Where one box lies in global memory."""

    dtype: str
    descriptor: Any  # in a GEMM by expert, an output's ends with the tensor itself; a table has only that
    origin: tuple[Any, Any]
    end: Any = None  # the first row that a store must leave alone


def box_tile(dtype: str, program: Program) -> SharedTile:
    return SharedTile(dtype, (tiling.BOX_ROWS, program.tiling.box))


class Staging:
    loading_threads = 1  # that arrive on a slot's barrier

    def __init__(self, program: Program, warp: Int32, buffers: Int32, barriers: Int32) -> None:
        """`buffers` and `barriers` are the addresses at which warp 0 has its own."""
        self._program = program
        self._width = program.tiling.box
        self._load_slots = program.tiling.load_slots
        self._load_bytes = tiling.load_slot_bytes(program.sections, self._width)
        self._store_bytes = tiling.store_slot_bytes(program.sections, self._width)
        self._loads = buffers + warp * tiling.warp_staging_bytes(program.sections, program.tiling)
        self._stores = self._loads + self._load_slots * self._load_bytes
        self._barriers = barriers + warp * (8 * self._load_slots)
        self._phases = Variable(0)
        self.lane = cute.arch.lane_idx()
        self._planned: Sequence[Box] = ()
        self._stored = 0
        if self._load_slots:
            with cute.arch.elect_one():
                for slot in range(self._load_slots):
                    cute.arch.mbarrier_init(self._barrier(slot), self.loading_threads)
            cute.arch.mbarrier_init_fence()
            self._hand_over()

    def begin_tile(self, loads: Sequence[Box]) -> None:
        """Start fetching the first of the boxes that this tile will read, in that order."""
        self._planned, self._stored = loads, 0
        for index in range(self._load_slots):
            self._fetch(index)

    def read(self, indices: Sequence[int]) -> list[dict[tuple[int, int], Int32]]:
        """Move the next planned boxes to registers, and reuse their slots for later ones."""
        boxes = []
        for start in range(0, len(indices), max(self._load_slots, 1)):
            batch = indices[start : start + self._load_slots]
            boxes += [self._read_box(index) for index in batch]
            self._hand_over()
            for index in batch:
                self._fetch(index + self._load_slots)
        return boxes

    def write(
        self,
        outputs: Sequence[tuple[Box, Value]],
        block: int,
        column: int,
        after_piece: Callable[[int], None],
    ) -> None:
        """Store one box of each output. After every 16 columns, `after_piece` gets the first of them."""
        slots = self._program.tiling.store_slots
        address = self._stores + self._stored % slots * self._store_bytes
        placed = []
        # Widest first, so that each box is aligned to its own swizzle.
        for box, value in sorted(outputs, key=lambda output: -ITEM_BYTES[output[0].dtype]):
            placed.append((box, value, address))
            address += tiling.box_bytes(box.dtype, self._width)
        for offset in range(0, self._width, 16):
            pairs = [(2 * block + half, column + offset + eight) for eight in (0, 8) for half in (0, 1)]
            for _, value, _ in placed:
                for row, even in pairs:
                    value.at(row, even), value.at(row, even + 1)
            if offset == 0:
                # Slots are numbered afresh in each tile, so its first store waits for all earlier ones.
                cute.arch.cp_async_bulk_wait_group(slots - 1 if self._stored else 0, read=True)
                cute.arch.sync_warp()
            for box, value, address in placed:
                self._write_piece(box.dtype, value, address, offset, pairs)
            after_piece(column + offset)
        self._hand_over()
        self._send([(box, address) for box, _, address in placed])
        cute.arch.cp_async_bulk_commit_group()
        self._stored += 1

    def _send(self, boxes: Sequence[tuple[Box, Int32]]) -> None:
        """TMA stops at a matrix's edge, but would run on into the next expert's rows."""
        first = boxes[0][0]
        rows = first.end - first.origin[0] if self._program.by_expert else tiling.BOX_ROWS
        with when(rows >= tiling.BOX_ROWS):
            for box, address in boxes:
                box_tile(box.dtype, self._program).store(box.descriptor, box.origin, address)
        if self._program.by_expert:
            with when((rows > 0) & (rows < tiling.BOX_ROWS)):
                for box, address in boxes:
                    self.copy_rows(box, address, rows)

    def copy_rows(self, box: Box, address: Int32, rows: Int32) -> None:
        """The first rows of a box. Each lane moves 16 bytes at a time."""
        tensor, item, (row, column) = box.descriptor[-1], ITEM_BYTES[box.dtype], box.origin
        per_row = self._width * item // 16
        with loop(0, tiling.BOX_ROWS, 32 // per_row) as top:
            lane = ptx.lane()
            own_row, byte = top + lane // per_row, lane % per_row * 16
            words = ptx.load_shared_words(address + self._swizzled(own_row, byte, item))
            left = cutlass.min(Int32(tensor.shape[1]) - column, self._width) * item - byte
            target = place.address(tensor, box.dtype, row + own_row, column) + Int64(byte)
            ptx.store_bytes(target, words, ptx.select(own_row < rows, left, Int32(0)))

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _hand_over(self) -> None:
        """Order the warp's own accesses to shared memory before TMA's."""
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

    def _barrier(self, slot: int) -> Any:
        return shared_pointer(Int64, self._barriers + 8 * slot, 8)

    def _fetch(self, index: int) -> None:
        if index < len(self._planned):
            self._load(self._planned[index], index % self._load_slots)

    def _load(self, box: Box, slot: int) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                self._barrier(slot), tiling.box_bytes(box.dtype, self._width)
            )
        address = self._loads + slot * self._load_bytes
        box_tile(box.dtype, self._program).load(box.descriptor, box.origin, address, self._barrier(slot))

    def _read_box(self, index: int) -> dict[tuple[int, int], Int32]:
        """The registers that hold each (row half, column) of a box, still encoded."""
        dtype, slot = self._planned[index].dtype, index % self._load_slots
        phases = self._phases.get()
        cute.arch.mbarrier_wait(self._barrier(slot), (phases >> slot) & 1)
        self._phases.set(phases ^ (1 << slot))
        address = self._loads + slot * self._load_bytes
        registers = {}
        for offset in range(0, self._width, 16):
            pairs = [(half, offset + eight) for eight in (0, 8) for half in (0, 1)]
            if ITEM_BYTES[dtype] == 2:
                loaded = [[bits, bits] for bits in ptx.load_matrices(address + self._matrix_offset(offset))]
            else:
                loaded = [
                    ptx.load_shared_pair(dtype, address + self._pair_offset(dtype, *at)) for at in pairs
                ]
            for (half, column), (even, odd) in zip(pairs, loaded):
                registers[half, column], registers[half, column + 1] = even, odd
        return registers

    def _write_piece(
        self, dtype: str, value: Value, address: Int32, offset: int, pairs: list[tuple[int, int]]
    ) -> None:
        if ITEM_BYTES[dtype] == 2:
            registers = [value.packed(dtype, row, column) for row, column in pairs]
            ptx.store_matrices(address + self._matrix_offset(offset), registers)
            return
        for row, column in pairs:
            target = address + self._pair_offset(dtype, row % 2, column % self._width)
            ptx.store_shared_pair(dtype, target, value.at(row, column), value.at(row, column + 1))

    def _matrix_offset(self, column: int) -> Int32:
        """The 16-byte row that this lane names when the warp moves the 16 x 16 piece at `column`."""
        return self._swizzled(self.lane & 15, (self.lane >> 4) * 16, 2) ^ (2 * column)

    def _pair_offset(self, dtype: str, half: int, column: int) -> Int32:
        item = ITEM_BYTES[dtype]
        first = self._swizzled(self.lane >> 2, (self.lane & 3) * (2 * item), item)
        return (first ^ (column * item)) + half * 8 * self._width * item

    def _swizzled(self, row: Int32, byte: Int32, item: int) -> Int32:
        row_bytes = self._width * item
        offset = row * row_bytes + byte
        return offset ^ (((offset >> 7) & (row_bytes // 16 - 1)) << 4)


class GatheringStaging(Staging):
    """For a memory pass whose input is a table. TMA cannot gather, so each lane copies 16 bytes."""

    loading_threads = 32

    def look_up(self, indices: Any, first_row: Int32) -> None:
        """Lane `i` then has the table's row for the warp's row `i`, or -1."""
        row = first_row + self.lane % tiling.BOX_ROWS
        self._sources = ptx.load_word_or(indices, row * Int32(indices.stride[0]), row < indices.shape[0], -1)

    def _load(self, box: Box, slot: int) -> None:
        table, item, lane = box.descriptor, ITEM_BYTES[box.dtype], self.lane
        per_row, (rows, width) = self._width * item // 16, map(Int32, table.shape)
        byte = lane % per_row * 16
        column = box.origin[1] + byte // item
        for top in range(0, tiling.BOX_ROWS, 32 // per_row):
            own = top + lane // per_row
            source = ptx.shuffle("idx", self._sources, own)
            target = self._loads + slot * self._load_bytes + self._swizzled(own, byte, item)
            is_wanted = (source >= 0) & (source < rows) & (column < width)
            ptx.copy_or_clear(target, place.address(table, box.dtype, source, column), is_wanted)
        ptx.arrive_after_copies(self._barriers + 8 * slot)

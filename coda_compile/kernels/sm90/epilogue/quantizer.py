"""Stores one value of an epilogue as FP8, in each form that is asked for. `ir/fp8.py` defines the forms.

128 columns wait in registers, as bfloat16, until their maximum is known. A row's four threads agree on its
scale by shuffles. A block's eight warps agree on theirs through shared memory, and transpose it there too:

    write the warp's maximum | barrier | read all eight, write bytes | barrier | read and store columns

After one more barrier, the block's second half follows. The next block's first barrier ends the reading of
its bytes, and the second barrier here that of these maxima.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from coda_compile.ir.fp8 import BLOCK, BYTES, LARGEST, LEAST_SCALE
from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.epilogue.maps import across_row, eight_in_a_row, scalar_maximum
from coda_compile.kernels.sm90.epilogue.values import Value, thread_columns
from coda_compile.kernels.sm90.place import Place, address
from coda_compile.kernels.sm90.tiling import BOX_ROWS, EXCHANGED_COLUMNS, PEAKS_BYTES

_WARPS = BLOCK // BOX_ROWS


class Quantizer:
    is_cheap_in_pieces = True

    def __init__(self, value: Value, outputs: Sequence[tuple[Output, Any]], place: Place) -> None:
        self._value, self._outputs, self._place = value, outputs, place
        self._peaks: dict[int, Int32] = {}  # of each row's even and odd columns, as a bfloat16 pair

    def visit(self, block: int, columns: list[int]) -> None:
        place, evens = self._place, columns[::2]
        for row in (2 * block, 2 * block + 1):
            pairs = [self._value.packed("bfloat16", row, even) for even in evens]
            if place.ragged:
                remaining = place.columns - place.thread_column
                pairs = [_first_of_pair(pair, remaining - even) for even, pair in zip(evens, pairs)]
            peak = functools.reduce(ptx.larger_sizes, pairs)
            if not place.ragged:
                peak = ptx.select(place.columns - place.first_column > columns[0], peak, Int32(0))
            self._peaks[row] = ptx.larger_sizes(self._peaks[row], peak) if row in self._peaks else peak
        if columns[-1] % BLOCK >= BLOCK - 8:
            self._finish(block, columns[-1] // BLOCK * BLOCK)

    def _tensors(self, *kinds: str) -> list[Any]:
        return [tensor for output, tensor in self._outputs if output.kind in kinds]

    def _finish(self, block: int, start: int) -> None:
        place, rows = self._place, (2 * block, 2 * block + 1)
        place.lane = ptx.lane()
        peaks = [across_row(scalar_maximum, _larger_half(self._peaks.pop(row))) for row in rows]
        if self._tensors("fp8_rows", "row_scales"):
            for row, peak in zip(rows, peaks):
                scale, inverse = _scale_and_inverse(peak)
                self._store_scale("row_scales", start, place.row(row), scale, place.leads_row(row))
                self._store_row(self._tensors("fp8_rows"), row, start, inverse)
        if self._tensors("fp8_blocks", "fp8_transposed", "block_scales"):
            inside = [ptx.select(place.row(row) < place.rows, x, Float32(0)) for row, x in zip(rows, peaks)]
            self._finish_block(start, scalar_maximum(*inside))

    def _finish_block(self, start: int, peak: Float32) -> None:
        place = self._place
        for distance in (4, 8, 16):
            peak = scalar_maximum(peak, ptx.shuffle("bfly", peak, distance))
        ptx.store_shared(place.exchange + place.warp * 4, peak.bitcast(Int32))
        ptx.meet(_WARPS)
        words = [
            word for at in range(0, 4 * _WARPS, 16) for word in ptx.load_shared_words(place.exchange + at)
        ]
        peak = functools.reduce(scalar_maximum, [ptx.decode("float32", word) for word in words])
        scale, inverse = _scale_and_inverse(peak)
        leads = place.in_range & (place.warp == 0) & (place.lane == 0)
        self._store_scale("block_scales", start, place.first_row // BLOCK, scale, leads)
        for row in (0, 1):
            self._store_row(self._tensors("fp8_blocks"), row, start, inverse)
        if not (transposed := self._tensors("fp8_transposed")):
            ptx.meet(_WARPS)
        for first in range(start, start + BLOCK, EXCHANGED_COLUMNS) if transposed else ():
            if first > start:
                ptx.meet(_WARPS)
            self._write_transposed(first, inverse)
            ptx.meet(_WARPS)
            for tensor in transposed:
                self._store_columns(tensor, first)

    def _store_scale(self, kind: str, start: int, index: Int32, scale: Float32, leads: Any) -> None:
        first = self._place.first_column + start
        for tensor in self._tensors(kind):
            target = address(tensor, "float32", first // BLOCK, index)
            ptx.store_global("float32", target, scale, leads & (first < self._place.columns))

    def _bytes(self, elements: Sequence[tuple[int, int]], inverse: Float32) -> Int32:
        """Of four elements, each given by its row and column."""
        pairs = [(self._value.packed("bfloat16", row, column & ~1), column & 1) for row, column in elements]
        return ptx.pack_fp8([ptx.decode("bfloat16", *pair) * inverse for pair in pairs])

    def _store_row(self, tensors: list[Any], row: int, start: int, inverse: Float32) -> None:
        place = self._place
        first = place.first_column + (place.lane & 3) * 8
        is_inside = place.in_range & (place.row(row) < place.rows)
        remaining = ptx.select(is_inside, place.columns - first, Int32(0))
        for column in range(start, start + BLOCK, 32) if tensors else ():
            fours = [[(row, x) for x in thread_columns(column + half, 16)] for half in (0, 16)]
            words = eight_in_a_row([self._bytes(four, inverse) for four in fours], place.lane)
            for tensor in tensors:
                target = address(tensor, BYTES, place.row(row), first) + column
                if place.ragged:
                    ptx.store_bytes(target, words, remaining - column)
                else:
                    ptx.store_words(target, words, remaining > column)

    def _write_transposed(self, start: int, inverse: Float32) -> None:
        """Each column becomes 128 bytes, in eight runs of 16 that are swizzled against bank conflicts.

        `stmatrix` transposes pairs of bytes, so a run holds its rows in the order 0, 8, 1, 9 and so on.
        """
        first = self._run(self._place.lane, self._place.warp)
        for offset in range(0, EXCHANGED_COLUMNS, 32):
            eights = [thread_columns(start + offset + eight, 8) for eight in range(0, 32, 8)]
            words = [self._bytes([(row, x) for x in own for row in (0, 1)], inverse) for own in eights]
            ptx.store_matrices(first + offset * BLOCK, words, transposed=True)

    def _store_columns(self, tensor: Any, start: int) -> None:
        place = self._place
        own, run = place.warp * 4 + (place.lane >> 3), place.lane & 7
        row = place.first_row + (run - place.warp) * BOX_ROWS
        first = place.first_column + own + start
        target, rows = (
            address(tensor, BYTES, row, first),
            ptx.select(place.in_range, place.rows - row, Int32(0)),
        )
        for offset in range(0, EXCHANGED_COLUMNS, 4 * _WARPS):
            count = ptx.select(place.columns - first > offset, rows, Int32(0))
            mixed = ptx.load_shared_words(self._run(own, run) + offset * BLOCK)
            words = [ptx.permute(mixed[x], mixed[x + 1], half) for half in (0x6420, 0x7531) for x in (0, 2)]
            ptx.store_bytes(target + offset * tensor.stride[1], words, count)

    def _run(self, column: Int32, number: Int32) -> Int32:
        return self._place.exchange + PEAKS_BYTES + column * BLOCK + (number ^ (column & 7)) * BOX_ROWS


def _first_of_pair(pair: Int32, count: Int32) -> Int32:
    """With zeros in place of all but `count` of its halves."""
    return ptx.select(count > 1, pair, ptx.select(count > 0, pair & 0xFFFF, Int32(0)))


def _larger_half(pair: Int32) -> Float32:
    return scalar_maximum(*(ptx.float_op("abs", ptx.decode("bfloat16", pair, odd)) for odd in (0, 1)))


def _scale_and_inverse(peak: Float32) -> list[Float32]:
    scale = scalar_maximum(peak * (1 / LARGEST), Float32(LEAST_SCALE))
    # One Newton step rounds it correctly. `rcp.rn` would call a routine for numbers that no scale is.
    rough = ptx.float_op("rcp.approx.ftz", scale)
    return [scale, ptx.float_op("fma.rn", rough, ptx.float_op("fma.rn", -scale, rough, Float32(1)), rough)]

"""A second kernel in the same launch, which adds up the bands' column sums in a fixed order.

Left to Inductor, each sum would cost one or two launches from Python, and a small step waits for those.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import loop, when
from coda_compile.kernels.sm90.place import address
from coda_compile.program import Program, ceil_div

_WARPS = 32
_COLUMNS = 16  # of a block; few, so that a narrow result still spreads over many multiprocessors
_BANDS = _WARPS * 32 // _COLUMNS  # that a block reads at once
_LOADS_IN_FLIGHT = 8


class Arguments(NamedTuple):
    partials: list[Any]
    totals: list[Any]
    flags: list[Any]  # of a conditional program


class ColumnSums:
    def __init__(self, program: Program) -> None:
        self._program = program

    def redirect(self, outputs: list[Any], workspace: Any) -> list[Any]:
        """The first kernel's outputs: each full sum gives way to its columns of the workspace."""
        redirected, start = list(outputs), Int32(0)
        for slot in self._program.full_sums:
            width = outputs[slot].shape[0]
            layout = cute.make_layout((workspace.shape[0], width), stride=workspace.stride)
            redirected[slot] = cute.make_tensor(workspace.iterator + start, layout)
            start += width
        return redirected

    def launch(
        self, entry: Any, operands: list[Any], partials: list[Any], outputs: list[Any], stream: Any
    ) -> None:
        slots = self._program.full_sums
        flags = operands[-1:] if self._program.is_conditional else []
        arguments = Arguments([partials[slot] for slot in slots], [outputs[slot] for slot in slots], flags)
        entry(arguments).launch(
            grid=[sum(map(_blocks, arguments.totals)), 1, 1],
            block=[32 * _WARPS, 1, 1],
            smem=4 * _WARPS * _COLUMNS,
            stream=stream,
            use_pdl=True,
        )

    def run(self, arguments: Arguments) -> None:
        # Every block waits, also if it has no work: the next kernel waits only for this one.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        block = cute.arch.block_idx()[0]
        with when(ptx.is_set(arguments.flags[0]) if arguments.flags else True):
            for slot, partials, total in zip(self._program.full_sums, arguments.partials, arguments.totals):
                with when((block >= 0) & (block < _blocks(total))):
                    _add_up(partials, total, self._program.outputs[slot].dtype, block * _COLUMNS)
                block = block - _blocks(total)


def _blocks(total: Any) -> Int32:
    return ceil_div(Int32(total.shape[0]), _COLUMNS)


def _add_up(partials: Any, total: Any, dtype: str, first_column: Int32) -> None:
    thread = cute.arch.thread_idx()[0]
    bands, width = map(Int32, partials.shape)
    column = first_column + thread % _COLUMNS
    running = cute.make_rmem_tensor(1, Float32)
    running[0] = Float32(0)
    with loop(thread // _COLUMNS, bands, _BANDS * _LOADS_IN_FLIGHT) as first_band:
        own = [first_band + step * _BANDS for step in range(_LOADS_IN_FLIGHT)]
        places = [(cutlass.min(band, bands - 1), cutlass.min(column, width - 1)) for band in own]
        loaded = [ptx.load_global("float32", address(partials, "float32", *place)) for place in places]
        for band, bits in zip(own, loaded):
            running[0] += ptx.select(band < bands, ptx.decode("float32", bits), Float32(0))
    by_warp = cute.make_tensor(cute.arch.get_dyn_smem(Float32, 16), cute.make_layout((_COLUMNS, _WARPS)))
    of_warp = running[0] + ptx.shuffle("bfly", running[0], _COLUMNS)
    with when(thread % 32 < _COLUMNS):
        by_warp[thread % 32, thread // 32] = of_warp
    cute.arch.barrier()
    with when(thread < _COLUMNS):
        result = functools.reduce(operator.add, [by_warp[thread, warp] for warp in range(_WARPS)])
        ptx.store_global(dtype, address(total, dtype, column), result, column < width)

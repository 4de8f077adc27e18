"""A second kernel in the same launch, which adds up the warps' column sums in a fixed order.

Left to Inductor, each sum would cost one or two launches from Python, and a small step waits for those.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import loop, when
from coda_compile.kernels.sm90.place import address
from coda_compile.kernels.sm90.tiling import column_sum_slots

_WARPS = 32
_COLUMNS = 16  # of a block; few, so that a narrow result still spreads over many multiprocessors
_PARTIALS = _WARPS * 32 // _COLUMNS  # that a block reads at once
_LOADS_IN_FLIGHT = 8


class Arguments(NamedTuple):
    partials: list[Any]
    totals: list[Any]
    flags: list[Any]  # of a conditional program


class ColumnSums:
    def __init__(self, program: Program) -> None:
        self._program, self._slots = program, column_sum_slots(program)

    def redirect(self, tensors: list[Any], workspace: Any) -> list[Any]:
        """The first kernel's tensors, with each column sum replaced by its columns of the workspace."""
        redirected, start = list(tensors), Int32(0)
        for slot in self._slots:
            width = tensors[slot].shape[0]
            layout = cute.make_layout((workspace.shape[0], width), stride=workspace.stride)
            redirected[slot] = cute.make_tensor(workspace.iterator + start, layout)
            start += width
        return redirected

    def launch(self, entry: Any, redirected: list[Any], tensors: list[Any], stream: Any) -> None:
        partials, totals = ([source[slot] for slot in self._slots] for source in (redirected, tensors))
        arguments = Arguments(partials, totals, self._program.group(tensors).flags)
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
            for slot, partials, total in zip(self._slots, arguments.partials, arguments.totals):
                with when((block >= 0) & (block < _blocks(total))):
                    _add_up(partials, total, self._program.arguments[slot].dtype, block * _COLUMNS)
                block = block - _blocks(total)


def _blocks(total: Any) -> Int32:
    return ceil_div(Int32(total.shape[0]), _COLUMNS)


def _add_up(partials: Any, total: Any, dtype: str, first_column: Int32) -> None:
    thread = cute.arch.thread_idx()[0]
    count, width = map(Int32, partials.shape)
    column = first_column + thread % _COLUMNS
    running = cute.make_rmem_tensor(1, Float32)
    running[0] = Float32(0)
    with loop(thread // _COLUMNS, count, _PARTIALS * _LOADS_IN_FLIGHT) as first:
        own = [first + step * _PARTIALS for step in range(_LOADS_IN_FLIGHT)]
        places = [(cutlass.min(partial, count - 1), cutlass.min(column, width - 1)) for partial in own]
        loaded = [ptx.load_global("float32", address(partials, "float32", *place)) for place in places]
        for partial, bits in zip(own, loaded):
            running[0] += ptx.select(partial < count, ptx.decode("float32", bits), Float32(0))
    by_warp = cute.make_tensor(cute.arch.get_dyn_smem(Float32, 16), cute.make_layout((_COLUMNS, _WARPS)))
    of_warp = running[0] + ptx.shuffle("bfly", running[0], _COLUMNS)
    with when(thread % 32 < _COLUMNS):
        by_warp[thread % 32, thread // 32] = of_warp
    cute.arch.barrier()
    with when(thread < _COLUMNS):
        result = functools.reduce(operator.add, [by_warp[thread, warp] for warp in range(_WARPS)])
        ptx.store_global(dtype, address(total, dtype, column), result, column < width)

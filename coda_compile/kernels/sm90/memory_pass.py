"""An epilogue with no GEMM before it: one block per tile, several blocks per multiprocessor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32, cute

from coda_compile.ir.program import Program
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import when
from coda_compile.kernels.sm90.epilogue.staging import GatheringStaging, Staging
from coda_compile.kernels.sm90.epilogue.tile import Epilogue
from coda_compile.kernels.sm90.kernel import Arguments, Kernel
from coda_compile.kernels.sm90.place import address
from coda_compile.kernels.sm90.tiling import BOX_ROWS, exchange_bytes

_WIDE_HEAD = 128


class MemoryPass(Kernel):
    def __init__(self, program: Program) -> None:
        super().__init__(program, 0, program.tiling.warps)
        if program.is_conditional and exchange_bytes(program.sections):
            raise ValueError("the warps of a conditional memory pass cannot wait for each other")

    def launch_options(self, arguments: Arguments, processors: Int32) -> dict[str, Any]:
        return {
            "grid": [self.row_tiles(arguments) * sum(self.column_tiles(arguments)), 1, 1],
            "block": [32 * self.tiling.warps, 1, 1],
            "smem": self.shared_bytes,
            # Or the assembler spills, to make room for more blocks than shared memory holds.
            **({"min_blocks_per_mp": 1} if self._rotates_wide_heads else {}),
        }

    @property
    def _rotates_wide_heads(self) -> bool:
        ops = [op for section in self.program.sections for op in section.ops]
        is_light = not exchange_bytes(self.program.sections) and all(op.name != "group_sum" for op in ops)
        return is_light and any(op.period > _WIDE_HEAD for op in ops)

    def run(self, arguments: Arguments, epilogues: Sequence[Epilogue]) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        buffers = self.shared_memory()
        kind = GatheringStaging if self.program.gathers else Staging
        staging = kind(self.program, warp, buffers, buffers + self.barrier_offset)
        tile, across = cute.arch.block_idx()[0], sum(self.column_tiles(arguments))
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        first_row = tile // across * self.tiling.rows + warp * BOX_ROWS
        if isinstance(staging, GatheringStaging):
            staging.look_up(self.program.group(arguments.tensors).indices[0], first_row)
        with when(self._is_wanted(arguments, first_row)):
            for index, inside, column_tile in self.sections_at(arguments, tile % across):
                with when(inside):
                    at = (tile // across, column_tile, warp)
                    self.begin_tile(arguments, index, epilogues[index], at, staging).finish(None)
        staging.drain()

    def _is_wanted(self, arguments: Arguments, first_row: Int32) -> Any:
        """Whether a conditional pass has a flag set in this warp's rows."""
        if not self.program.is_conditional:
            return True
        row = cutlass.min(first_row + ptx.lane() % BOX_ROWS, arguments.rows - 1)
        flag = ptx.load_global("bool", address(self.program.group(arguments.tensors).flags[0], "bool", row))
        return ptx.ballot(ptx.decode("bool", flag)) != 0

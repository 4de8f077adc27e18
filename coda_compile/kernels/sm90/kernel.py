"""What the GEMM and the memory-bound pass share: their arguments, and finding a tile's section."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, cute

from coda_compile import tiling
from coda_compile.kernels.sm90.epilogue import Epilogue, Tile
from coda_compile.kernels.sm90.place import Place
from coda_compile.kernels.sm90.staging import Staging, box_tile
from coda_compile.program import Input, Output, Program, ceil_div


class Arguments(NamedTuple):
    """Operands and outputs in the program's order, with a TMA descriptor in place of each matrix."""

    operands: list[Any]
    outputs: list[Any]
    rows: Int32
    widths: list[Int32]
    depths: list[Int32]
    band: Int32


class Kernel:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.tiling = program.tiling
        self.staging_bytes = tiling.warp_staging_bytes(program.sections, program.tiling)

    def launch(
        self, entry: Any, operands: list[Any], outputs: list[Any], processors: Int32, band: Int32, stream: Any
    ) -> None:
        """On the host: describe the matrices to TMA, and start `entry`, which calls `run`."""
        program = self.program
        rows, widths = program.extents([operand.shape for operand in operands])
        left, shares = program.split(operands, outputs)
        described = [self.describe_left(a) for a in left]
        results: list[Any] = []
        for section, share in zip(program.sections, shares):
            described += [self.describe_weight(b, section.lanes) for lane in share.weights for b in lane]
            described += map(self._describe, section.inputs, share.inputs)
            results += map(self._describe, section.outputs, share.outputs)
        described += operands[-1:] if program.is_conditional else []
        depths = [Int32(a.shape[1]) for a in left]
        arguments = Arguments(described, results, Int32(rows), [Int32(n) for n in widths], depths, band)
        entry(arguments).launch(**self.launch_options(arguments, processors), stream=stream, use_pdl=True)

    def describe_left(self, matrix: Any) -> Any:
        raise NotImplementedError

    def describe_weight(self, matrix: Any, lanes: int) -> Any:
        raise NotImplementedError

    def launch_options(self, arguments: Arguments, processors: Int32) -> dict[str, Any]:
        raise NotImplementedError

    def run(self, arguments: Arguments, epilogues: Sequence[Epilogue]) -> None:
        raise NotImplementedError

    def shared_memory(self) -> Int32:
        return Int32(cute.arch.get_dyn_smem(cute.Uint8, 1024).toint())

    def row_tiles(self, arguments: Arguments) -> Int32:
        return ceil_div(arguments.rows, self.tiling.rows)

    def column_tiles(self, arguments: Arguments) -> list[Int32]:
        """How many tiles wide each section is."""
        widths = map(self.program.section_columns, self.program.sections)
        return list(map(ceil_div, arguments.widths, widths))

    def sections_at(self, arguments: Arguments, column_tile: Int32) -> Iterator[tuple[int, Any, Int32]]:
        """Each section, whether the tile is in it, and the tile's place there. The last takes any excess."""
        last = len(self.program.sections) - 1
        for index, count in enumerate(self.column_tiles(arguments)):
            started = column_tile >= 0 if index else True
            yield index, started if index == last else (column_tile < count) & started, column_tile
            column_tile = column_tile - count

    def begin_tile(
        self,
        arguments: Arguments,
        index: int,
        epilogue: Epilogue,
        at: tuple[Int32, Int32, Int32],
        staging: Staging,
    ) -> Tile:
        """`at` is the row tile, the column tile within section `index`, and the warp within the tile."""
        row_tile, column_tile, warp = at
        section = self.program.sections[index]
        share = self.program.split(arguments.operands, arguments.outputs)[1][index]
        blocks = self.tiling.rows // (16 * self.tiling.warps)
        place = Place(
            rows=arguments.rows,
            columns=arguments.widths[index],
            first_row=row_tile * self.tiling.rows + (warp >> 2) * (64 * blocks) + (warp & 3) * 16,
            blocks=blocks,
            width=self.program.section_columns(section),
            ragged=self.tiling.ragged,
            column_tile=column_tile,
            band=row_tile * self.tiling.warps + warp,
            in_range=(row_tile < self.row_tiles(arguments))
            & (column_tile < self.column_tiles(arguments)[index]),
        )
        return Tile(section, epilogue, (share.inputs, share.outputs), place, staging, self.tiling.box)

    def _describe(self, part: Input | Output, tensor: Any) -> Any:
        if part.kind not in ("tile", "table"):
            return tensor
        return box_tile(part.dtype, self.program).describe(tensor, store=isinstance(part, Output))

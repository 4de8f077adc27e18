"""What the GEMM and the memory-bound pass share: their arguments, and finding a tile's section."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from coda_compile.ir.program import Argument, Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import tiling
from coda_compile.kernels.sm90.epilogue.staging import Staging, box_tile
from coda_compile.kernels.sm90.epilogue.tile import Epilogue, Tile
from coda_compile.kernels.sm90.experts import Share
from coda_compile.kernels.sm90.place import Place


class Arguments(NamedTuple):
    """`tensors` is in the order of `Program.arguments`, with a TMA descriptor in place of each matrix."""

    tensors: list[Any]
    rows: Int32
    widths: list[Int32]
    depths: list[Int32]
    band: Int32
    counter: Int64  # the address from which the scheduler draws tiles


class Kernel:
    def __init__(self, program: Program, buffer_bytes: int, warps: int) -> None:
        """Shared memory starts with `buffer_bytes` of the subclass's own, and the staging of `warps`."""
        self.program = program
        self.tiling = program.tiling
        self.staging_bytes = tiling.warp_staging_bytes(program.sections, program.tiling)
        # Shared memory ends with the barriers and the exchange.
        self.barrier_offset = buffer_bytes + warps * self.staging_bytes
        self.exchange_offset = self.barrier_offset + tiling.BARRIER_BYTES
        self.shared_bytes = self.exchange_offset + tiling.exchange_bytes(program.sections)

    def launch(
        self, entry: Any, tensors: list[Any], processors: Int32, band: Int32, counter: Int64, stream: Any
    ) -> None:
        """On the host: describe the matrices to TMA, and start `entry`, which calls `run`."""
        problem = self.program.problem([tensor.shape for tensor in tensors])
        described = list(map(self.describe, self.program.arguments, tensors))
        widths, depths = ([Int32(size) for size in sizes] for sizes in (problem.widths, problem.depths))
        arguments = Arguments(described, Int32(problem.rows), widths, depths, band, counter)
        entry(arguments).launch(**self.launch_options(arguments, processors), stream=stream, use_pdl=True)

    def describe(self, argument: Argument, tensor: Any) -> Any:
        if not (argument.spec and argument.spec.traits.is_matrix) or argument.role == self.program.gathers:
            return tensor
        is_output = argument.role == "output"
        described = box_tile(argument.dtype, self.program).describe(tensor, store=is_output)
        # A box in which an expert's rows end is stored without TMA.
        return (*described, tensor) if is_output and self.program.by_expert else described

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
        widths = map(self.program.tile_width, self.program.sections)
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
        share: Share | None = None,
    ) -> Tile:
        """`at` is the row tile, the column tile within section `index`, and the warp within the tile."""
        row_tile, column_tile, warp = at
        section = self.program.sections[index]
        own = self.program.group(arguments.tensors).sections[index]
        blocks = self.tiling.rows // (16 * self.tiling.warps)
        first_row = share.first_row if share else row_tile * self.tiling.rows
        place = Place(
            rows=share.end if share else arguments.rows,
            columns=arguments.widths[index],
            first_row=first_row + (warp >> 2) * (64 * blocks) + (warp & 3) * 16,
            blocks=blocks,
            width=self.program.tile_width(section),
            ragged=self.tiling.ragged,
            column_tile=column_tile,
            partial_row=row_tile * self.tiling.warps + warp,
            in_range=(Boolean(True) if share else row_tile < self.row_tiles(arguments))
            & (column_tile < self.column_tiles(arguments)[index]),
            warp=warp,
            exchange=self.shared_memory() + self.exchange_offset,
            expert=share.expert if share else None,
        )
        return Tile(section, epilogue, (own.inputs, own.outputs), place, staging, self.tiling.box)

"""The H100 as a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from coda_compile.ir.program import Problem, Program, Tiling
from coda_compile.ir.sections import Section
from coda_compile.ir.sizes import ceil_div
from coda_compile.ir.target import Target
from coda_compile.kernels.sm90 import launcher, machine, tiling, tuning
from coda_compile.kernels.sm90.toolchain import builder

_DEEPEST_WIN = (
    2048  # without an epilogue we beat cuBLAS up to this K, given two tiles for each multiprocessor
)


class Sm90(Target):
    """In a WGMMA accumulator, a thread holds two adjacent columns out of every eight."""

    name = "sm90"
    device_type: str | None = "cuda"
    gemm_dtypes: tuple[str, ...] = ("bfloat16", "float16")
    most_terms = 6  # the dgrad of q, k and v, each with an adapter
    most_siblings = 4
    most_ops = 256
    most_tile_inputs = 6
    widest_tile = 256
    column_step = 8

    def can_merge(self, columns: Collection[int], period: int) -> bool:
        # The four threads that share a row run the same code, each on its own pair out of eight columns.
        everywhere = range(math.lcm(period, 8))
        return all(
            (column % period in columns) == ((column & ~6) % period in columns) for column in everywhere
        )

    def table_period(self, period: int) -> int | None:
        whole_boxes = (math.lcm(period, box) for box in tiling.BOXES)
        return next((length for length in whole_boxes if length <= self.widest_tile), None)

    def choose_tiling(self, sections: Sequence[Section], problem: Problem) -> Tiling | None:
        return tiling.choose(sections, problem)

    def band(self, program: Program, problem: Problem) -> int:
        return tiling.band(program, problem)

    def beats_cublas(self, problem: Problem) -> bool:
        tiles = problem.rows * sum(problem.widths) // (128 * 192)
        return sum(problem.depths) <= _DEEPEST_WIN and tiles >= 2 * tiling.MULTIPROCESSORS

    def waves(self, rows: int, width: int) -> float:
        return ceil_div(rows, 128) * ceil_div(width, 256) / tiling.MULTIPROCESSORS

    def tune(self, program: Program, problem: Problem, device: Any, may_unfuse: bool) -> Program | None:
        return tuning.fastest(program, problem, device, may_unfuse)

    def obstacle(self, devices: Collection[Any] = ()) -> str | None:
        return machine.why_no_hopper(devices)

    def warm_up(self) -> None:
        if self.device_type:
            builder.connect()

    def launcher(self, program: Program, band: int) -> Callable[..., None]:
        return launcher.Launcher(program, band).launch

    def check(self, program: Program, device: Any) -> None:
        launcher.check_kernel(program, device)

"""Random operands for a program, to test or time it on."""

from __future__ import annotations

import torch
from torch import Tensor

from coda_compile.program import Input, Program, aligned_pitch
from coda_compile.tiling import K_TILE, Problem


def smallest_problem(program: Program) -> Problem:
    """One tile of each section."""
    widths = tuple(map(program.section_columns, program.sections))
    return Problem(program.tiling.rows, widths, (K_TILE,) * program.terms)


def random_operands(program: Program, problem: Problem, device: torch.device | str) -> list[Tensor]:
    """They leave the global random state alone."""
    generator = torch.Generator(device).manual_seed(0)

    def matrix(rows: int, columns: int, dtype: str, deviation: float = 1.0) -> Tensor:
        shape = (rows, aligned_pitch(columns, dtype))
        drawn = torch.empty(
            shape, device=device, dtype=getattr(torch, "float16" if dtype == "bool" else dtype)
        )
        drawn.normal_(0, deviation, generator=generator)
        return (drawn > 0 if dtype == "bool" else drawn)[:, :columns]

    def gemm_operand(rows: int, columns: int, is_row_major: bool, deviation: float) -> Tensor:
        if is_row_major:
            return matrix(rows, columns, program.dtype, deviation)
        return matrix(columns, rows, program.dtype, deviation).T

    def epilogue_operand(operand: Input, width: int) -> Tensor:
        if operand.dtype.startswith("int"):
            dtype = getattr(torch, operand.dtype)
            return torch.randint(width, (problem.rows,), generator=generator, device=device, dtype=dtype)
        if operand.kind == "group":
            return matrix(problem.rows, width // operand.period, operand.dtype)
        if operand.kind in ("tile", "table"):
            return matrix(problem.rows, operand.period or width, operand.dtype)
        length = {"scalar": 1, "row": problem.rows, "column": operand.period or width}[operand.kind]
        return matrix(1, length, operand.dtype)[0]

    operands = [gemm_operand(problem.rows, depth, program.a_major == "k", 1.0) for depth in problem.depths]
    for section, width in zip(program.sections, problem.widths):
        for depth in problem.depths * section.lanes:
            operands.append(gemm_operand(depth, width, program.b_major == "n", sum(problem.depths) ** -0.5))
        operands += [epilogue_operand(operand, width) for operand in section.inputs]
    if program.is_conditional:
        # Few rows of a pass, so that some of its blocks have none.
        drawn = torch.rand(1 if program.terms else problem.rows, generator=generator, device=device)
        operands.append(drawn < (1 if program.terms else 0.05))
    return operands

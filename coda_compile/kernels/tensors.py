"""Tensors for a program: empty outputs, and random operands to test or time it on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_compile.ir import fp8
from coda_compile.ir.program import Argument, Problem, Program


def allocate_outputs(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    problem = program.problem([operand.shape for operand in operands])
    return [_empty(program, x, problem, operands[0].device) for x in program.arguments if x.role == "output"]


def random_operands(program: Program, problem: Problem, device: torch.device | str) -> list[Tensor]:
    """They leave the global random state alone."""
    generator = torch.Generator(device).manual_seed(0)

    def drawn(argument: Argument) -> Tensor:
        tensor = _empty(program, argument, problem, device)
        if argument.role == "live":
            return tensor.fill_(True)
        if argument.role == "offsets":
            chosen = torch.randint(problem.experts, (problem.tokens,), generator=generator, device=device)
            return tensor.copy_(chosen.bincount(minlength=problem.experts).cumsum(0))
        if argument.role == "indices":
            table = next(x for x in program.operands if x.role == program.gathers)
            count = program.shape_of(table, problem)[1 - (table.contiguous_axis or 0)]
            return tensor.random_(-1, count + 1, generator=generator)
        if argument.role == "flag":
            # A GEMM's flag is set, and so are few enough rows of a memory pass that some blocks have none.
            return tensor.bernoulli_(1 if program.terms else 0.05, generator=generator)
        size = sum(problem.depths) ** -0.5 if argument.role in ("weight", "weight_scales") else 1
        if argument.role in ("left_scales", "weight_scales"):
            return tensor.random_(-2, 2, generator=generator).exp2_().mul_(size)
        if argument.dtype == fp8.BYTES:
            values = torch.randn(tensor.shape, generator=generator, device=device)
            return tensor.copy_(values.to(torch.float8_e4m3fn).view(torch.uint8))
        if tensor.is_floating_point():
            return tensor.normal_(0, size, generator=generator)
        return tensor.random_(
            2 if argument.dtype == "bool" else problem.widths[argument.section], generator=generator
        )

    return list(map(drawn, program.operands))


def _empty(program: Program, argument: Argument, problem: Problem, device: torch.device | str) -> Tensor:
    shape, strides = program.layout_of(argument, problem)
    return torch.empty_strided(shape, strides, dtype=getattr(torch, argument.dtype), device=device)

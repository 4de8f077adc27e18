"""`mode="max-autotune"`: time every tiling and the unfused form, and remember the winner."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable

import torch

from coda_compile.ir.program import Problem, Program
from coda_compile.kernels import cache
from coda_compile.kernels.sm90 import tiling
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands

_SECONDS = 0.05  # untimed and then timed, since the card's clock follows its load
_ROUNDS = 2


def fastest(program: Program, problem: Problem, device: torch.device, may_unfuse: bool) -> Program | None:
    """The program with its best tiling, or None if cuBLAS and a separate pass are faster."""
    variants: list[Program | None] = [
        dataclasses.replace(program, tiling=option) for option in tiling.candidates(program.sections, problem)
    ]
    # What skipping or experts save depends on the batch, so no timing here can justify giving it up.
    variants += [None] * (may_unfuse and not (program.skips or program.by_expert or _has_fp8(program)))
    question = repr((builder.entry(program).name, problem, may_unfuse, torch.cuda.get_device_name(device)))
    if (stored := cache.recall(question)) is not None:
        return variants[json.loads(stored)]
    with torch.cuda.device(device):
        launches = _launches(program, variants, problem, device)
        times = [min(row) for row in zip(*([sustained_ms(x) for x in launches] for _ in range(_ROUNDS)))]
    winner = times.index(min(times))
    cache.remember(question, json.dumps(winner))
    return variants[winner]


def _has_fp8(program: Program) -> bool:
    """No timing may change a GEMM's precision."""
    return bool(program.scaling) or any(section.fp8_outputs for section in program.sections)


def _launches(
    program: Program, variants: list[Program | None], problem: Problem, device: torch.device
) -> list[Callable[[], None]]:
    for variant in filter(None, variants):
        builder.request(variant)
    operands = random_operands(program, problem, device)
    return [_bind(x, problem, operands) if x else _unfused(program, problem, operands) for x in variants]


def _bind(program: Program, problem: Problem, operands: list[torch.Tensor]) -> Callable[[], None]:
    launcher = Launcher(program, tiling.band(program, problem))
    return lambda: launcher.launch(*operands, *allocate_outputs(program, operands))


def _unfused(program: Program, problem: Problem, operands: list[torch.Tensor]) -> Callable[[], None]:
    """cuBLAS, then each section that does anything as a pass, which runs at the speed of memory."""
    given = program.group(operands)
    alone = program.without_gemm()
    steps: list[Callable[[], object]] = []
    for section, own, width in zip(alone.sections, given.sections, problem.widths):
        steps += [
            lambda a=a, b=b: torch.mm(a, b) for weights in own.weights for a, b in zip(given.lefts, weights)
        ]
        part = Problem(problem.rows, (width,), ())
        if len(section.ops) > 1 and (chosen := tiling.choose([section], part)):
            memory_pass = dataclasses.replace(alone, sections=(section,), tiling=chosen)
            steps.append(_bind(memory_pass, part, random_operands(memory_pass, part, operands[0].device)))

    def run() -> None:
        for step in steps:
            step()

    return run


def sustained_ms(launch: Callable[[], object], seconds: float = _SECONDS) -> float:
    def elapsed(untimed: int, timed: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for index in range(untimed + timed):
            if index == untimed:
                start.record()
            launch()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / timed

    count = math.ceil(seconds * 1e3 / elapsed(1, 2))
    return elapsed(count, count)

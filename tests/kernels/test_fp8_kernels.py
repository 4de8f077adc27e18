"""The FP8 kernels compile anywhere, and on a GPU they agree with the reference target."""

import dataclasses

import pytest
import torch
from epilogues import fp8_programs, problem_for, tilings_of
from kernel_runs import compare, fp8_values, skipping_operands

from coda_compile.kernels import reference
from coda_compile.kernels.sm90 import binary, tiling
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands

PROGRAMS = fp8_programs()
# Rows, width and depth: ragged everywhere, whole boxes that end inside a block, and under one tile.
SIZES = [(9001, 1001, 4300), (300, 448, 256), (1, 8, 8)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_builds_without_spills(name):
    program = PROGRAMS[name]
    chosen = tiling.choose(program.sections, problem_for(program, 16384, 4096, 2048))
    built = binary.inspect(dataclasses.replace(program, tiling=chosen))
    assert ("m64n128k32.f32.e4m3.e4m3" in built.ptx) == bool(program.scaling)
    assert ("cvt.rn.satfinite.e4m3x2" in built.ptx) == any(x.fp8_outputs for x in program.sections)
    assert built.spilled_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_agrees_with_the_reference(name):
    program, runs = PROGRAMS[name], []
    for number, size in enumerate(SIZES):
        problem = problem_for(program, *size)
        runs += [(x, problem) for x in tilings_of(program, problem)[number % 2 :: 1 if name == "bare" else 3]]
    for variant, _ in runs:
        builder.request(variant)
    for variant, problem in runs:
        compare(
            variant, problem, operands=skipping_operands(variant, problem, 0.2) if program.skips else None
        )


@pytest.mark.gpu
@pytest.mark.parametrize("size", SIZES)
def test_a_pass_rounds_exactly_as_the_reference_does(size):
    problem = problem_for(PROGRAMS["pass"], *size)
    (program, *_) = tilings_of(PROGRAMS["pass"], problem)
    (x,) = random_operands(program, problem, "cuda")
    x.mul_(torch.randn(len(x), 1, device="cuda").mul(10).exp())
    x[::7], x[128:129, 129:130], x[129:130, :1], x[256:257, :1] = 0, torch.inf, 1e38, torch.nan
    outputs, expected = (allocate_outputs(program, [x]) for _ in range(2))
    Launcher(program, 1).launch(x, *outputs)
    reference.run(program, [x, *expected])
    actual, wanted = (list(fp8_values(program, tensors)) for tensors in (outputs, expected))
    assert len(wanted) == 3
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)

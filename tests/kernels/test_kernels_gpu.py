"""Generated kernels against the interpreter, and against float32 PyTorch."""

import dataclasses

import pytest
import torch
from agreement import assert_close_enough
from epilogues import (
    CASES,
    aligned_modulation,
    column_sums,
    modulation,
    norm_backward,
    plain,
    problem_for,
    program_of,
    qk_norm_rope,
    residual_rms,
    swiglu_backward,
    tilings_of,
)
from kernel_runs import compare
from torch.utils._pytree import tree_leaves

from benchmarks.harness import standalone
from coda_compile.kernels import reference
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands

pytestmark = pytest.mark.gpu
# Rows, width and depth: several tiles for each block with ragged edges everywhere, and less than one tile.
SIZES = [(9001, 1001, 200), (129, 264, 1096), (1, 8, 8)]


def compare_tilings(program, sizes, step=1):
    variants = tilings_of(program, problem_for(program, *sizes[0]))[::step]
    assert variants
    for variant in variants:
        builder.request(variant)
    for variant in variants:
        for size in sizes:
            compare(variant, problem_for(program, *size))


@pytest.mark.parametrize("case", CASES)
def test_ragged_sizes(case):
    compare_tilings(program_of(case), SIZES, step=1 if case is residual_rms else 5)


@pytest.mark.parametrize("case", [plain, norm_backward])
def test_widths_that_are_whole_boxes(case):
    compare_tilings(program_of(case), [(9001, 1088, 64), (130, 64, 72)], step=7)


@pytest.mark.parametrize(
    "case", [norm_backward, swiglu_backward, qk_norm_rope, modulation, aligned_modulation]
)
def test_passes_without_a_gemm(case):
    compare_tilings(program_of(case).without_gemm(), SIZES, step=3)


@pytest.mark.parametrize("is_set", [False, True])
def test_a_conditional_launch_writes_sums_only_if_its_flag_is_set(is_set):
    program = dataclasses.replace(program_of(column_sums), is_conditional=True)
    operands = random_operands(program, problem_for(program, 300, 256, 64), "cuda")
    operands[-1].fill_(is_set)
    outputs, expected = ([x.fill_(7) for x in allocate_outputs(program, operands)] for _ in range(2))
    Launcher(program, 1).launch(*operands, *outputs)
    reference.run(program, [*operands, *expected])
    assert [output.kind for output in program.outputs] == ["column_sum"] * 3
    assert all((x == 7).all() for x in expected) != is_set
    torch.testing.assert_close(outputs, expected, rtol=2**-7, atol=1e-2)


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_float32(case):
    function, examples = case(1000, 528, 264)
    examples = [x.cuda() for x in examples]
    wide = [x.float() if x.is_floating_point() else x for x in examples]
    runs = standalone.fuse(function, *examples)(*examples), function(*examples), function(*wide)
    assert_close_enough(*({i: x.float() for i, x in enumerate(tree_leaves(run))} for run in runs))


def test_a_conditional_memory_pass_writes_only_blocks_with_a_flag():
    program = dataclasses.replace(program_of(plain).without_gemm(), is_conditional=True)
    problem = problem_for(program, 1000, 264, 0)
    (program, *_) = tilings_of(program, problem)
    operands = random_operands(program, problem, "cuda")
    (output,), (expected,) = ([x.fill_(7) for x in allocate_outputs(program, operands)] for _ in range(2))
    Launcher(program, 1).launch(*operands, output)
    reference.run(program, [*operands, expected])
    assert 0.1 < (expected == 7).float().mean() < 0.9
    assert torch.equal(output, expected)

"""Running a kernel on poisoned buffers, against the reference target."""

import contextlib
import math

import torch

from coda_compile.ir.program import LIVE_BLOCK
from coda_compile.kernels import reference
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.tensors import allocate_outputs, random_operands

MARGIN = 4096


@contextlib.contextmanager
def carved_out(processors):
    """Torch's setting for how many multiprocessors a GEMM leaves to other kernels."""
    torch._C._set_sm_carveout_experimental(processors)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def poisoned(like):
    """An output in the middle of a buffer whose bytes are all set, which makes NaN."""
    span = (like.shape[0] * like.stride(0) + 2 * MARGIN) * like.element_size()
    buffer = torch.full((span,), 255, dtype=torch.uint8, device="cuda")
    return buffer, buffer.view(like.dtype).as_strided(like.shape, like.stride(), MARGIN)


def skipping_operands(program, problem, live_share, device="cuda"):
    """NaN in all that a kernel is sure to skip, and zeros in the other dead blocks."""
    operands = random_operands(program, problem, device)
    given = program.group(operands)
    (live,) = given.live
    live.copy_(torch.rand(len(live), generator=torch.Generator().manual_seed(0)) < live_share)
    if program.skips == "depth":
        is_dead = ~live.repeat_interleave(LIVE_BLOCK)[: problem.depths[0]]
        for matrix in (given.lefts[0].T, *(x for section in given.sections for (x,) in section.weights)):
            matrix[is_dead] = math.nan
        return operands
    # The blocks of a cluster skip their rows together, unless K is a single step.
    is_live = live.repeat_interleave(LIVE_BLOCK)[: problem.rows]
    span = program.tiling.rows * program.tiling.cluster[0]
    for left in given.lefts:
        left[~is_live] = 0
        for start in range(0, problem.rows, span):
            if sum(problem.depths) > LIVE_BLOCK and not is_live[start : start + span].any():
                left[start : start + span] = math.nan
    return operands


def compare(program, problem, band=3, operands=None):
    operands = operands or random_operands(program, problem, "cuda")
    expected = allocate_outputs(program, operands)
    reference.run(program, [*operands, *expected])
    runs = []
    for _ in range(2):
        buffers, outputs = zip(*map(poisoned, expected))
        Launcher(program, band).launch(*operands, *outputs)
        runs.append(buffers)
    for spec, output, wanted, first, second in zip(program.outputs, outputs, expected, *runs):
        where = f"{spec} of {program.tiling} at {problem}"
        assert torch.equal(first, second), f"two runs differ in {where}"
        # A sum in another order may round to the next 16-bit number, and carry that into what follows.
        allowed = 2**-6 * (wanted.float().abs() + wanted.float().square().mean().sqrt())
        assert ((output.float() - wanted.float()).abs() <= 2 * allowed).all(), where
        assert (output.float() - wanted.float()).norm() <= 2**-10 * wanted.float().norm() + allowed.max(), (
            where
        )
        edges = torch.cat(
            [second[: MARGIN * output.element_size()], second[-MARGIN * output.element_size() :]]
        )
        assert (edges == 255).all(), f"a store left {where}"

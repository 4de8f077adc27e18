"""Running a kernel on poisoned buffers, against the reference target."""

import contextlib
import math
import operator

import numpy as np
import torch

from coda_compile.ir import fp8
from coda_compile.ir.kinds import in_tiles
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
    span = (max(map(operator.mul, like.shape, like.stride())) + 2 * MARGIN) * like.element_size()
    buffer = torch.full((span,), 255, dtype=torch.uint8, device="cuda")
    return buffer, buffer.view(like.dtype).as_strided(like.shape, like.stride(), MARGIN)


def skipping_operands(program, problem, live_share, device="cuda"):
    """NaN in all that a kernel is sure to skip, and zeros in the other dead blocks."""
    operands = random_operands(program, problem, device)
    given = program.group(operands)
    (live,) = given.live
    step, poison = (fp8.BLOCK, 0x7F) if program.scaling else (LIVE_BLOCK, math.nan)
    live.copy_(torch.rand(len(live), generator=torch.Generator().manual_seed(0)) < live_share)
    if program.skips == "depth":
        is_dead = ~live.repeat_interleave(LIVE_BLOCK)[: problem.depths[0]]
        is_skipped = in_tiles(is_dead[None], step, True).all(2).repeat_interleave(step)[: len(is_dead)]
        for matrix in (given.lefts[0].T, *(x for section in given.sections for (x,) in section.weights)):
            matrix[is_dead] = 0
            matrix[is_skipped] = poison
        return operands
    # The blocks of a cluster skip their rows together, unless K is a single step.
    is_live = live.repeat_interleave(LIVE_BLOCK)[: problem.rows]
    span = program.tiling.rows * program.tiling.cluster[0]
    for left in given.lefts:
        left[~is_live] = 0
        for start in range(0, problem.rows, span):
            if sum(problem.depths) > step and not is_live[start : start + span].any():
                left[start : start + span] = poison
    return operands


def routed_operands(program, problem, counts, device="cuda"):
    """`counts` ends with the rows past the last offset. Those rows, and idle experts' weights, are NaN."""
    operands = random_operands(program, problem, device)
    given, counts = program.group(operands), torch.tensor(counts[:-1], device=device)
    given.offsets[0].copy_(counts.cumsum(0))
    poison = 0x7F if program.scaling else math.nan
    for left in given.lefts if program.gathers != "left" else ():
        (left.T if problem.is_wgrad else left)[counts.sum() :] = poison
    for scales in given.left_scales:
        scales[slice(counts.sum() // fp8.BLOCK, None) if problem.is_wgrad else np.s_[:, counts.sum() :]] = (
            math.nan
        )
    for weights in (x for section in given.sections for terms in section.weights for x in terms):
        if program.gathers != "weight":
            weights[slice(counts.sum(), None) if problem.is_wgrad else counts == 0] = poison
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
        if not spec.traits.fp8_height:
            assert_nearly_equal(output.float(), wanted.float(), where, is_fp8=bool(program.scaling))
        edges = torch.cat(
            [second[: MARGIN * output.element_size()], second[-MARGIN * output.element_size() :]]
        )
        assert (edges == 255).all(), f"a store left {where}"
    for actual, wanted in zip(fp8_values(program, outputs), fp8_values(program, expected)):
        # Where a value or its scale differs in the last bits, it may round to the next FP8 number.
        assert ((actual - wanted).abs() <= 2**-3 * (1.1 * wanted.abs() + rms(wanted))).all(), (
            program,
            problem,
        )
        assert (actual - wanted).norm() <= 2**-5 * wanted.norm() + 2**-3 * wanted.abs().max(), (
            program,
            problem,
        )


def rms(x):
    return x.square().mean().sqrt()


def assert_nearly_equal(output, wanted, where, is_fp8):
    is_infinite = wanted.isinf()  # as the maximum of no rows is
    assert torch.equal(output[is_infinite], wanted[is_infinite]), where
    output, wanted = (x.masked_fill(is_infinite, 0) for x in (output, wanted))
    # A sum in another order may round to the next 16-bit number, and carry that into what follows.
    allowed = 2**-6 * (wanted.abs() + rms(wanted))
    assert ((output - wanted).abs() <= 2 * allowed).all(), where
    # The tensor cores add FP8 products in about 14 bits, so more numbers do.
    assert (output - wanted).norm() <= 2 ** (-9 if is_fp8 else -10) * wanted.norm() + allowed.max(), where


def fp8_values(program, outputs):
    """Each FP8 matrix among a launch's outputs, in float32."""
    rest = iter(outputs)
    for section in program.sections:
        own = {(spec.kind, spec.value): output for spec, output in zip(section.outputs, rest)}
        for form in fp8.FORMS.values():
            for kind, value in filter(lambda key, form=form: key[0] == form.data, own):
                yield reference.dequantized(own[kind, value], own[form.scales, value], form.height)

"""Running a kernel on poisoned buffers, against the reference target."""

import torch

from coda_compile.kernels import reference
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.tensors import allocate_outputs, random_operands

MARGIN = 4096


def poisoned(like):
    """An output in the middle of a buffer whose bytes are all set, which makes NaN."""
    span = (like.shape[0] * like.stride(0) + 2 * MARGIN) * like.element_size()
    buffer = torch.full((span,), 255, dtype=torch.uint8, device="cuda")
    return buffer, buffer.view(like.dtype).as_strided(like.shape, like.stride(), MARGIN)


def compare(program, problem, band=3):
    operands = random_operands(program, problem, "cuda")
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

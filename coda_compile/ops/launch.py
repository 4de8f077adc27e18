"""`coda::run` and `coda::rerun`: one launch of a program.

The program travels whole in the operator's argument, so a cached graph needs no pass to have run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from coda_compile.ir.program import Program
from coda_compile.kernels.target import TARGETS
from coda_compile.kernels.tensors import allocate_outputs
from coda_compile.ops.library import define


def _outputs(operands: Sequence[Tensor], program: str, *settings: Any) -> list[Tensor]:
    return allocate_outputs(Program.from_json(program), operands)


def _allocate(
    operands: Sequence[Tensor],
    program: str,
    target: str,
    band: int,
    reusable: Sequence[int],
    description: str,
    joined: Sequence[int] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """What the kernel writes, and what the operator returns."""
    outputs = _outputs(operands, program)
    results = [output for index, output in enumerate(outputs) if index not in joined]
    if joined:
        widths = [outputs[index].shape[1] for index in joined]
        results.append(outputs[joined[0]].new_empty(outputs[joined[0]].shape[0], sum(widths)))
        for index, part in zip(joined, results[-1].split(widths, 1)):
            outputs[index] = part
    return outputs, results


def _results(*arguments: Any) -> list[Tensor]:
    return _allocate(*arguments)[1]


def _run(operands: Sequence[Tensor], program: str, target: str, band: int, *rest: Any) -> list[Tensor]:
    outputs, results = _allocate(operands, program, target, band, *rest)
    TARGETS[target].launcher(Program.from_json(program), band)(*operands, *outputs)
    return results


def _rerun(
    operands: Sequence[Tensor], program: str, target: str, band: int, previous: Sequence[Tensor]
) -> list[Tensor]:
    outputs = [output.copy_(old) for output, old in zip(_outputs(operands, program), previous)]
    TARGETS[target].launcher(Program.from_json(program), band)(*operands, *outputs)
    return outputs


# `reusable[i]` is an operand that output i may overwrite if the backward pass owns it, or -1.
# The outputs that are `joined` are written side by side into one matrix, which is returned after the others.
run = define(
    "run(Tensor[] operands, str program, str target, int band, int[] reusable, str description, "
    "int[] joined=[]) -> Tensor[]",
    _run,
    _results,
)
# A conditional program. Nothing may read `previous` afterwards, since the results take its buffers.
rerun = define(
    "rerun(Tensor[] operands, str program, str target, int band, Tensor[] previous) -> Tensor[]",
    _rerun,
    _outputs,
)


@register_flop_formula(torch.ops.coda.run)
def _flops(shapes: Sequence[torch.Size], text: str, *unused: Any, **results: Any) -> int:
    """Of the products alone, as torch counts them, and with those that may be skipped."""
    program = Program.from_json(text)
    problem = program.problem(shapes)
    columns = sum(width * section.accumulators for width, section in zip(problem.widths, program.sections))
    return 2 * problem.rows * columns * sum(problem.depths)

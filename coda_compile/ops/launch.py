"""`coda::run` and `coda::rerun`: one launch of a program.

The program travels whole in the operator's argument, so a cached graph needs no pass to have run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from coda_compile.ir.program import Program
from coda_compile.kernels.target import TARGETS
from coda_compile.kernels.tensors import allocate_outputs

_library = torch.library.Library("coda", "DEF")
# `reusable[i]` is an operand that output i may overwrite if the backward pass owns it, or -1.
# The outputs that are `joined` are written side by side into one matrix, which is returned after the others.
_library.define(
    "run(Tensor[] operands, str program, str target, int band, int[] reusable, str description, "
    "int[] joined=[]) -> Tensor[]"
)
# A conditional program. Nothing may read `previous` afterwards, since the results take its buffers.
_library.define("rerun(Tensor[] operands, str program, str target, int band, Tensor[] previous) -> Tensor[]")
run, rerun = torch.ops.coda.run.default, torch.ops.coda.rerun.default


@torch.library.register_fake("coda::rerun", lib=_library)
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


@torch.library.register_fake("coda::run", lib=_library)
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


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("rerun", _rerun, "CompositeExplicitAutograd")


@register_flop_formula(torch.ops.coda.run)
def _flops(shapes: Sequence[torch.Size], text: str, *unused: Any, **results: Any) -> int:
    """Of the products alone, as torch counts them, and with those that may be skipped."""
    program = Program.from_json(text)
    problem = program.problem(shapes)
    columns = sum(width * section.accumulators for width, section in zip(problem.widths, program.sections))
    return 2 * problem.rows * columns * sum(problem.depths)

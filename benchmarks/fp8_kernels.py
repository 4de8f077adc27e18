"""Time each FP8 GEMM with its epilogue, beside a bare `torch._scaled_mm` and our bfloat16 kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness.command import add_contenders, make_parser, recording, render_stored
from benchmarks.harness.kernel_runner import Launch
from benchmarks.harness.programs import bind_program, time_in_turns
from benchmarks.harness.standalone import fuse
from benchmarks.kernels import add_kernels, case_name, chosen_sizes
from benchmarks.workloads.kernel_rows import ROWS, Size
from coda_compile.ir import fp8
from coda_compile.ir.gemm import Side
from coda_compile.ir.program import Problem, Program
from coda_compile.ir.sections import Output

CONTENDERS = ("scaled-mm", "scaled-mm-fast", "coda", "coda-fp8")
_BOTH = ("rows", "transposed")
# The forms in which a step stores each of a row's tile outputs, where "" is bfloat16.
_STORED: dict[str, list[tuple[str, ...]]] = {
    "up": [("",)],
    "o": [("",), ("rows",)],
    "down": [("",), ("rows",)],
    "gate-up": [("",), ("",), ("rows",)],
    "swiglu-backward": [_BOTH, _BOTH, ("transposed",)],
    "norm-backward": [("", *_BOTH)],
}


def _in_fp8(program: Program, stored: list[tuple[str, ...]]) -> Program:
    (section,) = program.sections
    outputs = [output for output in section.outputs if not output.traits.is_matrix]
    for tile, forms in zip(section.matrix_outputs, stored, strict=True):
        for form in forms:
            outputs += Output.in_fp8(fp8.FORMS[form], tile.value) if form else [tile]
    sections = (replace(section, outputs=tuple(outputs)),)
    return replace(program, sections=sections, left=Side("fp8-rows"), weight=Side("fp8-blocks"))


def _scaled_mm(m: int, n: int, k: int, is_fast: bool, device: str) -> Launch:
    a, b = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    # The CPU has only one scale for each tensor.
    shapes = ((m, 1), (1, n)) if device == "cuda" else ((), ())
    left, right = (torch.ones(shape, device=device) for shape in shapes)
    return partial(torch._scaled_mm, a, b.T, left, right, out_dtype=torch.bfloat16, use_fast_accum=is_fast)


def _bind(contender: str, name: str, size: Size, device: str) -> tuple[Launch, float]:
    row = ROWS[name]
    program, (n, k) = fuse(row.function, *row.draw_inputs(size, device)).program, row.n_and_k(size)
    if contender.startswith("scaled-mm"):
        width = n * program.sections[0].accumulators
        return _scaled_mm(size.tokens, width, k, contender.endswith("fast"), device), 0.0
    is_fp8 = contender == "coda-fp8"
    problem = Problem(size.tokens, (n,), (k,), is_fp8=is_fp8)
    return bind_program(_in_fp8(program, _STORED[name]) if is_fp8 else program, problem, device)


def main() -> None:
    parser = make_parser("fp8_kernels", __doc__)
    add_kernels(parser, _STORED, seconds=0.1)
    add_contenders(parser, CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    cases = {case_name(row, size): (row, size) for row in arguments.rows for size in chosen_sizes(arguments)}
    with recording("fp8_kernels", arguments, cases) as results:
        for case, (row, size) in cases.items():
            bind = partial(_bind, name=row, size=size, device=arguments.device)
            time_in_turns(results.runnable(case), bind, arguments)
            results.save()


if __name__ == "__main__":
    main()

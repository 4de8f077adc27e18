"""Time each FP8 GEMM with its epilogue, beside a bare `torch._scaled_mm` and our bfloat16 kernel."""

from __future__ import annotations

import random
import statistics
from dataclasses import replace
from functools import partial

import torch

from benchmarks.command import (
    add_contenders,
    make_parser,
    positive_float,
    positive_int,
    recording,
    render_stored,
)
from benchmarks.kernel_rows import ROWS, Size
from benchmarks.kernel_runner import TOLERANCE, Launch, relative_error, sustained_ms
from benchmarks.kernels import SIZES
from coda_compile.api.standalone import fuse
from coda_compile.ir import fp8
from coda_compile.ir.program import Problem, Program
from coda_compile.ir.sections import Output
from coda_compile.kernels import reference
from coda_compile.kernels.target import TARGETS
from coda_compile.kernels.tensors import allocate_outputs, random_operands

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
    return replace(program, sections=sections, scaling="rows", a_major="k", b_major="k")


def _ours(program: Program, problem: Problem, device: str) -> tuple[Launch, float]:
    """The launch, and its largest error against the reference target."""
    target = TARGETS["sm90" if device == "cuda" else "reference"]
    tiling = target.choose_tiling(program.sections, problem)
    assert tiling
    program = replace(program, tiling=tiling)
    operands = random_operands(program, problem, device)
    outputs, expected = (allocate_outputs(program, operands) for _ in range(2))
    launch = partial(target.launcher(program, target.band(program, problem)), *operands, *outputs)
    launch()
    reference.run(program, [*operands, *expected])
    # Bytes have no distance, but their scales do.
    pairs = [(x.float(), y.float()) for x, y in zip(outputs, expected) if x.is_floating_point()]
    return launch, max(relative_error(*pair) for pair in pairs)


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
    return _ours(_in_fp8(program, _STORED[name]) if is_fp8 else program, problem, device)


def main() -> None:
    parser = make_parser("fp8_kernels", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=_STORED, default=list(_STORED), help="kernels")
    add("--sizes", nargs="+", type=int, choices=SIZES, default=[1024, 2048, 4096], help="model widths")
    add("--tokens", type=positive_int, default=16384, help="rows of every GEMM")
    add("--seconds", type=positive_float, default=0.1, help="length of a turn's untimed and timed halves")
    add_contenders(parser, CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    sizes = [Size(arguments.tokens, width, *SIZES[width]) for width in arguments.sizes]
    cases = {f"{ROWS[row].title} ({x.width}, {x.mlp})": (row, x) for row in arguments.rows for x in sizes}
    with recording("fp8_kernels", arguments, cases) as results:
        for case, (row, size) in cases.items():
            turns = []
            for contender, entry in results.runnable(case).items():
                launch, error = _bind(contender, row, size, arguments.device)
                entry.update(error=error, mismatch=error > TOLERANCE, times_ms=[])
                turns.append((entry, launch))
            for _ in range(arguments.rounds):
                for entry, launch in random.sample(turns, len(turns)):
                    entry["times_ms"].append(sustained_ms(launch, arguments.seconds, arguments.device))
                    entry["ms"] = statistics.median(entry["times_ms"])
            results.save()


if __name__ == "__main__":
    main()

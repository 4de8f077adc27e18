"""Time each grouped GEMM with its epilogue, beside the bare ones of `torch._grouped_mm` and QuACK."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.command import (
    add_contenders,
    make_parser,
    positive_float,
    positive_int,
    recording,
    render_stored,
)
from benchmarks.harness.kernel_runner import Launch
from benchmarks.harness.programs import bind_program, fastest, time_in_turns
from benchmarks.harness.standalone import fuse
from benchmarks.workloads import kernel_quack
from benchmarks.workloads.kernel_rows import ROWS, Size
from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.program import Problem

CONTENDERS = ("grouped-mm", "quack", "coda", "coda-gather")
SIZES = {"qwen3-moe": (128, 2048, 768), "olmoe": (64, 2048, 1024)}  # experts, width, MLP
_ROWS = {name: ROWS[name].title for name in ("up", "gate-up", "swiglu-backward")} | {"wgrad": "gate/up wgrad"}
_SKEWS = {"even": 0.0, "skewed": 1.0}  # expert `e` gets rows in proportion to `e ** -skew`


@dataclass(frozen=True)
class Case:
    row: str
    size: Size
    experts: int
    skew: float

    def offsets(self, device: str) -> Tensor:
        shares = torch.arange(1, self.experts + 1) ** -self.skew
        chosen = shares.multinomial(self.size.tokens, True, generator=torch.Generator().manual_seed(0))
        return chosen.bincount(minlength=self.experts).cumsum(0).to(device, torch.int32)


def _bind(contender: str, case: Case, device: str) -> tuple[Launch, float]:
    is_wgrad, tokens, offsets = case.row == "wgrad", case.size.tokens, case.offsets(device)
    row = ROWS["up" if is_wgrad else case.row]
    program = replace(
        fuse(row.function, *row.draw_inputs(case.size, device)).program, tokens=Tokens("grouped")
    )
    n, k = row.n_and_k(case.size)
    problem = Problem(tokens, (n,), (k,), experts=case.experts)
    if is_wgrad:
        program = replace(
            program, left=Side("mn-major"), weight=Side("mn-major"), tokens=Tokens("grouped", "depth")
        )
        problem = Problem(case.experts * 2 * n, (k,), (tokens,), experts=case.experts, is_wgrad=True)
    if contender == "coda-gather":
        program = program.gathering("weight" if is_wgrad else "left")
    if contender.startswith("coda"):
        return bind_program(program, problem, device, offsets)
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
    if is_wgrad:
        left, right = draw(tokens, 2 * n).T, draw(tokens, k)
    else:
        left, n = draw(tokens, k), n * program.sections[0].accumulators
        right = draw(case.experts, n, k).mT if program.weight.is_k_major else draw(case.experts, k, n)
    if contender == "quack":
        return fastest(kernel_quack.varlen_launches(left, right, offsets), device), 0.0
    return partial(F.grouped_mm, left, right, offs=offsets), 0.0


def main() -> None:
    parser = make_parser("expert_kernels", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=_ROWS, default=list(_ROWS), help="kernels")
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="models whose experts to take")
    add("--tokens", type=positive_int, default=131072, help="rows of every GEMM, over all experts")
    add("--seconds", type=positive_float, default=0.1, help="length of a turn's untimed and timed halves")
    add_contenders(parser, CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    cases = {}
    for row, name, routing in itertools.product(arguments.rows, arguments.sizes, _SKEWS):
        experts, width, mlp = SIZES[name]
        size = Size(arguments.tokens, width, mlp, width)
        cases[f"{_ROWS[row]} ({name}, {routing})"] = Case(row, size, experts, _SKEWS[routing])
    with recording("expert_kernels", arguments, cases) as results:
        for title, case in cases.items():
            time_in_turns(
                results.runnable(title), partial(_bind, case=case, device=arguments.device), arguments
            )
            results.save()


if __name__ == "__main__":
    main()

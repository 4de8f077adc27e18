"""Launches that cover every primitive and tile shape, for compute-sanitizer to watch."""

import itertools
import sys

import torch
from epilogues import (
    CASES,
    EXPERT_CASES,
    adding,
    alternate_columns,
    by_expert,
    expert_wgrad,
    fp8_by_expert,
    fp8_programs,
    norm_backward,
    plain,
    problem_for,
    program_of,
    qk_norm_rope,
    residual_rms,
    skipping,
    tilings_of,
)
from kernel_runs import carved_out, skipping_operands

from coda_compile.ir.program import Program
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands

# Rows, width and depth: several tiles with ragged edges everywhere, and less than one tile.
SIZES = [(601, 521, 200), (1, 8, 8)]
PROCESSORS = 2  # so that each block takes many tiles, and reuses its buffers


def programs():
    def variants(program):
        return tilings_of(program, problem_for(program, *SIZES[0]))

    found = variants(program_of(residual_rms))
    for case in CASES:
        own = variants(program_of(case))
        found += [own[0], own[-1]]
    found += [variants(program_of(case).without_gemm())[0] for case in (norm_backward, qk_norm_rope)]
    for skips, schedule in itertools.product(("rows", "depth"), ("pingpong", "cooperative")):
        program = next(x for x in found if x.tiling.schedule == schedule)
        found.append(skipping(program, skips))
    for program in fp8_programs().values():
        found.append(variants(program)[0])
    found += [variants(by_expert(program_of(case)))[0] for case in EXPERT_CASES]
    found.append(variants(by_expert(program_of(plain), "left"))[0])
    found.append(variants(alternate_columns())[0])
    found += [variants(expert_wgrad(side))[0] for side in ("", "left", "weight")]
    found += [variants(adding(x))[0] for x in (expert_wgrad("weight"), fp8_programs()["skipping-wgrad"])]
    found += [variants(fp8_by_expert(side))[0] for side in ("", "left")]
    return list(dict.fromkeys(found))


def main(chosen):
    for program in chosen:
        builder.request(program)
    with carved_out(torch.cuda.get_device_properties().multi_processor_count - PROCESSORS):
        for program, size in itertools.product(chosen, SIZES):
            rows, width, depth = size
            problem = problem_for(program, rows, width + -width % 8 * bool(program.gathers), depth)
            if program.skips:
                operands = skipping_operands(program, problem, 0.1)
            else:
                operands = random_operands(program, problem, "cuda")
            Launcher(program, band=2).launch(*operands, *allocate_outputs(program, operands))
            torch.cuda.synchronize()
    print(f"launched {len(chosen)} kernels")


if __name__ == "__main__":
    main([Program.from_json(line) for line in sys.stdin])

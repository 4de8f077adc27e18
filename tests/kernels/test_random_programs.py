"""Random epilogues, layouts, tilings and sizes on the GPU, against the interpreter."""

import dataclasses
import random

import pytest
from epilogues import (
    adding,
    by_expert,
    expert_wgrad,
    fp8_programs,
    plain,
    program_of,
    skipping,
    with_fp8_operands,
    with_fp8_outputs,
)
from kernel_runs import assert_nearly_equal, compare, routed_operands, skipping_operands

from coda_compile.ir import fp8
from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.kinds import SAMPLE_KINDS
from coda_compile.ir.program import Problem, Program
from coda_compile.ir.sections import Input, Op, Output, Section
from coda_compile.kernels import reference
from coda_compile.kernels.sm90 import tiling
from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.tensors import allocate_outputs

pytestmark = pytest.mark.gpu
SIDES = [Side("k-major"), Side("mn-major")]
FLOATS = ("bfloat16", "float16", "float32")


def random_section(pick, terms):
    accumulators = pick.choice([1, 1, 2]) if terms else 0
    kinds = ["tile"] * (not terms) + pick.choices(
        ["scalar", "row", "column", *SAMPLE_KINDS, "group", "tile", "table"], k=3
    )
    inputs = [Input(kind, pick.choice(FLOATS), 64 * (kind in ("group", "table"))) for kind in kinds]
    ops = [Op("accumulator", (), (index,)) for index in range(accumulators)]
    ops += [Op("load", (), (slot,)) for slot in range(len(inputs))]
    newest = 0
    for other in range(1, len(ops)):
        # Each step takes in one more operand, and then moves or bends the result.
        ops.append(Op(pick.choice(["add", "sub", "mul", "maximum"]), (newest, other)))
        steps = [
            Op(pick.choice(["tanh", "erf", "abs", "neg", "swap"]), (len(ops) - 1,)),
            Op("roll", (len(ops) - 1,), (pick.choice([8, 32, 40]), 64)),
            Op("merge", (len(ops) - 1, newest), (pick.choice([0xFF00, 0x5555]), 16)),
        ]
        ops.append(pick.choice(steps))
        newest = len(ops) - 1
    ops.append(Op("group_sum", (newest,), (32,)))
    outputs = [Output("tile", newest, pick.choice(FLOATS)), Output("group", len(ops) - 1, "float32", 32)]
    outputs += [
        Output(kind, newest) for kind in ("row_sum", "row_max", "row_sumexp", "row_weighted_sum", "block_sum")
    ]
    # In float16, so long a sum could overflow.
    outputs.append(Output("column_sum", newest, pick.choice(["bfloat16", "float32"])))
    return Section(accumulators, tuple(inputs), tuple(ops), tuple(pick.sample(outputs, 3)))


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(seed):
    pick = random.Random(seed)
    terms = pick.choice([0, 1, 2, 3, 6])
    sections = tuple(random_section(pick, terms) for _ in range(pick.randint(1, 2)))

    def problem():
        widths = tuple(64 * pick.randint(1, 20) for _ in sections)
        return Problem(pick.randint(1, 12000), widths, tuple(pick.randint(1, 300) for _ in range(terms)))

    first = dataclasses.replace(problem(), is_fixed=pick.random() < 0.5)
    chosen = pick.choice(list(tiling.candidates(sections, first)))
    program = Program(
        pick.choice(FLOATS[:2]), terms, sections, chosen, pick.choice(SIDES), pick.choice(SIDES)
    )
    for sizes in (first, problem()):
        compare(program, sizes, band=pick.randint(1, 9))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_fp8_program(seed):
    pick = random.Random(seed)
    terms, tilings = pick.choice([0, 1, 2, 3, 6]), []
    while not tilings:
        sections = [random_section(pick, terms) for _ in range(pick.randint(1, 2))]
        sections = [
            dataclasses.replace(x, outputs=(Output("tile", len(x.ops) - 2), x.outputs[0])) for x in sections
        ]
        program = Program("bfloat16", terms, tuple(sections), None)
        program = with_fp8_outputs(program, *pick.sample(list(fp8.FORMS), pick.randint(1, 2)))
        program = with_fp8_operands(program, pick.choice(["rows", "blocks"])) if terms else program
        widths = tuple(64 * pick.randint(1, 20) for _ in sections)
        depths = tuple(pick.randint(1, 600) for _ in range(terms))
        problem = Problem(pick.randint(1, 12000), widths, depths, pick.random() < 0.5, is_fp8=bool(terms))
        tilings = list(tiling.candidates(program.sections, problem))
    compare(dataclasses.replace(program, tiling=pick.choice(tilings)), problem, band=pick.randint(1, 9))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_by_expert(seed):
    pick = random.Random(seed)
    terms, sections, count = pick.choice([1, 1, 2, 3]), [], pick.randint(1, 2)
    while len(sections) < count:
        section = random_section(pick, terms)
        sections += [section] * all(operand.kind not in SAMPLE_KINDS for operand in section.inputs)
    gathers = pick.choice(["", "left", "left"]) if terms == 1 else ""
    program = by_expert(
        Program("bfloat16", terms, tuple(sections), None, Side(), pick.choice(SIDES)), gathers
    )
    program = with_fp8_operands(program) if seed % 4 == 3 else program
    counts = [pick.choice([0, 1, pick.randint(2, 700)]) for _ in range(pick.randint(2, 70))] + [9]
    widths = tuple(64 * pick.randint(1, 20) for _ in sections)
    depths = tuple(16 * pick.randint(1, 18) if gathers else pick.randint(1, 300) for _ in range(terms))
    problem = Problem(
        sum(counts), widths, depths, pick.random() < 0.5, bool(program.scaling), len(counts) - 1
    )
    program = dataclasses.replace(
        program, tiling=pick.choice(list(tiling.candidates(program.sections, problem)))
    )
    compare(program, problem, pick.randint(1, 9), routed_operands(program, problem, counts))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_wgrad_by_expert(seed):
    pick, is_fp8 = random.Random(seed), seed % 4 == 3
    section = random_section(pick, 1)
    while section.accumulators > 1 or any(x.kind in SAMPLE_KINDS for x in section.inputs):
        section = random_section(pick, 1)
    outputs = [x for x in section.outputs if x.kind not in ("column_sum", "block_sum")]
    sections = (dataclasses.replace(section, outputs=tuple(outputs)),)
    counts = [pick.choice([0, 1, pick.randint(2, 700)]) for _ in range(pick.randint(2, 70))] + [9]
    experts, width = len(counts) - 1, 64 * pick.randint(1, 20)
    problem = Problem(
        experts * 8 * pick.randint(1, 50), (width,), (sum(counts),), True, is_fp8, experts, is_wgrad=True
    )
    program = Program(
        "bfloat16",
        1,
        sections,
        pick.choice(list(tiling.candidates(sections, problem))),
        left=Side("mn-major"),
        weight=Side("mn-major"),
        tokens=Tokens("grouped", "depth"),
    )
    program = (
        with_fp8_operands(program, "blocks")
        if is_fp8
        else program.gathering(["", "left", "weight"][seed % 3])
    )
    compare(program, problem, pick.randint(1, 9), routed_operands(program, problem, counts))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_wgrad_that_adds_in_place(seed):
    pick, kind = random.Random(seed), ("experts", "fp8", "skipping", "fp8 experts")[seed % 4]
    program = {
        "experts": expert_wgrad(pick.choice(["", "left", "weight"])),
        "fp8": fp8_programs()["skipping-wgrad"],
        "fp8 experts": fp8_programs()["expert-wgrad"],
        "skipping": skipping(program_of(plain), "depth"),
    }[kind]
    outputs = (dataclasses.replace(program.outputs[0], dtype=pick.choice(["bfloat16", "float32"])),)
    program = dataclasses.replace(
        program, sections=(dataclasses.replace(program.sections[0], outputs=outputs),)
    )
    counts = [pick.choice([0, 1, pick.randint(2, 700)]) for _ in range(pick.randint(2, 40))] + [9]
    program, experts = adding(program), (len(counts) - 1) * ("experts" in kind)
    sizes = (experts or 9) * 8 * pick.randint(1, 50), (8 * pick.randint(1, 160),), (sum(counts),)
    problem = Problem(*sizes, is_fp8="fp8" in kind, experts=experts, is_wgrad=bool(experts))
    program = dataclasses.replace(program, tiling=pick.choice(tiling.candidates(program.sections, problem)))
    operands = (
        routed_operands(program, problem, counts) if experts else skipping_operands(program, problem, 0.7)
    )
    (expected,), total = allocate_outputs(program, operands), program.group(operands).sections[0].inputs[-1]
    reference.run(program, [*operands, expected])
    Launcher(program, pick.randint(1, 9)).launch(*operands, total)
    assert_nearly_equal(total.float(), expected.float(), f"{program.tiling} at {problem}", "fp8" in kind)

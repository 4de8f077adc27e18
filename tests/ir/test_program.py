"""Programs, and the tables that define their parts."""

import dataclasses

import pytest
from epilogues import CASES, plain, problem_for, program_of

from coda_compile.ir import fp8
from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.kinds import OUTPUT_KINDS
from coda_compile.ir.primitives import PRIMITIVES
from coda_compile.ir.program import Program
from coda_compile.kernels.sm90.epilogue import maps, reductions, values
from coda_compile.kernels.sm90.epilogue import tile as epilogue
from coda_compile.kernels.tensors import random_operands

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("case", CASES)
def test_arguments_survive_grouping_and_json(case):
    program = program_of(case)
    assert Program.from_json(program.to_json()) == program
    assert program.flatten(program.group(program.arguments)) == program.operands
    assert len({argument.name for argument in program.arguments}) == len(program.arguments)
    problem = problem_for(program, 50, 192, 24)
    assert program.problem([x.shape for x in random_operands(program, problem, "cpu")]) == problem


def test_every_primitive_and_output_has_sm90_code():
    for name, primitive in PRIMITIVES.items():
        owner = epilogue.Tile if primitive.reads_tile else maps
        assert name == "constant" or hasattr(owner, name) or hasattr(values.Value, f"__{name}__"), name
    quantized = {kind for form in fp8.FORMS.values() for kind in (form.data, form.scales)}
    assert reductions.REDUCTIONS.keys() == OUTPUT_KINDS.keys() - {"tile"} - quantized


FP8, TURNED = Side("fp8-blocks"), Side("mn-major")
ILLEGAL = {
    "FP8 on one side": {"left": FP8},
    "weights with scales by row": {"left": FP8, "weight": Side("fp8-rows")},
    "a gather without experts": {"left": Side(is_gathered=True)},
    "two terms along skipped tokens": {"terms": 2, "tokens": Tokens("live", "depth")},
    "scales across an expert's rows": {"left": FP8, "weight": FP8, "tokens": Tokens("grouped")},
    "a K-major wgrad by expert": {"left": TURNED, "tokens": Tokens("grouped", "depth")},
}


@pytest.mark.parametrize("name", ILLEGAL)
def test_an_illegal_mix_cannot_be_built(name):
    with pytest.raises(ValueError):
        dataclasses.replace(program_of(plain), **ILLEGAL[name])

"""Programs, and the tables that define their parts."""

import pytest
from epilogues import CASES, problem_for, program_of

from coda_compile.ir import fp8
from coda_compile.ir.kinds import OUTPUT_KINDS
from coda_compile.ir.primitives import PRIMITIVES
from coda_compile.ir.program import Program
from coda_compile.kernels.sm90.epilogue import maps, reductions, values
from coda_compile.kernels.sm90.epilogue import tile as epilogue
from coda_compile.kernels.tensors import random_operands

pytestmark = [pytest.mark.quick, pytest.mark.one_torch]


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

"""Simplified epilogues are shorter, and as exact at every input."""

import dataclasses
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from epilogues import draw, linear

from coda_compile.api.explaining import explain_without_running
from coda_compile.ir.sections import Input, Op, Output, Section
from coda_compile.kernels.sm90 import binary
from coda_compile.passes.fusion import op_table
from coda_compile.passes.fusion.algebra.search import length, simplified, terms_of, with_results
from coda_compile.passes.fusion.algebra.terms import Term

FLOAT = torch.finfo(torch.float32)
SIZES = [
    0,
    1e-45,
    FLOAT.tiny,
    1e-25,
    1e-7,
    0.02,
    0.5,
    1 - 2**-24,
    1,
    1 + 2**-23,
    2,
    3,
    9,
    88,
    1e7,
    1.5e19,
    2.5e38,
]
EDGES = [sign * size for size in (*SIZES, math.inf) for sign in (1, -1)]
CONSTANTS = torch.tensor([0.5, 2, 1, -1, 2**-11, 3, -3, 0.044715, 0.7979, -0.3, 768, 1e-9, 1e30]).tolist()
INPUTS = Input("tile", "float32"), Input("row", "float32")


def points():
    """Every three edge values, and ordinary numbers."""
    usual = 2 * torch.randn(4000, 3, generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.tensor(list(itertools.product(EDGES, repeat=3))), usual]).T


def evaluate(section, leaves, after=lambda op, x: x):
    values = []
    for op in section.ops:
        if op.name == "constant":
            values.append(leaves.new_tensor(op.attrs[0]))
        elif op.name in ("accumulator", "load"):
            values.append(leaves[0 if op.name == "accumulator" else 1 + op.attrs[0] % 2])
        else:
            values.append(after(op, op.traits.meaning(*(values[x] for x in op.args), *op.attrs)))
    return torch.stack([values[x.value].expand_as(leaves[0]).double() for x in section.outputs])


def assert_as_exact(old, new, leaves):
    """The yardstick is how far the float64 result moves when each step is off by a rounding."""
    generator = torch.Generator().manual_seed(0)

    def disturbed(op, x):
        # The kernels' erf is off by a few roundings of one.
        error = x.abs() * 2**-24 + (2**-22 if op.name == "erf" else 2**-149)
        return torch.where(x.isfinite(), x + error * (torch.rand(x.shape, generator=generator) * 2 - 1), x)

    before, after, exact = evaluate(old, leaves), evaluate(new, leaves), evaluate(old, leaves.double())
    trials = torch.stack([evaluate(old, leaves.double(), disturbed) for _ in range(8)])
    allowed = 16 * (trials - exact).abs().nan_to_num(math.inf).amax(0) + 2 * (before - exact).abs()
    is_same = (after == before) | (after == exact.float()) | before.isnan()
    faults = {
        "a new NaN": after.isnan() & ~before.isnan(),
        "a new overflow": after.isinf() & before.isfinite() & ~is_same,
        "a lost zero": (before == 0) & (trials.float() == 0).all(0) & (after != 0),
        "a larger error": ((after - exact).abs() > allowed) & ~is_same,
    }
    for name, found in faults.items():
        assert not found.any(), f"{name} at {leaves.T[found.any(0)][0].tolist()}: {old} became {new}"


def random_section(pick):
    ops = [Op("accumulator", (), (0,)), Op("load", (), (0,)), Op("load", (), (1,))]

    def add(name, *args, attrs=()):
        ops.append(Op(name, args, attrs))
        return len(ops) - 1

    def constant():
        return add("constant", attrs=(pick.choice(CONSTANTS),))

    def mixed(name, x, y):
        return add(name, *pick.sample([x, y], 2))

    values = [0, 1, 2]
    ways = [
        *[lambda x, y: mixed("mul", x, constant())] * 4,
        *[lambda x, y: mixed("mul", x, y)] * 2,
        *[lambda x, y: mixed(pick.choice(["add", "sub"]), x, constant())] * 2,
        lambda x, y: add("mul", x, x),
        lambda x, y: mixed(
            "mul", y, mixed(pick.choice(["add", "sub"]), mixed("mul", x, constant()), constant())
        ),
        lambda x, y: mixed("mul", mixed("mul", y, constant()), add("tanh", x)),
        lambda x, y: mixed(pick.choice(["add", "sub"]), x, y),
        lambda x, y: mixed(pick.choice(["add", "sub"]), x, mixed("mul", mixed("mul", x, y), constant())),
        lambda x, y: add(pick.choice(["tanh", "exp", "abs", "neg", "reciprocal"]), x),
        lambda x, y: mixed(pick.choice(["add", "sub"]), add("erf", x), constant()),
    ]
    for _ in range(pick.randint(3, 8)):
        values.append(pick.choice(ways)(pick.choice(values[-2:] + values[-1:]), pick.choice(values)))
    outputs = [Output("tile", x) for x in (values[-1], pick.choice(values))]
    return Section(1, INPUTS, tuple(ops), tuple(outputs))


def results_of(section):
    terms = terms_of(section)
    return [terms[x.value] for x in section.outputs]


@pytest.mark.parametrize("seed", range(4))
def test_random_epilogues_get_shorter_and_stay_as_exact(seed):
    pick, leaves, changed = random.Random(seed), points(), 0
    for _ in range(150):
        old = random_section(pick)
        if (new := simplified(old, (), is_forward=False)) != old:
            changed += 1
            assert length(results_of(new)) < length(results_of(old))
            assert_as_exact(old, new, leaves)
    assert changed >= 20


# Each would be a step shorter with `c` in another place, which is safe for the first `c` only.
NEAR_MISSES = {
    "underflow": (lambda x, y, r, c: x * c * Term("tanh", y) * (Term("tanh", r) + 1), 0.5, 2**20),
    "overflow": (lambda x, y, r, c: x * c * (y * y * 0.3 + 1), 0.5, 2**20),
    "cancellation": (lambda x, y, r, c: (y * 0.5 + -1) * c * x, 0.5, 0.3),
    "a row's range": (lambda x, y, r, c: x * c * (r * 2**-11), 2, 2**20),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_constant_moves_only_where_that_is_safe(name):
    formula, safe, unsafe = NEAR_MISSES[name]
    ops = Op("accumulator", (), (0,)), Op("load", (), (0,)), Op("load", (), (1,))
    bare = Section(1, INPUTS, ops, (Output("tile", 0),))
    for constant in (safe, unsafe):
        old = with_results(bare, (formula(*terms_of(bare), constant),))
        assert (simplified(old, (), is_forward=False) != old) == (constant == safe)


def test_a_forward_value_does_not_depend_on_what_else_is_stored():
    pick, changed = random.Random(0), 0
    for _ in range(600):
        both = random_section(pick)
        alone = dataclasses.replace(both, outputs=both.outputs[:1])
        (wanted,) = results_of(simplified(alone, (), is_forward=True))
        assert results_of(simplified(both, (), is_forward=True))[0] == wanted
        changed += [wanted] != results_of(alone)
    assert changed >= 80


@pytest.mark.parametrize("reader", ["round", "floor", "gt", "sub", "row_max", "pin"])
@pytest.mark.parametrize("is_forward", [True, False])
def test_a_value_whose_last_bit_matters_is_left_alone(reader, is_forward):
    ops = Op("accumulator", (), (0,)), Op("load", (), (1,)), Op("constant", (), (0.3,))
    free = Section(1, INPUTS, (*ops, Op("mul", (0, 2)), Op("mul", (3, 2))), (Output("tile", 4),))
    assert simplified(free, (), is_forward) != free
    if reader in ("row_max", "pin"):
        held = dataclasses.replace(free, outputs=(Output("tile" if reader == "pin" else reader, 4),))
    else:
        last = Op(reader, (4, 1) if reader in ("gt", "sub") else (4,), ("bfloat16",) * (reader == "round"))
        held = Section(1, INPUTS, (*free.ops, last), (Output("tile", 5),))
    assert simplified(held, [4] * (reader == "pin"), is_forward) == held


def written_out_gelu(z):
    return 0.5 * z * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * torch.pow(z, 3.0))))


def as_they_come(monkeypatch, make):
    with monkeypatch.context() as patch:
        patch.setattr(op_table, "simplified", lambda section, *rest: section)
        return make()


# With the instructions for each element that the forward and the backward epilogue must lose.
ACTIVATIONS = {
    "tanh": (lambda z: F.gelu(z, approximate="tanh"), 2, 4),
    "written-out": (written_out_gelu, 2, 4),
    "erf": (F.gelu, 4, 9),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_gradient(name, monkeypatch):
    activation, *gains = ACTIVATIONS[name]

    def programs():
        torch.compiler.reset()
        tensors = [draw(*shape).requires_grad_() for shape in ((1024, 256), (256, 512), (512, 256))]
        explain = explain_without_running(lambda x, a, b: activation(x @ a) @ b, {"coda.target": "reference"})
        return [x.program for x in explain(*tensors).fusions if len(x.program.sections[0].ops) > 1]

    for old, new, gain in zip(as_they_come(monkeypatch, programs), programs(), gains, strict=True):
        assert_as_exact(old.sections[0], new.sections[0], points())
        assert length(results_of(old.sections[0])) - length(results_of(new.sections[0])) >= gain
    assert binary.instructions_per_element(old) - binary.instructions_per_element(new) >= gain - 1
    assert binary.inspect(new).spilled_bytes == 0


def test_what_is_stored_for_a_statistic_is_the_value_that_was_rounded():
    def normed(x, w):
        return F.layer_norm(F.gelu(x @ w, approximate="tanh"), (256,)) @ w

    torch.compiler.reset()
    report = explain_without_running(normed, {"coda.target": "reference"})(*linear(1024, 256, 256))
    names = [op.name for op in report.fusions[0].program.sections[0].ops]
    assert "round" in names and names.count("tanh") == 1

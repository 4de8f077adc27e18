"""The scale and adjoint rules, for each way of writing RMSNorm."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, rules, weight

WIDTH, ROWS = 64, (2, 20)


def scale_of(x):
    return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


SPELLINGS = {
    "llama": lambda x, g: g * (x.float() * scale_of(x)).to(x.dtype),
    "gemma": lambda x, g: (x.float() * scale_of(x) * (1.0 + g.float())).type_as(x),
    "olmo": lambda x, g: (g * (x.float() * scale_of(x))).to(x.dtype),
    "t5": lambda x, g: g * (x * scale_of(x)).to(g.dtype),
    "litgpt": lambda x, g: (
        (y := x.float()) * torch.rsqrt(torch.mean(y * y, -1, True) + 1e-5) * g.float()
    ).to(x.dtype),
    "functional": lambda x, g: F.rms_norm(x, (WIDTH,), g, 1e-6),
    "no weight": lambda x, g: F.rms_norm(x, (WIDTH,)),
    "division": lambda x, g: (
        (x.float() / (x.float().square().sum(-1, True) / WIDTH + 1e-6).sqrt()).to(x.dtype) * g
    ),
}


def block(norm, activation=F.silu):
    def function(o, gain, gate, up, down, attended, residual):
        hidden = residual + F.linear(attended, o)
        normed = norm(hidden, gain)
        return hidden + F.linear(activation(F.linear(normed, gate)) * F.linear(normed, up), down)

    weights = weight(WIDTH, WIDTH), torch.ones(WIDTH), weight(96, WIDTH), weight(96, WIDTH), weight(WIDTH, 96)
    return Function(function, *weights)


def inputs():
    return [torch.randn(*ROWS, WIDTH, requires_grad=True) for _ in range(2)]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.quick
def test_spellings(spelling, without_codegen):
    report = check(block(SPELLINGS[spelling]), *inputs())
    assert rules(report).count("scale") == 2
    assert "adjoint" in rules(report)
    assert not [leftover for leftover in report.leftovers if "mul" in leftover.ops]


def test_functional_norm(device):
    """Where a device has a kernel for it, it traces to a fused operator with its own backward formula."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("_fused_rms_norm", "_fused_rms_norm_backward") if device == "cpu" else ():
            library.impl(name, getattr(torch._decomp.decompositions, name), "CPU")
        report = check(block(SPELLINGS["functional"]), *inputs(), device=device)
    assert {"scale", "adjoint"} <= set(rules(report))
    assert not report.leftovers


def test_inference():
    with torch.no_grad():
        report = check(block(SPELLINGS["llama"]), *inputs())
    assert [len(fusion.program.outputs) for fusion in report.fusions] == [3, 1, 1]
    assert not report.leftovers


def test_an_activation_that_we_never_wrote_down_fuses_both_ways():
    def snake(x):
        return x + torch.sin(1.3 * x) ** 2 / 1.3 + F.softplus(x).tanh()

    report = check(block(SPELLINGS["llama"], snake), *inputs())
    assert fusions(report, "forward", "sin", "tanh")
    assert not report.leftovers


@pytest.mark.parametrize("statistic", [lambda x: x.mean(-1, True), lambda x: x.sum(-1, True).relu()])
def test_a_row_scale_that_may_be_zero_or_negative(statistic, without_codegen):
    report = check(block(lambda x, g: (x.float() * statistic(x.float())).to(x.dtype) * g), *inputs())
    assert "scale" in rules(report)
    assert "adjoint" not in rules(report)


def test_a_bias_that_masks_columns_with_infinity(device, without_codegen):
    def function(gain, up, bias, x):
        return F.linear(SPELLINGS["llama"](x, gain), up, bias).sigmoid()

    bias = torch.tensor([0, -torch.inf, 0, torch.inf]).repeat(24)
    report = check(Function(function, torch.ones(WIDTH), weight(96, WIDTH), bias), inputs()[0], device=device)
    assert "adjoint" in rules(report)


def test_a_statistic_of_the_columns_is_left_alone():
    def norm(x, g):
        return x * torch.rsqrt(x.square().mean(0, keepdim=True) + 1e-6) * g

    square = [torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(2)]
    assert "scale" not in rules(check(block(norm), *square))


def test_a_norm_whose_output_is_also_used_directly():
    def function(gain, up, x):
        normed = SPELLINGS["llama"](x, gain)
        return F.silu(F.linear(normed, up)), normed * 2

    report = check(Function(function, torch.ones(WIDTH), weight(96, WIDTH)), inputs()[0])
    assert "scale" in rules(report)
    assert "adjoint" not in rules(report)


@pytest.mark.parametrize("rule", ["scale", "adjoint", "recompute", "fuse"])
def test_a_rule_can_be_turned_off(rule, without_codegen):
    report = check(block(SPELLINGS["llama"]), *inputs(), disable=[rule])
    assert rule not in rules(report)
    assert bool(report.fusions) == (rule != "fuse")


@pytest.mark.parametrize("factor", [None, 8.0])
def test_the_norm_of_an_embedding_is_rounded_as_in_eager(factor, device):
    def function(table, gain, up, ids):
        hidden = F.embedding(ids, table)
        return F.linear(SPELLINGS["olmo"](hidden * factor if factor else hidden, gain), up).relu()

    model = Function(function, weight(50, WIDTH), torch.ones(WIDTH), weight(96, WIDTH))
    ids = torch.randint(50, ROWS, device=device)
    report = check(model, ids, device=device)
    assert "adjoint" in rules(report)
    assert "scale" not in rules(report)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    assert (compiled(ids) == model(ids)).float().mean() > 0.98

"""`addmm` with its own scales."""

import pytest
import torch
from agreement import Function, check, fusions, weight

pytestmark = [pytest.mark.usefixtures("without_codegen"), pytest.mark.quick]


def test_a_newton_schulz_step(device):
    def step(x):
        gram = x @ x.T
        return torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)

    report = check(Function(step, weight(64, 128) / 2), device=device)
    inner, outer = (fusion.formula for fusion in fusions(report, "forward", "add"))
    assert "* 2.0315" in inner and "* -4.775" in inner and "* 3.4445" in outer
    assert not [leftover for leftover in report.leftovers if leftover.phase == "forward"]


def test_a_beta_of_zero_ignores_a_nan(device):
    model = Function(lambda w, x, bias: torch.addmm(bias, x, w, beta=0, alpha=0.5).tanh(), weight(64, 64))
    inputs = torch.randn(72, 64), torch.full((64,), torch.nan)
    assert fusions(check(model, *inputs, device=device), "forward", "mul", "tanh")

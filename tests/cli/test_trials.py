"""What `compare` and the demo measure, and that the user's model comes out as it went in."""

import copy

import pytest
import torch
from agreement import options_for, recording
from torch import nn

import coda_compile
from coda_compile.cli import trials
from coda_compile.cli.loading import UsageError
from coda_compile.cli.workloads import Workload


def step_of(model):
    return trials.step_of(Workload(model.bfloat16(), (torch.randn(32, 64).bfloat16(),)))


def test_a_model_with_dropout_is_measured_in_eval_mode_and_left_as_it_was(without_codegen):
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.BatchNorm1d(64), nn.Dropout(0.5).eval())
    step = step_of(model)
    gradient = model[0].weight.grad = torch.ones_like(model[0].weight)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with recording() as report:
        results, notes = trials.measure(step, options_for("cpu"), 1, ("eager", "coda"))
    assert report.fusions
    assert "eval mode" in notes[0]
    assert all(x.milliseconds and 0 < x.gradient_error < 0.02 for x in results.values())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert model[0].bias.grad is None
    assert [module.training for module in model] == [True, True, True, False]


def test_a_wrong_gradient_is_named():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].bias.register_hook(lambda gradient: 2 * gradient)  # the float32 copy has no hook
    results, _ = trials.measure(step_of(model), {}, 0, ("eager",))
    assert results["eager"].worst_gradient == (pytest.approx(1, abs=0.02), "1.bias")


def test_inductor_is_plain_after_enable():
    coda_compile.enable(options_for("cpu"))
    try:
        with recording() as report, torch.no_grad():
            step = step_of(nn.Linear(64, 64, bias=False))
            trials._compiled(step.model, "Inductor", {})(*step.inputs[0])
            assert not report.fusions
            torch.compiler.reset()
            torch.compile(step.model)(*step.inputs[0])
            assert report.fusions
    finally:
        coda_compile.disable()


def test_what_cannot_be_compared():
    with pytest.raises(UsageError, match="already compiled"):
        step_of(torch.compile(nn.Linear(64, 64)))
    with pytest.raises(UsageError, match="parameters to train"):
        step_of(nn.Linear(64, 64).requires_grad_(False))

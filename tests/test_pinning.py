"""Values that must read the same to everyone: overwritten inputs, and those compared with their maximum."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, recording, results, rules, weight
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH = 48, 64


def normed(x):
    return F.rms_norm(x, (WIDTH,), None, 1e-6)


# Eager keeps nothing of `state`, so a model may update it. Each with the rule that reads it in backward.
READERS = {
    "bias": ("adjoint", lambda w, v, x, state: F.silu(F.linear(normed(x @ v), w, state[0]))),
    "norm's bias": ("shift", lambda w, v, x, state: F.gelu((F.layer_norm(x @ v, (WIDTH,)) + state[0]) @ w)),
    "activation": ("recompute", lambda w, v, x, state: (state * 2).tanh() @ w + x @ v),
    "head's bias": (
        "loss",
        lambda w, v, x, state: F.cross_entropy(F.linear(x @ v, w, state[0]), torch.arange(ROWS)),
    ),
}


@pytest.mark.parametrize(
    ("name", "needs_gradient"), [*((name, False) for name in READERS), ("activation", True)]
)
def test_an_input_that_the_forward_pass_overwrites(name, needs_gradient):
    rule, read = READERS[name]

    def function(w, v, x, state):
        result = read(w, v, x, state)
        state.mul_(-3)
        return result

    model = Function(function, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH))
    inputs = [torch.randn(ROWS, WIDTH, requires_grad=wanted) for wanted in (True, needs_gradient)]

    def run(call):
        return results(model, lambda x, state: (call(x, state := state.clone()), state), inputs)

    compiled = torch.compile(model, backend="coda", options=options_for("cpu", low_memory_loss=True))
    with recording() as report:
        torch.testing.assert_close(run(compiled), run(model), rtol=1e-4, atol=1e-4)
    assert rule in rules(report)


EXTREMES = {
    "rows": lambda z: z().amax(1),
    "columns": lambda z: z().amax(0),
    "activated": lambda z: (z().tanh() * 0.3).T.amin(0),
    "magnitude": lambda z: torch.linalg.vector_norm(z(), torch.inf, 1),
    "checkpointed": lambda z: checkpoint(lambda: z().amax(1), use_reentrant=False),
    "hard choice": lambda z: ((y := z()) * (y == y.amax(1, keepdim=True))).sum(1),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_a_value_that_is_compared_with_its_own_maximum(name, device):
    def function(w, bias, x):
        return EXTREMES[name](lambda: F.linear(x, w, bias))

    # One element of each row and column stands out, so that no rounding decides which is the extreme.
    x = torch.randn(WIDTH, WIDTH) * 0.02 + torch.eye(WIDTH) * (-1.5 if name == "activated" else 1.5)
    model = Function(function, torch.eye(WIDTH) + weight(WIDTH, WIDTH) * 0.1, torch.zeros(WIDTH))
    report = check(model, x.requires_grad_(), device=device)
    assert fusions(report, "forward", "add")
    assert any("statistic of itself" in declined.reason for declined in report.declined)


def test_other_comparisons_still_fuse(without_codegen):
    model = Function(lambda w, x: torch.maximum(z := x @ w, z * 0.1), weight(WIDTH, WIDTH))
    assert fusions(check(model, torch.randn(ROWS, WIDTH)), "forward", "maximum")

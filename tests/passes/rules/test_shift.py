"""The shift rule: nothing cancels, whatever the stream holds."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, recording, results, rules, weight

ROWS, WIDTH = 96, 128


@pytest.mark.parametrize("where", ["residual", "bias"])
@pytest.mark.parametrize("autocast", [False, True])
def test_layer_norm_of_rows_with_a_large_mean(where, autocast, without_codegen):
    def function(o, bias, gain, beta, up, attended, residual):
        return F.gelu(F.linear(F.layer_norm(residual + F.linear(attended, o, bias), (64,), gain, beta), up))

    bias = torch.zeros(64) + 100 * (where == "bias")
    model = Function(function, weight(64, 64), bias, torch.ones(64), torch.zeros(64), weight(96, 64))
    residual = torch.randn(48, 64) + 300 * (where == "residual") * torch.randn(48, 1)
    report = check(model, torch.randn(48, 64), residual.requires_grad_(), autocast=autocast)
    assert rules(report).count("shift") == 2


def rows_like(value, count):
    return torch.where(torch.arange(ROWS)[:, None] < count, value, torch.randn(ROWS, WIDTH))


# Each gives the norm's input from a GEMM's result and another tensor, and then `x` and that tensor.
STREAMS = {
    "a table that broadcasts": (
        lambda z, y: z.view(2, -1, WIDTH) + y[: ROWS // 2],
        0,
        lambda: torch.randn(ROWS, WIDTH) + 100,
    ),
    "a scaled residual": (lambda z, y: 0.5 * y + z, 0, lambda: torch.randn(ROWS, WIDTH) + 200),
    "a constant": (lambda z, y: z + 50, 0, lambda: torch.randn(ROWS, WIDTH)),
    "constant rows from a bias": (lambda z, y: z + y[0], 20, lambda: torch.full((ROWS, WIDTH), 0.1)),
    "constant rows of the residual": (lambda z, y: z + y, 20, lambda: rows_like(-32.0, 20)),
    "one row of many": (lambda z, y: z + y, 0, lambda: rows_like(torch.randn(WIDTH) + 60, 1).roll(70, 0)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", STREAMS)
def test_any_stream_at_a_small_epsilon(name, autocast, device, without_codegen):
    stream, zero_rows, other = STREAMS[name]

    def function(o, gain, beta, up, x, y):
        return F.gelu(F.linear(F.layer_norm(stream(F.linear(x, o), y), (WIDTH,), gain, beta, 1e-12), up))

    model = Function(function, weight(WIDTH, WIDTH), torch.ones(WIDTH), torch.zeros(WIDTH), weight(96, WIDTH))
    report = check(
        model, rows_like(0.0, zero_rows).requires_grad_(), other(), device=device, autocast=autocast
    )
    assert rules(report).count("shift") == 2
    assert fusions(report, "forward", "mean", "mul")


def test_constant_float32_rows_are_normalised_to_exactly_zero(device, without_codegen):
    """Eager is no measure here: on the CPU, its own gradient of the gain is not zero."""

    def function(o, gain, up, x, y):
        return F.linear(F.layer_norm(F.linear(x, o) + y, (WIDTH,), gain, eps=1e-12), up).sigmoid()

    model = Function(function, weight(WIDTH, WIDTH), torch.ones(WIDTH), weight(96, WIDTH)).to(device)
    inputs = torch.zeros(ROWS, WIDTH, device=device), 50 * torch.randn(ROWS, 1).repeat(1, WIDTH).to(device)
    with recording() as report:
        compiled = torch.compile(model, backend="coda", options=options_for(device))
        found = results(model, compiled, inputs, torch.bfloat16)
    assert "shift" in rules(report)
    assert (found["output 0"] == 0.5).all() and not found["weights.1"].any()


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("disable", [[], ["fuse"]])
def test_a_gemm_whose_own_rows_are_constant(affine, disable, device):
    def function(o, gain, up, x):
        return F.linear(
            F.layer_norm(F.linear(x, o), (WIDTH,), gain if affine else None, eps=1e-12), up
        ).tanh()

    model = Function(function, weight(1, WIDTH).repeat(WIDTH, 1), torch.ones(WIDTH), weight(96, WIDTH))
    with torch.no_grad():
        assert "shift" in rules(check(model, torch.randn(ROWS, WIDTH), device=device, disable=disable))

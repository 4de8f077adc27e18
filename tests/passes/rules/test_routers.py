"""Routers that compute their scores in float32."""

import pytest
import torch
import torch.nn.functional as F
from agreement import options_for, recording, weight

TOKENS, WIDTH, EXPERTS = 264, 128, 16


def routed(x, w, other, choose=True):
    scores = F.linear(x.float(), w.float()).sigmoid()
    return scores, scores.topk(2).indices if choose else None, F.linear(x, other).tanh()


def run(function, inputs, dtype=None):
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    scores = function(*inputs)[0]
    seed = torch.linspace(-1, 1, scores.numel(), device=scores.device).sin().view_as(scores)
    return scores.detach(), *torch.autograd.grad(scores, inputs[:2], seed.to(scores.dtype))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_a_router_keeps_the_precision_of_float32(stored, device):
    x, other = (y.to(device).bfloat16() for y in (torch.randn(TOKENS, WIDTH), weight(WIDTH, WIDTH)))
    inputs = x, weight(EXPERTS, WIDTH).to(device, stored), other
    with recording() as report:
        actual = run(torch.compile(routed, backend="coda", options=options_for(device)), inputs)
    assert any("router" in rewrite.detail for rewrite in report.rewrites)
    exact = run(lambda x, w, other: [F.linear(x, w).sigmoid()], inputs, torch.float64)
    for ours, eager, truth in zip(actual, run(routed, inputs), exact):
        # The tensor cores cut off what a float32 sum would round.
        assert (ours - truth).norm() <= 1.1 * (eager - truth).norm() + 2**-19 * truth.norm()


def test_an_infinite_token_or_weight_saturates_its_scores(without_codegen):
    x, w = torch.randn(TOKENS, WIDTH).bfloat16(), weight(EXPERTS, WIDTH).bfloat16().float()
    x[3, 4], w[5, 6] = torch.inf, -torch.inf
    inputs = x, w, weight(WIDTH, WIDTH).bfloat16()
    with recording() as report:
        scores = torch.compile(routed, backend="coda", options=options_for("cpu"))(*inputs)[0]
    assert any("router" in rewrite.detail for rewrite in report.rewrites)
    torch.testing.assert_close(scores, routed(*inputs)[0], equal_nan=True)


@pytest.mark.parametrize("case", ["nothing is chosen", "float32 tokens"])
def test_other_float32_products_stay(case, without_codegen):
    def function(x, w, other):
        if case == "nothing is chosen":
            return routed(x, w, other, choose=False)
        return *routed(x.float() * 1.001, w, other.float())[:2], F.linear(x, other)

    inputs = [
        y.bfloat16() for y in (torch.randn(TOKENS, WIDTH), weight(EXPERTS, WIDTH), weight(WIDTH, WIDTH))
    ]
    with recording() as report:
        run(torch.compile(function, backend="coda", options=options_for("cpu")), inputs)
    assert report.fusions and not any("router" in rewrite.detail for rewrite in report.rewrites)

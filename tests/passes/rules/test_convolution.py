"""What hybrids are made of: short convolutions, heads folded into rows, and norms behind a mask."""

import fake_cuda
import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, recording, results, rules, weight
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

from coda_compile.ops.shifted_products import shifted_products

pytestmark = pytest.mark.usefixtures("without_codegen")
WIDTH = 32


def agrees(function, *shapes, lengths=(9,)):
    """In float32. The function takes a projection's result, and weights of these shapes."""
    model = Function(lambda w, *rest: function(F.linear(rest[-1], w), *rest[:-1]), weight(WIDTH, WIDTH))
    model.weights.extend(map(torch.randn, shapes))
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with recording() as report:
        for length in lengths:
            inputs = [torch.randn(3, length, WIDTH, requires_grad=True)]
            actual, expected = results(model, compiled, inputs), results(model, model, inputs)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return report


def convolved(x, taps, bias=None, end=None, **settings):
    return F.conv1d(x.mT, taps, bias, **{"groups": WIDTH} | settings)[..., :end]


@torch.library.custom_op("hybrids::as_stored", mutates_args=())
def as_stored(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


as_stored.register_fake(lambda x: x.new_empty(x.numel()))
FORMS = {
    "centred": lambda x, w, b: convolved(x, w[..., :3], b, padding=1),
    "dilated": lambda x, w, b: convolved(x, w, b, x.shape[1], padding=6, dilation=2),
    "not padded": lambda x, w, b: convolved(x, w),
    "cut further": lambda x, w, b: convolved(x, w, None, -5, padding=3),
    "frozen": lambda x, w, b: convolved(x, w.detach(), b, -3, padding=3),
}
NEAR_MISSES = {
    "strided": lambda x, w: convolved(x, w, stride=2).mT.contiguous() * 2,
    "in pairs of channels": lambda x, w: (
        convolved(x, w.view(WIDTH, 2, 2), groups=WIDTH // 2).mT.contiguous() * 2
    ),
    "two for each channel": lambda x, w: convolved(x, w.view(-1, 1, 2)).mT.contiguous() * 2,
    "viewed with positions last": lambda x, w: convolved(x, w).tanh().view(3, -1),
    "read by a library": lambda x, w: as_stored(convolved(x, w).detach()) * x.mean(),
    "read by a checkpointed block": lambda x, w: checkpoint(
        lambda y: y.tanh().view(3, -1), convolved(x, w), use_reentrant=False
    ),
    "returned": lambda x, w: convolved(x, w),
    "returned as a copy": lambda x, w: convolved(x, w).exp().mT.contiguous(),
    "overwritten": lambda x, w: convolved(x, w).relu_().mT.contiguous() * 2,
}


def test_a_causal_convolution_at_lengths_down_to_one():
    def causal(x, w, b):
        return F.silu(convolved(x, w, b, x.shape[1], padding=3)).mT.contiguous() * 2

    assert "convolution" in rules(agrees(causal, (WIDTH, 1, 4), WIDTH, lengths=(9, 20, 2, 1)))


@pytest.mark.parametrize("name", FORMS)
def test_other_forms(name):
    report = agrees(lambda *x: F.silu(FORMS[name](*x)).mT.contiguous() * 2, (WIDTH, 1, 4), WIDTH)
    assert "convolution" in rules(report)


def test_what_happens_before_the_slice_comes_after_the_convolution():
    def block(x, w):
        with torch.no_grad():
            y = F.conv1d((h := x.clone()).mT, w, padding=3, groups=WIDTH)
            h.mul_(2)
        return y[..., :-3].mT.contiguous() * x

    assert "convolution" in rules(agrees(block, (WIDTH, 1, 4)))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    assert "convolution" not in rules(agrees(NEAR_MISSES[name], (WIDTH, 1, 4)))


def test_inductor_stores_no_padded_or_float32_copy():
    def both_passes(x, taps, gradient):
        return torch.autograd.grad(F.silu(shifted_products(x, taps, None, [3, 0], 1)), (x, taps), gradient)

    with (mode := FakeTensorMode(shape_env=ShapeEnv())):
        inputs = [torch.empty(x, dtype=torch.bfloat16) for x in ((4, 512, 256), (256, 4), (4, 512, 256))]
    code = fake_cuda.code_of(both_passes, [x.requires_grad_() for x in inputs], mode)
    made = [line for line in code.splitlines() if "= empty_strided" in line and "(4, 51" in line]
    assert made and all("(4, 512, 256), (131072, 256, 1), torch.bfloat16" in line for line in made)


def gated_norm(x, gate, gain):
    return x * torch.rsqrt(x.square().mean(-1, True) + 1e-3) * gain * F.silu(gate)


def test_a_norm_of_heads_that_are_folded_into_rows(device):
    def block(w, o, gain, x, y):
        return F.linear(gated_norm(y.view(-1, 32), F.linear(x, w).view(-1, 32), gain).view(y.shape), o)

    model = Function(block, weight(128, 128), weight(128, 128), torch.ones(32))
    report = check(model, *(torch.randn(2, 48, 128, requires_grad=True) for _ in range(2)), device=device)
    assert fusions(report, "backward", "sum", "mul")
    assert not any("mixes" in x.reason for x in (*report.leftovers, *report.declined))


FOLDED = {
    "also read whole": lambda h: h * h.sum(-1, True).tanh() + h.flip(0),
    "less the mean over rows": lambda h: (h - h.mean(0)) * h.mean(-1, True),
    "a sum over rows": lambda h: h * h.sum(-1, True).sin() / h.square().sum(0, True),
    "a statistic without its dimension": lambda h: h * h.square().mean(-1)[:, None] + h.sum(-1, True),
    "a mask of rows": lambda h: h.masked_fill(torch.arange(len(h))[:, None] % 3 == 0, 1) * h.mean(-1, True),
}


@pytest.mark.parametrize("name", FOLDED)
def test_other_work_on_folded_heads(name):
    agrees(lambda x: FOLDED[name](x.view(-1, 8)).view(x.shape).sin())


def test_a_norm_behind_a_mask():
    def block(x, gain, w):
        mask = torch.arange(x[..., 0].numel()).view(*x.shape[:2], 1) % 3
        return F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-3) * mask, w / WIDTH**0.5).sin()

    assert "adjoint" in rules(agrees(block, WIDTH, (WIDTH, WIDTH)))

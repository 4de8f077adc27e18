"""Where the adjoint rule's statistic could lose its bits: behind a large bias, and along a learned scale."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, rules, weight

from benchmarks.harness.fp8_yardstick import Fp8Matmuls

pytestmark = pytest.mark.usefixtures("without_codegen")
ROWS, WIDTH = 256, 128


def attended(values):
    heads = values.view(2, -1, 4, 32).transpose(1, 2)
    return F.scaled_dot_product_attention(heads.detach() / 16, heads.detach() / 16, heads, is_causal=True)


# Each takes the stream, the norm's two vectors, a small weight and a large bias.
BIASED = {
    "rms": lambda h, g, b, w, bias: F.linear(F.rms_norm(h, (WIDTH,), g, 1e-6), w, bias),
    "layer": lambda h, g, b, w, bias: F.linear(F.layer_norm(h, (WIDTH,), g, b), w, bias),
    "the norm's own": lambda h, g, b, w, bias: F.linear(F.layer_norm(h, (WIDTH,), g, bias * 40), w),
}


@pytest.mark.parametrize("name", BIASED)
@pytest.mark.parametrize("min_rows", [0, 1])
@pytest.mark.parametrize("reader", [torch.sigmoid, attended])
def test_a_bias_that_dwarfs_its_projection(name, min_rows, reader, device):
    def function(o, g, b, w, bias, x):
        return reader(BIASED[name](x + x @ o, g, b, w, bias))

    vectors = torch.ones(WIDTH), torch.zeros(WIDTH)
    model = Function(
        function, weight(WIDTH, WIDTH), *vectors, weight(WIDTH, WIDTH) / 200, torch.full([WIDTH], -4.6)
    )
    report = check(model, torch.randn(ROWS, WIDTH, requires_grad=True), device=device, min_rows=min_rows)
    needs_a_second_copy = reader is attended and min_rows
    assert ("adjoint" in rules(report)) != needs_a_second_copy
    assert any("kept with its bias" in entry.reason for entry in report.declined) == bool(needs_a_second_copy)


@pytest.mark.parametrize("size", [4, 100])
def test_a_bias_that_cancels_its_projection(size, device):
    def function(up, bias, down, x):
        return F.linear(F.gelu(F.linear(F.rms_norm(x, (WIDTH,), eps=1e-6), up, bias)), down)

    up, bias = weight(WIDTH, WIDTH) + size / WIDTH, torch.full([WIDTH], -float(size))
    model = Function(function, up, bias, weight(WIDTH, WIDTH))
    x = (1 + torch.randn(ROWS, WIDTH) / 10).requires_grad_()
    assert "adjoint" in rules(check(model, x, device=device, draws=4, min_rows=1))


SCALES = {
    "of each token": lambda x, s, w: x * s,
    "of each sample": lambda x, s, w: x * s[:, :1],
    "as a divisor": lambda x, s, w: x / s,
    "in an interpolation": lambda x, s, w: torch.lerp(torch.zeros_like(x), x + x @ w, s),
    "from a gate": lambda x, s, w: x * (s * (x @ w[:, :8]).mean(-1, True).sigmoid()),
}


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_learned_scale_of_whole_rows_before_a_norm(name, is_fp8, device):
    """The norm nearly undoes it, so its gradient is far below the rounding of a GEMM."""

    def function(scale, gain, up, x, positions):
        h = SCALES[name](x, scale, up.detach()) + positions / 16
        return F.gelu(F.rms_norm(h, (WIDTH,), gain, 1e-6) @ up)

    model = Function(function, torch.ones(16, 16, 1), torch.ones(WIDTH), weight(WIDTH, WIDTH))
    inputs = [lambda: torch.randn(16, 16, WIDTH)] * 2
    in_fp8 = {"precision": "fp8", "fp8_forward": True, "yardstick": Fp8Matmuls(8)}
    settings = in_fp8 if is_fp8 else {"autocast": True}
    report = check(model, *inputs, device=device, draws=4, **settings)
    assert "scale" in rules(report)
    assert any("learned scale" in entry.reason for entry in report.declined)


@pytest.mark.parametrize(("factor", "is_learned"), [(0.7, False), (-2.0, False), (0.0, False), (0.7, True)])
def test_a_stored_number_that_scales_the_stream(factor, is_learned):
    """As Gemma 4 has after each layer."""

    def function(learned, gain, down, up, x, constant):
        h = (x + F.linear(x, down)) * (learned if is_learned else constant)
        return F.gelu(F.rms_norm(h, (WIDTH,), gain, 1e-3) @ up) + h

    weights = torch.tensor(factor), torch.ones(WIDTH), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH)
    inputs = lambda: torch.randn(ROWS, WIDTH), torch.full((1,), factor)
    assert "adjoint" in rules(check(Function(function, *weights), *inputs, draws=4, min_rows=1))

"""The q, k and v launch with RoPE in its many forms, and the rotation rule."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, rules, weight
from rotations import (
    assert_one_launch_and_one_pass,
    attention,
    by_halves,
    half_split,
    inputs,
    interleaved,
    pairs_in_float32,
    partial,
)


@pytest.mark.parametrize("rotate", [half_split, by_halves, interleaved, pairs_in_float32, partial])
def test_pairings(rotate, device):
    report = check(attention(rotate), *inputs(), device=device, min_rows=1)
    assert_one_launch_and_one_pass(report)
    assert rules(report).count("rotation") == 2


@pytest.mark.parametrize("form", [{"merged": True}, {"merged": True, "qk_norm": True}], ids=str)
def test_projections(form, device, without_codegen):
    report = check(attention(half_split, **form), *inputs(per_sample=True), device=device, min_rows=1)
    assert_one_launch_and_one_pass(report)
    assert "merged" in rules(report)


@pytest.mark.parametrize("form", [{}, {"merged": True, "qk_norm": True}], ids=str)
@pytest.mark.parametrize("min_rows", [0, 1])
def test_projections_with_biases(form, min_rows, device, without_codegen):
    """The statistic needs them without their biases, and attention keeps them with."""
    model = attention(half_split, bias=True, **form)
    report = check(model, *inputs(per_sample=True), device=device, min_rows=min_rows)
    assert len(fusions(report, "forward", "cat", "add")) == 1
    assert ("adjoint" in rules(report)) == (min_rows == 0)
    assert "rotation" not in rules(report)


def test_a_backward_that_is_not_the_adjoint_keeps_the_unrotated_result():
    class Scrambled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cos, sin):
            ctx.save_for_backward(cos, sin)
            return half_split(x, cos, sin)

        @staticmethod
        def backward(ctx, gradient):
            return half_split(gradient, *ctx.saved_tensors), None, None

    report = check(attention(Scrambled.apply), *inputs())
    assert "rotation" not in rules(report)
    assert report.fusions


def test_tables_that_need_gradients(without_codegen):
    x, cos, sin = inputs()
    report = check(attention(half_split), x, cos.requires_grad_(), sin.requires_grad_())
    assert any("cat" in fusion.ops for fusion in report.fusions)


def test_a_partial_rotation_that_joins_two_types(without_codegen):
    def function(w, x, cos):
        q = F.linear(x, w).unflatten(1, (2, 64))
        return torch.cat([q[..., :16] * cos.float(), q[..., 16:]], -1).to(x.dtype)

    report = check(Function(function, weight(128, 64)), torch.randn(72, 64), torch.randn(72, 1, 16))
    assert fusions(report, "forward", "cat")

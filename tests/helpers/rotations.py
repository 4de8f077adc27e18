"""Ways to write RoPE, and attention around them."""

import torch
import torch.nn.functional as F
from agreement import Function, rules, weight

BATCH, SEQUENCE, WIDTH, HEAD = 2, 24, 128, 32
HEADS = (4, 2, 2)


def half_split(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat((cos, cos), -1) + torch.cat((-second, first), -1) * torch.cat((sin, sin), -1)


def by_halves(x, cos, sin):
    first, second = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return torch.cat([first * cos + second * sin, first * (-sin) + second * cos], -1)


def interleaved(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def pairs_in_float32(x, cos, sin):
    pairs = x.float().unflatten(-1, (-1, 2))
    even, odd = pairs[..., 0], pairs[..., 1]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2).type_as(x)


def partial(x, cos, sin):
    quarter = HEAD // 4
    return torch.cat(
        (half_split(x[..., : HEAD // 2], cos[..., :quarter], sin[..., :quarter]), x[..., HEAD // 2 :]), -1
    )


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attention(rotate, merged=False, bias=False, qk_norm=False, attend=causal):
    widths = [count * HEAD for count in HEADS]

    def function(gain, head_gain, *rest):
        *parameters, x, cos, sin = rest
        normed = F.rms_norm(x, (WIDTH,), gain, 1e-6)
        count = 1 if merged else 3
        projected = [
            F.linear(normed, parameters[i], parameters[count + i] if bias else None) for i in range(count)
        ]
        q, k, v = (
            z.unflatten(2, (-1, HEAD)) for z in (projected[0].split(widths, 2) if merged else projected)
        )
        if qk_norm:
            q, k = (F.rms_norm(z, (HEAD,), head_gain, 1e-6) for z in (q, k))
        q, k, v = rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin), v.transpose(1, 2)
        return attend(q, k, v)

    sizes = [sum(widths)] if merged else widths
    parameters = [weight(size, WIDTH) for size in sizes] + [torch.zeros(size) for size in sizes if bias]
    return Function(function, torch.ones(WIDTH), torch.ones(HEAD), *parameters)


def inputs(per_sample=False, length=SEQUENCE):
    angles = torch.randn(BATCH if per_sample else 1, 1, length, HEAD // 2) * 3
    return torch.randn(BATCH, length, WIDTH, requires_grad=True), angles.cos(), angles.sin()


def assert_one_launch_and_one_pass(report):
    (launch,) = [fusion for fusion in report.fusions if fusion.phase == "forward"]
    assert len(launch.program.sections) == 3
    assert "cat" in launch.ops
    assert "adjoint" in rules(report)
    # The norm itself follows no GEMM here.
    assert not any("cat" in leftover.ops for leftover in report.leftovers if leftover.phase == "forward")
    (backward,) = [leftover for leftover in report.leftovers if leftover.phase == "backward"]
    assert backward.kernel

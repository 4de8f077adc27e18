"""When a merged projection is split, and when it stays whole."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, rules, weight

from coda_compile.api.explaining import explain_without_running

SEQUENCE, WIDTH, HEAD = 24, 128, 32


def block(before_attention=lambda q: q):
    def function(gain, shift, qkv, bias, x):
        merged = F.linear(F.layer_norm(x, (WIDTH,), gain, shift), qkv, bias)
        q, k, v = (part.unflatten(2, (-1, HEAD)).transpose(1, 2) for part in merged.chunk(3, 2))
        return F.scaled_dot_product_attention(before_attention(q), k, v, is_causal=True)

    vectors = torch.ones(WIDTH), torch.zeros(WIDTH)
    return Function(function, *vectors, weight(3 * WIDTH, WIDTH), torch.zeros(3 * WIDTH))


def split_phases(report):
    return [rewrite.phase for rewrite in report.rewrites if rewrite.rule == "merged"]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_small_one_that_only_attention_reads_stays_whole_and_still_fuses(autocast, device):
    x = torch.randn(2, SEQUENCE, WIDTH, requires_grad=True)
    report = check(block(), x, device=device, autocast=autocast, min_rows=1)
    assert not split_phases(report)
    assert "stays merged" in str(report)
    assert {"scale", "shift", "adjoint"} <= set(rules(report))
    assert fusions(report, "forward", "mul")
    assert fusions(report, "backward", "sum")


def test_it_stays_whole_at_the_size_of_gpt2s_on_eight_sequences():
    x = torch.empty(8 * 1024 * 2304 // (SEQUENCE * 3 * WIDTH), SEQUENCE, WIDTH, requires_grad=True)
    report = explain_without_running(block(), in_float32(min_rows=1))(x)
    assert not split_phases(report)
    assert "stays merged" in str(report)


@pytest.mark.parametrize(
    ("model", "batch", "min_rows"),
    [(block, 4096, 1), (lambda: block(torch.tanh), 2, 1), (block, 2, 0)],
    ids=["large", "a part has an epilogue", "whatever is legal"],
)
def test_others_are_split_in_both_passes(model, batch, min_rows):
    x = torch.empty(batch, SEQUENCE, WIDTH, requires_grad=True)
    report = explain_without_running(model(), in_float32(min_rows=min_rows))(x)
    assert split_phases(report) == ["forward", "backward"]

"""When a merged projection is split, and when it stays whole."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, rules, saved_bytes, weight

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
    assert {"scale", "shift"} <= set(rules(report))
    assert "kept with its bias" in str(report)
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


HEADS = WIDTH // HEAD
# Each gives q, k and v as [batch, heads, sequence, head] from [batch, sequence, 3 * width].
SPELLINGS = {
    "unbind": lambda z: (x.transpose(1, 2) for x in z.unflatten(2, (3, HEADS, HEAD)).unbind(-3)),
    "permute and index": lambda z: [
        z.unflatten(2, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)[i] for i in (0, 1, -1)
    ],
    "permute and unbind": lambda z: z.unflatten(2, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4).unbind(),
    "ranges of heads": lambda z: z.unflatten(2, (-1, HEAD)).transpose(1, 2).split([8, 2, 2], 1),
    "head by head": lambda z: z.unflatten(2, (HEADS, -1)).transpose(1, 2).chunk(3, -1),
    "group by group": lambda z: (
        x.flatten(2, 3).transpose(1, 2) for x in z.unflatten(2, (2, 6, HEAD)).split([4, 1, 1], 3)
    ),
    "with a part unused": lambda z: z.unflatten(2, (3, 4 * HEAD)).transpose(1, 2).chunk(4, -1)[1:],
}


def rotated(x):
    angles = torch.arange(x.shape[2], device=x.device)[:, None] / torch.arange(1, HEAD + 1, device=x.device)
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


def attention(spelling, is_stored_transposed=False):
    def function(gain, qkv, bias, x):
        normed = F.rms_norm(x, (WIDTH,), gain, 1e-6)
        q, k, v = spelling(F.linear(normed, qkv.T if is_stored_transposed else qkv, bias))
        return F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)

    qkv = weight(3 * WIDTH, WIDTH)
    return Function(
        function,
        torch.ones(WIDTH),
        qkv.T.contiguous() if is_stored_transposed else qkv,
        torch.zeros(3 * WIDTH),
    )


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.usefixtures("without_codegen")
def test_rope_fuses_however_the_parts_are_taken(name, device):
    x = torch.randn(3, SEQUENCE, WIDTH, requires_grad=True)
    report = check(attention(SPELLINGS[name]), x, device=device, draws=4)
    assert split_phases(report) == ["forward", "backward"]
    (fusion,) = fusions(report, "forward", "cat")
    assert fusion.ops.count("cat") == 2 and "adjoint" in rules(report)


@pytest.mark.parametrize("name", ["permute and index", "head by head"])
def test_parts_of_a_transposed_weight_under_autocast_and_dynamic_shapes(name, device):
    x = torch.randn(3, SEQUENCE, WIDTH, requires_grad=True)
    model = attention(SPELLINGS[name], is_stored_transposed=True)
    report = check(model, x, device=device, autocast=True, draws=4, compile={"dynamic": True})
    assert split_phases(report) == ["forward", "backward"]


@pytest.mark.usefixtures("without_codegen")
def test_a_regrouped_weight_is_not_saved():
    x = torch.randn(2, SEQUENCE, WIDTH, requires_grad=True)
    kept = []
    for model in attention(SPELLINGS["head by head"]), attention(SPELLINGS["unbind"]):
        kept.append(saved_bytes(model, torch.compile(model, backend="coda", options=in_float32()), x))
    assert kept[0] == kept[1]


def test_a_weight_is_not_regrouped_for_few_rows():
    x = torch.empty(2, SEQUENCE, WIDTH, requires_grad=True)
    report = explain_without_running(attention(SPELLINGS["head by head"]), in_float32(min_rows=1))(x)
    assert not split_phases(report) and "regrouping its weight" in str(report)


def test_the_halves_of_a_head_stay_in_one_epilogue():
    def function(w, x):
        first, second = F.linear(x, w).unflatten(2, (HEADS, HEAD)).chunk(2, -1)
        return torch.cat([first - second, first * second], -1)

    model, x = Function(function, weight(WIDTH, WIDTH)), torch.empty(2, SEQUENCE, WIDTH, requires_grad=True)
    report = explain_without_running(model, in_float32())(x)
    assert not split_phases(report) and fusions(report, "forward", "cat")

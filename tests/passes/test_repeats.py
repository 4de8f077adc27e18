"""Repeated blocks compile once, with the fusions and the results of the whole graph."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, options_for, planned, results, rules
from language_models import Loss, causal_model, padded, tokens

import coda_compile

DEPTH = 6


def shared(report):
    """How many blocks each repeated graph serves."""
    return sorted(int(x.detail.split()[0]) for x in report.rewrites if x.rule == "repeats")


def stock(family="Llama", depth=DEPTH, **changes):
    return Loss(causal_model(family, num_hidden_layers=depth, attn_implementation="sdpa", **changes).train())


def test_padded_batches_of_three_sizes_through_inductor(device):
    sizes = iter([(2, 72), (3, 40), (4, 56)])
    model = stock(tie_word_embeddings=True)
    report = check(model, lambda: padded(tokens(*next(sizes))), device=device, draws=3)
    assert shared(report) == [DEPTH - 1] * 2  # for the first sizes, and for all others
    assert rules(report).count("flash") == 2 * DEPTH


def launches(report):
    return Counter((x.phase, x.formula, *x.modules) for x in report.fusions)


@pytest.mark.parametrize(("family", "changes"), [("Qwen3", {}), ("GPT2", {"attn_pdrop": 0.0})])
def test_no_fusion_is_lost_and_no_more_is_saved(family, changes):
    model, batch = stock(family, **changes).bfloat16(), tokens(4, 128)
    model.model.loss_type = "ForCausalLM"
    cut, whole = planned(model, batch, min_rows=0), planned(model, batch, min_rows=0, disable=["repeats"])
    assert shared(cut) == [DEPTH - 1] and not shared(whole)
    assert launches(cut) == launches(whole)
    assert sum(x.bytes for x in cut.saved) <= 1.01 * sum(x.bytes for x in whole.saved)


@pytest.mark.parametrize(("width", "depth", "expected"), [(64, 12, []), (64, 20, [3]), (8192, 8, [7])])
def test_blocks_whose_kernels_would_not_hide_a_cut_are_grouped(width, depth, expected):
    weights = [torch.empty(width, width, dtype=torch.bfloat16)] * depth
    with torch.no_grad():
        report = planned(lambda x: blocks(x * 2, weights), torch.empty(32, 128, width, dtype=torch.bfloat16))
    assert shared(report) == expected


def test_layers_of_two_kinds_under_autocast(device, without_codegen):
    kinds = ["sliding_attention", "full_attention"] * 4
    model = stock("Qwen3", len(kinds), use_sliding_window=True, sliding_window=16, layer_types=kinds)

    class Narrow(torch.nn.Module):
        def forward(self, ids):
            with torch.autocast(device, torch.bfloat16, enabled=self.model.model.dtype == torch.bfloat16):
                return self.model(ids)

    (outer := Narrow()).model = model
    report = check(outer, tokens(2, 40), device=device)
    assert shared(report) == [3, 4]
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 3


def test_checkpointed_blocks(device, without_codegen):
    model = stock()
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    report = check(model, tokens(2, 40), device=device)
    assert shared(report)[-1] >= DEPTH - 2
    assert fusions(report, "backward", "exp", module="up_proj")


@pytest.mark.quick
@pytest.mark.parametrize("setting", [{"triton.cudagraphs": True}, {"coda.disable": ["repeats"]}])
def test_what_needs_the_whole_graph_gets_it(setting):
    def stack(x, weights):
        for w in weights:
            x = x + F.scaled_dot_product_attention(*[x @ w] * 3)
        return x

    inputs = torch.randn(2, 2, 16, 32).bfloat16(), [torch.randn(32, 32).bfloat16() for _ in range(DEPTH)]
    assert shared(coda_compile.explain(stack, options_for("cpu"))(*inputs))
    assert not shared(coda_compile.explain(stack, options_for("cpu") | setting)(*inputs))


def blocks(x, weights, beside=lambda x: x):
    for w in weights:
        q = (beside(x) @ w).unflatten(-1, (2, -1)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2) / 2
    return x


def logged(x, weights, b):
    """The statistic's gradient would be 0 * inf."""
    logs = []

    def log(x):
        logs.append((x * (b[..., :1] > 0)).square().mean(-1).sqrt().mean())
        return x

    return blocks(x, weights, log) + torch.stack(logs).detach().sum()


def written_once(x, weights, b):
    b[:] = x @ weights[0]
    return blocks(x, weights, lambda x: x + b)


def across(make, use):
    """`make(x, w, b)` is made before the blocks, and goes to `use(y, made, b)` after them."""

    def function(x, weights, b):
        made = make(x, weights[0], b)
        return use(blocks(x, weights[1:]), made, b)

    return function


def hooked_late(x, weights, b):
    y = blocks(first := x * 2, weights)
    first.register_hook(lambda gradient: gradient * 3)
    return y


CROSSINGS = {
    "a logged statistic": logged,
    "an input that is written": written_once,
    "a late hook": hooked_late,
    "only detached": across(lambda x, w, b: x @ w, lambda y, t, b: y + t.detach()),
    "only its type": across(lambda x, w, b: x @ w, lambda y, t, b: y.double().type_as(t)),
    "written by foreach": across(lambda x, w, b: b[:1], lambda y, t, b: (torch._foreach_mul_([t], 2), y)[1]),
    "written through data": across(lambda x, w, b: b.view(-1), lambda y, t, b: y + b.data.mul_(2) * t[0]),
    "transposed": across(lambda x, w, b: (x * 2).mT, lambda y, t, b: y + t.mT.view(-1).view_as(y)),
    "a view without gradients": across(
        torch.no_grad()(lambda x, w, b: w.view(-1)), lambda y, t, b: y * t[:16]
    ),
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_what_a_cut_would_change_does_not_cross_one(name, without_codegen):
    model = Function(
        lambda *given: CROSSINGS[name](given[-2], given[:-2], given[-1]), *torch.randn(7, 16, 16) / 6
    )
    x, b = torch.randn(2, 8, 16, requires_grad=True), torch.randn(2, 8, 16)
    found = []
    for call in (model, torch.compile(model, backend="coda", options=in_float32())):
        found.append((results(model, call, [x, own := b.clone()]), own))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_packed_blocks_must_be_longer_to_be_cut(monkeypatch):
    model, batch = stock().bfloat16(), padded(tokens(4, 128))
    rows = int(batch["attention_mask"].sum())
    block = 2 * rows * sum(x.numel() for x in model.model.model.layers[0].parameters())
    monkeypatch.setattr("coda_compile.passes.cost._FLOPS_THAT_HIDE_A_CUT", block / 2)
    assert not shared(planned(model, batch))
    assert shared(planned(model, batch, disable=["padding"])) == [DEPTH - 1]

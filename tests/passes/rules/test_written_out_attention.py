"""Attention that is spelled as two products around a softmax."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Errors,
    Function,
    check,
    in_float32,
    options_for,
    planned,
    recording,
    results,
    rules,
    weight,
)
from graph_parts import hide, later, with_sinks
from language_models import LAYERS, VOCABULARY, Loss, causal_model, padded, tokens

pytestmark = pytest.mark.usefixtures("without_codegen", "without_flash")
HEADS, SIZE, LOWEST = 2, 16, torch.finfo(torch.float32).min


def eager_attention(family, **changes):
    model = causal_model(family, attn_implementation="eager", **changes).train()
    model.loss_type = "ForCausalLM"
    return Loss(model)


@pytest.mark.parametrize(
    ("family", "changes"), [("Llama", {}), ("GPT2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0})]
)
def test_a_stock_decoder(family, changes, device):
    report = check(eager_attention(family, **changes), tokens, device=device, draws=3, min_rows=1)
    assert rules(report).count("attention") == rules(report).count("causal") == LAYERS
    assert not [x for x in report.leftovers if "softmax" in x.idioms and "attn" in x.module]


def fused_with_sinks(module, query, key, value, mask, scaling, **unused):
    """torch's own fused kernel, to which a sink is one more key, whose value is zero."""
    sinks = module.sinks.view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    bias = torch.cat([mask.expand(-1, query.shape[1], -1, -1), sinks], -1)
    key, value = (
        F.pad(x, (0, 0, 0, 1)).repeat_interleave(module.num_key_value_groups, 1) for x in (key, value)
    )
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scaling).transpose(1, 2), None


@pytest.mark.parametrize("where", ["right", "left"])
def test_sinks_under_windows_and_padding_at_three_sizes(where, device):
    sizes = iter([(2, 136), (3, 40), (4, 56)])
    model = eager_attention(
        "GptOss", num_local_experts=2, num_experts_per_tok=2, intermediate_size=32, sliding_window=24
    )
    # A GPU's kernel rounds as torch's does, and not as the formula that is written out.
    source = "transformers.models.gpt_oss.modeling_gpt_oss.eager_attention_forward"
    yardstick = mock.patch(source, fused_with_sinks) if device == "cuda" else None
    report = check(
        model, lambda: padded(tokens(*next(sizes)), where), device=device, draws=3, yardstick=yardstick
    )
    assert rules(report).count("attention") == 2 * LAYERS  # for the first sizes, and for all others


def test_checkpointing_under_autocast(device):
    model = eager_attention("Llama")
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert rules(check(model, tokens, device=device, draws=3, autocast=True)).count("attention") == LAYERS


def test_an_encoder_is_as_close_as_under_sdpa(device):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=VOCABULARY, attn_implementation="eager")
    model, errors = Loss(transformers.BertForMaskedLM(config).eval()).to(device, torch.bfloat16), Errors()
    fused, wide = copy.deepcopy(model), copy.deepcopy(model).float()
    fused.model.set_attn_implementation("sdpa")
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    with recording() as report:
        for batch in ([tokens().to(device)] for _ in range(8)):
            errors.add(
                results(model, compiled, batch), results(fused, fused, batch), results(wide, wide, batch)
            )
    errors.assert_close_enough()
    assert rules(report).count("attention") == 1


def without_gradients(s, sink, real):
    with torch.no_grad():
        return s.softmax(-1)


# Each makes weights from the scores, a number for each head, and which keys are real. The first key is not.
FUSED = {
    "no mask": lambda s, sink, real: F.softmax(s / 4, dim=-1),
    "filled": lambda s, sink, real: hide(0.5 * s * 0.5).softmax(3),
    "filled with the lowest number": lambda s, sink, real: hide(s, LOWEST).softmax(-1),
    "padding": lambda s, sink, real: torch.softmax(s.masked_fill(~real, -math.inf), -1),
    "added": lambda s, sink, real: (torch.where(real, 0, -math.inf) + s).float().softmax(-1),
    "less the maximum": lambda s, sink, real: (s - s.amax(-1, keepdim=True).detach()).softmax(-1),
    "one row of a mask": lambda s, sink, real: s.masked_fill(~real[0, 0, 0], -math.inf).softmax(-1),
    "a huge sink": lambda s, sink, real: with_sinks(hide(s), sink - LOWEST),
    "dropout that is off": lambda s, sink, real: F.dropout(s.softmax(-1), 0.5, False),
    "sinks": lambda s, sink, real: with_sinks(hide(s), sink),
    "sinks, and queries that see no key": lambda s, sink, real: with_sinks(
        s + torch.where(real & ~later(s), 0, LOWEST), sink
    ),
}
NEAR_MISSES = {
    "over the queries": lambda s, sink, real: s.softmax(2),
    "a bias": lambda s, sink, real: (s + sink.view(-1, 1, 1) * later(s)).softmax(-1),
    "a boolean is added": lambda s, sink, real: (s + later(s)).softmax(-1),
    "a mild penalty": lambda s, sink, real: hide(s, -2.0).softmax(-1),
    "queries that see no key": lambda s, sink, real: s.masked_fill(later(s) | ~real, LOWEST).softmax(-1),
    "two masks": lambda s, sink, real: (
        hide(s).masked_fill(~real & ~later(s).T.logical_not(), -math.inf).softmax(-1)
    ),
    "a reciprocal": lambda s, sink, real: (2 / (s.abs() + 1)).softmax(-1),
    "a negative scale": lambda s, sink, real: (s * -0.5).softmax(-1),
    "a learned scale": lambda s, sink, real: (s * sink[0]).softmax(-1),
    "a softcap": lambda s, sink, real: ((s / 2).tanh() * 2).softmax(-1),
    "scaled weights": lambda s, sink, real: s.softmax(-1) * 2,
    "masked weights": lambda s, sink, real: hide(s.softmax(-1), 0),
    "less the columns' maximum": lambda s, sink, real: (s - s.amax(2, keepdim=True)).softmax(-1),
    "less the place of the maximum": lambda s, sink, real: (s - s.max(-1, keepdim=True).indices.mT).softmax(
        -1
    ),
    "the first key is dropped": lambda s, sink, real: with_sinks(hide(s), sink, lambda p: p[..., 1:]),
    "detached": lambda s, sink, real: s.detach().softmax(-1),
    "without gradients": without_gradients,
}


def attention(weights, ends=lambda y, p: y.transpose(1, 2).contiguous()):
    def function(w, sink, x, real):
        q, k, v = (x @ w).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        p = weights(q @ k.mT, sink, real[:, None, None])
        return ends(p @ v, p)

    return Function(function, weight(32, 3 * HEADS * SIZE), torch.randn(HEADS))


def compiled_alike(model):
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with recording() as report:
        for batch, length in [(2, 24), (3, 40), (4, 33)]:
            real = (torch.rand(batch, length) < 0.8).index_fill(1, torch.tensor(0), False)
            inputs = [torch.randn(batch, length, 32, requires_grad=True), real]
            torch.testing.assert_close(
                results(model, compiled, inputs), results(model, model, inputs), rtol=1e-3, atol=1e-4
            )
    return report


@pytest.mark.parametrize("name", FUSED | NEAR_MISSES)
def test_spellings_and_near_misses(name):
    report = compiled_alike(attention((FUSED | NEAR_MISSES)[name]))
    assert rules(report).count("attention") == 2 * (name in FUSED)


def test_weights_that_are_returned_stay_and_the_report_says_why():
    report = compiled_alike(attention(FUSED["filled"], lambda y, p: (y, p)))
    assert "attention" not in rules(report)
    assert any("weights are also used elsewhere" in x.reason for x in report.declined)


@pytest.mark.parametrize("name", ["filled", "sinks"])
def test_the_result_keeps_its_strides_and_may_be_overwritten(name):
    assert "attention" in rules(compiled_alike(attention(FUSED[name], lambda y, p: y.mul_(2).view(-1))))


def test_copies_of_the_result_stay_apart():
    def ends(y, p):
        first, second = (y.transpose(1, 2).contiguous() for _ in range(2))
        return first.mul_(2) + second

    assert "attention" in rules(compiled_alike(attention(FUSED["filled"], ends)))


def test_keys_that_are_turned_without_gradients_get_none():
    def function(w, v, x):
        q, k = (x @ w)[:, None], (x @ v)[:, None]
        with torch.no_grad():
            keys = k.transpose(2, 3)
        return (q @ keys / 8).softmax(-1) @ q

    compiled_alike(Function(lambda w, v, x, real: function(w, v, x), weight(32, 32), weight(32, 32)))


def test_a_key_that_changes_between_the_products():
    def function(w, x):
        q, k = (x @ w)[:, None], x[:, None].clone()
        scores = q.detach() @ k.detach().transpose(2, 3)
        k.mul_(2)
        return scores.softmax(-1) @ q

    report = planned(Function(function, weight(32, 32)).bfloat16(), torch.randn(2, 24, 32).bfloat16())
    assert any("changes between its two products" in x.reason for x in report.declined)


@pytest.mark.quick
@pytest.mark.parametrize("trains", [True, False])
def test_a_softmax_over_the_queries_is_no_attention(trains, without_codegen):
    """As in slot attention. Inductor's own patterns would take it."""

    def slots(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(2) @ v

    operands = [torch.randn(2, 2, 16, 16, requires_grad=trains) for _ in range(3)]
    runs = slots(*operands), torch.compile(slots, backend="coda", options=options_for("cpu"))(*operands)
    torch.testing.assert_close(*runs)
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), operands) for x in runs))

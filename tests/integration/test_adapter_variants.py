"""peft's other adapters in a prepared model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Errors,
    Function,
    QuickMatmuls,
    check,
    fusions,
    options_for,
    randomized,
    recording,
    results,
    rules,
    weight,
)
from experts import EXPERTS, stock_model
from interpreting import interpret
from language_models import Loss, causal_model, padded, tokens
from torch.utils.checkpoint import checkpoint

import coda_compile
from coda_compile import backend
from coda_compile.api.dry_runs import eager_copy

peft = pytest.importorskip("peft")


def agrees_in_one_graph(base, **settings):
    config = peft.LoraConfig(lora_alpha=12, init_lora_weights=False, **settings)
    eager = Loss(peft.get_peft_model(randomized(base).bfloat16(), config)).train()
    ours, wide, errors = copy.deepcopy(eager), copy.deepcopy(eager).float(), Errors()
    coda_compile.prepare(ours.model, options_for("cpu", min_rows=1))
    counts, weights = torch._dynamo.utils.counters["stats"], dict(ours.named_parameters())
    counts.clear()
    with recording() as report:
        for size in (3, 40), (4, 25), (2, 70):
            inputs = [padded(tokens(*size))]
            with QuickMatmuls():
                expected = results(eager, eager, inputs, torch.bfloat16)
            errors.add(results(ours, ours, inputs, torch.bfloat16), expected, results(wide, wide, inputs))
    errors.assert_close_enough()
    assert counts["unique_graphs"] == 1 and "padding" in rules(report)
    assert all(x is weights[name] for name, x in ours.named_parameters())
    return report


def test_dora(without_codegen, monkeypatch):
    monkeypatch.setattr(backend, "compile_fx_inner", lambda graph, *x, **_: interpret(eager_copy(graph), *x))
    base = causal_model("Llama", num_hidden_layers=1, attn_implementation="sdpa")
    report = agrees_in_one_graph(base, target_modules=["v_proj", "gate_proj"], use_dora=True)
    assert fusions(report, "forward", "exp", module="mlp")


def test_lora_on_experts(without_codegen):
    """Every token goes to all experts, so that no rounding changes its route."""
    settings = {"experts_implementation": "grouped_mm", "num_experts_per_tok": EXPERTS}
    base = stock_model("Qwen3Moe", attn_implementation="sdpa", **settings)
    names = ["experts.gate_up_proj", "experts.down_proj", "q_proj.weight"]
    report = agrees_in_one_graph(base, target_modules=[], target_parameters=names)
    assert fusions(report, "forward", "exp", module="experts")


def test_checkpointed_dropout_with_a_derived_size():
    """As on packed rows. The backward pass has the forward's mask."""

    def step(x):
        return checkpoint(lambda rows: F.dropout(rows.exp(), 0.5), x.flatten(0, 1), use_reentrant=False)

    x = torch.randn(3, 5, 16, requires_grad=True)
    result = torch.compile(step, backend="coda", options=options_for("cpu"), dynamic=True)(x)
    result.sum().backward()
    assert result.any() and not result.all()
    torch.testing.assert_close(x.grad.flatten(0, 1), result)


@pytest.mark.parametrize("is_own_input", [True, False])
def test_a_float32_sum_is_rounded_only_with_an_adapter_of_its_own_input(is_own_input, without_codegen):
    def function(w, a, b, x, other):
        return (F.linear(x, w).float() + F.linear(F.linear(x if is_own_input else other, a), b) * 2).sin()

    model = Function(function, weight(128, 64), weight(8, 64), weight(128, 8))
    assert ("adapters" in rules(check(model, torch.randn(96, 64), torch.randn(96, 64)))) == is_own_input

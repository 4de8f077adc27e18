"""Several backward passes over one forward pass. Inductor's own code runs, which overwrites saved tensors."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, options_for, randomized, recording, rules, weight
from language_models import causal_model, padded, tokens

import coda_compile


def assert_repeats(loss, weights):
    weights = [x for x in weights if x.requires_grad]
    first, *later = (torch.autograd.grad(loss, weights, retain_graph=keeps) for keeps in (True, True, False))
    assert all(x.any() for x in first)
    for gradients in later:  # attention and the embedding may add with atomics
        assert all((x - y).norm() <= 0.01 * y.norm() for x, y in zip(gradients, first))


def mlp(device, end=lambda x: x):
    def function(up, down, x):
        return end(F.linear(F.silu(F.linear(x, up)), down).square())

    model = Function(function, weight(64, 64), weight(64, 64)).to(device, torch.bfloat16)
    return model, torch.randn(32, 64).to(device, torch.bfloat16)


@pytest.mark.parametrize("end", [torch.sum, pytest.param(lambda x: x[:, :8], id="view")])
def test_after_an_ordinary_step(end, device):
    model, x = mlp(device, end)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    compiled(x).sum().backward()
    assert_repeats(compiled(x).sum(), model.parameters())


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["coda", "inductor"])
def test_a_cached_graph_that_overwrites_is_not_taken_for_one_that_does_not(backend, device):
    model, x = mlp(device)
    options = options_for(device)
    options = options if backend == "coda" else coda_compile.inductor_options(options)
    compiled = torch.compile(model, backend=backend, options=options)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        compiled(x).sum().backward()
        torch.compiler.reset()
        assert_repeats(compiled(x).sum(), model.parameters())


@pytest.mark.parametrize("setup", ["plain", "checkpointed"])
def test_a_prepared_model_on_padded_rows(setup, device):
    model = randomized(causal_model("Llama", attn_implementation="sdpa")).to(device, torch.bfloat16).train()
    if setup == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    coda_compile.prepare(model, options_for(device, low_memory_loss=setup == "checkpointed"))
    batch = {name: x.to(device) for name, x in padded(tokens(4, 48)).items()}
    with recording() as report:
        assert_repeats(model(**batch).loss, model.parameters())
    assert "padding" in rules(report)

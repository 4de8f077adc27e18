"""`activation_memory_budget`."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, recording, rules, saved_bytes
from language_models import Loss, causal_model, tokens
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx


def budget(share):
    return torch._functorch.config.patch(activation_memory_budget=share)


def inductor_without_codegen(graph, inputs):
    """Its passes and its partitioner, with none of our code."""
    return compile_fx(graph, inputs, lambda half, *unused, **settings: make_boxed_func(half))


@pytest.mark.parametrize("share", [0.0, 0.2, 0.5, 0.9])
def test_no_more_is_kept_than_under_inductor(share, device, without_codegen):
    model, batch = Loss(causal_model("Llama", vocab_size=256)), tokens(vocabulary=256).to(device)
    with budget(share):
        report = check(model, batch, device=device)
        ours = saved_bytes(model, torch.compile(model, backend="coda", options=options_for(device)), batch)
        assert ours <= saved_bytes(model, torch.compile(model, backend=inductor_without_codegen), batch)
    assert "scale" in rules(report)
    assert fusions(report, "backward", "mul")


@pytest.mark.parametrize("share", [0.0, 0.01, 0.3])
@pytest.mark.parametrize("fallback_random", [False, True])
def test_dropout_has_one_mask_both_ways(share, fallback_random, device):
    def function(w, v, x):
        return F.linear(F.dropout(F.linear(x, w), 0.5), v)

    model = Function(function, torch.eye(64), torch.eye(64)).to(device, torch.bfloat16)
    x = torch.ones(256, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    options = options_for(device) | {"fallback_random": fallback_random}
    with budget(share), recording() as report:
        output = torch.compile(model, backend="coda", options=options)(x)
        output.sum().backward()
    assert report.fusions
    assert 0.4 < (output == 0).float().mean() < 0.6
    assert torch.equal(x.grad, output)
    assert torch.equal(model.weights[1].grad[0], output.sum(0))

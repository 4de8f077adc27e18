"""The backward pass makes no choice again: each token trains the experts that it went to."""

import functools

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, options_for, recording, saved_bytes, weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

ROWS, WIDTH, EXPERTS = 4096, 128, 32
CHOOSERS = {
    "top-k": lambda s: torch.zeros_like(s).scatter(1, s.topk(4).indices, 1),
    "sort": lambda s: torch.zeros_like(s).scatter(1, s.argsort(1)[:, -4:], 1),
    "argmax": lambda s: F.one_hot(s.argmax(1), EXPERTS).to(s.dtype),
    "max": lambda s: F.one_hot(s.max(1).indices, EXPERTS).to(s.dtype),
    "rounded": lambda s: (s * 12).clamp(max=1).round().detach(),
    "threshold": lambda s: (s > 0.04).to(s.dtype),
}
SAVING_GEMMS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
SETUPS = {
    "plain": ({}, None, 1.0),
    "checkpointed": ({}, {}, 1.0),
    "selective": ({}, {"context_fn": SAVING_GEMMS}, 1.0),
    "a budget": ({}, None, 0.2),
    "no budget at all": ({}, None, 0.0),
    "checkpointed in FP8": ({"precision": "fp8", "fp8_forward": True}, {}, 1.0),
    "no budget at all, and too few rows to fuse": ({"min_rows": 10**6}, None, 0.0),
}


@pytest.mark.parametrize(
    ("chooser", "setup"),
    [
        *(("top-k", setup) for setup in SETUPS),
        *((name, "checkpointed") for name in CHOOSERS if name != "top-k"),
        ("threshold", "a budget"),
    ],
)
def test_both_passes_make_the_same_choice(chooser, setup, device, without_codegen):
    """The result is the forward pass's choice, and the gradient of `probe` the backward pass's."""
    options, policy, budget = SETUPS[setup]

    def routed(h, router, gain, probe):
        scores = F.linear(F.rms_norm(h, (WIDTH,), gain, 1e-6), router).float().softmax(1)
        return CHOOSERS[chooser](scores) * probe

    def function(up, down, router, gain, x, probe):
        arguments = x + F.linear(F.silu(F.linear(x, up)), down), router, gain, probe
        return (
            routed(*arguments)
            if policy is None
            else checkpoint(routed, *arguments, use_reentrant=False, **policy)
        )

    weights = weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), weight(EXPERTS, WIDTH), 1 + torch.randn(WIDTH) / 4
    model = Function(function, *weights).to(device, torch.bfloat16)
    x, probe = torch.randn(ROWS, WIDTH).to(device, torch.bfloat16), torch.ones(ROWS, EXPERTS, device=device)
    compiled = torch.compile(model, backend="coda", options=options_for(device, **options))
    with recording() as report, torch._functorch.config.patch(activation_memory_budget=budget):
        chosen = compiled(x, probe.requires_grad_())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            chosen.sum().backward()
    assert torch.equal(probe.grad, chosen)
    assert {event.name for event in profiler.events()}.isdisjoint({"aten::topk", "aten::sort", "aten::mm"})
    assert bool(report.fusions) != ("min_rows" in options)


def test_a_comparison_as_wide_as_an_activation_stays_checkpointed(without_codegen):
    def block(up, down, x):
        return F.linear(F.leaky_relu(F.linear(x, up)), down)

    function = functools.partial(checkpoint, block, use_reentrant=False)
    model = Function(function, weight(4 * WIDTH, WIDTH), weight(WIDTH, 4 * WIDTH)).bfloat16()
    x = torch.randn(256, WIDTH).bfloat16()
    assert saved_bytes(model, torch.compile(model, backend="coda", options=options_for("cpu")), x) == x.nbytes

"""A checkpointed layer with float32 adapters: what it holds at once, and how its weights are cast."""

import operator

import pytest
import torch
from agreement import check, fusions
from fake_cuda import build_triton_kernels, code_of
from language_models import Loss, causal_model, padded, tokens
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from coda_compile.ops.launch import run
from coda_compile.passes.hooks import FUSE, Hook
from coda_compile.torch_repairs import mend_loop_reordering

aten = torch.ops.aten


def test_through_inductor(device, monkeypatch):
    peft = pytest.importorskip("peft")
    model = causal_model("Qwen3", attn_implementation="sdpa", num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.get_input_embeddings()._forward_hooks.clear()  # `requires_grad_` breaks the graph
    calls, apply = [], Hook.__call__

    def watched(hook, graph, *given, **named):
        apply(hook, graph, *given, **named)
        calls.extend((x.target, x.args) for x in graph.nodes if hook.stage.value == FUSE)

    monkeypatch.setattr(Hook, "__call__", watched)
    report = check(
        Loss(model), lambda: padded(tokens(3, 200)), device=device, autocast=True, draws=2, min_rows=1
    )
    (swiglu,) = fusions(report, "backward", "exp", module="gate_proj")
    assert [x.kind for x in swiglu.program.sections[0].inputs].count("tile") == 2
    # The layer's normed input is made for its wgrads, and does not wait through the MLP.
    (residual,) = fusions(report, "backward", "add", "mean", module="o_proj")
    assert [x.kind for x in residual.program.outputs].count("tile") == 2
    assert any(sum(place >= 0 for place in args[4]) == 2 for target, args in calls if target is run)
    casts = [len(args[0]) for target, args in calls if target is aten._foreach_copy.default]
    assert len(casts) >= 2 and min(casts) >= 13


def test_casts_share_one_triton_kernel():
    def step(x, *weights):
        blanks = [torch.empty(w.shape, dtype=torch.bfloat16, device=w.device) for w in weights]
        return [operator.matmul(x, w) for w in aten._foreach_copy(blanks, weights)]

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        given = [torch.empty(64, width, device="cuda:0") for width in (64, 16, 4096, 32)]
        given[0] = given[0].bfloat16()
    code = code_of(step, given, mode)
    assert build_triton_kernels(code) == 1 and code.count("= empty_strided_cuda(") <= 6


@pytest.mark.quick
def test_such_a_kernel_may_take_in_readers_of_two_layouts():
    def step(*weights):
        first, second = aten._foreach_copy(list(map(torch.empty_like, weights)), weights)
        return first, second, first.exp(), second.exp(), first.t().contiguous()

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        given = [torch.empty(rows, 8, device="cuda:0") for rows in (64, 32)]
    mend_loop_reordering()
    assert "triton_for_fused" in code_of(step, given, mode)

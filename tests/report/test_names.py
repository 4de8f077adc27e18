"""The report names what was fused by its arithmetic, and modules as their owner does."""

import pytest
import torch
import torch.nn.functional as F
from agreement import planned
from language_models import Loss, causal_model, tokens
from torch import nn

from coda_compile.passes.graph.names import module_name


def idioms(entries, phase, module):
    return {name for x in entries if x.phase == phase and x.module.endswith(module) for name in x.idioms}


@pytest.mark.parametrize(
    ("family", "norm", "activation", "projections"),
    [
        ("Llama", "RMSNorm", "SwiGLU", ("o_proj", "gate_proj", "down_proj")),
        ("GPTNeoX", "LayerNorm", "GELU", ("attention.dense", "dense_h_to_4h", "dense_4h_to_h")),
    ],
)
def test_a_stock_model(family, norm, activation, projections):
    changes = {"use_parallel_residual": False, "rotary_pct": 1.0} if family == "GPTNeoX" else {}
    report = planned(Loss(causal_model(family, num_hidden_layers=1, **changes)).bfloat16(), tokens())
    out, up, down = projections
    assert idioms(report.fusions, "forward", out) - {"bias"} == {"residual", norm}
    assert idioms(report.fusions, "forward", up) - {"bias"} == {norm, activation}
    assert activation in idioms(report.fusions, "backward", down)
    assert {norm, "cross-entropy"} <= set([x for x in report.fusions if x.phase == "forward"][-1].idioms)
    assert "RoPE" in idioms([*report.fusions, *report.leftovers], "forward", "")
    assert "RoPE" in idioms(report.leftovers, "backward", "")
    assert activation in str(report).splitlines()[1]
    assert all(".py:" in x.source and x.module for x in (*report.leftovers, *report.declined))


def test_activations_are_known_by_their_values():
    cases = [
        (lambda x, y: x / (1 + (-x).exp()), ("SiLU",)),
        (lambda x, y: x * x.sigmoid() * y, ("SwiGLU",)),
        (lambda x, y: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x))), ("GELU",)),
        (lambda x, y: F.gelu(x) * y, ("GeGLU",)),
        (lambda x, y: torch.where(x > 0, x, 0) ** 2, ("squared ReLU",)),
        (lambda x, y: (x / 30).tanh() * 30, ("softcap",)),
        (lambda x, y: F.dropout(F.silu(x), 0.5), ("SiLU", "dropout")),
        (lambda x, y: x * (3 * x).sigmoid().sqrt(), ("sigmoid",)),
        (lambda x, y: (x * y).exp(), ()),
    ]

    def apply_each(y, lefts, weight):
        return [function(left @ weight, y) for (function, _), left in zip(cases, lefts)]

    y, weight, *lefts = (torch.randn(64, 64).bfloat16() for _ in range(2 + len(cases)))
    report = planned(apply_each, y, lefts, weight)
    assert sorted(fusion.idioms for fusion in report.fusions) == sorted(names for _, names in cases)


def test_a_class_name_decides_nothing():
    class RMSNorm(nn.Module):
        def forward(self, x):
            return x.relu()

    model = nn.Sequential(nn.Linear(64, 64), RMSNorm()).bfloat16()
    assert planned(model, torch.randn(16, 64).bfloat16()).fusions[0].idioms == ("bias", "ReLU")


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("L['self']._modules['layers']._modules['0'].mlp", "layers.0.mlp"),
        (
            "L['fn'].__dict__['_modules']['base_model'].__dict__['_modules']['model'].head",
            "base_model.model.head",
        ),
        ("L['fn'].__closure__[0].cell_contents.blocks[3]", "blocks.3"),
        ("L['fn'].__self__.nets['student'].fc", "nets.student.fc"),
        ("G['__import___main__'].model.fc", "model.fc"),
        ("getattr(L['self'].blocks, '2').fc", "blocks.2.fc"),
        ("L['fn']._orig_mod.fc", "fc"),
        ("L['fn']", ""),
    ],
)
def test_module_names(expression, name):
    assert module_name(expression) == name


def test_a_peft_models_names_are_those_of_named_modules():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = Loss(peft.get_peft_model(causal_model("Llama", num_hidden_layers=1), config)).bfloat16()
    report = planned(model, tokens())
    named = {x.module for x in (*report.fusions, *report.declined, *report.leftovers, *report.rewrites)}
    assert any("lora" in name or "base_layer" in name for name in named)
    assert named <= dict(model.named_modules()).keys()


def test_a_complex_rope_is_named_in_both_passes_and_its_views_are_free():
    def function(w, head, x, turns, labels):
        pairs = torch.view_as_complex(F.linear(x, w).float().unflatten(-1, (4, -1, 2)))
        q = torch.view_as_real(pairs * turns).flatten(3).type_as(x).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
        return F.cross_entropy(F.linear(y, head).float().flatten(0, 1), labels)

    weights = [torch.randn(rows, 128, dtype=torch.bfloat16, requires_grad=True) for rows in (128, 256)]
    turns = torch.randn(4, 72, 4, 16, dtype=torch.complex64)
    report = planned(function, *weights, torch.randn(4, 72, 128).bfloat16(), turns, torch.zeros(288).long())
    assert ("RoPE",) in [x.idioms for x in report.leftovers if x.phase == "backward"]
    assert not any("view_as_real" in x.ops for x in report.leftovers)

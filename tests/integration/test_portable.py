"""The target for GPUs without our kernels, and which target a graph gets."""

import pytest
import torch
from agreement import check, rules
from experts import Routed, routing, stock_model
from language_models import Loss, causal_model, padded, tokens

from coda_compile.kernels import target
from coda_compile.kernels.sm90 import machine

FOR_EPILOGUES = {"merged", "scale", "shift", "adjoint", "rotation", "exponent", "adapters"}


@pytest.fixture
def portable(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(target.Portable, "device_type", None)
        monkeypatch.setattr(target, "why_no_flash_attention", lambda devices: None)

    def check_portable(*given, **options):
        report = check(*given, device=device, target="portable", **options)
        assert not report.fusions and FOR_EPILOGUES.isdisjoint(rules(report))
        return report

    return check_portable


def test_padded_batches_of_three_sizes(portable, without_codegen):
    sizes = iter([(2, 72), (3, 40), (4, 56)])
    model = Loss(causal_model("Llama", attn_implementation="sdpa", num_hidden_layers=4).train())
    report = portable(model, lambda: padded(tokens(*next(sizes))), draws=3, autocast=True)
    assert {"padding", "flash", "repeats", "accumulate"} <= set(rules(report))
    assert "loss" not in rules(report)


def test_low_memory_loss(portable):
    graphs = []
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: graphs.append(str(graph))):
        report = portable(Loss(causal_model("Llama", num_hidden_layers=1)), tokens(), low_memory_loss=True)
    assert any("chunks of rows" in x.detail for x in report.rewrites) and "wide_product" in graphs[0]


def test_experts(portable, without_codegen):
    report = portable(Routed(stock_model("Qwen3Moe")), tokens(2, 75), lambda: routing("even", 150))
    assert "experts" in rules(report)


def test_each_graph_gets_the_target_of_its_own_gpus(monkeypatch):
    capabilities = [(8, 0), (9, 0), (7, 5)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"card {device.index}")
    monkeypatch.setattr(machine, "why_no_compiler", lambda: None)

    def chosen(*indices):
        found, warning = target.choose("auto", [torch.device("cuda", index) for index in indices])
        return found and found.name, warning and warning.split(" is ")[0]

    assert [chosen(1), chosen(0), chosen(1, 0)] == [("sm90", None), *[("portable", "card 0")] * 2]
    assert chosen(2) == (None, "card 2")

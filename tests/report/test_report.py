"""What users read: the printed report, its page, the log, and the commands."""

import json

import pytest
import torch
from agreement import Function, cast, options_for, weight
from language_models import Loss, causal_model, tokens
from processes import python
from torch import nn

import coda_compile


def explained(model, *inputs):
    inputs = cast(inputs, "cpu", torch.bfloat16)
    return coda_compile.explain(model.bfloat16(), options_for("cpu", min_rows=1))(*inputs)


def test_layers_are_folded_and_every_entry_says_where_it_is():
    report = explained(Loss(causal_model("Llama", num_hidden_layers=6)).bfloat16(), tokens())
    lines = str(report).splitlines()
    shallower = explained(Loss(causal_model("Llama", num_hidden_layers=3)).bfloat16(), tokens())
    assert len([x for x in lines if "share one" not in x]) == len(str(shallower).splitlines()) < 52
    assert "removed" in lines[0]
    assert any(line.split()[:2] == ["6", "forward"] and "layers.*.self_attn.o_proj" in line for line in lines)
    for entry in (*report.rewrites, *report.fusions, *report.leftovers):
        assert entry.phase in ("forward", "backward")
        assert entry.module
        assert ".py:" in entry.source
    (first, *_) = json.loads(json.dumps(report.to_dict()))["fusions"]
    assert "out0 = bfloat16(" in first["formula"]
    assert "tile.accumulator(0)" in first["code"]


def test_explain_leaves_gradients_buffers_and_the_random_state():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.BatchNorm1d(64))
    x = torch.randn(16, 64)
    buffers, state = [buffer.clone() for buffer in model.buffers()], torch.get_rng_state()
    assert explained(model, x).fusions
    assert all(map(torch.equal, model.buffers(), buffers))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_page_escapes_names_and_overwrites_only_a_report(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>", nn.Linear(64, 64))
    report = explained(model, torch.randn(16, 64))
    for _ in range(2):
        report.save(tmp_path / "report.html")
    for page in ((tmp_path / "report.html").read_text(), report._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<script>" not in page
        assert "tile.accumulator" in page
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(FileExistsError):
        report.save(tmp_path / "mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_the_log_and_the_trace_show_fusions_on_a_warm_cache_too(tmp_path):
    code = f"""
import torch
options = {options_for("cpu")}
compiled = torch.compile(lambda x, w: (x @ w).relu(), backend="coda", options=options)
compiled(*torch.randn(2, 64, 64).bfloat16())
"""
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CODA_LOG": "1"}
    for name, suffix in (("cold", ""), ("warm", " (cached)")):
        logged = python("-c", code, **caches, TORCH_TRACE=str(tmp_path / name)).stderr.splitlines()
        (line,) = [line for line in logged if "fused ReLU" in line]
        assert line.partition(" as ")[2].lstrip("coda_gem0123456789bf") == suffix
        assert any("coda_report" in trace.read_text() for trace in (tmp_path / name).iterdir())


def test_a_graph_with_an_operator_that_only_inductor_can_run():
    """Its `torch.eye` counts in 16 unsigned bits. DoRA makes one."""
    model = Function(lambda w, x: x @ (torch.eye(256, dtype=x.dtype) @ w).relu(), weight(256, 256))
    assert explained(model, torch.randn(64, 256)).fusions

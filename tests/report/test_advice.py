"""The report opens with what costs most, and with what to change."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, options_for, planned, saved_bytes, weight
from language_models import Loss, causal_model, tokens

import coda_compile

OPTIONS = options_for("cpu", min_rows=1)


def half(*shape):
    return torch.randn(shape).bfloat16()


def test_graph_breaks_come_first_with_their_lines():
    def step(x, w):
        hidden = (x @ w).relu()
        print(end="")
        if hidden.sum() > 0:
            hidden = hidden.float() @ w.float()
        return hidden

    report = coda_compile.explain(step, OPTIONS)(half(64, 64), half(64, 64))
    first = step.__code__.co_firstlineno
    assert [(x.source, x.code) for x in report.graph_breaks] == [
        (f"test_advice.py:{first + 2}", 'print(end="")'),
        (f"test_advice.py:{first + 3}", "if hidden.sum() > 0:"),
    ]
    breaks, types = report.advice
    assert "graph breaks" in breaks.problem
    assert "experts" not in breaks.problem
    assert "autocast" in types.change
    for shown in (str(report).partition("Fusions")[0], report._repr_html_()):
        assert f"test_advice.py:{first + 3}" in shown


def test_experts_in_a_loop():
    def step(x, router, experts):
        chosen, total = (x @ router).topk(1).indices, torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows = (chosen[:, 0] == index).nonzero()[:, 0]
            total = total.index_add(0, rows, x[rows] @ expert)
        return total

    report = coda_compile.explain(step, OPTIONS)(half(64, 64), half(64, 8), half(2, 64, 64))
    assert "experts_implementation" in report.advice[0].change


def scaled(x, w):
    one = torch.ones(())
    left, right = (side.to(torch.float8_e4m3fn) for side in (x, w))
    return torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16)


def grouped(x, w):
    return F.grouped_mm(x, torch.stack([w, w]).mT, offs=torch.tensor([32, 64], dtype=torch.int32))


@pytest.mark.parametrize(
    ("product", "word"),
    [
        (lambda x, w: x.view(4, 16, 64) @ w.view(4, 64, 16), "Batched"),
        (grouped, "Grouped"),
        (scaled, "torchao"),
        (lambda x, w: torch._int_mm(x.char(), w.char()), "Quantized"),
        (lambda x, w: x.float() @ w.float(), "float32"),
    ],
)
def test_no_gemm_is_skipped_in_silence(product, word):
    report = planned(lambda x, w: product(x, w).tanh(), half(64, 64), half(64, 64), fuse_experts=False)
    assert len(report.declined) == 1
    assert any("tanh" in leftover.ops and leftover.bytes for leftover in report.leftovers)
    (advice,) = report.advice
    assert word in advice.problem


def test_logits_that_leave_the_graph():
    def advice(finish):
        model = Function(lambda w, x, labels: finish(x @ w, labels), weight(64, 512)).bfloat16()
        return [x.change for x in planned(model, half(64, 64), torch.zeros(64).long()).advice]

    assert advice(F.cross_entropy) == []
    (both,) = advice(lambda logits, labels: (F.cross_entropy(logits[:-1], labels[1:]), logits))
    assert "coda_compile.prepare(model)" in both
    (outside,) = advice(lambda logits, labels: logits.float())
    assert "inside the compiled function" in outside


def test_a_mask_that_stays():
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    (advice,) = planned(attend, half(2, 2, 64, 32), half(2, 1, 64, 64)).advice
    assert "attention mask" in advice.problem
    assert "boolean" in advice.change


def test_what_costs_little_gets_no_advice():
    def step(x, w, small):
        return (x @ w).relu(), small @ small

    report = planned(step, half(4096, 256), half(256, 256), torch.randn(8, 8))
    assert "float32" in report.declined[0].reason
    assert not report.advice


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_names_the_reference_target():
    (advice,) = coda_compile.explain(lambda x: x @ x)(half(64, 64)).advice
    assert '"reference"' in advice.change


def test_saved_bytes_are_those_of_a_real_step(without_codegen):
    model, ids = Loss(causal_model("Llama", num_hidden_layers=1)).bfloat16(), tokens()
    coda_compile.enable(OPTIONS)
    try:
        report = coda_compile.explain(model, OPTIONS)(ids)
    finally:
        coda_compile.disable()
    (saved,) = report.saved
    assert not report.advice
    assert saved.bytes < saved.inductor_bytes
    for expected, changes in ((saved.bytes, {}), (saved.inductor_bytes, {"coda.min_rows": 10**9})):
        compiled = torch.compile(model, backend="coda", options=OPTIONS | changes)
        assert saved_bytes(model, compiled, ids) == pytest.approx(expected, rel=0.02)

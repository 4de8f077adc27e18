"""Experts with a bias each, and with a gate whose halves alternate."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, weight
from experts import empty_is_nan

EXPERTS, TOKENS, WIDTH, HIDDEN = 4, 96, 64, 40
interpreted = pytest.mark.usefixtures("without_codegen")


def check_experts(gate, numbers=lambda experts: experts, routing=None, **settings):
    """`numbers` gives the rows of the bias table. Tokens that choose `EXPERTS` are on another rank."""

    def function(up, down, bias, x, scores):
        experts, order = scores.topk(1).indices.flatten().sort(stable=True)
        offsets = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        elsewhere = (experts == EXPERTS)[:, None]
        rows = F.grouped_mm(x[order].masked_fill(elsewhere, 0), up, offs=offsets)
        rows = rows + bias[numbers(experts.clamp(max=EXPERTS - 1))]
        activation = gate(rows.masked_fill(elsewhere, 0))
        return F.grouped_mm(activation, down, offs=offsets).masked_fill(elsewhere, 0)

    up = weight(EXPERTS * 2 * HIDDEN, WIDTH).unflatten(0, (EXPERTS, -1)).mT.contiguous()
    down = weight(EXPERTS * WIDTH, HIDDEN).unflatten(0, (EXPERTS, -1)).mT.contiguous()
    model = Function(function, up, down, torch.randn(EXPERTS, 2 * HIDDEN))
    x, scores = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(TOKENS, EXPERTS + 1)
    scores = scores.argsort().float() if routing is None else routing.float()  # with no ties
    return check(model, x, scores, draws=3, min_rows=1, fuse_experts=True, **settings)


def swiglu(x):
    return F.silu(x[:, ::2]) * x[:, 1::2]


def steps(report, phase):
    """The names of the outputs and ops of a phase's launches."""
    sections = [section for x in fusions(report, phase) for section in x.program.sections]
    return {x.kind for section in sections for x in section.outputs} | {
        op.name for section in sections for op in section.ops
    }


def summed_biases(report):
    return [x for x in report.rewrites if "bias's gradient" in x.detail]


GATES = {
    "swiglu": (swiglu, True, True),
    "odd gate": (lambda x: x[:, ::2] * torch.sigmoid(x[:, 1::2]), True, True),
    "clamped": (lambda x: (x[:, 1::2].clamp(-1, 1) + 1) * F.gelu(x[:, 0::2].clamp(max=1)), True, True),
    "one half": (lambda x: x[:, 1::2].tanh(), True, False),
    "shifted": (lambda x: x[:, ::2] * x.roll(2, 1)[:, 1::2], False, False),
    "a half and a run": (lambda x: x[:, ::2] * x[:, HIDDEN:].tanh(), False, False),
}


@interpreted
@pytest.mark.parametrize("name", GATES)
def test_gates_and_near_misses(name, device):
    gate, halves_columns, stores_pairs = GATES[name]
    report = check_experts(gate, device=device)
    assert ("even_columns" in steps(report, "forward")) == halves_columns
    assert ("pair" in steps(report, "backward")) == stores_pairs


@pytest.mark.parametrize("dynamic", [False, True])
def test_through_inductor(dynamic, device):
    report = check_experts(swiglu, device=device, compile={"dynamic": dynamic})
    assert "even_columns" in steps(report, "forward")
    assert {"half", "pair"} <= steps(report, "backward")
    assert summed_biases(report)


@interpreted
@pytest.mark.parametrize("favourite", [1, EXPERTS - 1, EXPERTS])
def test_a_bias_gradient_under_any_routing(favourite, device):
    routing = F.one_hot(torch.tensor([favourite] * (TOKENS - 1) + [0]), EXPERTS + 1)
    with empty_is_nan():
        assert summed_biases(check_experts(swiglu, routing=routing, device=device))


@interpreted
def test_a_bias_that_may_be_another_experts_keeps_its_scatter():
    assert not summed_biases(check_experts(swiglu, numbers=lambda experts: experts.flip(0)))

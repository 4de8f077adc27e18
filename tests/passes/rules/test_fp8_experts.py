"""`coda.precision="fp8"` on experts: forward GEMMs, dgrads and wgrads."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import check, options_for, recording, trained
from experts import EXPERTS, ROUTINGS, WIDTH, Routed, SortedTokens, empty_is_nan, routing, stock_model
from language_models import VOCABULARY, predictable_tokens, tokens

from benchmarks.harness.fp8_yardstick import Fp8Matmuls
from coda_compile.api.explaining import explain_without_running

HIDDEN, TOKENS = 256, 150
interpreted = pytest.mark.usefixtures("without_codegen")


def check_fp8(model, *inputs, spared=(VOCABULARY, EXPERTS), **settings):
    settings = {"precision": "fp8", "fp8_forward": True} | settings
    return check(model, *inputs, yardstick=Fp8Matmuls(*spared), **settings)


def forms(report):
    """Of each grouped launch: whether it is FP8, what it gathers, and its terms."""
    grouped = [x.program for x in report.fusions if x.program.by_expert]
    return [(bool(x.scaling), x.gathers, x.terms) for x in grouped]


def assert_all_in_fp8(report):
    assert forms(report)[:4] == [(True, "left", 1), (True, "", 1), (True, "left", 1), (True, "", 2)]
    assert set(forms(report)[4:]) == {(True, "", 1)}


@interpreted
def test_a_stock_model(device):
    model = Routed(stock_model("Qwen3Moe", moe_intermediate_size=HIDDEN))
    states = {"trained": trained(model, predictable_tokens, rate=2e-3)}
    report = check_fp8(model, predictable_tokens, device=device, draws=8, states=states)
    assert_all_in_fp8(report)
    passes = [x.program for x in report.leftovers if "experts" in x.module and x.ops == ("quantize",)]
    assert sum(not x.gathers for x in passes) <= 5  # two weights in each pass, and the tokens
    assert sum(x.gathers == "input" for x in passes) == 4  # the operands of two wgrads


@interpreted
def test_by_default_only_the_backward_pass_is_fp8(device):
    model = Routed(stock_model("Qwen3Moe", moe_intermediate_size=HIDDEN))
    report = check_fp8(model, tokens, device=device, draws=4, fp8_forward=False)
    assert forms(report) == [
        (False, "left", 1),
        (False, "", 1),
        (True, "left", 1),
        (True, "", 2),
        *[(True, "", 1)] * 2,
    ]


@interpreted
def test_any_routing_leaks_no_nan(device):
    model = Routed(stock_model("Qwen3Moe", moe_intermediate_size=HIDDEN))
    names = (name for name in ROUTINGS for _ in range(4))
    inputs = (tokens(2, TOKENS // 2), lambda: routing(next(names), TOKENS))
    states = dict.fromkeys(ROUTINGS[:-1], copy.deepcopy(model.state_dict()))
    with empty_is_nan():
        assert_all_in_fp8(check_fp8(model, *inputs, device=device, draws=4, states=states))


@pytest.mark.parametrize("setting", [{"compile": {"dynamic": True}}, {"autocast": True}])
def test_three_gemms_through_inductor(setting, device):
    inputs = torch.randn(TOKENS, WIDTH, requires_grad=True), routing("even", TOKENS)
    assert_all_in_fp8(check_fp8(SortedTokens(hidden=HIDDEN), *inputs, device=device, draws=3, **setting))


@pytest.mark.parametrize(("dynamic", "inputs_first"), [(False, False), (True, False), (False, True)])
def test_wgrads_of_numbers_that_fp8_holds_are_exact(dynamic, inputs_first, device):
    """Groups end inside blocks and on their edges, and the last rows are no expert's."""

    def drawn(*shape):
        return (torch.randint(-2, 3, shape) * 7).to(device, torch.bfloat16)

    def project(x, offsets):
        return F.grouped_mm(x, weights if inputs_first else weights.mT, offs=offsets)

    weights = torch.nn.Parameter(drawn(6, 128, 256) if inputs_first else drawn(6, 256, 128))
    options = options_for(device, precision="fp8", fp8_forward=True)
    compiled = torch.compile(project, backend="coda", dynamic=dynamic, options=options)
    with recording() as report:
        for counts in [(0, 1, 128, 129, 0, 300, 7), (127, 127, 1, 1, 1, 1, 0), (0, 0, 0, 0, 0, 0, 90)][
            : 1 + 2 * dynamic
        ]:
            x, seed, used = drawn(sum(counts), 128), drawn(sum(counts), 256), sum(counts[:-1])
            x[used:] = seed[used:] = torch.nan
            offsets = torch.tensor(counts[:-1], device=device).cumsum(0, dtype=torch.int32)
            (actual,) = torch.autograd.grad(compiled(x, offsets), weights, seed)
            expected = [g.double().T @ own.double() for g, own in zip(seed.split(counts), x.split(counts))]
            assert torch.equal(actual.mT if inputs_first else actual, torch.stack(expected[:-1]).bfloat16())
    assert forms(report)[:2] == [(True, "", 1)] * 2


@interpreted
def test_weights_with_their_inputs_first_and_an_interleaved_gate():
    report = check_fp8(Routed(stock_model("GptOss", intermediate_size=HIDDEN)), tokens, draws=4)
    # The wgrads of two biases stay in bfloat16.
    assert sorted(is_fp8 for is_fp8, *_ in forms(report)) == [False] * 2 + [True] * 6


@pytest.mark.parametrize(
    ("hidden", "changes", "reason"),
    [
        (96, {}, "not fixed multiples of 128"),
        (HIDDEN, {"fuse_experts": False}, "coda.fuse_experts is off"),
        (HIDDEN, {"min_rows": 1}, "too small to gain"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*changes no GEMM")
def test_the_report_says_why_experts_stay_in_bfloat16(hidden, changes, reason):
    options = options_for("cpu", **{"precision": "fp8", "fuse_experts": True} | changes)
    explain = explain_without_running(SortedTokens(hidden=hidden).bfloat16(), options)
    report = explain(torch.randn(TOKENS, WIDTH).bfloat16(), routing("even", TOKENS))
    assert sum(reason in x.reason for x in report.precisions if x.gemm == "forward") == 3

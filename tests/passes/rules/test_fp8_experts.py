"""`coda.precision="fp8"` on experts: forward GEMMs and dgrads take it, and wgrads stay in bfloat16."""

import copy

import pytest
import torch
from agreement import check, options_for, trained
from experts import EXPERTS, ROUTINGS, WIDTH, Routed, SortedTokens, empty_is_nan, routing, stock_model
from language_models import VOCABULARY, predictable_tokens, tokens

from benchmarks.harness.fp8_yardstick import Fp8Matmuls
from coda_compile.api.explaining import explain_without_running

HIDDEN, TOKENS = 256, 150
interpreted = pytest.mark.usefixtures("without_codegen")


def check_fp8(model, *inputs, spared=(VOCABULARY, EXPERTS), **settings):
    return check(
        model, *inputs, precision="fp8", yardstick=Fp8Matmuls(*spared), fuse_experts=True, **settings
    )


def forms(report):
    """Of each grouped launch: whether it is FP8, what it gathers, and its terms."""
    grouped = [x.program for x in report.fusions if x.program.by_expert]
    return [(bool(x.scaling), x.gathers, x.terms) for x in grouped]


def assert_fp8_but_for_wgrads(report):
    assert forms(report)[:4] == [(True, "left", 1), (True, "", 1), (True, "left", 1), (True, "", 2)]
    assert {is_fp8 for is_fp8, *_ in forms(report)[4:]} == {False}


@interpreted
def test_a_stock_model(device):
    model = Routed(stock_model("Qwen3Moe", moe_intermediate_size=HIDDEN))
    states = {"trained": trained(model, predictable_tokens, rate=2e-3)}
    report = check_fp8(model, predictable_tokens, device=device, draws=8, states=states)
    assert_fp8_but_for_wgrads(report)
    passes = [x for x in report.leftovers if "experts" in x.module and x.ops == ("quantize",)]
    assert len(passes) <= 5  # two weights in each pass, and the tokens
    assert all(
        "start anywhere" in x.reason for x in report.precisions if "experts" in x.module and x.gemm == "wgrad"
    )


@interpreted
def test_any_routing_leaks_no_nan(device):
    model = Routed(stock_model("Qwen3Moe", moe_intermediate_size=HIDDEN))
    names = (name for name in ROUTINGS for _ in range(4))
    inputs = (tokens(2, TOKENS // 2), lambda: routing(next(names), TOKENS))
    states = dict.fromkeys(ROUTINGS[:-1], copy.deepcopy(model.state_dict()))
    with empty_is_nan():
        assert_fp8_but_for_wgrads(check_fp8(model, *inputs, device=device, draws=4, states=states))


@pytest.mark.parametrize("setting", [{"compile": {"dynamic": True}}, {"autocast": True}])
def test_three_gemms_through_inductor(setting, device):
    inputs = torch.randn(TOKENS, WIDTH, requires_grad=True), routing("even", TOKENS)
    assert_fp8_but_for_wgrads(
        check_fp8(SortedTokens(hidden=HIDDEN), *inputs, device=device, draws=3, **setting)
    )


@interpreted
def test_weights_with_their_inputs_first_and_an_interleaved_gate():
    report = check_fp8(Routed(stock_model("GptOss", intermediate_size=HIDDEN)), tokens, draws=4)
    # Last come the wgrads of two weights and two biases.
    assert [is_fp8 for is_fp8, *_ in forms(report)] == [True] * 4 + [False] * 4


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

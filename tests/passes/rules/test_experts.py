"""The experts rule, on torch's grouped GEMM and under `coda.fuse_experts`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    check,
    fusions,
    options_for,
    planned,
    recording,
    results,
    saved_bytes,
    trained,
    weight,
)
from experts import (
    CHOICES,
    FAMILIES,
    HIDDEN,
    ROUTINGS,
    WIDTH,
    Routed,
    SortedTokens,
    empty_is_nan,
    routers,
    routing,
    stock_model,
)
from language_models import Loss, predictable_tokens, tokens, with_outlier_tokens

from coda_compile.api.explaining import explain_without_running

TOKENS = 150
interpreted = pytest.mark.usefixtures("without_codegen")
on_both_kernels = pytest.mark.parametrize("fuses", [False, True], ids=["torch", "ours"])


def rewrites(report, words):
    return [x for x in report.rewrites if x.rule == "experts" and words in x.detail]


def launches(report, phase, *ops, by_expert="rows"):
    return [x for x in fusions(report, phase, *ops) if x.program.by_expert == by_expert]


def wgrads(report):
    return launches(report, "backward", by_expert="depth")


def assert_rewritten(report, fuses, has_biases=False):
    for words in ("put back by a gather", "routing weight", "gathered input", "activation"):
        assert rewrites(report, words), words
    assert [len(launches(report, phase)) for phase in ("forward", "backward")] == [2 * fuses] * 2
    assert len(rewrites(report, "bias's gradient")) == 2 * has_biases * fuses
    assert len(wgrads(report)) in ((2 + 2 * has_biases, 3) if fuses else (0,))
    assert [x.program.gathers for x in launches(report, "forward")] == ["left", ""] * fuses
    if fuses:
        assert launches(report, "forward", "mul") and launches(report, "backward", "mul", "sum")
        readers = launches(report, "backward")[0], *wgrads(report)
        assert has_biases or all(x.program.gathers for x in readers)
        assert {"exp", "sigmoid"} & set(launches(report, "forward")[0].ops)
    scatters = [x for x in report.leftovers if "index_put" in x.ops and "experts" in x.module]
    assert bool(scatters) == (has_biases and not fuses)


def sorted_inputs(count=TOKENS, name="even"):
    return torch.randn(count, WIDTH, requires_grad=True), routing(name, count)


@interpreted
@pytest.mark.parametrize("family", FAMILIES)
def test_stock_models(family, device):
    model = Routed(stock_model(family))
    states = {"trained": trained(model, predictable_tokens, rate=2e-3), "outlier": with_outlier_tokens(model)}
    for fuses in (False, True):
        settings = {"min_rows": 1, "draws": 6, "states": states, "fuse_experts": fuses}
        report = check(copy.deepcopy(model), predictable_tokens, device=device, **settings)
        assert_rewritten(report, fuses, has_biases=family == "GptOss")
        assert not report.graph_breaks
    if family == "GptOss":
        assert [x.program.sections[0].inputs[0].kind for x in launches(report, "forward")] == ["expert"] * 2


@interpreted
@on_both_kernels
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_any_routing_needs_no_recompile_and_leaks_no_nan(family, fuses, device):
    # If one expert takes all, normalised weights are constant, and the router's gradient is only noise.
    model = Routed(stock_model(family), normalises=False)
    names = (name for name in ROUTINGS for _ in range(6))
    inputs = (tokens(2, TOKENS // 2), lambda: routing(next(names), TOKENS))
    # Each routing is judged on its own. The last goes with the initial weights.
    states = dict.fromkeys(ROUTINGS[:-1], copy.deepcopy(model.state_dict()))
    with empty_is_nan():
        report = check(model, *inputs, device=device, draws=6, states=states, fuse_experts=fuses)
    assert len(rewrites(report, "routing weight")) == 1
    assert len(launches(report, "forward")) == 2 * fuses


@on_both_kernels
def test_through_inductor_with_changing_sizes(fuses, device):
    counts = iter([24, 40, 56])
    model, settings = Routed(stock_model("Qwen3Moe")), {"compile": {"dynamic": True}, "fuse_experts": fuses}
    report = check(model, lambda: tokens(3, next(counts)), device=device, draws=3, min_rows=1, **settings)
    assert_rewritten(report, fuses)
    assert not any("cat" in x.ops and "experts" in x.module for x in report.leftovers if fuses)


@interpreted
@on_both_kernels
@pytest.mark.parametrize(
    ("combine", "autocast"),
    [
        pytest.param("scatter_add", False, marks=pytest.mark.quick),
        ("index_add", True),
        ("put", False),
        ("weigh last", False),
    ],
)
def test_three_gemms_on_sorted_tokens(combine, autocast, fuses, device):
    settings = {"autocast": autocast, "fuse_experts": fuses, "min_rows": 1}
    report = check(SortedTokens(combine), *sorted_inputs(), device=device, draws=3, **settings)
    assert_rewritten(report, fuses)
    assert [x.program.terms for x in launches(report, "backward")] == [1, 2] * fuses


@on_both_kernels
def test_eight_choices_are_combined_without_a_reduction(fuses, device):
    block = stock_model("Qwen3Moe", num_experts_per_tok=8).model.layers[0].mlp
    x = torch.randn(2, 40, WIDTH, requires_grad=True)
    report = check(block, x, device=device, draws=3, min_rows=1, fuse_experts=fuses)
    assert [x.phase for x in rewrites(report, "unrolled")] == ["forward", "backward"]


@interpreted
def test_weights_that_are_applied_before_the_experts(device):
    report = check(
        SortedTokens(weigh_first=True), *sorted_inputs(), device=device, draws=3, fuse_experts=True
    )
    assert rewrites(report, "gathered input") and not rewrites(report, "routing weight")
    assert launches(report, "backward", "mul", "sum")


@interpreted
@on_both_kernels
def test_only_the_tokens_and_the_pre_activations_are_saved(fuses):
    model, (x, chosen) = SortedTokens().bfloat16(), sorted_inputs()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", fuse_experts=fuses))
    large = 2 * TOKENS * (WIDTH + 2 * CHOICES * HIDDEN)
    assert large <= saved_bytes(model, compiled, x.bfloat16(), chosen) <= 1.1 * large


@interpreted
@on_both_kernels
def test_checkpointing(fuses, device):
    model = stock_model("Qwen3Moe", num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    report = check(Routed(model), tokens, device=device, draws=3, fuse_experts=fuses)
    assert rewrites(report, "routing weight") and not rewrites(report, "made again")
    # Only the last layer's down projection runs again, for the last norm.
    assert len(launches(report, "backward")) == (2 * 3 + 1) * fuses


@interpreted
def test_frozen_experts_cost_no_wgrad(device):
    model = SortedTokens()
    for weights in (model.gate, model.up, model.down):
        weights.requires_grad_(False)
    report = check(model, *sorted_inputs(), device=device, draws=3, fuse_experts=True)
    assert rewrites(report, "routing weight")
    assert launches(report, "backward") and not wgrads(report)


@interpreted
def test_prefill(device):
    model = SortedTokens().requires_grad_(False)
    with torch.no_grad():
        report = check(
            model, torch.randn(TOKENS, WIDTH), routing("even", TOKENS), device=device, fuse_experts=True
        )
    assert [len(x.program.outputs) for x in launches(report, "forward")] == [1, 1]


def test_no_more_choices_flip_than_under_inductor(device):
    model, ids = stock_model("Qwen3Moe", num_hidden_layers=2).to(device, torch.bfloat16), tokens(16, 256)

    def choices(model, ids):
        logits = model(ids, output_router_logits=True).router_logits
        return torch.stack(logits).float().topk(CHOICES).indices.sort().values

    with torch.no_grad(), recording() as report:
        exact = choices(copy.deepcopy(model).float(), ids.to(device))
        ours, inductors = (
            (torch.compile(choices, **settings)(model, ids.to(device)) != exact).any(-1).sum()
            for settings in ({"backend": "coda", "options": options_for(device, fuse_experts=True)}, {})
        )
    assert len(launches(report, "forward")) == 2 * len(routers(model))
    # Flips are rare and independent, so their count varies by its square root.
    assert 0 < ours <= inductors + 2 * inductors**0.5


@pytest.mark.gpu
@on_both_kernels
def test_a_cuda_graph_replays_with_another_routing(fuses):
    model = SortedTokens().to("cuda", torch.bfloat16)
    options = options_for("cuda", fuse_experts=fuses)
    plain = torch.compile(model, backend="coda", options=options)
    replayed = torch.compile(model, backend="coda", options=options | {"triton.cudagraphs": True})
    for name in ROUTINGS[:3] * 2:
        x, chosen = sorted_inputs(name=name)
        inputs = [x.to("cuda", torch.bfloat16), chosen.cuda()]
        expected = results(model, plain, inputs)
        torch.testing.assert_close(results(model, replayed, inputs), expected, rtol=0, atol=0)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def offsets_for(x):
    return torch.tensor([5, 5, 40, len(x)], dtype=torch.int32, device=x.device)


def check_around_a_gemm(function, **settings):
    """`function` gets the GEMM, the rows, an order of them, and a number for each."""

    def wrapped(w, scores, x, keys):
        def project(rows, weights=w, offsets=None):
            return F.grouped_mm(rows, weights.mT, offs=offsets_for(x) if offsets is None else offsets)

        return function(project, w, x, keys.argsort(), scores[:, None])

    model = Function(wrapped, weight(4 * 64, 64).unflatten(0, (4, 64)), torch.randn(64))
    inputs = torch.randn(64, 64, requires_grad=True), torch.randperm(64)
    return check(model, *inputs, draws=3, fuse_experts=True, **settings)


SCATTERS = {
    "repeats": lambda y, order: y.index_add(0, order % 16, y),
    "a part of the rows": lambda y, order: y.index_add(0, order // 2, y),
    "a part of the order": lambda y, order: y.index_add(0, order[:32], y[:32]),
    "sorted values": lambda y, order: y.index_add(0, (order // 4).sort().values, y),
    "rolled": lambda y, order: y[:22].index_add(0, order.roll(1) // 3, y),
    "one value": lambda y, order: y.index_put((order,), y[0], accumulate=True),
    "columns": lambda y, order: y.scatter_add(1, order[:, None].expand(-1, 64), y * 0.1),
    "some columns": lambda y, order: y.scatter_add(0, order[:, None].expand(-1, 32), y[:, :32]),
}


@interpreted
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_that_are_no_permutation_stay(name):
    report = check_around_a_gemm(lambda project, w, x, order, scores: SCATTERS[name](project(x), order))
    assert launches(report, "forward") and not rewrites(report, "gather")


def detour(value, other):
    """The value of `other`, with the gradient of `value`."""
    return other.detach() + (value - value.detach())


HALF = (torch.arange(64) % 2 == 0)[:, None]
PRODUCTS = {
    "plain": (lambda project, w, x, s: project(x) * s, True),
    "masked": (lambda project, w, x, s: project(x).masked_fill(HALF, 0) * s, True),
    "masked later": (lambda project, w, x, s: (project(x) * s).masked_fill(HALF, 0), True),
    "a sum": (lambda project, w, x, s: (project(x) + project(x * x)) * s, True),
    "zero weights": (lambda project, w, x, s: project(x) * (s * HALF), True),
    "filled with ones": (lambda project, w, x, s: project(x).masked_fill(HALF, 1) * s, False),
    "bent": (lambda project, w, x, s: project(x).tanh() * s, False),
    "by column": (lambda project, w, x, s: project(x) * s.T, False),
    "read twice": (lambda project, w, x, s: (y := project(x)) * s + y.sin(), False),
    "another's value": (lambda project, w, x, s: detour(project(x), project(x, w.mT)) * s, False),
}


@interpreted
@pytest.mark.parametrize("name", PRODUCTS)
def test_routing_weights_and_near_misses(name):
    product, matches = PRODUCTS[name]
    report = check_around_a_gemm(lambda project, w, x, order, scores: product(project, w, x, scores))
    assert bool(rewrites(report, "routing weight")) == matches


def put_back(rows, order):
    return torch.empty_like(rows).index_copy(0, order, rows).view(32, 2, 64)


UNSORTED = {
    "plain": (lambda y, order, s: put_back(y, order) * s.view(32, 2, 1), True),
    "masked": (lambda y, order, s: put_back(y.masked_fill(HALF, 0), order) * s.view(32, 2, 1), True),
    "by argsort": (lambda y, order, s: y[order.argsort()].view(32, 2, 64) * s.view(32, 2, 1), True),
    "by column": (lambda y, order, s: put_back(y, order) * s.view(64), False),
    "one for a token": (lambda y, order, s: put_back(y, order) * s[:32, None], False),
    "squared": (lambda y, order, s: (z := put_back(y, order)) * z * s.view(32, 2, 1), False),
    "another order's value": (
        lambda y, order, s: detour(put_back(y, order), put_back(y, order.flip(0))) * s.view(32, 2, 1),
        False,
    ),
}


@interpreted
@pytest.mark.parametrize("name", UNSORTED)
def test_rows_that_are_weighted_after_they_are_put_back(name):
    product, matches = UNSORTED[name]
    report = check_around_a_gemm(lambda project, w, x, order, s: product(project(x), order, s).sum(1))
    assert bool(rewrites(report, "routing weight")) == matches


LOOKUPS = {
    "from the end": (lambda project, x, order: project(x[order - 64]), True),
    "masked": (lambda project, x, order: project(x[order].masked_fill(HALF, 0)), True),
    "copies": (lambda project, x, order: project(x[:16].repeat_interleave(4, 0)[order]), True),
    "copies of the whole": (lambda project, x, order: project(x[:16].repeat(4, 1)[order]), True),
    "filled with ones": (lambda project, x, order: project(x[order].masked_fill(HALF, 1)), False),
    "read twice": (lambda project, x, order: project(rows := x[order]) + rows, False),
    "transposed": (lambda project, x, order: project(x[order].T.contiguous()), False),
}


@interpreted
@pytest.mark.parametrize("name", LOOKUPS)
def test_gathers_and_near_misses(name):
    function, matches = LOOKUPS[name]
    report = check_around_a_gemm(lambda project, w, x, order, scores: function(project, x, order))
    assert [bool(x.program.gathers) for x in launches(report, "forward")] == [matches]


def check_gathered_tokens(**settings):
    def function(w, x, keys):
        return F.grouped_mm(x[keys.argsort() // 2], w, offs=offsets_for(keys)).sin()

    model = Function(function, weight(4 * 64, 64).unflatten(0, (4, 64)))
    inputs = torch.randn(33, 64, requires_grad=True), torch.randperm(66)
    report = check(model, *inputs, draws=3, min_rows=1, **settings)
    assert rewrites(report, "gathered input")
    return report


def test_torchs_wgrad_gets_whole_tokens_when_they_are_gathered_again():
    check_gathered_tokens(fuse_experts=False)


def test_it_gets_them_too_after_a_fusion_has_failed(monkeypatch):
    monkeypatch.setattr("coda_compile.passes.fusion.plan.refresh_views", lambda views: 1 / 0)
    with pytest.warns(UserWarning, match="the fuse pass failed"):
        assert not check_gathered_tokens(strict=False).fusions


def test_a_gathered_token_outside_its_table_raises():
    def function(w, x, rows):
        return F.grouped_mm(x[rows], w.mT, offs=offsets_for(rows))

    compiled = torch.compile(function, backend="coda", options=options_for("cpu", fuse_experts=True))
    with recording() as report, pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.randn(4, 64, 64).bfloat16(), torch.randn(32, 64).bfloat16(), torch.arange(48))
    assert [x.program.gathers for x in launches(report, "forward")] == ["left"]


@interpreted
def test_gemms_with_other_offsets_share_no_launch():
    def function(project, w, x, order, scores):
        return project(x).sin() * project(x, w.mT, offsets_for(x).clamp(min=17))

    assert len(launches(check_around_a_gemm(function), "forward")) == 2


@interpreted
def test_a_result_that_meets_its_maximum_has_one_rounding():
    def function(project, w, x, order, scores):
        powers = (project(x) * project(x, w.mT) * 16).softmax(-1)
        return powers, project(powers)

    report = check_around_a_gemm(function)
    assert launches(report, "forward", "pin", "amax")


@interpreted
@on_both_kernels
def test_tokens_and_biases_may_be_overwritten_before_the_backward_pass(fuses):
    def function(w, bias, scores, x, keys):
        experts, order = keys.sort()
        rows = F.grouped_mm(x[order // 2], w.mT, offs=offsets_for(order))
        return (rows + bias[experts]) * scores[:, None]

    model = Function(function, weight(4 * 64, 64).unflatten(0, (4, 64)), torch.randn(4, 64), torch.randn(64))
    compiled = torch.compile(model.bfloat16(), backend="coda", options=options_for("cpu", fuse_experts=fuses))
    inputs = [torch.randn(32, 64).bfloat16().requires_grad_(), torch.randint(4, (64,))]

    def overwriting(x, keys):
        result = compiled(x, keys)
        x.data.zero_(), model.weights[1].data.zero_()
        return result

    with recording() as report:
        expected = results(model, compiled, inputs)
    torch.testing.assert_close(results(model, overwriting, inputs), expected, rtol=0, atol=0)
    assert rewrites(report, "routing weight") and rewrites(report, "gathered input")


@interpreted
def test_sums_over_rows_stay_outside():
    report = check_around_a_gemm(lambda project, w, x, order, scores: project(x).sin().float().sum(0))
    assert launches(report, "forward") and not launches(report, "forward", "sum")
    assert "cannot tell rows by their place" in str(report)


@interpreted
def test_a_bias_that_may_be_another_experts_is_read_row_by_row():
    def function(project, w, x, order, scores):
        return project(x) + w[:, 0][(order % 4).sort().values]

    (launch,) = launches(check_around_a_gemm(function), "forward")
    assert "expert" not in [x.kind for x in launch.program.sections[0].inputs]


def test_the_report_names_the_option():
    report = planned(Loss(stock_model("Qwen3Moe").bfloat16()), tokens(), fuse_experts=False)
    assert "coda.fuse_experts" in report.advice[0].change


def test_the_report_says_that_float32_experts_run_in_a_loop():
    explain = explain_without_running(Loss(stock_model("Qwen3Moe")), options_for("cpu"))
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UserWarning, match="load the model in bfloat16"):
        assert any("dtype=torch.bfloat16" in advice.change for advice in explain(tokens()).advice)

"""`coda.precision="fp8"`. Errors are held against eager with torchao's rowwise rounding."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    check,
    fusions,
    options_for,
    recording,
    results,
    rules,
    saved_bytes,
    trained,
    weight,
)
from language_models import (
    LAYERS,
    VOCABULARY,
    Loss,
    causal_model,
    packed,
    padded,
    predictable_tokens,
    tokens,
    with_outlier_tokens,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import coda_compile
from benchmarks.harness.fp8_yardstick import Fp8Matmuls
from coda_compile.api.explaining import explain_without_running
from coda_compile.ir.target import KernelError
from coda_compile.kernels.target import Reference

PROJECTIONS = 7
BOTH_PASSES = {"precision": "fp8", "fp8_forward": True}
LEAN = {"fp8_preactivations": True}
interpreted = pytest.mark.usefixtures("without_codegen")


def check_fp8(model, *inputs, spared=(VOCABULARY,), **settings):
    return check(model, *inputs, yardstick=Fp8Matmuls(*spared), **BOTH_PASSES | settings)


def in_fp8(model, device="cpu", **options):
    return torch.compile(model, backend="coda", options=options_for(device, **BOTH_PASSES | options))


def planned(model, *inputs, **options):
    return explain_without_running(model, options_for("cpu", **BOTH_PASSES | options))(*inputs)


def fp8_modules(report, gemm):
    return [x.module for x in report.precisions if (x.gemm, x.dtype) == (gemm, "fp8")]


def assert_layers_are_fp8(report, count=PROJECTIONS * LAYERS):
    assert [len(fp8_modules(report, gemm)) for gemm in ("forward", "dgrad", "wgrad")] == [count] * 3
    assert sum(len(x.modules) for x in report.fusions if x.program.scaling) == 3 * count


def llama(**changes):
    """Wide enough for several blocks of scales, and no whole number of them."""
    return causal_model("Llama", **{"hidden_size": 160, **changes})


def mlp(width=200, hidden=328):
    def function(up, down, x):
        return F.linear(F.linear(x, up).relu(), down)

    return Function(function, weight(hidden, width), weight(width, hidden))


@interpreted
def test_epilogues_make_the_operands(device):
    model = Loss(llama(intermediate_size=384))
    # A high rate saturates attention, and any FP8 rounding then turns a few of its choices over.
    states = {"trained": trained(model, predictable_tokens, rate=2e-3), "outlier": with_outlier_tokens(model)}
    report = check_fp8(model, lambda: predictable_tokens(3, 24), device=device, draws=16, states=states)
    assert_layers_are_fp8(report)
    assert {x.dtype for x in report.precisions if "lm_head" in x.module} == {"bfloat16"}
    for swiglu in fusions(report, "forward", "exp", module="up_proj"):
        assert [x.kind for x in swiglu.program.outputs] == ["tile", "tile", "fp8_rows", "row_scales"]
    for swiglu in fusions(report, "backward", "quantize", module="down_proj"):
        kinds = [x.kind for x in swiglu.program.outputs]
        assert (kinds.count("fp8_rows"), kinds.count("fp8_transposed"), kinds.count("tile")) == (2, 3, 0)
    # Five for a layer's weights and one for attention's output, in each pass; and the first norm's output.
    passes = [x.phase for x in report.leftovers if x.ops == ("quantize",)]
    assert [passes.count(x) for x in ("forward", "backward")] == [6 * LAYERS + 1, 6 * LAYERS]


def with_adapters(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    )


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


# A model of one layer, its batch, and settings.
BY_DEFAULT = {
    "plain": lambda: (llama(num_hidden_layers=1), tokens, {}),
    "autocast": lambda: (llama(num_hidden_layers=1), tokens, {"autocast": True}),
    "lean": lambda: (llama(num_hidden_layers=1, intermediate_size=384), tokens, LEAN),
    "biases": lambda: (causal_model("GPT2", num_hidden_layers=1).eval(), tokens, {}),
    "lean, with biases": lambda: (causal_model("GPT2", num_hidden_layers=1).eval(), tokens, LEAN),
    "padded": lambda: (
        llama(num_hidden_layers=1, attn_implementation="sdpa"),
        lambda: padded(tokens(3, 200)),
        {},
    ),
    "checkpointed": lambda: (checkpointed(llama(num_hidden_layers=1)), tokens, {}),
    "adapters": lambda: (with_adapters(llama(num_hidden_layers=1)), tokens, {}),
}


@interpreted
@pytest.mark.parametrize("name", BY_DEFAULT)
def test_by_default_only_the_backward_pass_is_fp8(name, device):
    model, batch, settings = BY_DEFAULT[name]()
    report = check_fp8(Loss(model), batch, device=device, draws=4, fp8_forward=False, **settings)
    assert not any(x.program.scaling for x in report.fusions if x.phase == "forward")
    assert len(fp8_modules(report, "dgrad")) >= 4 and bool(fp8_modules(report, "wgrad")) == (
        name != "adapters"
    )
    assert any("its result is saved" in str(x) for x in report.rewrites) == name.startswith("lean")
    assert "coda.fp8_forward allows it" in str(report)


@interpreted
def test_by_default_the_loss_is_that_of_bfloat16(device):
    model, ids = Loss(llama()).to(device, torch.bfloat16), tokens().to(device)
    expected = torch.compile(model, backend="coda", options=options_for(device))(ids)
    compiled = in_fp8(model, device, fp8_forward=False)
    assert torch.equal(compiled(ids), expected)
    with torch.no_grad(), pytest.warns(UserWarning, match="changes no GEMM.*coda.fp8_forward allows it"):
        torch.testing.assert_close(compiled(ids), expected)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.quick), True])
def test_numbers_that_fp8_holds_give_exact_results(dynamic, device):
    """Each block has a size of its own, so a scale that is taken from the wrong one shows."""

    def drawn(rows, columns):
        sizes = torch.randint(-2, 3, (3, 3)).exp2().repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (torch.randint(-2, 3, (rows, columns)) * 7 * sizes[:rows, :columns]).to(device, torch.bfloat16)

    model = Function(lambda w, x: F.linear(x, w), drawn(264, 328))
    compiled = torch.compile(
        model, backend="coda", dynamic=dynamic, options=options_for(device, **BOTH_PASSES)
    )
    with recording() as report:
        for rows in (301, 256, 77, 129) if dynamic else (301,):
            x, seed = drawn(rows, 328).requires_grad_(), drawn(rows, 264)
            y, w = compiled(x), model.weights[0]
            products = [(x, w.T), (seed, w), (seed.T, x)]
            for actual, (left, right) in zip((y, *torch.autograd.grad(y, (x, w), seed)), products):
                assert torch.equal(actual, (left.double() @ right.double()).bfloat16())
    assert_layers_are_fp8(report, 1)


@interpreted
@pytest.mark.parametrize("family", ["Qwen3", "Gemma2", "Phi3", "GPT2", "GPTNeoX"])
def test_other_families(family, device):
    report = check_fp8(Loss(causal_model(family, num_hidden_layers=1).eval()), tokens, device=device, draws=4)
    assert all(x.dtype == "fp8" or x.module.endswith(("lm_head", "embed_out")) for x in report.precisions)
    assert fusions(report, "forward", "quantize") and fusions(report, "backward", "quantize")


@interpreted
@pytest.mark.parametrize(
    "setting", [{"autocast": True}, {"low_memory_loss": True}, {"compile": {"dynamic": True}}]
)
def test_settings(setting, device):
    report = check_fp8(Loss(llama(num_hidden_layers=1)), tokens, device=device, draws=3, **setting)
    assert_layers_are_fp8(report, PROJECTIONS)


@interpreted
def test_gate_and_up_are_saved_in_fp8_on_request(device):
    model = Loss(llama(intermediate_size=384, num_hidden_layers=1))
    (swiglu,) = fusions(
        check_fp8(model, tokens, device=device, draws=3, **LEAN), "forward", "exp", module="up_proj"
    )
    assert [x.kind for x in swiglu.program.outputs] == ["fp8_rows", "row_scales"] * 3


@interpreted
def test_dropped_rows(device):
    model = Loss(llama(attn_implementation="sdpa", num_hidden_layers=1))
    report = check_fp8(model, lambda: padded(tokens(3, 200)), device=device, draws=3)
    assert "padding" in rules(report)
    assert_layers_are_fp8(report, PROJECTIONS)


@interpreted
@pytest.mark.parametrize("batch", [padded, packed])
def test_masks(batch, device, without_flash):
    model = Loss(llama(attn_implementation="sdpa", num_hidden_layers=1))
    report = check_fp8(model, lambda: batch(tokens(3, 200)), device=device, draws=3)
    assert "masks" in rules(report)
    assert {x.program.skips for x in report.fusions if x.program.scaling} == {"", "rows", "depth"}


@interpreted
def test_checkpointing(device):
    report = check_fp8(Loss(checkpointed(llama(num_hidden_layers=1))), tokens, device=device, draws=3)
    assert all(x.dtype == "fp8" or "lm_head" in x.module for x in report.precisions)
    assert fusions(report, "backward", "exp", "quantize", module="gate_proj")


@interpreted
def test_lora_on_frozen_weights(device):
    model = Loss(with_adapters(llama(num_hidden_layers=1)))
    report = check_fp8(model, tokens, device=device, draws=4)
    bases = fusions(report, "forward", module="base_layer")
    assert [(x.program.scaling, x.program.terms) for x in bases] == [("rows", 2)] * PROJECTIONS
    assert not fp8_modules(report, "wgrad")


@interpreted
def test_prefill_and_layers_that_are_compiled_alone(device):
    model, ids = llama().to(device, torch.bfloat16), tokens().to(device)
    with torch.no_grad(), recording() as report:
        expected = model(ids).logits
        with Fp8Matmuls(VOCABULARY):
            yardstick = model(ids).logits
        whole = in_fp8(model, device)(ids).logits
        assert len(fp8_modules(report, "forward")) == len(report.precisions) - 1 == PROJECTIONS * LAYERS
        for layer in model.model.layers:
            layer.compile(backend="coda", options=options_for(device, **BOTH_PASSES))
        for logits in (whole, model(ids).logits):
            assert (logits - expected).norm() <= 1.5 * (yardstick - expected).norm()
    assert len(fp8_modules(report, "forward")) == PROJECTIONS * (LAYERS + 1)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_zeros_outliers_and_gradients_of_any_size(size, device):
    model = mlp().to(device, torch.bfloat16)
    x = torch.randn(400, 200, device=device, dtype=torch.bfloat16)
    x[128:256], x[300] = 0, x[300] * 1e6
    actual, exact = (
        results(model, call, [x.requires_grad_()])
        for call in (lambda x: in_fp8(model, device)(x) * size, lambda x: model(x) * size)
    )
    for name in ("output 0", "input 0"):
        errors = (actual[name].double() - exact[name]).norm(dim=1)
        assert (errors <= 0.5 * exact[name].double().norm(dim=1)).all(), name
    assert all(value.isfinite().all() for value in actual.values())


@interpreted
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_what_is_not_finite_in_eager_shows(where, value, device):
    model = Function(lambda a, b, x: F.linear(F.silu(F.linear(x, a)), b), weight(264, 200), weight(200, 264))
    model, x = model.to(device, torch.bfloat16), torch.randn(150, 200, device=device, dtype=torch.bfloat16)
    (x if where == "input" else model.weights[1].data)[3, 5] = value
    actual, eager = (results(model, call, [x.requires_grad_()]) for call in (in_fp8(model, device), model))
    assert not eager["output 0"].isfinite().all()
    assert not any((actual[name].isfinite() & ~eager[name].isfinite()).any() for name in eager)


@interpreted
def test_a_learned_scalar_before_a_norm(device):
    """The norm nearly undoes the scalar, so its true gradient is far below FP8's rounding."""

    def function(scalar, a, b, c, x):
        h = scalar * (x @ a) + 0.05 * x
        return F.silu((h * torch.rsqrt(h.square().mean(-1, True) + 1e-6)) @ b) @ c

    model = Function(function, torch.ones(1), weight(256, 256), weight(256, 512), weight(512, 256))
    report = check_fp8(model, lambda: torch.randn(256, 256), device=device, draws=32)
    assert "scale" in rules(report)
    assert any("learned scale" in entry.reason for entry in report.declined)


def test_what_only_a_wgrad_reads_is_saved_in_fp8(device):
    model = Function(lambda a, b, x: F.linear(F.linear(x, a), b), weight(384, 256), weight(256, 384))
    x = torch.randn(512, 256, requires_grad=True)
    assert rules(check_fp8(model, x, device=device)).count("fp8") == 2
    x = x.to(device, torch.bfloat16)
    assert saved_bytes(model, in_fp8(model, device), x) < 0.51 * saved_bytes(model, model, x)


@pytest.mark.parametrize(
    ("case", "is_saved"),
    [
        ("plain", True),
        ("autocast", True),
        ("few rows", False),
        ("checkpointed", False),
        ("selective", False),
        ("computed", False),
        ("shared", False),
    ],
)
def test_a_small_weight_is_quantised_once_for_both_passes(case, is_saved, device, without_codegen):
    def function(w, x):
        y = F.linear(x, w.sin() if case == "computed" else w).tanh()
        return F.linear(y, w.T) if case == "shared" else y

    own = functools.partial(checkpoint, function, use_reentrant=False)
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    own = {"checkpointed": own, "selective": functools.partial(own, context_fn=policy)}.get(case, function)
    x = torch.randn(300 if case == "few rows" else 1008, 136, requires_grad=True)
    report = check_fp8(Function(own, weight(272, 136)), x, device=device, autocast=case == "autocast")
    assert any("quantised once" in str(rewrite) for rewrite in report.rewrites) == is_saved
    passes = [x.program.outputs for x in report.leftovers if x.phase == "forward" and x.program]
    assert (
        any({"fp8_blocks", "fp8_transposed"} <= {x.kind for x in outputs} for outputs in passes) == is_saved
    )


@torch._functorch.config.patch(activation_memory_budget=0.2)
def test_a_budget_runs_a_forward_gemm_again_on_a_weight_that_is_no_parameter():
    def function(x, *weights):
        return functools.reduce(lambda x, w: F.linear(x, w).sin(), weights, x)

    given = [torch.randn(rows, 144).bfloat16().requires_grad_() for rows in (1008, 144, 144, 144, 144)]
    report = planned(function, *given)
    assert len(report.precisions) > 3 * 4 and {x.dtype for x in report.precisions} == {"fp8"}


@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: x.relu().square()])
@pytest.mark.parametrize("dynamic", [False, True])
def test_what_enters_an_activation_is_saved_in_fp8_on_request(activation, dynamic, device):
    def function(a, b, x):
        return F.linear(activation(F.linear(x, a)), b)

    model, x = Function(function, weight(1024, 128), weight(128, 1024)), torch.randn(3, 101, 128)
    report = check_fp8(model, x.requires_grad_(), device=device, compile={"dynamic": dynamic or None}, **LEAN)
    (dgrad,) = fusions(report, "backward", "quantize")
    assert [x.dtype for x in dgrad.program.sections[0].matrix_inputs] == ["uint8"]
    x = x.to(device, torch.bfloat16)
    in_bfloat16 = torch.compile(model, backend="coda", options=options_for(device))
    assert saved_bytes(model, in_fp8(model, device, **LEAN), x) < 0.6 * saved_bytes(model, in_bfloat16, x)


@interpreted
@pytest.mark.parametrize(
    "options", [{}, {"disable": ["preactivations"]}, {"disable": ["preactivations"], **LEAN}]
)
def test_otherwise_it_is_saved_in_bfloat16(options):
    model = Function(lambda a, b, x: F.linear(F.gelu(F.linear(x, a)), b), weight(256, 128), weight(128, 256))
    report = check_fp8(model, torch.randn(200, 128, requires_grad=True), **options)
    (dgrad,) = fusions(report, "backward", "quantize")
    assert dgrad.program.scaling
    assert [x.dtype for x in dgrad.program.sections[0].matrix_inputs] == ["bfloat16"]


@interpreted
def test_a_large_bias_is_added_after_the_rounding(device):
    def function(a, bias, b, x):
        return F.linear(F.linear(x, a, bias).sin(), b)

    model = Function(function, weight(256, 128), torch.full((256,), 20.0), weight(128, 256))
    report = check_fp8(model, torch.randn(200, 128, requires_grad=True), device=device, **LEAN)
    assert any("its result is saved" in str(rewrite) for rewrite in report.rewrites)


@interpreted
def test_a_result_that_meets_its_own_statistic_stays_in_bfloat16():
    def function(a, b, x):
        return F.linear(F.layer_norm(F.silu(F.linear(x, a)), (256,)), b)

    report = check_fp8(Function(function, weight(256, 128), weight(128, 256)), torch.randn(200, 128), **LEAN)
    assert len(fp8_modules(report, "forward")) == 2
    assert not any("its result is saved" in str(rewrite) for rewrite in report.rewrites)


def test_without_its_kernels_a_saved_fp8_tensor_is_still_read(monkeypatch):
    def fail_in_the_backward_pass(self, program, device):
        if program.scaling == "blocks":
            raise KernelError("no such kernel")

    monkeypatch.setattr(Reference, "check", fail_in_the_backward_pass)
    monkeypatch.setattr("coda_compile.report.failures.start_new_generation", lambda: None)
    with pytest.warns(UserWarning, match="a kernel's build failed"):
        assert "fp8" in rules(check_fp8(mlp(), torch.randn(144, 200), strict=False))


def test_named_modules_stay_in_bfloat16():
    model = Loss(llama().bfloat16())
    report = planned(model, tokens(), keep_bfloat16=["layers.0", "*.down_proj", "k_proj"])
    expected = [f"self_attn.{x}_proj" for x in "qvo"] + ["mlp.gate_proj", "mlp.up_proj"]
    for gemm in ("forward", "dgrad", "wgrad"):
        assert sorted(fp8_modules(report, gemm)) == sorted(f"model.model.layers.1.{x}" for x in expected)
    assert "coda.keep_bfloat16 names it" in str(report)
    assert "In FP8: 15 of 45 GEMMs." in report._repr_html_()


@interpreted
def test_siblings_of_both_precisions_agree(device):
    report = check_fp8(
        Loss(llama(num_hidden_layers=1)), tokens, device=device, keep_bfloat16=["k_proj", "up_proj"]
    )
    assert_layers_are_fp8(report, PROJECTIONS - 2)


def test_small_gemms_stay_by_default():
    def function(small, k, v, x):
        return F.linear(x[:, :512], small).relu(), F.linear(x, k).relu(), F.linear(x, v).relu()

    model = Function(function, weight(2048, 512), weight(512, 1024), weight(512, 1024)).bfloat16()
    report = planned(model, torch.randn(2048, 1024).bfloat16(), min_rows=1024)
    forward = [x for x in report.precisions if x.gemm == "forward"]
    assert [x.dtype for x in forward] == ["bfloat16", "fp8", "fp8"]
    assert "from 512 to 2048 columns is too small to gain" in forward[0].reason
    assert len(fp8_modules(report, "wgrad")) == 2


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"min_rows": 1}, torch.bfloat16, "changes no GEMM of a graph: from 160 to 256 columns is too small"),
        ({}, torch.float16, "changes no GEMM of a graph: FP8 replaces only bfloat16"),
        ({"disable": ["fuse"]}, torch.bfloat16, "changes no GEMM of a graph: coda.disable"),
        ({"keep_bfloat16": ["proj"]}, torch.bfloat16, "'proj' in coda.keep_bfloat16 matches no GEMM"),
    ],
)
def test_an_option_that_does_nothing_says_so(options, dtype, message):
    with pytest.warns(UserWarning, match=message):
        planned(Loss(llama(num_hidden_layers=1).to(dtype)), tokens(), **options)


@pytest.mark.parametrize(
    ("name", "value"), [("keep_bfloat16", ["up"]), ("fp8_forward", True), ("fp8_preactivations", True)]
)
def test_its_options_say_that_they_do_nothing_without_fp8(name, value):
    with pytest.warns(UserWarning, match=f"coda.{name} does nothing without coda.precision"):
        report = coda_compile.explain(mlp(), options_for("cpu", **{name: value}))(torch.randn(8, 200))
    assert not report.precisions


@pytest.mark.parametrize(
    ("name", "value"), [("precision", "fp4"), ("keep_bfloat16", "down_proj"), ("fp8_preactivations", "yes")]
)
def test_bad_values_are_refused(name, value):
    with pytest.raises(ValueError, match=f"coda.{name} must be"):
        coda_compile.explain(mlp(), {f"coda.{name}": value})


@interpreted
@pytest.mark.parametrize(
    "last_step", [torch.relu, torch.tanh, lambda z: z + 1, lambda z: (z / 30).tanh() * 30]
)
def test_watching_a_compile_does_not_change_its_precision(last_step):
    model = Function(lambda w, x: last_step(F.linear(x, w)), weight(1024, 128)).bfloat16()
    x = torch.randn(256, 128).bfloat16()
    with recording() as report:
        watched = in_fp8(model)(x)
    torch.compiler.reset()
    assert torch.equal(in_fp8(model)(x), watched)
    assert bool(fp8_modules(report, "forward")) == (last_step in (torch.relu, torch.tanh))

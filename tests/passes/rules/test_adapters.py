"""LoRA, as peft writes it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Function,
    assert_close_enough,
    check,
    fusions,
    in_float32,
    options_for,
    randomized,
    recording,
    results,
    rules,
    saved_bytes,
    trained,
    weight,
)
from language_models import LAYERS, VOCABULARY, Loss, causal_model, predictable_tokens, tokens
from torch.utils import checkpoint

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("without_codegen")

PROJECTIONS = 7


def adapted(model, **settings):
    settings = {
        "r": 8,
        "lora_alpha": 12,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    } | settings
    return Loss(peft.get_peft_model(model, peft.LoraConfig(**settings)))


def with_adapter_terms(report, phase):
    return [x for x in fusions(report, phase, module="base_layer") if x.program.terms > 1]


@pytest.mark.parametrize("autocast", [False, True])
def test_every_adapter_is_a_term_of_its_base_gemm(autocast, device):
    model = adapted(causal_model("Llama", initializer_range=0.1))
    states = {"trained": trained(model, predictable_tokens, until=0.05)}
    options = {"autocast": autocast, "min_rows": 1, "draws": 8, "states": states}
    report = check(model, predictable_tokens, device=device, **options)
    assert [x.program.terms for x in with_adapter_terms(report, "forward")] == [2] * PROJECTIONS * LAYERS
    # The first layer's q, k and v need no input gradient.
    assert [x.program.terms for x in with_adapter_terms(report, "backward")] == [2, 4, 2, 6, 2, 4, 2]
    assert rules(report).count("adjoint") == 2 * LAYERS
    assert len(fusions(report, "forward", "cat", module="q_proj.base_layer")) == LAYERS
    assert len(fusions(report, "forward", "exp", module="gate_proj.base_layer")) == LAYERS
    assert not report.declined


def test_frozen_weights_cost_no_weight_gradient(device):
    report = check(
        adapted(causal_model("Llama"), target_modules=["q_proj", "v_proj"]), tokens(), device=device
    )
    weight_gradients = [fusion for fusion in report.fusions if not fusion.program.left.is_k_major]
    assert weight_gradients and all("lora" in fusion.module for fusion in weight_gradients)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_layer_norms_and_biases_that_are_trained_too():
    sizes = {"n_embd": 128, "n_layer": LAYERS, "n_head": 4, "vocab_size": VOCABULARY, "use_cache": False}
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    base.loss_type = "ForCausalLM"
    model, inputs = randomized(adapted(base)).requires_grad_().eval(), [tokens()]
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with recording() as report:
        torch.testing.assert_close(results(model, compiled, inputs), results(model, model, inputs))
    assert len(with_adapter_terms(report, "forward")) == 4 * LAYERS
    assert len(with_adapter_terms(report, "backward")) == 4 * LAYERS
    assert rules(report).count("adjoint") == 2 * LAYERS + 1


def test_float32_adapters_on_a_bfloat16_model(device):
    model, inputs = adapted(causal_model("Llama").bfloat16()).to(device), [tokens().to(device)]
    assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}
    compiled, wide = (
        torch.compile(model, backend="coda", options=options_for(device, min_rows=1)),
        copy.deepcopy(model).float(),
    )
    with recording() as report:
        actual = results(model, compiled, inputs)
    assert_close_enough(actual, results(model, model, inputs), results(wide, wide, inputs))
    assert sum("use autocast" in entry.reason for entry in report.declined) >= PROJECTIONS * LAYERS


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.bfloat16, 0.3)])
def test_narrow_features_whose_differences_count(dtype, scale, device):
    """Start and end times, and weights that read the durations."""
    starts, rates = torch.randint(128, 250, (256, 4)).to(device, dtype), torch.randn(64, 4).to(device, dtype)
    times = torch.cat((starts, starts + torch.rand_like(starts) * 2), 1)

    def function(w, x):
        durations = F.linear(
            times.to(torch.promote_types(dtype, x.dtype)),
            torch.cat((-rates, rates), 1).to(torch.promote_types(dtype, x.dtype)),
        )
        return F.gelu((F.linear(x, w) + scale * durations).to(x.dtype))

    report = check(Function(function, weight(64, 64)), torch.randn(256, 64), device=device)
    assert "adapters" not in rules(report)
    assert fusions(report, "forward", "erf")


def test_adapters_that_share_their_first_weight(device):
    def function(gain, gate, a, gate_b, up, up_b, x):
        normed = F.rms_norm(x, (64,), gain, 1e-6)
        first, second = (
            F.linear(normed, w) + F.linear(F.linear(normed, a), b) * 2
            for w, b in ((gate, gate_b), (up, up_b))
        )
        return F.silu(first) * second

    model = Function(function, *weights(), weight(256, 64), weight(256, 8))
    report = check(model, torch.randn(48, 64, requires_grad=True), device=device)
    assert rules(report).count("adapters") >= 2 and "adjoint" in rules(report)


def test_adapters_with_dropout():
    model, inputs = adapted(causal_model("Llama", num_hidden_layers=1), lora_dropout=0.25), [tokens()]
    runs = []
    with recording() as report, torch._inductor.config.patch(fallback_random=True):
        for options in in_float32(min_rows=1), in_float32(min_rows=10**6):
            torch.manual_seed(1)
            runs.append(results(model, torch.compile(model, backend="coda", options=options), inputs))
    torch.testing.assert_close(*runs)
    assert len(with_adapter_terms(report, "forward")) == PROJECTIONS


def projection(gain, w, a, b, x):
    normed = F.rms_norm(x, (64,), gain, 1e-6)
    return (F.linear(normed, w) + F.linear(F.linear(normed, a), b) * 2).sin()


def weights(rank=8):
    return torch.ones(64), weight(256, 64), weight(rank, 64), weight(256, rank)


def test_selective_checkpointing_saves_one_result():
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    function = functools.partial(checkpoint.checkpoint, projection, use_reentrant=False, context_fn=policy)
    model, x = Function(function, *weights()), torch.randn(48, 64, requires_grad=True)
    assert "adapters" in rules(check(model, x))
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"))
    assert saved_bytes(model, compiled, x.bfloat16()) <= 2 * 48 * (64 + 256 + 8)


def test_an_adapter_on_a_trained_head(device):
    def function(gain, w, a, b, x, labels):
        normed = F.rms_norm(x, (64,), gain, 1e-6)
        return F.cross_entropy((F.linear(normed, w) + F.linear(F.linear(normed, a), b)).float(), labels)

    model, inputs = (
        Function(function, *weights()),
        (torch.randn(48, 64, requires_grad=True), tokens(1, 48, 256)[0]),
    )
    states = {"trained": trained(model, *inputs, rate=0.1)}
    report = check(model, *inputs, device=device, min_rows=1, draws=8, states=states)
    assert "adapters" in rules(report) and "adjoint" not in rules(report)


def test_a_rank_that_is_no_multiple_of_8_stays_apart(device):
    report = check(Function(projection, *weights(4)), torch.randn(48, 64), device=device)
    assert all(fusion.program.terms == 1 for fusion in fusions(report, "forward"))
    assert any("multiples of 16 bytes" in declined.reason for declined in report.declined)

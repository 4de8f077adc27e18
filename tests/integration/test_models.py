"""Models as people have them: each agrees, and its main launches fuse."""

import pytest
import torch
import transformers
from agreement import check, fusions, planned, rules
from language_models import LAYERS, VOCABULARY, Loss, causal_model, tokens
from other_code_bases import Chat, Lit, Nano, Stack, Titan
from torch import nn

from coda_compile.passes import cost

pytestmark = pytest.mark.usefixtures("without_codegen")
DRAWS = 8
SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2():
    sizes = {"n_embd": 128, "n_layer": LAYERS, "n_head": 4, "vocab_size": VOCABULARY + 1}
    plain = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **plain, use_cache=False))
    model.loss_type = "ForCausalLM"
    return model


def t5():
    sizes = {
        "d_model": 128,
        "d_kv": 32,
        "d_ff": 448,
        "num_layers": LAYERS,
        "num_heads": 4,
        "vocab_size": VOCABULARY,
    }
    config = transformers.T5Config(**sizes, dropout_rate=0.0, use_cache=False, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def bert():
    return transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=VOCABULARY + 2)
    )


def modern_bert():
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
    config = transformers.ModernBertConfig(**SIZES, **special, vocab_size=VOCABULARY, local_attention=32)
    return transformers.ModernBertForMaskedLM(config)


def decoder(family, **changes):
    return lambda: causal_model(family, **changes)


PRE_NORM = {"scale", "adjoint"}
# Each model, the rules that must fire, and for some modules the operations that their launches must take.
MODELS = {
    "Mistral": (
        decoder("Mistral"),
        PRE_NORM | {"rotation"},
        {"q_proj": "cat", "up_proj": "exp", "down_proj": "mean"},
    ),
    "Qwen2": (
        decoder("Qwen2"),
        PRE_NORM,
        {"q_proj": "cat", "up_proj": "exp", "down_proj": "mean"},
    ),
    "Gemma2": (decoder("Gemma2"), PRE_NORM, {"q_proj": "cat", "up_proj": "tanh", "down_proj": "mean"}),
    "Gemma3": (decoder("Gemma3Text"), PRE_NORM, {"q_proj": "rsqrt", "up_proj": "tanh", "down_proj": "mean"}),
    "Gemma4": (
        decoder("Gemma4Text", hidden_size_per_layer_input=0, global_head_dim=32),
        PRE_NORM,
        {"q_proj": "cat", "up_proj": "tanh", "down_proj": "mean"},
    ),
    "Phi3": (
        decoder("Phi3"),
        PRE_NORM | {"merged"},
        {"qkv_proj": "cat", "gate_up_proj": "exp", "down_proj": "mean"},
    ),
    "Granite": (
        decoder("Granite", residual_multiplier=0.3, logits_scaling=2.0),
        PRE_NORM,
        {"down_proj": "mean"},
    ),
    "Olmo2": (decoder("Olmo2"), PRE_NORM, {"q_proj": "mean", "up_proj": "exp", "down_proj": "mean"}),
    "GPT2": (gpt2, PRE_NORM | {"shift", "merged", "exponent"}, {"c_fc": "tanh", "mlp.c_proj": "mean"}),
    "GPTNeoX": (
        decoder("GPTNeoX", num_attention_heads=2, head_dim=64),
        PRE_NORM | {"shift", "merged"},
        {"query_key_value": "cat", "dense_h_to_4h": "erf", "attention.dense": "mean"},
    ),
    "ModernBERT": (
        modern_bert,
        PRE_NORM | {"merged", "rotation"},
        {"Wqkv": "cat", "Wi": "erf", "attn.Wo": "mean"},
    ),
    "BERT": (bert, {"shift"}, {"intermediate.dense": "erf", "attention.output.dense": "add"}),
    "T5": (
        t5,
        {"scale"},
        {"encoder.block.1.layer.1.DenseReluDense.wi": "relu", "decoder.block.0.layer.2": "mean"},
    ),
}


@pytest.fixture(params=[False, True], ids=["bfloat16", "autocast"])
def autocast(request):
    return request.param


@pytest.fixture
def as_on_a_large_batch(monkeypatch):
    monkeypatch.setattr(cost, "_CHEAP_COPY_ELEMENTS", 0)
    monkeypatch.setattr(cost, "_LEAST_ROWS_PER_COPIED_DEPTH", 0)


@pytest.mark.parametrize("name", MODELS)
def test_transformers(name, autocast, device, as_on_a_large_batch):
    build, expected_rules, launches = MODELS[name]
    report = check(Loss(build()), tokens, device=device, autocast=autocast, min_rows=1, draws=DRAWS)
    assert expected_rules <= set(rules(report))
    for module, op in launches.items():
        assert len(fusions(report, "forward", op, module=module)) == (1 if name == "T5" else LAYERS), module
    assert fusions(report, "forward", "amax", "exp")
    assert fusions(report, "backward", "mul")


@pytest.mark.parametrize("family", ["Gemma3Text", "Olmo2"])
def test_a_norm_after_a_branch_takes_one_pass_each_way(family):
    ids = tokens(8, 128)
    report = planned(Loss(causal_model(family).bfloat16()), ids)
    passes = [x for x in report.leftovers if "post_" in x.module]
    assert sum(x.phase == "backward" for x in passes) == 2 * LAYERS
    # Forward, a pass reads the branch and the stream, and writes the stream and the next GEMM's operand.
    matrices = sum(x.bytes for x in passes if x.phase == "forward") / (2 * 128 * ids.numel())
    assert 0 < matrices <= 4 * 2 * LAYERS


def test_gpt2_on_a_small_batch_keeps_qkv_whole(autocast, device):
    report = check(Loss(gpt2()), tokens, device=device, autocast=autocast, min_rows=1, draws=DRAWS)
    assert "merged" not in rules(report)
    for phase in ("forward", "backward"):
        assert len(fusions(report, phase, "mul", module="c_attn")) == LAYERS


def test_the_dense_parts_of_a_mixture_of_experts(device):
    # With every expert chosen, no rounding can change the routing.
    model = causal_model(
        "Mixtral",
        num_local_experts=2,
        num_experts_per_tok=2,
        experts_implementation="batched_mm",
        intermediate_size=32,
    )
    report = check(Loss(model), tokens, device=device, min_rows=1, draws=DRAWS)
    assert len(fusions(report, "forward", "cat", module="q_proj")) == LAYERS
    assert len(fusions(report, "forward", "add", "mean", module="o_proj")) == LAYERS


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.ViTConfig(**SIZES, **NO_DROPOUT, image_size=32, patch_size=4, num_labels=10)
        self.model = transformers.ViTForImageClassification(config)

    def forward(self, images):
        return self.model(images).logits


def test_a_vision_transformer(autocast, device):
    report = check(
        Pixels(), lambda: torch.randn(4, 3, 32, 32), device=device, autocast=autocast, min_rows=1, draws=DRAWS
    )
    assert PRE_NORM | {"shift"} <= set(rules(report))
    assert len(fusions(report, "forward", "erf")) == LAYERS


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 448, "num_heads": 4}
        config = transformers.Qwen3VLVisionConfig(**sizes, attn_implementation="sdpa")
        self.block = transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionBlock(config)

    def forward(self, x, angles, bounds):
        return self.block(x, cu_seqlens=bounds, position_embeddings=(angles.cos(), angles.sin()))


def test_the_vision_layer_of_qwen3_vl(device):
    """It asks for its images' lengths between RoPE and attention, which breaks the graph there."""
    inputs = torch.randn(96, 128, requires_grad=True), torch.randn(96, 32), torch.tensor([0, 32, 96])
    report = check(Patches(), *inputs, device=device, min_rows=1, draws=DRAWS)
    assert fusions(report, "forward", "cat", module="qkv")


@pytest.mark.parametrize("block", [Titan, Chat, Nano, Lit])
def test_other_code_bases(block, autocast, device, as_on_a_large_batch):
    # Each draw gives just one sample of the error in a learned scalar's gradient.
    draws = 8 * DRAWS if block is Chat else DRAWS
    report = check(Stack(block), tokens, device=device, autocast=autocast, min_rows=1, draws=draws)
    reasons = [entry.reason for entry in report.declined]
    if block is Chat and autocast:
        assert sum("learned scale" in reason for reason in reasons) >= LAYERS + 1
    else:
        assert rules(report).count("adjoint") >= LAYERS + 1
        assert "exponent" in rules(report)
    assert len(fusions(report, "forward", "add", "mean", module="down")) == LAYERS
    assert len(fusions(report, "forward", "cat")) == (0 if block is Nano else LAYERS)
    assert fusions(report, "forward", "tanh", "amax", module="head")

"""Stock models on padded batches of changing sizes, against eager."""

import copy

import pytest
import torch
import transformers
from agreement import Errors, QuickMatmuls, cast, check, options_for, recording, results, rules, saved_bytes
from language_models import Loss, causal_model, packed, padded, tokens

from coda_compile.packing import variants

pytestmark = pytest.mark.usefixtures("without_codegen")
SIZES = [(3, 72), (4, 50), (2, 131)]


def model_of(family, **changes):
    model = causal_model(family, **{"attn_implementation": "sdpa"} | changes).train()
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    return Loss(model)


def agrees_at_three_sizes(model, make_batch, device, autocast=None, **options):
    """Returns the report, and how many graphs were compiled in calls."""
    model = model.to(device, torch.float32 if autocast else torch.bfloat16)
    wide, errors, compiles = copy.deepcopy(model).float(), Errors(), []
    compiled = torch.compile(model, backend="coda", options=options_for(device, **options))
    with recording() as report, pytest.MonkeyPatch.context() as patch:
        original = variants.Variants._compiled
        patch.setattr(variants.Variants, "_compiled", lambda *x: compiles.append(x[0]) or original(*x))
        for size in SIZES * 2:
            inputs = cast([make_batch(tokens(*size))], device, torch.bfloat16)
            for tensor in inputs[0].values():
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
            with QuickMatmuls():
                eager = results(model, model, inputs, autocast)
            actual = results(model, lambda _, x=inputs[0]: compiled(x), inputs, autocast)
            errors.add(actual, eager, results(wide, wide, inputs))
    errors.assert_close_enough()
    assert all(section.outputs for x in report.fusions for section in x.program.sections)
    assert "padding" in rules(report), [x.reason for x in report.declined if "padding" in x.reason]
    return report, sum(x._compile.__name__ != "_by_inductor" for x in compiles)


def labelled_after_left_padding(ids):
    """As collators make it: the last padded row is to predict the first token, and sees no key."""
    batch = padded(ids, "left")
    return batch | {"labels": ids.masked_fill(batch["attention_mask"] == 0, -100)}


BATCHES = {
    "right": padded,
    "left": lambda ids: padded(ids, "left"),
    "holes": lambda ids: padded(ids, "holes"),
    "documents": packed,
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_decoder_is_compiled_once(kind, device):
    report, compiles = agrees_at_three_sizes(model_of("Llama"), BATCHES[kind], device)
    assert rules(report).count("padding") == 2 and rules(report).count("flash") == 2
    assert "masks" not in rules(report) and report.fusions and compiles == 1


def test_a_labelled_row_that_sees_no_key():
    report, compiles = agrees_at_three_sizes(model_of("Llama"), labelled_after_left_padding, "cpu")
    assert "padding" in rules(report) and compiles == 1


EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}
FAMILIES = {
    "Qwen3": {},
    "GPT2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "Gemma3Text": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "Phi3": {},
    "Llama": {"attn_implementation": "eager"},
    "Gemma2": {"attn_implementation": "eager", "sliding_window": 20},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(family, device):
    model = model_of(family, **FAMILIES[family])
    for module in model.modules() if family == "Gemma2" else ():
        vars(module).update({"attn_logit_softcapping": 2.0} if hasattr(module, "q_proj") else {})
    report, compiles = agrees_at_three_sizes(model, padded, device)
    assert rules(report).count("padding") == 2 and compiles == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 64, "norm_topk_prob": True}),
        ("GptOss", {"num_local_experts": 4, "sliding_window": 20, "attn_implementation": "eager"}),
    ],
)
def test_experts(family, settings, device):
    # Every row takes every expert, so that no rounding changes a choice.
    model = model_of(family, **EXPERTS | settings | {"num_experts_per_tok": 4, "intermediate_size": 64})
    report, compiles = agrees_at_three_sizes(model, padded, device)
    assert {"padding", "experts"} <= set(rules(report)) and compiles == 1


def test_checkpointed_adapters_under_autocast(device):
    import peft

    model = model_of("Llama", num_hidden_layers=4)
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    peft.get_peft_model(model.model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.model.get_input_embeddings()._forward_hooks.clear()  # `requires_grad_` breaks the graph
    report, compiles = agrees_at_three_sizes(model, padded, device, torch.bfloat16)
    assert {"padding", "adapters", "repeats"} <= set(rules(report)) and compiles == 1


def encoder(kind, dropout=0.0):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=1000, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
    )
    return Loss(getattr(transformers, kind)(config).train())


def test_encoders(device):
    def classified(ids):
        return padded(ids) | {"labels": ids[:, 0] % 2}

    for kind, batch in (("BertForMaskedLM", padded), ("BertForSequenceClassification", classified)):
        report, compiles = agrees_at_three_sizes(encoder(kind), batch, device)
        assert "padding" in rules(report) and compiles == 1


def test_returned_logits_keep_their_padding():
    model = Loss(causal_model("Llama", attn_implementation="sdpa"), with_logits=True)
    report = check(model, padded(tokens(3)))
    assert "padding" not in rules(report) and "masks" in rules(report)
    assert any("the caller may read every row" in x.reason for x in report.declined)


def test_labelled_padding_is_computed():
    report = check(model_of("Llama"), padded(ids := tokens(3)) | {"labels": ids})
    assert "padding" not in rules(report) and "masks" in rules(report)
    assert any("do not form documents" in x.reason for x in report.declined)


def test_memory_follows_the_tokens():
    model, batch = model_of("Llama").bfloat16(), padded(tokens(8, 128))
    kept = [
        saved_bytes(
            model, torch.compile(model, backend="coda", options=options_for("cpu", disable=off)), batch
        )
        for off in ([], ["padding"])
    ]
    assert kept[0] < 1.15 * batch["attention_mask"].float().mean() * kept[1]

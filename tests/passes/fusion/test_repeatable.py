"""Log-probabilities are the same with and without gradients, as a policy's ratio needs.

On the CPU the graphs are interpreted, since Inductor's C++ drops the roundings that it is asked to keep.
"""

import pytest
import torch
import torch.nn.functional as F
from agreement import fusions, options_for, randomized, recording
from experts import stock_model
from language_models import causal_model, padded, tokens

from coda_compile.ir.program import Problem
from coda_compile.ir.sections import Input, Output, Section
from coda_compile.kernels.sm90 import tiling

NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


def with_adapters(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    )


def plain(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")


def with_entropy(logits, labels):
    scores = (logits / 0.7).log_softmax(-1)
    return scores.gather(-1, labels.clamp(min=0)[..., None])[..., 0] - 0.01 * (scores.exp() * scores).sum(-1)


WIDE = {"hidden_size": 512, "attn_implementation": "sdpa"}
CASES = {
    "llama": (lambda: causal_model("Llama", **WIDE), plain, False),
    "stored logits": (lambda: causal_model("Qwen3"), with_entropy, False),
    "autocast and biases": (lambda: causal_model("Qwen2"), plain, True),
    "norms after the branches": (lambda: causal_model("Gemma2"), plain, False),
    "layer norms": (lambda: causal_model("GPT2", **NO_DROPOUT), plain, False),
    "experts": (lambda: stock_model("Qwen3Moe", num_hidden_layers=2), plain, False),
    "adapters": (lambda: with_adapters(causal_model("Llama")), plain, True),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stock_model(name, device, without_codegen):
    make, loss, autocast = CASES[name]
    model = randomized(make()).to(device, torch.float32 if autocast else torch.bfloat16).train()
    batch = {
        key: x.to(device) for key, x in padded(tokens(*((8, 512) if device == "cuda" else (2, 72)))).items()
    }

    def function(input_ids, attention_mask, labels):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = model(input_ids, attention_mask=attention_mask).logits
        return loss(logits.float() * 4, labels)

    compiled = torch.compile(function, backend="coda", options=options_for(device, min_rows=1))
    with recording() as report:
        with torch.no_grad():
            old = compiled(**batch)
        torch.testing.assert_close(compiled(**batch), old, rtol=0, atol=1e-4)
    assert len(fusions(report, "forward", "amax", module="lm_head")) == 2


@pytest.mark.parametrize("depth", [512, 2048, 4096, 8192])
def test_what_else_a_launch_stores_does_not_move_the_cuts_of_a_row_sum(depth):
    problem, matrix = Problem(16384, (2048,), (depth,), is_forward=True), Output("tile", 0, "bfloat16")
    sections = [
        Section(1, (Input("tile", "bfloat16"),) * loads, (), (matrix,) * stores + (Output("row_sum", 0),))
        for loads, stores in ((0, 1), (1, 1), (1, 2), (2, 2))
    ]
    assert len({tiling.choose([section], problem).columns for section in sections}) == 1

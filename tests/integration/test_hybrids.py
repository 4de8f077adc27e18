"""Stock models that mix attention with recurrences and short convolutions, under `prepare`."""

import copy
import sys
import types

import delta_rule
import pytest
import torch
import transformers
from agreement import Errors, QuickMatmuls, fusions, options_for, randomized, recording, results, rules
from language_models import causal_model, padded, tokens
from torch._dynamo.utils import counters

import coda_compile

pytestmark = pytest.mark.usefixtures("without_codegen")
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "Qwen3_5Text": DELTA,
    "Qwen3Next": DELTA | {"mlp_only_layers": [0, 1]},
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "NemotronH": {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
}


@pytest.fixture(autouse=True)
def with_a_kernel_library(monkeypatch):
    """transformers finds the stand-in as it finds fla, and wraps it in the same way."""
    library = types.ModuleType("stand_in")
    library.ops = types.SimpleNamespace(gated_delta_rule=delta_rule)
    monkeypatch.setitem(sys.modules, "stand_in", library)
    preferring = transformers.integrations.use_kernel_func_from_hub_with_fallback
    for module in (
        transformers.models.qwen3_5.modeling_qwen3_5,
        transformers.models.qwen3_next.modeling_qwen3_next,
    ):
        chosen = preferring("chunk_gated_delta_rule", "stand_in")(
            lambda *args, **kwargs: pytest.fail("unused")
        )
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", chosen)


def hybrid(family):
    return randomized(causal_model(family, attn_implementation="sdpa", **FAMILIES[family])).train()


def agrees(model, batches, device, autocast=None):
    """Returns the report, and the number of Dynamo's graphs."""
    eager = model.to(device, torch.float32 if autocast else torch.bfloat16)
    ours, exact, errors = copy.deepcopy(eager), copy.deepcopy(eager).float(), Errors()
    coda_compile.prepare(ours, options_for(device))
    counters.clear()

    def step(model, batch, autocast=None):
        return results(
            model, lambda: model(**{key: x.to(device) for key, x in batch.items()}).loss, [], autocast
        )

    with recording() as report:
        for batch in batches:
            with QuickMatmuls():
                theirs = step(eager, batch, autocast)
            errors.add(step(ours, batch, autocast), theirs, step(exact, batch))
    errors.assert_close_enough()
    return report, counters["stats"]["unique_graphs"]


def padded_batches():
    return [
        padded(tokens(*size), side)
        for size, side in (((3, 40), "right"), ((4, 35), "left"), ((2, 45), "left"))
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_serves_padding_on_either_side(family, device):
    report, graphs = agrees(hybrid(family), padded_batches(), device)
    print(report)
    assert graphs == 1 and rules(report).count("convolution") == 1
    assert not any("convolution" in op for leftover in report.leftovers for op in leftover.ops)
    assert fusions(report, "forward", "add", module="out_proj") and "exponent" in rules(report)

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
from coda_compile.api.training.calls import Compiler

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
    "Qwen3Next": DELTA | {"layer_types": ["full_attention", "linear_attention"], "mlp_only_layers": [0, 1]},
    "Lfm2": {"layer_types": ["full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "NemotronH": {
        "layers_block_type": ["attention", "mamba"],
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


def padded_batches(*sizes):
    return [padded(tokens(*size), side) for size, side in zip(sizes, ("right", "left", "left"))]


def assert_is_whole(report):
    assert rules(report).count("convolution") == 1 and "exponent" in rules(report)
    assert not any("convolution" in op for leftover in report.leftovers for op in leftover.ops)
    assert fusions(report, "forward", "add", "mean", module="out_proj")


@pytest.mark.parametrize("family", ["Qwen3_5Text", "Qwen3Next"])
def test_the_delta_rule_is_one_operator_of_one_graph(family, device):
    report, graphs = agrees(hybrid(family), padded_batches((3, 40), (4, 35), (2, 45)), device)
    assert_is_whole(report)
    assert graphs == 1 and "merged" in rules(report)
    assert fusions(report, "backward", "sum", "div", module="out_proj")  # the gated norm
    assert fusions(report, "backward", "mul", module="self_attn.o_proj")  # the output gate
    assert family == "Qwen3Next" or fusions(report, "forward", "sigmoid", "log1p", module="in_proj_a")


@pytest.mark.parametrize("family", ["Lfm2", "NemotronH"])
def test_rows_are_dropped_around_a_convolution(family, device, monkeypatch):
    """For one size, since Mamba's scan in plain torch is slow to trace for all."""
    monkeypatch.setattr(Compiler, "mark_sizes", lambda *args: None)
    report, graphs = agrees(hybrid(family), padded_batches((3, 32), (3, 32)), device)
    assert_is_whole(report)
    assert graphs == 1 and "padding" in rules(report)

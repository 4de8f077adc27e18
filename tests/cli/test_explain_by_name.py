"""`explain` on Hugging Face models of each kind, from configurations that are built here."""

import pytest
import torch
import transformers
from agreement import options_for

from coda_compile.api import explaining
from coda_compile.cli import explain, workloads
from coda_compile.cli.loading import UsageError

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "vocab_size": 512, "pad_token_id": 0}
VISION = SIZES | {"image_size": 64, "patch_size": 8}
MARKS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
HALVES = {f"{x}_{y}": n for x in ("encoder", "decoder") for y, n in (("layers", 1), ("attention_heads", 2))}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
CONFIGS = {
    "t5": {"d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2, "vocab_size": 512, **MARKS},
    "whisper": {"d_model": 128, "encoder_layerdrop": 1e-9, "vocab_size": 512, **HALVES, **MARKS},
    "llava": {
        "text_config": TEXT,
        "vision_config": VISION,
        "image_token_index": 7,
        "vision_feature_layer": -1,
    },
    "idefics3": {"text_config": TEXT, "vision_config": VISION, "image_token_id": 7, "pad_token_id": 0},
    "qwen3_vl": {
        "text_config": SIZES
        | {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": 512, "rope_parameters": ROPE},
        "vision_config": {
            "depth": 1,
            "hidden_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
            "deepstack_visual_indexes": [],
        },
        **{"image_token_id": 7, "video_token_id": 8, "vision_start_token_id": 9},
    },
    "llama": {key: x for key, x in TEXT.items() if key != "model_type"} | {"num_hidden_layers": 12},
    "resnet": {},
}


def saved(name, folder):
    transformers.AutoConfig.for_model(name, **CONFIGS[name]).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("t5", "input_ids"),
        ("whisper", "input_features"),
        ("llava", "pixel_values"),
        ("idefics3", "pixel_values"),
        ("qwen3_vl", "image_grid_thw"),
    ],
)
def test_a_batch_reaches_both_halves_of_a_model(name, given, tmp_path):
    work = workloads.named(saved(name, tmp_path), 2, 300, "cpu")
    assert given in work.kwargs
    work.model.float()(
        **{key: x.float() if x.is_floating_point() else x for key, x in work.kwargs.items()}
    ).backward()
    reached = [key for key, x in work.model.named_parameters() if x.grad is not None and x.grad.any()]
    assert any("encoder." in key or "visual" in key for key in reached)
    assert any(part in key for key in reached for part in ("decoder.", "language_model", "text_model"))


def test_a_model_that_generates_no_text_is_refused(tmp_path):
    with pytest.raises(UsageError, match="resnet generates no text"):
        workloads.named(saved("resnet", tmp_path), 2, 300)


def test_whisper_is_planned_across_its_graph_breaks(tmp_path, capsys):
    explain.run(saved("whisper", tmp_path), 8, 2048, None)
    printed = capsys.readouterr().out
    assert "layerdrop" in printed and "GELU" in printed


def test_each_kind_of_block_is_planned_once(tmp_path, monkeypatch, capsys):
    fused, run = [], explaining.run_fusion_pass

    def counted(graph, *arguments):
        fused.extend(graph.graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default))
        run(graph, *arguments)

    monkeypatch.setattr(explaining, "run_fusion_pass", counted)
    explain.run(saved("llama", tmp_path), 8, 2048, None)
    assert len(fused) <= 8  # of 25 norms
    assert "12     forward   model.layers.*.mlp.gate_proj + up_proj" in capsys.readouterr().out


def test_no_large_work_runs_between_graphs():
    @torch.compiler.disable
    def eager(x, lengths):
        x.add_(1)
        assert not x[:64].any()
        return x.to(torch.bfloat16).topk(64, -1).values, int(lengths.sum())

    def step(x, weight, lengths):
        y, rows = eager(x, lengths)
        return torch.tanh(y[:rows] @ weight)

    inputs = torch.zeros(4096, 512), torch.zeros(64, 64).bfloat16(), torch.tensor([100, 28])
    report = explaining.explain_without_running(step, options_for("cpu"))(*inputs)
    assert [fusion.ops for fusion in report.fusions] == [("tanh",)]

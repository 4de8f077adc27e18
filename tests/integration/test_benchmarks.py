"""The benchmark commands and the training example, on the CPU at tiny sizes."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from agreement import recording, rules
from language_models import causal_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

from benchmarks import busy, expert_kernels, finetune, fp8_error, fp8_kernels, lora, plans, step
from benchmarks.harness.profiling import kernel_kind
from benchmarks.harness.standalone import fuse
from benchmarks.harness.tables import speedup
from benchmarks.harness.trainer import Trainer
from benchmarks.harness.training import check_samples
from benchmarks.harness.workers import Pool, call_together
from benchmarks.workloads import batches, kernel_rows, models

pytest.importorskip("matplotlib")
from examples import train

ROOT = Path(__file__).parents[2]
PNG_SIGNATURE = b"\x89PNG"


def run_without_gpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def call_main(monkeypatch, module, *arguments):
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
    module.main()


def test_step_writes_results_that_can_be_redrawn_but_not_overwritten(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    arguments = ["--device", "cpu", "--workloads", "tiny", "--contenders", "eager", "liger"]
    arguments += ["--rounds", 2, "--steps", 2, "--out", tmp_path]
    call_main(monkeypatch, step, *arguments)

    assert "Skipping liger" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step.json", "step.md", "step.png"]
    record = json.loads((tmp_path / "step.json").read_text())
    eager = record["cases"]["tiny"]["eager"]
    assert len(eager["times_ms"]) == 4
    assert eager["loss"] == pytest.approx(math.log(512), rel=0.05)
    assert record["environment"]["versions"]["torch"] == torch.__version__
    assert f"| tiny | eager | {eager['ms']:.2f} |" in (tmp_path / "step.md").read_text()

    call_main(monkeypatch, step, "--render", tmp_path / "step.json", "--out", tmp_path / "redrawn")
    assert (tmp_path / "redrawn/step.md").read_text() == (tmp_path / "step.md").read_text()
    assert (tmp_path / "redrawn/step.png").read_bytes().startswith(PNG_SIGNATURE)
    with pytest.raises(SystemExit, match="--overwrite"):
        call_main(monkeypatch, step, *arguments)


@pytest.mark.parametrize(("factor", "mismatch"), [(1.01, False), (1.5, True), (math.nan, True)])
def test_a_wrong_gradient_is_flagged_and_earns_no_speedup(factor, mismatch):
    right = {"output 0": np.array([6.0]), "norm": np.ones(8), "projection": np.ones(8)}
    entries = {"eager": {"ms": 2.0}, "coda": {"ms": 1.0}}
    check_samples({"eager": right, "coda": right | {"projection": np.full(8, factor)}}, entries)
    assert entries["coda"]["mismatch"] == mismatch
    assert entries["coda"]["worst_gradient"] == "projection"
    assert speedup(entries, "coda", "eager") == (None if mismatch else 2.0)


@pytest.mark.parametrize(("bias", "mismatch"), [(-1e-3, False), (0.5, True)])
def test_a_gradient_of_zero_need_only_stay_small(bias, mismatch):
    right = {"output 0": np.array([6.0]), "norm": np.ones(8), "projection": np.ones(8)}
    entries = {"eager": {}, "coda": {}}
    check_samples(
        {"eager": right | {"bias": np.full(8, 1e-3)}, "coda": right | {"bias": np.full(8, bias)}}, entries
    )
    assert entries["coda"]["mismatch"] == mismatch


def shrunk(name, setup, **changes):
    workload = (models.WORKLOADS | models.OTHER_WORKLOADS)[name]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 512}
    config = workload.config | sizes | changes
    return dataclasses.replace(workload, config=config, layers=1, batch=2, sequence=64, setup=setup)


@pytest.mark.parametrize(
    ("workload", "contender", "rule"),
    [
        (shrunk("vit-b", "plain", image_size=32), "coda", "shift"),
        (shrunk("bert-base", "padded"), "coda", "padding"),
        (shrunk("gemma3-1b-6l", "dense-mask", head_dim=32, sliding_window=16), "coda-no-flash-4", "masks"),
        (shrunk("tiny", "packed"), "coda-no-masks", "scale"),
        (shrunk("tiny", "trainer"), "coda", "exponent"),
        (shrunk("tiny", "fsdp2"), "coda", "exponent"),
        (shrunk("tiny", "lora-all"), "coda", "adapters"),
        (shrunk("tiny", "grpo"), "coda", "loss"),
        (shrunk("tiny", "kl"), "coda", "loss"),
        (shrunk("dit-xl-12l", "plain", width=128), "coda", "shift"),
        (shrunk("tiny", "plain"), "coda-fp8", "scale"),
        (shrunk("olmoe-4l", "plain", num_experts=8, num_key_value_heads=2, head_dim=32), "coda", "experts"),
    ],
    ids=["vit", "bert", "gemma", "packed", "trainer", "fsdp2", "lora", "grpo", "kl", "dit", "fp8", "moe"],
)
def test_workloads_agree_with_eager_and_can_be_timed(
    workload, contender, rule, device, without_codegen, one_process
):
    samples, entries = {}, {"eager": {}, contender: {}}
    for name in entries:
        build = functools.partial(models.build_problem, workload)
        worker = Trainer(build, name, device, {"coda.min_rows": int(name != "coda-fp8")}, mock.Mock())
        try:
            with recording() as report:
                samples[name] = worker.first_step()[1]
                assert len(worker.time_steps(1, 2)[0]) == 2
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    check_samples(samples, entries)
    assert entries[contender]["mismatch"] is False, entries
    assert rule in rules(report)
    assert contender != "coda-no-masks" or {"masks", "padding"}.isdisjoint(rules(report))


def test_a_plan_repeats_and_shows_a_missing_rule():
    workload, options = shrunk("tiny", "plain"), {"coda.min_rows": 1}
    plan = list(plans.plan_of(workload, options))
    assert plan[0].startswith("saves ")
    assert list(plans.plan_of(workload, options)) == plan
    assert list(plans.plan_of(workload, options | {"coda.disable": ["scale"]})) != plan


def test_instruction_batches_are_mostly_padding():
    drawn = batches.instructions(128256, 8, 2048, 4)
    masks = torch.cat([batch["attention_mask"].flatten() for batch in drawn])
    labels = torch.cat([batch["labels"].flatten() for batch in drawn])
    assert (len(masks), masks.sum(), (labels >= 0).sum()) == (38128, 15007, 8992)


def test_a_setup_that_a_model_lacks_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        call_main(monkeypatch, step, "--workloads", "vit-b", "--setups", "packed")
    assert "vit has only the set-ups plain, logits" in capsys.readouterr().err


def test_busy_times_each_contender_idle_and_held(device, tmp_path, monkeypatch):
    call_main(
        monkeypatch, busy, "--device", device, "--shape", 256, 128, 64, "--rounds", 1, "--out", tmp_path
    )
    idle, held = json.loads((tmp_path / "busy.json").read_text())["cases"].values()
    assert idle["coda"]["error"] == held["coda"]["error"] < 0.01
    assert f"| {held['coda']['ms'] / idle['coda']['ms']:.3f}x |" in (tmp_path / "busy.md").read_text()


@pytest.fixture
def saved_model(tmp_path):
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(["?", "the", "of", "a"])}, "?"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained(tmp_path)
    causal_model("Llama", num_hidden_layers=1).save_pretrained(tmp_path)
    return tmp_path


def test_fp8_error_is_taken_against_float32(saved_model, monkeypatch, without_codegen):
    arguments = ["--device", "cpu", "--model", saved_model, "--batches", 2, "--sequence", 48]
    call_main(monkeypatch, fp8_error, *arguments, "--contenders", "eager", "coda-fp8", "--out", saved_model)
    (row,) = json.loads((saved_model / "fp8_error.json").read_text())["cases"].values()
    assert 0 < 3 * max(row["eager"]["errors"]) < min(row["coda-fp8"]["errors"]) < 0.3


def test_fp8_kernels_are_checked_and_timed(device, tmp_path, monkeypatch):
    sizes = ["--sizes", 128, "--tokens", 64, "--seconds", 0.001, "--rounds", 1]
    call_main(monkeypatch, fp8_kernels, "--device", device, *sizes, "--out", tmp_path)
    rows = json.loads((tmp_path / "fp8_kernels.json").read_text())["cases"].values()
    assert len(rows) == 6
    assert all(entry["ms"] and not entry["mismatch"] for row in rows for entry in row.values())


def test_expert_kernels_are_checked_and_timed(device, tmp_path, monkeypatch):
    monkeypatch.setitem(expert_kernels.SIZES, "olmoe", (5, 128, 64))
    sizes = ["--sizes", "olmoe", "--tokens", 300, "--seconds", 0.001, "--rounds", 1]
    arguments = ["--device", device, "--contenders", "grouped-mm", "coda", "coda-gather", "--out", tmp_path]
    call_main(monkeypatch, expert_kernels, *sizes, *arguments)
    rows = json.loads((tmp_path / "expert_kernels.json").read_text())["cases"].values()
    assert len(rows) == 8
    assert all(entry["ms"] and not entry["mismatch"] for row in rows for entry in row.values())


def test_fp8_training_compares_final_losses(tmp_path):
    sizes = ["--seeds", 1, "--steps", 4, "--width", 64, "--layers", 1, "--batch", 2, "--sequence", 32]
    arguments = ["--device", "cpu", "--contenders", "coda-fp8", "--repeats", 2, "--out", tmp_path]
    run_without_gpu("-m", "benchmarks.fp8_training", *sizes, *arguments)
    (row,) = json.loads((tmp_path / "fp8_training.json").read_text())["cases"].values()
    assert row["coda-fp8"]["losses"] != row["inductor"]["losses"]
    first, second = row["coda-fp8"]["final_losses"]
    assert first == pytest.approx(second, rel=1e-3) and first < row["coda-fp8"]["losses"][0]
    assert row["coda-fp8"]["mismatch"] is False


def test_finetune_compares_the_losses_of_a_saved_model(saved_model, tmp_path, monkeypatch):
    arguments = ["--device", "cpu", "--model", saved_model, "--steps", 4, "--batch", 2, "--sequence", 48]
    call_main(monkeypatch, finetune, *arguments, "--contenders", "float32", "--out", tmp_path)

    (row,) = json.loads((tmp_path / "finetune.json").read_text())["cases"].values()
    eager, exact = row["eager"]["losses"], row["float32"]["losses"]
    assert eager != exact and eager == pytest.approx(exact, rel=0.01)
    assert f"| 4 | {eager[3]:.4f} | {exact[3]:.4f} |" in (tmp_path / "finetune.md").read_text()


def test_lora_times_the_start_and_the_steps(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    arguments = ["--device", "cpu", "--workload", "tiny", "--layers", 1, "--steps", 1, "--starts", 1]
    call_main(monkeypatch, lora, *arguments, "--contenders", "eager", "unsloth", "--out", tmp_path)

    (row,) = json.loads((tmp_path / "lora.json").read_text())["cases"].values()
    assert row["eager"]["loss"] == pytest.approx(math.log(512), rel=0.02)
    assert "skipped" in row["unsloth"]
    assert f"| {row['eager']['cold_start_s']:.1f} | 0 |" in (tmp_path / "lora.md").read_text()


class Troublemaker:
    def __init__(self, lock):
        self.lock = lock

    def answer(self):
        self.lock.acquire()
        return 42

    def hang_on_gpu(self):
        self.lock.acquire()
        time.sleep(600)

    def raise_error(self):
        raise ValueError("no such tile")


def test_failing_workers_are_reported_and_hold_up_no_other(monkeypatch):
    # A worker must be able to import this module by the name that pytest gave it.
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with Pool(time_limit_s=120, turn_limit_s=0.5) as pool:
        hanging, raising = (pool.start(name, Troublemaker, {}) for name in ("hanging", "raising"))
        assert list(call_together(pool.workers, "answer").values()) == [42, 42]
        assert hanging.call("hang_on_gpu") is None
        assert "in hang_on_gpu" in hanging.failure
        assert raising.call("answer") == 42
        assert raising.call("raise_error") is None
        assert "ValueError: no such tile" in raising.failure


@pytest.mark.parametrize("name", kernel_rows.ROWS)
def test_the_timed_launch_writes_every_matrix_of_its_row(name):
    row = kernel_rows.ROWS[name]
    inputs = row.draw_inputs(kernel_rows.Size(64, 128, 256, 512), "cpu")
    (section,) = fuse(row.function, *inputs).program.sections
    assert len(section.matrix_outputs) == sum(min(x.shape) > 1 for x in row.function(*inputs))


def test_swiglu_backward_row_is_the_gradient_of_swiglu():
    row = kernel_rows.ROWS["swiglu-backward"]
    grad, weight, gate, up = (t.float() for t in row.draw_inputs(kernel_rows.Size(8, 16, 24, 32), "cpu"))
    activation = torch.nn.functional.silu(gate.requires_grad_()) * up.requires_grad_()
    expected = (*torch.autograd.grad(activation, (gate, up), grad @ weight), activation)
    torch.testing.assert_close(row.function(grad, weight, gate, up)[:3], expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("kernel_cutlass_coda_gemm_0", "gemm"),
        ("kernel_cutlass_coda_pass_0", "other"),
        ("kernel_cutlass_coda_sums_0", "other"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "gemm"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("triton_tem_fused_flex_attention_backward_mm_4", "attention"),
        ("triton_tem_fused__unsafe_view_transpose_2", "attention"),
        ("triton_tem_fused__scaled_dot_product_cudnn_attention_addmm_t_2", "gemm"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_mul_3", "other"),
    ],
)
def test_kernels_are_classified_by_name(name, kind):
    assert kernel_kind(name) == kind


def test_example_learns_and_saves_its_curves(tmp_path):
    pytest.importorskip("transformers")
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    sizes = ["--steps", 20, "--width", 64, "--layers", 1, "--batch", 2, "--sequence", 32]
    printed = run_without_gpu("examples/train.py", text, "--backends", "eager", *sizes, "--out", tmp_path)

    losses = json.loads((tmp_path / "train.json").read_text())["eager"]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 0.2
    assert f"{losses[-1]:.4f}" in printed
    assert (tmp_path / "train.png").read_bytes().startswith(PNG_SIGNATURE)


def test_example_reports_the_distance_from_eager(tmp_path, capsys):
    train.compare({"eager": [3.0, 2.0], "coda": [3.0, 1.5]}, tmp_path / "train.png")
    assert "coda: |loss - eager's| mean 0.25000, max 0.50000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("missing.txt", "No such file"), ("short.txt", "hold 5 bytes")]
)
def test_example_rejects_unusable_files(tmp_path, monkeypatch, capsys, name, message):
    (tmp_path / "short.txt").write_text("short")
    with pytest.raises(SystemExit):
        call_main(monkeypatch, train, tmp_path / name, "--out", tmp_path)
    assert message in capsys.readouterr().err

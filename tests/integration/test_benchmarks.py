"""The benchmark commands and the training example, on the CPU at tiny sizes."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import kernel_rows, step
from benchmarks.profiling import kernel_kind
from benchmarks.tables import speedup
from benchmarks.training import check_samples
from benchmarks.workers import Pool, call_together

pytest.importorskip("matplotlib")
from examples import train

pytestmark = pytest.mark.one_torch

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

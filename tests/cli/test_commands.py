"""The commands of `python -m coda_compile`."""

import json
import re

import pytest
import torch
from agreement import options_for
from language_models import causal_model
from processes import python

from coda_compile.api.explaining import explain_without_running
from coda_compile.cli import check, doctor


def gradient_errors(output):
    rows = [
        line.split() for line in output.splitlines() if line.startswith(("  eager", "  Inductor", "  coda"))
    ]
    return {row[0]: float(row[-3]) for row in rows}


def test_the_demo():
    run = python("-m", "coda_compile", "demo", CUDA_VISIBLE_DEVICES="")
    assert not run.stderr
    assert "reference target" in run.stdout
    assert "layers.*.gate + up" in run.stdout
    assert {"RMSNorm", "RoPE", "SwiGLU", "cross-entropy"} <= set(re.split(r"[ ,.\n]+", run.stdout))
    errors = gradient_errors(run.stdout)
    assert 0 < errors["coda"] <= 1.5 * errors["eager"]


def test_compare_takes_a_users_step_and_writes_nothing_beside_it(device, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, coda_compile\n"
        "def make():\n"
        "    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.ReLU())\n"
        f"    return model.to('{device}'), {{'input': torch.randn(256, 64, device='{device}')}}\n"
    )
    flags = ("--autocast", "--steps", 1, "--option", "coda.min_rows=0")
    run = python(
        "-m", "coda_compile", "compare", f"{tmp_path}/mine.py:make", *flags, PYTHONDONTWRITEBYTECODE=""
    )
    assert "Fused into GEMMs: ReLU" in run.stdout, run.stderr
    assert ("mean nothing" in run.stdout) == (device == "cpu")
    assert ("peak memory" in run.stdout) == ("1.00x" in run.stdout) == (device == "cuda")
    errors = gradient_errors(run.stdout)
    assert list(errors) == ["eager", "Inductor", "coda"]
    assert 0 < errors["coda"] <= 1.5 * errors["eager"]
    assert [file.name for file in tmp_path.iterdir()] == ["mine.py"]


def test_explain_plans_a_large_model_from_its_configuration_alone(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128}
    with torch.device("meta"):
        causal_model("Llama", **sizes, vocab_size=128256, attn_implementation="sdpa").config.save_pretrained(
            tmp_path
        )
    run = python("-m", "coda_compile", "explain", tmp_path, "--html", tmp_path / "plan.html")
    assert "gate_proj + up_proj" in run.stdout, run.stderr
    assert "causal" in run.stdout
    assert (tmp_path / "plan.html").exists()


def test_a_plan_follows_lengths_that_python_reads_between_graphs():
    def step(x, weight, grid):
        lengths = grid.prod(1).tolist()
        return [torch.tanh(part @ weight) for part in x.split(lengths)]

    x, weight = (torch.randn(rows, 64, dtype=torch.bfloat16) for rows in (320, 64))
    report = explain_without_running(step, options_for("cpu"))(x, weight, torch.tensor([[8, 8], [16, 16]]))
    assert len(report.graph_breaks) == 1
    assert ["tanh" in fusion.ops for fusion in report.fusions] == [True, True]


def test_explain_takes_a_factory_and_names_what_is_wrong(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def make():\n"
        "    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).bfloat16()\n"
        "    return model, (torch.randn(8192, 64).bfloat16(),)\n"
    )
    assert "add, tanh" in python("-m", "coda_compile", "explain", f"{tmp_path}/mine.py:make").stdout
    missing = python("-m", "coda_compile", "explain", f"{tmp_path}/mine.py:absent")
    assert missing.returncode == 1
    assert missing.stderr.strip().endswith("defines no 'absent'")


def test_doctor_without_a_gpu():
    run = python("-m", "coda_compile", "doctor", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1
    states = {line[5:].partition(":")[0]: line[:5].strip() for line in run.stdout.splitlines()[1:-1]}
    assert states.pop("Hopper GPU") == "FAIL"
    assert {"driver", "torch for GPUs"} < states.keys()
    assert [states[name] for name in ("torch's version", "CuTeDSL", "kernel cache", "a test kernel")] == [
        "ok"
    ] * 4


@pytest.mark.parametrize(
    ("driver", "cuda", "expected"),
    [
        ((12, 8), "13.0", "a torch built for CUDA 12"),
        ((11, 8), "11.8", "CUDA 12 is needed"),
        ((12, 4), "12.8", None),
    ],
)
def test_doctor_knows_an_old_driver(driver, cuda, expected, monkeypatch):
    monkeypatch.setattr(doctor, "_driver_cuda", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    problem = doctor._driver()
    assert expected in problem if expected else problem is None


def test_doctor_knows_an_old_torch(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    assert not doctor.run()
    assert "FAIL torch's version" in capsys.readouterr().out


def test_check_prints_json():
    run = python("-m", "coda_compile", "check", "examples/paper_kernels.py:scale_swiglu", "--json")
    findings = json.loads(run.stdout)
    assert findings["agrees"]
    assert findings["registers"] > 0
    # Two scales, an exponential, a reciprocal, three products and a sum, and the stores.
    assert 8 <= findings["instructions"] <= 14


def test_the_reference_target_and_check_need_no_cutedsl():
    code = """
import importlib.metadata, runpy, sys
sys.modules.update(cutlass=None, tvm_ffi=None)
version = importlib.metadata.version
importlib.metadata.version = lambda name: version(name + "-absent" * ("cutlass" in name or "tvm" in name))
sys.argv = ["", "check", "examples/paper_kernels.py:scale_swiglu", "--json"]
runpy.run_module("coda_compile", run_name="__main__")
"""
    run = python("-c", code, CUDA_VISIBLE_DEVICES="")
    findings = json.loads(run.stdout)
    assert findings["agrees"]
    assert findings["registers"] is None
    assert "is not installed" in run.stderr


def test_check_without_cuobjdump(monkeypatch, capsys):
    def missing(program):
        raise FileNotFoundError("cuobjdump is missing")

    monkeypatch.setattr(check.binary, "inspect", missing)
    assert check._built(None) is None
    assert "cuobjdump" in capsys.readouterr().err

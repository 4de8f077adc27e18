"""The commands of `python -m coda_compile`."""

import json

import pytest
import torch
from language_models import causal_model
from processes import python

pytestmark = pytest.mark.one_torch


def test_the_demo():
    output = python("-m", "coda_compile", "demo", CUDA_VISIBLE_DEVICES="").stdout
    assert "reference target" in output
    assert "layers.*.gate + up" in output
    errors = {
        line.split()[0]: float(line.split()[-1]) for line in output.splitlines() if "bfloat16  " in line
    }
    assert errors["coda"] <= 1.5 * errors["eager"]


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
    assert [line.split()[0] for line in run.stdout.splitlines()[1:6]] == ["ok"] * 4 + ["FAIL"]


def test_check_prints_json():
    run = python("-m", "coda_compile", "check", "examples/paper_kernels.py:scale_swiglu", "--json")
    findings = json.loads(run.stdout)
    assert findings["agrees"]
    assert findings["registers"] > 0

"""The code in the docs runs, and fuses."""

import pytest
import torch
from agreement import fusions, recording
from documentation import SmallOptions, run_code
from language_models import causal_model, tokens

from coda_compile import hooks, options


@pytest.fixture
def names(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "Options", SmallOptions)
    ids = tokens(8, 16)
    return {
        "torch": torch,
        "model": causal_model("Llama", num_hidden_layers=1),
        "batch": {"input_ids": ids, "labels": ids},
        "dataset": [{"input_ids": row, "labels": row} for row in ids],
        "output_dir": tmp_path,
    }


def test_trainer_and_inductor_options(names):
    with recording() as report:
        run_code("recipes.md", "Trainer", **names)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 2
    assert getattr(torch._inductor.config, hooks.FUSE) is None


@pytest.mark.parametrize("heading", ["peft", "The least memory"])
def test_recipes(heading, names, without_codegen):
    with recording() as report:
        run_code("recipes.md", heading, **names)
    assert fusions(report, "forward", "exp", module="up_proj")


def test_inspecting(names):
    assert run_code("inspecting.md", **names)["report"].fusions
    assert (names["output_dir"] / "report.html").exists()


def test_patterns(names, capsys):
    run_code("patterns.md")
    assert "the two sides differ" in capsys.readouterr().out


def test_epilogues(without_codegen):
    made = run_code("epilogues.md")
    torch.testing.assert_close(made["squares"], made["hidden"].float().square().sum(1), rtol=0.01, atol=0)
    assert "relu" in made["squared_relu"].plan(*made["squared_relu"].example(64, 64, 64)).ops

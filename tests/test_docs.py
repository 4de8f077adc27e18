"""The code in the docs runs as it is written, and the recipes fuse."""

import pytest
import torch
from agreement import fusions, recording
from documentation import SmallOptions, run_code
from language_models import causal_model, tokens

from coda_compile import hooks, options


@pytest.fixture
def names(tmp_path):
    """What the docs take as given."""
    ids = tokens(8, 128)
    return {
        "torch": torch,
        "model": causal_model("Llama", num_hidden_layers=1).bfloat16(),
        "batch": {"input_ids": ids, "labels": ids},
        "dataset": [{"input_ids": row, "labels": row} for row in ids],
        "output_dir": tmp_path,
    }


@pytest.fixture
def as_on_an_h100(monkeypatch):
    monkeypatch.setattr(options, "Options", SmallOptions)


def test_trainer_and_inductor_options(names, as_on_an_h100):
    with recording() as report:
        run_code("recipes.md", "Trainer", **names)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 2
    assert getattr(torch._inductor.config, hooks.FUSE) is None


@pytest.mark.parametrize("heading", ["peft", "The least memory"])
def test_recipes(heading, names, as_on_an_h100, without_codegen):
    with recording() as report:
        run_code("recipes.md", heading, **names)
    assert fusions(report, "forward", "exp", module="up_proj")


def test_recipes_run_with_the_default_options_on_any_machine(names):
    for heading in ("Trainer", "The least memory", "peft"):
        names["model"].zero_grad()
        run_code("recipes.md", heading, **names)
        assert any(parameter.grad is not None for parameter in names["model"].parameters())


def test_inspecting(names):
    assert run_code("inspecting.md", **names)["report"].fusions
    assert (names["output_dir"] / "report.html").exists()


def test_patterns(capsys):
    run_code("patterns.md")
    assert "the two sides differ" in capsys.readouterr().out


def test_epilogues():
    made = run_code("epilogues.md")
    torch.testing.assert_close(made["squares"], made["hidden"].float().square().sum(1), rtol=0.01, atol=0)
    assert "relu" in made["squared_relu"].plan(*made["squared_relu"].example(64, 64, 64)).ops

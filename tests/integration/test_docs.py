"""The code in the docs runs as it is written, and the recipes fuse."""

import copy
import re
import textwrap

import pytest
import torch
from agreement import Function, check, fusions, recording, rules, weight
from documentation import DOCS, SmallOptions, run_code
from language_models import causal_model, tokens

from coda_compile import options
from coda_compile.passes import hooks, pipeline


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


def test_enable_and_inductor_options(names, as_on_an_h100):
    with recording() as report:
        run_code("recipes.md", "Its parts", **names)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 2
    assert getattr(torch._inductor.config, hooks.FUSE) is None


@pytest.mark.parametrize("heading", ["One call", "Trainer", "peft", "The least memory"])
def test_recipes(heading, names, as_on_an_h100, without_codegen, trainer_state):
    with recording() as report:
        run_code("recipes.md", heading, **names)
    assert fusions(report, "forward", "exp", module="gate_proj")


def test_recipes_run_with_the_default_options_on_any_machine(names):
    for heading in ("Its parts", "The least memory", "peft"):
        model = copy.deepcopy(names["model"])
        run_code("recipes.md", heading, **names | {"model": model})
        assert any(parameter.grad is not None for parameter in model.parameters())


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


def test_the_worked_example_and_the_example_rule(monkeypatch):
    made, text = run_code("architecture.md"), (DOCS / "architecture.md").read_text()
    first, second, _ = made["report"].fusions
    assert all(textwrap.indent(shown, "   ") in text for shown in (first.formula, second.code))
    rule = pipeline.Pass(pipeline.Stage.JOINT, made["cancel_negations"], ("negations",))
    monkeypatch.setattr(pipeline, "PIPELINE", [rule, *pipeline.PIPELINE])
    model = Function(lambda w, x: (x @ w).neg().neg().tanh(), weight(64, 64))
    assert "negations" in rules(check(model, torch.randn(48, 64)))


def test_links_and_named_files_exist():
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        text = page.read_text()
        prose = re.sub(r"```.*?```", "", text, flags=re.S)
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert heading in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}, (
                    heading
                )
        for name in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
            assert (DOCS.parent / name).exists() or list(DOCS.parent.glob(f"coda_compile/**/{name}")), name

"""The list of passes, and what follows from it."""

import re

import pytest
import torch
from agreement import options_for
from documentation import DOCS

import coda_compile
from coda_compile.passes import pipeline
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.stages import BrokenPass, Pass, Stage, check_order

pytestmark = pytest.mark.quick


def test_the_docs_list_every_rule():
    documented = re.findall(r"^\| `(\w+)` \|", (DOCS / "rules.md").read_text(), re.M)
    assert documented == list(pipeline.RULES)


def test_every_tag_is_defined_in_one_module():
    package = DOCS.parent / "coda_compile"
    sources = [path.read_text() for path in (package / "passes").rglob("*.py") if path.name != "tags.py"]
    assert not [key for text in sources for key in re.findall(r'"coda_\w+"', text)]
    assert {name for text in sources for name in re.findall(r"\btags\.([A-Z0-9_]+)", text)} == set(
        filter(str.isupper, dir(tags))
    )


def test_the_graph_is_dumped_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_DUMP_DIR", str(tmp_path))
    (tmp_path / "0000_dynamo.py").write_text("mine")
    coda_compile.explain(lambda x, w: (x @ w).relu(), options_for("cpu"))(*torch.randn(2, 64, 64).bfloat16())
    dumps = {path.stem[5:]: path.read_text() for path in tmp_path.glob("*/*.py")}
    assert {f"{step.stage.name.lower()}_{step.name}" for step in pipeline.PIPELINE} <= dumps.keys()
    assert "coda.run" not in dumps["fusion"]
    assert "coda.run" in dumps["fusion_fuse"]
    assert (tmp_path / "0000_dynamo.py").read_text() == "mine"


def test_a_pass_that_stands_too_early_is_found():
    passes = sorted(pipeline.PIPELINE, key=lambda step: step.name != "move_statistics")
    with pytest.raises(BrokenPass, match="move_statistics pass needs"):
        check_order(passes)


def writes_a_tag(graph, context):
    nodes.find(graph, nodes.aten.mm.default)[0].meta[tags.KEEP_APART] = True


def changes_a_shape(graph, context):
    product = nodes.find(graph, nodes.aten.mm.default)[0]
    product.replace_all_uses_with(product.args[0])


def fixes_a_size(graph, context):
    int(nodes.shape(nodes.find(graph, nodes.aten.mm.default)[0])[0])


@pytest.mark.parametrize(
    ("faulty", "words"),
    [(writes_a_tag, "writes"), (changes_a_shape, "in place of"), (fixes_a_size, "fixes a size")],
)
def test_strict_mode_names_a_pass_that_breaks_its_word(faulty, words, monkeypatch):
    monkeypatch.setattr(pipeline, "PIPELINE", [Pass(Stage.JOINT, faulty), *pipeline.PIPELINE])
    x, w = torch.randn(48, 64).bfloat16(), torch.randn(64, 32).bfloat16()
    torch._dynamo.maybe_mark_dynamic(x, 0)
    with pytest.raises(Exception, match=f"{faulty.__name__} pass .*{words}"):
        torch.compile(lambda: (x @ w).relu(), backend="coda", options=options_for("cpu"))()

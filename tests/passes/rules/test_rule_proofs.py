"""The built-in rules, proved on the joint graphs that the passes take and give."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import in_float32, rules
from torch.fx import GraphModule

import coda_compile
from coda_compile.ops import centre_rows, pin
from coda_compile.passes import pipeline
from coda_compile.passes.patterns.proofs import proof

pytestmark = pytest.mark.quick

IN_PLAIN_TORCH = {pin.pin: torch.ops.aten.clone.default, centre_rows.centre_rows: centre_rows._centred}


def draw(*shape):
    return torch.randn(shape, requires_grad=True)


def scale_and_adjoint():
    return (lambda x, gain, w: F.linear(F.rms_norm(x, (4,), gain, 0.5), w).square()), (
        draw(2, 4),
        draw(4),
        draw(4, 4),
    )


def shift():
    def function(x, o, residual, gain, beta, w):
        return F.linear(F.layer_norm(residual + F.linear(x, o), (24,), gain, beta), w).square()

    return function, (draw(16, 4), draw(24, 4), draw(16, 24), draw(24), draw(24), draw(4, 24))


def merged():
    def function(x, w):
        gate, up = F.linear(x, w).chunk(2, 1)
        return gate * up

    return function, (draw(2, 4), draw(16, 4))


def adapters():
    def function(x, w, a, b):
        normed = F.rms_norm(x, (8,), None, 0.5)
        return (F.linear(normed, w) + F.linear(F.linear(normed, a), b) * 0.5).square()

    return function, (draw(16, 8), draw(16, 8), draw(4, 8), draw(16, 4))


def rotation():
    def function(x, w, cos, sin):
        pairs = F.linear(F.rms_norm(x, (4,), None, 0.5), w).unflatten(1, (2, -1, 2))
        even, odd = pairs[..., 0], pairs[..., 1]
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(2).square()

    return function, (draw(2, 4), draw(8, 4), torch.randn(2, 1, 2), torch.randn(2, 1, 2))


def cross_entropy():
    def function(x, w, labels):
        return F.cross_entropy(F.linear(F.rms_norm(x, (4,), None, 0.5), w), labels)

    return function, (draw(3, 4), draw(8, 4), torch.tensor([2, -100, 7]))


@pytest.mark.parametrize(
    ("case", "expected_rules", "evidence"),
    [
        (scale_and_adjoint, {"scale", "adjoint"}, "proved with sympy"),
        (merged, {"merged"}, "proved with sympy"),
        (rotation, {"rotation"}, "proved with sympy"),
        (adapters, {"adapters", "adjoint"}, "tested in float64"),
        (shift, {"shift", "adjoint"}, "tested in float64"),
        (cross_entropy, {"loss", "exponent"}, "tested in float64"),
    ],
)
def test_a_rule_keeps_values_and_gradients(case, expected_rules, evidence, monkeypatch):
    graphs = []
    keep = pipeline.Pass(pipeline.Stage.JOINT, lambda graph, context: graphs.append(copy.deepcopy(graph)))
    monkeypatch.setattr(pipeline, "PIPELINE", [keep, *pipeline.PIPELINE, keep])
    function, inputs = case()
    assert expected_rules <= set(rules(coda_compile.explain(function, in_float32())(*inputs)))
    examples = [
        inputs[-1] if not (value := node.meta["val"]).is_floating_point() else torch.randn(value.shape)
        for node in graphs[0].find_nodes(op="placeholder")
    ]
    for graph in graphs:
        graph.set_codegen(torch.fx.graph.CodeGen())
        for node in graph.nodes:
            node.target = IN_PLAIN_TORCH.get(node.target, node.target)
    before, after = (GraphModule({}, graph) for graph in graphs)
    assert proof.prove(before, after, examples, seconds=60 if "sympy" in evidence else 0) == evidence
    # The check must also be able to fail: one sign in the rewritten graph is turned.
    step = next(node for node in reversed(after.graph.nodes) if node.name.startswith(("mm", "matmul")))
    with after.graph.inserting_before(step):
        step.update_arg(0, after.graph.call_function(torch.ops.aten.neg.default, step.args[:1]))
    after.recompile()
    with pytest.raises(coda_compile.PatternError):
        proof.prove(before, after, examples, seconds=0)

"""The built-in rules, proved on the joint graphs that the passes take and give."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import options_for, rules
from torch.fx import GraphModule

import coda_compile
from coda_compile import hooks, proofs

PRE_PASS = "joint_custom_pre_pass"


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
        return F.linear(F.layer_norm(residual + F.linear(x, o), (4,), gain, beta), w).square()

    return function, (draw(2, 4), draw(4, 4), draw(2, 4), draw(4), draw(4), draw(4, 4))


def merged():
    def function(x, w):
        gate, up = F.linear(x, w).chunk(2, 1)
        return gate * up

    return function, (draw(2, 4), draw(16, 4))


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
    ("case", "expected_rules", "must_be_symbolic"),
    [
        (scale_and_adjoint, {"scale", "adjoint"}, True),
        (merged, {"merged"}, True),
        (rotation, {"rotation"}, True),
        (shift, {"shift", "adjoint"}, False),
        (cross_entropy, {"loss", "exponent"}, False),
    ],
)
def test_a_rule_keeps_values_and_gradients(case, expected_rules, must_be_symbolic, monkeypatch):
    graphs, rewrite = [], hooks._PASSES[PRE_PASS]

    def keep_both(graph, context):
        graphs.append(copy.deepcopy(graph))
        rewrite(graph, context)
        graphs.append(copy.deepcopy(graph))

    monkeypatch.setitem(hooks._PASSES, PRE_PASS, keep_both)
    function, inputs = case()
    assert expected_rules <= set(rules(coda_compile.explain(function, options_for("cpu"))(*inputs)))
    examples = [
        inputs[-1] if not (value := node.meta["val"]).is_floating_point() else torch.randn(value.shape)
        for node in graphs[0].find_nodes(op="placeholder")
    ]
    for graph in graphs:
        graph.set_codegen(torch.fx.graph.CodeGen())
    before, after = (GraphModule({}, graph) for graph in graphs)
    evidence = proofs.prove(before, after, examples, seconds=60 if must_be_symbolic else 5)
    assert evidence == "proved with sympy" or not must_be_symbolic

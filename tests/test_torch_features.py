"""Features of torch that change what graph we get, or how it runs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, fusions, options_for, recording, results, weight
from torch.autograd.graph import saved_tensors_hooks

ROWS, WIDTH, VOCABULARY = 48, 64, 203


def block(w, x):
    return x + F.silu(F.rms_norm(x, (WIDTH,), None, 1e-6) @ w)


region = torch.compiler.nested_compile_region(block)


def loss(w, head, x, labels):
    return F.cross_entropy(F.linear(block(w, x), head), labels)


def on_chosen_rows(w, head, x, labels):
    chosen = (labels > 50).nonzero()[:, 0]
    return loss(w, head, block(w, x)[chosen], labels[chosen])


def with_a_gradient_hook(w, head, x, labels):
    z = F.rms_norm(x, (WIDTH,), None, 1e-6) @ w
    z.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return z.sin()


def compare(function, run=lambda call, *inputs: call(*inputs), settings=None):
    model = Function(function, weight(WIDTH, WIDTH), weight(VOCABULARY, WIDTH))
    inputs = [torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (ROWS,))]
    compiled = torch.compile(model, backend="coda", options=options_for("cpu") | (settings or {}))
    with recording() as report:
        actual = results(model, partial(run, compiled), inputs)
    torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)
    return report


FUNCTIONS = {
    "cond": lambda w, head, x, labels: torch.cond(
        labels.sum() > 0, lambda x: block(w, x), lambda x: block(w, x).cos(), (x,)
    ),
    "nested regions": lambda w, head, x, labels: region(w, region(w, x)),
    "grad": lambda w, head, x, labels: torch.func.grad(lambda x: loss(w, head, x, labels))(x),
    "jvp": lambda w, head, x, labels: torch.func.jvp(
        lambda x: (x * torch.rsqrt(x.square().mean(-1, True))) @ w, (x,), (x.cos(),)
    ),
    "vmap": lambda w, head, x, labels: torch.vmap(lambda x: block(w, x))(x.view(4, -1, WIDTH)),
    "gradient hook": with_a_gradient_hook,
    "rows that depend on values": on_chosen_rows,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_and_control_flow(name):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert fusions(compare(FUNCTIONS[name]), "forward", "mul")


def test_a_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert fusions(compare(loss), "backward", "mul")


def test_hooks_that_copy_what_is_saved():
    def offloading(call, *inputs):
        with saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return call(*inputs)

    report = compare(loss, offloading)
    assert fusions(report, "forward", "mul")
    assert any("saved-tensor hook" in declined.reason for declined in report.declined)


def test_a_width_that_changes():
    def attend(w, queries, keys):
        return ((queries @ w).tanh() @ keys.T * 0.1).softmax(-1) @ keys

    model = Function(attend, weight(WIDTH, WIDTH))
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"))
    with recording() as report:
        for count in (96, 203, 50):
            inputs = [torch.randn(rows, WIDTH, requires_grad=True) for rows in (ROWS, count)]
            expected = results(model, model, inputs)
            torch.testing.assert_close(results(model, compiled, inputs), expected, rtol=1e-4, atol=1e-4)
    assert len(fusions(report, "forward", "tanh")) == 2
    assert any("width changes" in declined.reason for declined in report.declined)


def test_the_cpp_wrapper():
    report = compare(loss, settings={"cpp_wrapper": True})
    assert not report.fusions
    assert any("cpp_wrapper" in declined.reason for declined in report.declined)

"""Features of torch that change what graph we get, or how it runs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, fusions, in_float32, recording, results, weight
from torch.autograd.graph import saved_tensors_hooks

from coda_compile.torch_internals import CustomGraphPass, InferenceAwarePass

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
    compiled = torch.compile(model, backend="coda", options=in_float32() | (settings or {}))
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
    compiled = torch.compile(model, backend="coda", options=in_float32())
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


def test_an_exported_module_fuses(without_codegen):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
    x = torch.randn(48, 64)
    compiled = torch.compile(torch.export.export(model, (x,)).module(), backend="coda", options=in_float32())
    with recording() as report:
        torch.testing.assert_close(compiled(x), model(x))
    assert fusions(report, "forward", "tanh")


def test_gemms_on_two_streams_share_no_launch(without_codegen):
    def function(w, head, x, labels):
        with torch.fx.traceback.annotate({"stream": 1}):
            first = (x @ w).tanh()
        return first * (x @ w.T).sin()

    with torch.no_grad():
        report = compare(function)
    assert not report.fusions
    assert any("several CUDA streams" in declined.reason for declined in report.declined)


@pytest.mark.gpu
def test_a_side_stream_inside_the_graph():
    side = torch.cuda.Stream()

    def function(x, w, v):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = (x @ w).tanh()
        second = (x @ v).sin()
        torch.cuda.current_stream().wait_stream(side)
        return first, second

    given = (torch.randn(3, 1024, 1024, device="cuda") / 8).bfloat16().unbind()
    with recording() as report:
        actual = torch.compile(function, backend="coda", options={"coda.strict": True})(*given)
    torch.testing.assert_close(actual, function(*given), rtol=0.02, atol=0.02)
    assert all(len(fusion.modules) == 1 for fusion in report.fusions)


@pytest.mark.skipif(InferenceAwarePass is CustomGraphPass, reason="this torch has no such passes")
def test_a_pass_of_the_user_that_asks_whether_it_is_inference():
    seen = []

    class Watcher(InferenceAwarePass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return "watcher"

    settings = {"post_grad_custom_pre_pass": Watcher()}
    assert compare(loss, settings=settings).fusions
    with torch.no_grad():
        compare(loss, settings=settings)
    assert seen == [False, False, True]

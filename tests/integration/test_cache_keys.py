"""Graphs that read alike to torch's caches, and yet must not serve for each other."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, in_float32, options_for, recording, results, weight

from coda_compile import inductor_options

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def restarted(function, options, backend="coda"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, options=options)


def test_the_type_of_autocast():
    x, w = torch.randn(32, 64), weight(64, 64)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert restarted(lambda x, w: F.silu(x @ w), options_for("cpu"))(x, w).dtype == dtype


def test_the_default_type():
    x, w = torch.randn(32, 64).bfloat16(), weight(64, 64).bfloat16()
    try:
        for dtype in (torch.bfloat16, torch.float32):
            torch.set_default_dtype(dtype)
            assert restarted(lambda x, w: x @ w + torch.ones(64), options_for("cpu"))(x, w).dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("backend", ["coda", "inductor"])
def test_inputs_that_share_memory(backend):
    def step(x, y, w):
        x.add_(1)
        return y.sin() @ w

    w, options = weight(64, 64), in_float32() if backend == "coda" else inductor_options(in_float32())
    for other in (torch.clone, torch.detach):
        x, y = torch.zeros(32, 64), torch.zeros(32, 64)
        torch.testing.assert_close(restarted(step, options, backend)(x, other(x), w), step(y, other(y), w))


def test_backward_graphs_that_differ_only_in_which_gemms_run_in_fp8():
    def error(reader):
        def function(w, x):
            return (product := F.linear(x, w)), reader(product.detach().float())

        model = Function(function, weight(256, 256)).bfloat16().requires_grad_(False)
        x = torch.randn(256, 256).bfloat16().requires_grad_()
        ours = restarted(model, options_for("cpu", precision="fp8"))
        actual, eager = (results(model, call, [x])["input 0"].float() for call in (ours, model))
        return (actual - eager).norm() / eager.norm()

    assert error(lambda z: z.exp().sum(-1)) > 0.01
    assert error(lambda z: z.softmax(-1)) < 0.004  # what feeds a softmax stays in bfloat16


def test_weights_that_are_no_longer_aligned(device):
    def function(up, down, x):
        return F.linear(F.silu(F.linear(x, up)), down)

    model = Function(function, weight(64, 64), weight(64, 64)).to(device, torch.bfloat16)
    x = torch.randn(32, 64).to(device, torch.bfloat16).requires_grad_()
    with recording() as report:
        restarted(model, options_for(device))(x)
    assert report.fusions
    aligned = results(model, restarted(model, options_for(device)), [x])  # `recording` caches nothing
    for parameter in model.parameters():  # as in one flat buffer, behind a parameter of odd size
        parameter.data = F.pad(parameter.detach().flatten(), (1, 0))[1:].view_as(parameter)
    shifted = results(model, restarted(model, options_for(device)), [x])
    assert all((shifted[name] - y).norm() <= 0.01 * y.norm() for name, y in aligned.items())

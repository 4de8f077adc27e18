"""When something of ours fails, Inductor takes over with one warning. Strict mode raises instead."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, options_for, weight

from coda_compile import hooks, lowering, target
from coda_compile.kernels.cache import KernelCompileError
from coda_compile.passes import plan, saving


def model():
    def function(gain, up, x):
        return F.silu(F.linear(F.rms_norm(x, (64,), gain, 1e-6), up))

    return Function(function, torch.ones(64), weight(96, 64)), torch.randn(40, 64, requires_grad=True)


def broken(*args, **kwargs):
    raise KeyError("a bug")


def ours(caught):
    return [str(warning.message) for warning in caught if "coda" in str(warning.message)]


def test_a_pass_that_fails_halfway_leaves_the_graph_as_it_was(monkeypatch, recwarn):
    monkeypatch.setattr(saving, "steer", broken)  # after the scale and adjoint rules have run
    report = check(*model(), strict=False)
    assert not report.rewrites
    assert report.fusions
    assert len(ours(recwarn)) == 1
    assert any("a bug" in declined.reason for declined in report.declined)


def test_a_fusion_that_fails_halfway(monkeypatch):
    monkeypatch.setattr(plan, "refresh_views", broken)
    with pytest.warns(UserWarning, match="the fuse pass failed with KeyError"):
        assert not check(*model(), strict=False).fusions


def test_strict_raises(monkeypatch):
    monkeypatch.setattr(saving, "steer", broken)
    with pytest.raises(Exception, match="a bug"):
        check(*model())


def fail_to_build(*args):
    raise KernelCompileError("no assembler")


def test_a_kernel_that_does_not_build(monkeypatch):
    monkeypatch.setattr(lowering, "load", fail_to_build)
    with pytest.warns(UserWarning, match="a kernel's build failed"):
        report = check(*model(), strict=False)
    assert any("no assembler" in declined.reason for declined in report.declined)


def test_a_kernel_that_does_not_build_under_plain_inductor(monkeypatch):
    import coda_compile

    monkeypatch.setattr(hooks.lowering, "wait_for_kernels", fail_to_build)
    layer, x = model()
    compiled = torch.compile(layer, options=coda_compile.inductor_options(options_for("cpu", strict=False)))
    with (
        pytest.warns(UserWarning, match="KernelCompileError"),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        torch.testing.assert_close(compiled(x), layer(x))


def test_an_unsupported_compiler_names_the_cure(monkeypatch):
    monkeypatch.setattr(target.importlib.metadata, "version", lambda name: "9.0.0")
    assert "pip install" in target.why_no_compiler.__wrapped__()

"""When something of ours fails, Inductor takes over with one warning. Strict mode raises instead."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, in_float32, weight
from interpreting import interpret

import coda_compile
from benchmarks.harness import standalone
from coda_compile import backend
from coda_compile.ir.target import KernelError
from coda_compile.kernels import reference
from coda_compile.kernels.sm90 import launcher, machine
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.ops import loading
from coda_compile.passes.fusion import plan
from coda_compile.passes.graph import saving
from coda_compile.torch_internals import InductorError


def model():
    def function(gain, up, x):
        return F.silu(F.linear(F.rms_norm(x, (64,), gain, 1e-6), up))

    return Function(function, torch.ones(64), weight(96, 64)), torch.randn(40, 64, requires_grad=True)


def broken(*args, **kwargs):
    raise KeyError("a bug")


def ours(caught):
    return [str(warning.message) for warning in caught if "coda" in str(warning.message)]


def test_a_pass_that_fails_halfway_leaves_the_graph_as_it_was(monkeypatch, recwarn):
    monkeypatch.setattr(saving, "advise", broken)  # after the scale and adjoint rules have run
    report = check(*model(), strict=False)
    assert {x.rule for x in report.rewrites} <= {"accumulate"}  # which a later stage applies
    assert report.fusions
    assert len(ours(recwarn)) == 1
    assert any("a bug" in declined.reason for declined in report.declined)


def test_a_fusion_that_fails_halfway(monkeypatch):
    monkeypatch.setattr(plan, "refresh_views", broken)
    with pytest.warns(UserWarning, match="the fuse pass failed with KeyError"):
        assert not check(*model(), strict=False).fusions


def test_strict_raises(monkeypatch):
    monkeypatch.setattr(saving, "advise", broken)
    with pytest.raises(Exception, match="a bug"):
        check(*model())


def fail_to_build(*args):
    raise KernelError("no assembler")


def test_a_kernel_that_does_not_build(monkeypatch):
    monkeypatch.setattr(loading, "load", fail_to_build)
    with pytest.warns(UserWarning, match="a kernel's build failed"):
        report = check(*model(), strict=False)
    assert any("no assembler" in declined.reason for declined in report.declined)


def test_a_kernel_that_does_not_build_under_plain_inductor(monkeypatch):
    monkeypatch.setattr(loading, "wait_for_kernels", fail_to_build)
    layer, x = model()
    compiled = torch.compile(layer, options=coda_compile.inductor_options(in_float32(strict=False)))
    with (
        pytest.warns(UserWarning, match="KernelError"),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        torch.testing.assert_close(compiled(x), layer(x))


def test_an_unsupported_compiler_names_the_cure(monkeypatch):
    monkeypatch.setattr(machine.importlib.metadata, "version", lambda name: "9.0.0")
    assert "pip install" in machine.why_no_compiler.__wrapped__()


FAILURES = {
    "a build": (
        (loading, "load"),
        fail_to_build,
        lambda: {"backend": "coda", "options": in_float32(strict=False)},
    ),
    "a pass": (
        (plan, "refresh_views"),
        broken,
        lambda: {"backend": "coda", "options": in_float32(strict=False)},
    ),
    "a build under plain Inductor": (
        (loading, "wait_for_kernels"),
        fail_to_build,
        lambda: {"options": coda_compile.inductor_options(in_float32(strict=False))},
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_not_cached(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (where, fail, settings), (layer, x), launches = FAILURES[name], model(), []
    monkeypatch.setattr(reference, "run", lambda *arguments: launches.append(arguments))

    def step():
        torch.compiler.reset()
        torch.compile(layer, **settings())(x).sum().backward()

    with monkeypatch.context() as failing:
        failing.setattr(*where, fail)
        for _ in range(2):
            with pytest.warns(UserWarning, match="Inductor takes over"):
                step()
    assert not launches
    step()
    assert launches


def old_driver(*args, **kwargs):
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.gpu
@pytest.mark.parametrize("load", [old_driver, lambda *args, **kwargs: defaultdict(lambda: old_driver)])
def test_a_kernel_that_does_not_load_or_start(load, monkeypatch):
    monkeypatch.setattr("cutlass.cute.runtime.load_module", load)
    monkeypatch.setattr(launcher, "_load", launcher._load.__wrapped__)
    monkeypatch.setattr(launcher, "_proven_devices", set())
    with pytest.warns(UserWarning, match="Inductor takes over"):
        report = check(*model(), device="cuda", strict=False)
    assert any("InsufficientDriver" in declined.reason for declined in report.declined)


def test_a_cached_graph_whose_kernel_is_lost_still_runs_under_plain_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CODA_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(builder, "build", fail_to_build)
    monkeypatch.setattr(launcher, "_load", launcher._load.__wrapped__)
    monkeypatch.setattr(loading, "get_compile_threads", lambda: 1)
    a, b = torch.randn(2, 64, 64).bfloat16()
    arguments = standalone.fuse(torch.mm, a, b).program.to_json(), "sm90", 1, "cpu"
    with pytest.raises(KernelError), loading.raising_kernel_errors():
        loading.load(*arguments)
    with pytest.warns(UserWarning, match="runs slowly"):
        loading.load(*arguments)(a, b, product := torch.empty_like(a))
    torch.testing.assert_close(product, a @ b)


def test_an_amd_gpu_is_no_hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI250X")
    assert "MI250X is not a Hopper" in machine.why_no_hopper()


def test_a_kernel_that_triton_cannot_compile(monkeypatch):
    def compile_unless_merged(graph, inputs, **kwargs):
        compiled = interpret(graph, inputs)
        if torch._inductor.config.max_fusion_size > 1:
            raise InductorError(RuntimeError("PassManager::run failed"), None)
        return compiled

    monkeypatch.setattr(backend, "compile_fx_inner", compile_unless_merged)
    with pytest.warns(UserWarning, match="Triton failed"):
        assert check(*model(), strict=False).fusions

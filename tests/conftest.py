import gc
import os
from unittest import mock

# Otherwise each process first compiles and loads a probe for every instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import pytest
import torch
from interpreting import interpret

from coda_compile import backend
from coda_compile.kernels.sm90.machine import why_no_hopper
from coda_compile.ops import flash_kernels
from coda_compile.passes.graph.context import Context

# Inductor's scalar C++ builds in half the time, and the tests' tensors are small.
torch._inductor.config.cpp.simdlen = 1


def pytest_collection_modifyitems(items):
    gc.freeze()  # or every full collection walks through torch and transformers
    gc.set_threshold(100_000)
    if obstacle := why_no_hopper():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def without_codegen(request, monkeypatch):
    """On the CPU, what the passes leave runs eagerly: building Inductor's C++ takes most of a test's time."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(backend, "compile_fx_inner", interpret)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def without_flash(monkeypatch):
    """Padding stays, and attention is left to the rules that serve where no flash kernel of ours does."""
    without = Context.enabled
    monkeypatch.setattr(
        Context, "enabled", lambda self, rule: rule not in ("padding", "flash") and without(self, rule)
    )
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def trainer_state(monkeypatch):
    """Keeps a Trainer's settings from reaching later tests."""
    from accelerate.state import AcceleratorState
    from transformers import training_args

    monkeypatch.setattr(training_args, "enable_tf32", lambda enable: None)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def one_process(monkeypatch, trainer_state):
    """Undoes what a benchmark's worker leaves to its exit."""
    monkeypatch.setattr("benchmarks.harness.compilers._tune_under", lambda lock: None)
    monkeypatch.setattr("benchmarks.harness.compilers._compile_variants_outside", lambda lock: None)
    monkeypatch.setattr(flash_kernels, "flash_4", flash_kernels.flash_4)  # to be put back
    monkeypatch.setattr(flash_kernels, "version", flash_kernels.version)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=False), mock.patch.dict(os.environ):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU runs plans on the reference target, and the GPU on our kernels."""
    return request.param

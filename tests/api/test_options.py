"""Options, targets, and what importing the package does."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from agreement import options_for, recording
from language_models import causal_model
from torch._inductor.utils import run_and_get_code

import coda_compile
from coda_compile.kernels.sm90 import tuning
from coda_compile.kernels.sm90.machine import why_no_hopper
from coda_compile.notices import warn_once

without_a_gpu = pytest.mark.skipif(not why_no_hopper(), reason="this machine has a Hopper GPU")


def function(x, w):
    return F.silu(x @ w)


def operands(rows=32):
    return torch.randn(rows, 64).bfloat16(), torch.randn(64, 64).bfloat16()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coda.taget": "auto"}, "coda.target, coda.min_rows"),
        ({"coda.target": "sm100"}, "'auto', 'sm90', 'portable', 'reference'"),
        ({"coda.min_rows": -1}, "an integer, 0 or more"),
        ({"coda.low_memory_loss": "yes"}, "True or False"),
        ({"coda.disable": ["scales"]}, "'scale'"),
        ({"max_autotun": True}, "not Inductor's"),
    ],
)
def test_a_bad_option_names_the_valid_ones(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(function, backend="coda", options=options)(*operands())


@without_a_gpu
def test_auto_without_a_gpu_is_inductor_with_one_warning():
    compiled, inputs = torch.compile(function, backend="coda", dynamic=False), [operands(32), operands(48)]
    with warnings.catch_warnings(record=True) as caught, recording() as report:
        warnings.simplefilter("always")
        for x, w in inputs:
            assert torch.equal(compiled(x, w), torch.compile(function)(x, w))
    (message,) = [str(warning.message) for warning in caught if "coda" in str(warning.message)]
    assert "Hopper" in message
    assert not report.fusions


@without_a_gpu
def test_sm90_without_a_gpu_is_an_error():
    with pytest.raises(Exception, match="Hopper"):
        torch.compile(function, backend="coda", options={"coda.target": "sm90"})(*operands())


def test_few_rows_stay_with_inductor():
    report = coda_compile.explain(function, {"coda.target": "reference"})(*operands())
    assert not report.fusions
    assert "coda.min_rows" in report.declined[0].reason


def test_a_hook_of_the_user_still_runs():
    seen = []
    options = options_for("cpu") | {"post_grad_custom_pre_pass": lambda graph: seen.append(len(graph.nodes))}
    assert coda_compile.explain(function, options)(*operands()).fusions
    assert seen


def test_importing_neither_imports_cutlass_nor_starts_cuda():
    code = """
import sys, torch, coda_compile
coda_compile.explain, coda_compile.gemm_epilogue
assert "coda" in torch.compiler.list_backends()
assert "cutlass" not in sys.modules and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_max_autotune_times_once_and_remembers(tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_CACHE_DIR", str(tmp_path))
    x, w = (torch.randn(size, 1024, device="cuda").bfloat16() / 4 for size in (8192, 1024))
    options = {"coda.strict": True, "max_autotune": True}
    first = coda_compile.explain(function, options)(x, w)
    monkeypatch.setattr(tuning, "sustained_ms", None)
    with recording() as second:
        result = torch.compile(function, backend="coda", options=options)(x, w)
    assert [fusion.kernel for fusion in second.fusions] == [first.fusions[0].kernel]
    torch.testing.assert_close(result, function(x.float(), w.float()).bfloat16())


def test_decoding_one_token_runs_inductors_own_code():
    model = causal_model("Llama", num_hidden_layers=1).bfloat16()

    def code(**settings):
        with torch.no_grad():
            (text,) = run_and_get_code(torch.compile(model, **settings), torch.zeros(4, 1, dtype=torch.long))[
                1
            ]
        return text[text.index("async_compile = ") :]

    assert code(backend="coda", options={"coda.target": "reference"}) == code()


def test_enable_does_not_start_cuda(device):
    """`notebook_launcher` forks after it."""
    code = """
import os, torch, coda_compile
coda_compile.enable()
assert not torch.cuda.is_initialized()
if not os.fork():
    os._exit(int(torch.cuda.device_count() and torch.ones(1, device="cuda").item() != 1))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_enable_and_disable_reach_every_thread():
    def fuses():
        torch.compiler.reset()
        with torch._inductor.config.patch(
            post_grad_custom_pre_pass=torch._inductor.config.post_grad_custom_pre_pass
        ):
            pass  # leaves the thread a value of its own
        with recording() as report:
            torch.compile(function)(*operands())
        return bool(report.fusions)

    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(fuses).result()
        coda_compile.enable(options_for("cpu"))
        try:
            assert thread.submit(fuses).result()
            assert fuses()
        finally:
            coda_compile.disable()
        assert not thread.submit(fuses).result()
        assert not fuses()


def test_nothing_is_tuned_in_deterministic_mode(device, monkeypatch):
    monkeypatch.setattr(tuning, "fastest", None)
    torch.use_deterministic_algorithms(True, warn_only=True)
    warn_once.cache_clear()
    try:
        with pytest.warns(UserWarning, match="not tuned in deterministic mode"):
            explained = coda_compile.explain(function, options_for(device) | {"max_autotune": True})
            assert explained(*(x.to(device) for x in operands())).fusions
    finally:
        torch.use_deterministic_algorithms(False)

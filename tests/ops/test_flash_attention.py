"""Each kernel behind `coda::flash_attention`, against attention with a dense mask."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from agreement import Function, assert_close_enough, check, options_for, planned, recording, rules, weight
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from coda_compile.ops import documents, flash_builds, flash_kernels
from coda_compile.ops.flash_attention import attention_by_flash

needs_flash_4 = pytest.mark.skipif(not flash_kernels.version(), reason="flash-attn-4 is not installed")
QUERY_STARTS, KEY_STARTS = numpy.array([0, 3, 303, 304, 704, 1024]), numpy.array([0, 0, 300, 301, 601, 921])
KEY_ROWS = numpy.r_[3:304, 404:1024]


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("torch", "flash-attn-4"))])
def device(request, monkeypatch):
    monkeypatch.setattr(flash_kernels, "LEAST_PRODUCTS", numpy.inf if request.param == "torch" else 0)
    if request.param == "flash-attn-4" and not flash_kernels.version():
        pytest.skip("flash-attn-4 is not installed")
    return "cpu" if request.param == "cpu" else "cuda"


def dense(q, k, v, left, right):
    rows, keys = numpy.arange(1024)[:, None], numpy.arange(921)
    own = numpy.searchsorted(QUERY_STARTS, rows, "right")
    ahead = keys - (rows - QUERY_STARTS[own] + KEY_STARTS[own])
    seen = own == numpy.searchsorted(KEY_STARTS, keys, "right")
    seen &= ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    operands = (x.transpose(1, 2) for x in (q, k[:, KEY_ROWS], v[:, KEY_ROWS]))
    scores = next(operands) @ next(operands).repeat_interleave(2, 1).mT / 8
    mask = torch.from_numpy(seen).to(q.device)
    weights = scores.float().masked_fill(~mask, -1e30).softmax(-1) * mask
    return (weights.to(q.dtype) @ next(operands).repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.parametrize(
    ("window", "size"), [((-1, 0), 64), ((-1, -1), 64), ((40, 7), 64), ((-1, 0), 40)], ids=str
)
def test_documents_of_which_some_rows_are_no_keys(window, size, device):
    table, header = documents.write(QUERY_STARTS, KEY_STARTS, KEY_ROWS, *window)
    table = torch.from_numpy(table).int().to(device)
    shapes = (4, 64), (2, 64), (2, size), (4, size)
    *operands, seed = (torch.randn(1, 1024, *shape, device=device).bfloat16() for shape in shapes)

    def run(attend, dtype):
        given = [x.to(dtype).requires_grad_() for x in operands]
        result = attend(*given)
        return dict(enumerate([result.detach(), *torch.autograd.grad(result, given, seed.to(dtype))]))

    def ours(*given):
        return attention_by_flash(*given, None, table, header, 0.125, 0.0, 0.0)

    eager, exact = (run(lambda *x: dense(*x, *window), dtype) for dtype in (torch.bfloat16, torch.float32))
    assert_close_enough(run(ours, torch.bfloat16), eager, exact)
    if window == (-1, 0):
        torch.use_deterministic_algorithms(True)
        try:
            torch.testing.assert_close(run(ours, torch.bfloat16), run(ours, torch.bfloat16), rtol=0, atol=0)
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("ending", ["read by a mask", "returned"])
def test_both_passes_drop_the_same_weights(ending, device):
    """The result is linear in the values, so its gradient in their scale is the result itself."""

    def attend(x, scale, real):
        heads = x.unflatten(2, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads * scale, real[:, None, None], 0.5)

    def step(x, scale, real):
        y = checkpoint(attend, x, scale, real, use_reentrant=False).transpose(1, 2).flatten(2)
        return y if ending == "returned" else y * real[..., None]

    x = torch.randn(3, 50, 64, device=device).bfloat16().requires_grad_()
    scale = torch.ones(1, 2, 1, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    real = (torch.arange(50) < torch.tensor([[50], [9], [30]])).to(device)
    compiled = torch.compile(step, backend="coda", options=options_for(device))
    with recording() as report:
        first, y = (compiled(x, scale, real) for _ in range(2))
        (y * x.detach()).sum().backward()
    assert "flash" in rules(report) and ("padding" in rules(report)) == (ending != "returned")
    expected = (y.float() * x.float()).sum((0, 1))
    assert not torch.equal(first, y) and (scale.grad.flatten() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@needs_flash_4
@pytest.mark.parametrize("case", ["plain", "CUDA graphs", "cuDNN asked for"])
def test_causal_attention_takes_flash_attn_4(case):
    def function(w, x):
        q, k, v = (y.transpose(1, 2) for y in F.linear(x, w).unflatten(2, (-1, 64)).split([4, 2, 2], 2))
        flash = [SDPBackend.FLASH_ATTENTION] * ("cuDNN" not in case)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *flash, SDPBackend.MATH]):
            return (
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2) * 2
            )

    with torch._inductor.config.patch({"triton.cudagraphs": case == "CUDA graphs"}):
        report = check(Function(function, weight(512, 64)), torch.randn(2, 300, 64), device="cuda", draws=3)
    assert ("flash" in rules(report)) == ("cuDNN" not in case)


@pytest.mark.parametrize("is_padded", [False, True])
def test_values_that_are_narrower_than_the_keys(is_padded, device, without_codegen):
    def function(w, x, real):
        q, k, v = (y.transpose(1, 2) for y in F.linear(x, w).unflatten(2, (2, -1)).split([192, 192, 128], 3))
        mask = real[:, None, None] & torch.ones(300, 300, dtype=torch.bool, device=x.device).tril()
        y = F.scaled_dot_product_attention(q, k, v, mask if is_padded else None, is_causal=not is_padded)
        return y.transpose(1, 2).flatten(2) * real[..., None]

    real = torch.arange(300) < torch.tensor([[300], [170]])
    report = check(Function(function, weight(1024, 64)), torch.randn(2, 300, 64), real, device=device)
    assert "flash" in rules(report) or (device == "cuda" and not is_padded and not flash_kernels.version())


@pytest.mark.gpu
@needs_flash_4
@pytest.mark.parametrize("window", [None, (-1, 0)], ids=str)
def test_another_process_builds_the_kernels_that_a_call_needs(window, monkeypatch, tmp_path):
    monkeypatch.setattr(flash_kernels, "LEAST_PRODUCTS", 0)
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(tmp_path))
    started, start = [], flash_builds._started.__wrapped__
    monkeypatch.setattr(flash_builds, "_started", lambda variant: started.append(start(variant)))
    table, header = documents.write(QUERY_STARTS, QUERY_STARTS, None, *window) if window else (None, None)
    table = window and torch.from_numpy(table).int().cuda()
    given = [torch.randn(1, 1024, n, 96, device="cuda").bfloat16().requires_grad_() for n in (6, 2, 2)]
    own = window and documents.Documents.read(table, header)
    flash_builds.start(given, flash_kernels.Settings(None, own, 0.1, 0.0, 0.0))
    assert [process.wait() for process in started] == [0]
    attention_by_flash(*given, None, table, header, 0.1, 0.0, 0.0).sum().backward()
    interface = flash_kernels.flash_4()
    for cache in (interface._flash_attn_fwd.compile_cache, interface._flash_attn_bwd.compile_cache):
        assert list(tmp_path.glob(f"**/{cache._key_to_hash(list(cache.cache)[-1])}.o"))


def test_it_is_no_error_if_that_process_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    assert flash_builds._started.__wrapped__("[]") is None


def test_explain_starts_no_build(monkeypatch, without_codegen):
    def function(x, w):
        return F.scaled_dot_product_attention(x, x, x[..., :32], is_causal=True) @ w

    started, given = [], (torch.randn(2, 2, 64, 64).bfloat16(), weight(32, 32).bfloat16())
    monkeypatch.setattr(flash_builds, "start", lambda *call: started.append(call))
    assert "flash" in rules(planned(function, *given)) and not started
    torch.compile(function, backend="coda", options=options_for("cpu"))(*given)
    assert len(started) == 1

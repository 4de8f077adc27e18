"""Ways in which other fused kernels and graph passes have hurt their users."""

import copy
import gc
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    assert_close_enough,
    check,
    fusions,
    options_for,
    randomized,
    recording,
    results,
    rules,
    weight,
)

from coda_compile.kernels import reference

WIDTH = 64


def block(vocabulary=200, width=WIDTH, reduction="mean"):
    def function(o, gain, head, x, residual, labels):
        hidden = residual + F.linear(x, o)
        logits = F.linear(F.rms_norm(hidden, (width,), gain, 1e-6), head)
        return F.cross_entropy(logits.float(), labels, reduction=reduction), hidden

    return Function(function, weight(width, width), torch.ones(width), weight(vocabulary, width))


def inputs(rows=40, vocabulary=200, width=WIDTH):
    labels = torch.randint(vocabulary, (rows,))
    labels[-1:] = vocabulary - 1
    return [
        torch.randn(rows, width, requires_grad=True),
        torch.randn(rows, width, requires_grad=True),
        labels,
    ]


def prepared(model, arguments, device, **options):
    model = randomized(model).to(device, torch.bfloat16)
    moved = [
        x.detach().to(device, torch.bfloat16).requires_grad_() if x.is_floating_point() else x.to(device)
        for x in arguments
    ]
    return model, torch.compile(model, backend="coda", options=options_for(device, **options)), moved


def assert_agrees(model, compiled, arguments):
    wide = copy.deepcopy(model).float()
    widened = [
        x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments
    ]
    assert_close_enough(
        results(model, compiled, arguments), results(model, model, arguments), results(wide, wide, widened)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rule_off", [[], ["exponent"]])
def test_more_than_two_billion_logits(rule_off):
    rows, vocabulary = 16896, 128256
    model, compiled, arguments = prepared(
        block(vocabulary, reduction="none"), inputs(rows, vocabulary), "cuda", disable=rule_off
    )
    with recording() as report:
        losses = compiled(*arguments)[0]
        losses.sum().backward()
    assert fusions(report, "forward", "amax")

    def last_rows(owner, dtype):
        tail = [x[-64:].detach().to(dtype).requires_grad_() for x in arguments[:2]]
        values = owner(*tail, arguments[2][-64:])[0]
        return {"losses": values.detach(), "gradient": torch.autograd.grad(values.sum(), tail[1])[0]}

    actual = {"losses": losses[-64:].detach(), "gradient": arguments[1].grad[-64:]}
    assert_close_enough(
        actual, last_rows(model, torch.bfloat16), last_rows(copy.deepcopy(model).float(), torch.float32)
    )


@pytest.fixture
def poisoned_buffers(monkeypatch):
    """Every buffer that a compiled graph allocates starts out full of NaN."""
    made = []

    def poisoning(allocate):
        def allocate_poisoned(*arguments):
            made.append(buffer := allocate(*arguments))
            buffer.untyped_storage().fill_(255)
            return buffer

        return allocate_poisoned

    guards = torch._C._dynamo.guards
    for name in ("_empty_strided_cpu", "_empty_strided_cuda"):
        monkeypatch.setattr(guards, name, poisoning(getattr(guards, name)))
    torch._inductor.codecache.PyCodeCache.cache_clear()
    yield made
    torch._inductor.codecache.PyCodeCache.cache_clear()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ignored_labels(reduction, device, poisoned_buffers):
    model, compiled, arguments = prepared(block(reduction=reduction), inputs(), device)
    for ignored in (slice(1, None, 4), slice(1, None)):
        arguments[2][ignored] = -100
        assert_agrees(model, compiled, arguments)
    arguments[2][:] = -100
    actual, eager = results(model, compiled, arguments), results(model, model, arguments)
    assert poisoned_buffers
    torch.testing.assert_close(actual["output 0"], eager["output 0"], equal_nan=True)
    assert not any(actual[name].isnan().any() for name in actual if not eager[name].isnan().any())


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "odd pitch": lambda x: F.pad(x, (0, 193))[:, : x.shape[1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout, device):
    model, compiled, arguments = prepared(block(), inputs(), device)
    model.weights[0].data = LAYOUTS[layout if layout != "expanded" else "transposed"](model.weights[0].data)
    with recording() as report:
        assert_agrees(
            model,
            compiled,
            [LAYOUTS[layout](x.detach()).requires_grad_() for x in arguments[:2]] + arguments[2:],
        )
        hidden = compiled(*arguments)[1]
        incoming = LAYOUTS[layout](torch.randn_like(hidden))
        assert torch.equal(torch.autograd.grad(hidden, arguments[1], incoming)[0], incoming)
    assert report.fusions


def test_an_input_that_is_no_longer_aligned(device):
    model, compiled, arguments = prepared(block(), inputs(), device)
    assert_agrees(model, compiled, arguments)
    shifted = [F.pad(x.detach().flatten(), (1, 0))[1:].view_as(x).requires_grad_() for x in arguments[:2]]
    assert_agrees(model, compiled, [*shifted, arguments[2]])


@pytest.mark.parametrize(("rows", "vocabulary"), [(129, 50257), (1, 1000)])
def test_ragged_sizes(rows, vocabulary, device):
    report = check(block(vocabulary, 264), *inputs(rows, vocabulary, 264), device=device)
    assert bool(fusions(report, "forward", "amax")) == (rows > 1)


def test_no_rows(device):
    model, compiled, arguments = prepared(block(reduction="sum"), inputs(0), device)
    assert_agrees(model, compiled, arguments)


def test_float16_near_its_range(device):
    model, (x, residual, labels) = block(), inputs()
    model.weights[1].data *= 8
    report = check(model, x, residual.detach().clamp(-1, 1) * 3e4, labels, device=device, dtype=torch.float16)
    assert "scale" not in rules(report)
    assert any("overflow float16" in declined.reason for declined in report.declined)
    assert report.fusions


def test_nothing_of_the_callers_is_overwritten(device):
    model, compiled, arguments = prepared(block(), inputs(), device)
    outputs = compiled(*arguments)
    incoming = [torch.randn_like(output) for output in outputs]
    watched = [*arguments, *outputs, *incoming, *model.parameters()]
    copies = [x.detach().clone() for x in watched]
    torch.autograd.backward(outputs, incoming)
    assert all(map(torch.equal, watched, copies))


@pytest.mark.parametrize("rule_off", [[], ["exponent"]])
def test_backward_twice_and_two_forwards(rule_off, device):
    _, compiled, arguments = prepared(block(), inputs(), device, disable=rule_off)
    with recording():
        first, second = compiled(*arguments)[0], compiled(*arguments)[0]
        gradients = [
            torch.autograd.grad(loss, arguments[0], retain_graph=True)[0] for loss in (first, first, second)
        ]
    assert torch.equal(gradients[0], gradients[1])
    assert torch.equal(gradients[0], gradients[2])


@pytest.mark.parametrize("frozen", ["o", "gain", "head", "inputs"])
def test_frozen_tensors_cost_no_gemm(frozen, device, without_codegen):
    model, arguments = block(), inputs()
    for tensor in (
        arguments[:2] if frozen == "inputs" else [model.weights[("o", "gain", "head").index(frozen)]]
    ):
        tensor.requires_grad_(False)
    report = check(model, *arguments, device=device)
    assert sum(len(fusion.modules) for fusion in report.fusions) == (6 if frozen == "gain" else 5)


@pytest.mark.gpu
def test_a_side_stream_and_a_captured_graph():
    _, compiled, arguments = prepared(block(), inputs(4096), "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream), recording() as report:
            compiled(*arguments)
            stream.synchronize()
            with torch.cuda.graph(graph):
                captured = compiled(*arguments)
        assert report.fusions
        for _ in range(3):
            arguments[0].normal_()
            graph.replay()
            assert all(map(torch.equal, captured, compiled(*arguments)))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    model, _, arguments = prepared(block(), inputs(), "cuda:1")
    assert_agrees(model, torch.compile(model, backend="coda", options=options_for("cuda")), arguments)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_thousand_steps_leak_nothing():
    _, compiled, arguments = prepared(block(), inputs(4096), "cuda")

    def memory_after(steps):
        for _ in range(steps):
            compiled(*arguments)[0].backward()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return torch.cuda.memory_allocated(), pages * os.sysconf("SC_PAGESIZE")

    before, after = memory_after(200), memory_after(1000)
    assert after[0] == before[0]
    assert after[1] - before[1] < 2**21


def test_alternating_with_inductor_on_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, w = torch.randn(2, 64, 64).bfloat16()
    counters = torch._dynamo.utils.counters

    def hits(**settings):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x, w: (x @ w).relu(), **settings)(x, w)
        return counters["inductor"]["fxgraph_cache_hit"]

    coda = {"backend": "coda", "options": options_for("cpu")}
    other = {"backend": "coda", "options": options_for("cpu", min_rows=1)}
    assert [hits(**coda), hits(), hits(**other), hits(**coda), hits()] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("sizes", [(512, 4096), (4096, 512)])
@pytest.mark.parametrize("restarts", [False, True])
def test_no_dynamic_graph_serves_both_small_and_large_batches(sizes, restarts, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    launches = []
    monkeypatch.setattr(reference, "run", lambda *arguments: launches.append(arguments))
    w = torch.nn.Parameter(torch.randn(64, 64).bfloat16())
    options = {"coda.target": "reference", "coda.strict": True}
    compiled = torch.compile(lambda x: (x @ w).relu(), backend="coda", options=options, dynamic=True)
    for rows in sizes:
        if restarts:
            torch.compiler.reset()
        launches.clear()
        compiled(torch.randn(4, rows // 4, 64).bfloat16()).sum().backward()
        assert bool(launches) == (rows >= 1024)


@pytest.mark.parametrize(
    ("batch", "bounds"), [(2, {}), (2, {"min": 2, "max": 16}), (8, {"min": 2, "max": 16})]
)
def test_the_guard_on_rows_keeps_a_marked_size_dynamic(batch, bounds, without_codegen):
    x, w = torch.randn(batch, 400, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    with recording() as report:
        torch.compile(lambda x: (x @ w).relu(), backend="coda", options={"coda.target": "reference"})(x)
    assert report.fusions

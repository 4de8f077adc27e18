"""What a launch does on the host, and on the reference target."""

import types

import pytest
import torch
from epilogues import norm_backward, plain, problem_for, program_of, skipping, swiglu
from kernel_runs import carved_out, skipping_operands
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import standalone
from coda_compile.kernels import cache, reference
from coda_compile.kernels.sm90 import launcher, tuning
from coda_compile.kernels.sm90.schedule import counters
from coda_compile.kernels.tensors import allocate_outputs, random_operands


def results_of(program, operands):
    outputs = allocate_outputs(program, operands)
    reference.run(program, [*operands, *outputs])
    return outputs


@pytest.mark.parametrize("case", [plain, swiglu, norm_backward])
def test_a_launch_counts_the_flops_of_the_products_it_replaces(case):
    function, examples = case(48, 80, 32)
    fused = standalone.fuse(function, *examples)
    with FlopCounterMode(display=False) as eager:
        function(*examples)
    with FlopCounterMode(display=False) as ours:
        fused(*examples)
    assert ours.get_flop_counts()["Global"] == {torch.ops.coda.run: eager.get_total_flops()}


@pytest.mark.parametrize(("case", "skips"), [(plain, "rows"), (norm_backward, "rows"), (swiglu, "depth")])
@pytest.mark.parametrize("live_share", [0, 0.15])
def test_the_reference_takes_dead_blocks_as_zero(case, skips, live_share):
    program = skipping(program_of(case), skips)
    problem = problem_for(program, *((1000, 24, 72) if skips == "rows" else (24, 24, 1000)))
    *operands, live = skipping_operands(program, problem, live_share, "cpu")
    assert operands[0].isnan().any()
    assert live.any() == bool(live_share)
    expected = results_of(program_of(case), [operand.nan_to_num(0) for operand in operands])
    assert all(map(torch.equal, results_of(program, [*operands, live]), expected))


@pytest.fixture
def settings(monkeypatch):
    """Stands in for a GPU with 132 multiprocessors, and lists the last arguments of each kernel call."""
    calls = []
    properties = types.SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(launcher.builder, "request", lambda program: None)
    monkeypatch.setattr(launcher, "_load", lambda program: lambda *arguments: calls.append(arguments[-3:]))
    monkeypatch.setattr(counters, "prepare", lambda device: None)
    return calls


def test_each_launch_reads_the_carve_out(settings):
    program = program_of(plain)
    operands = random_operands(program, problem_for(program, 8, 8, 8), "cpu")
    launch = launcher.Launcher(program, 5).launch
    for carve_out in (None, 8, 1000):
        with carved_out(carve_out):
            launch(*operands, *allocate_outputs(program, operands))
    assert [call[:2] for call in settings] == [(132, 5), (124, 5), (2, 5)]
    assert all(counter for *_, counter in settings)


@pytest.mark.parametrize("skips", ["", "rows", "depth"])
def test_tuning_keeps_a_gemm_that_skips(skips, settings, monkeypatch):
    """Here cuBLAS is the fastest, since it makes no call to a GEMM of ours."""

    def calls_made(launch):
        settings.clear()
        launch()
        return len(settings)

    monkeypatch.setattr(tuning, "sustained_ms", calls_made)
    monkeypatch.setattr(cache, "recall", lambda question: None)
    monkeypatch.setattr(cache, "remember", lambda question, answer: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    program = skipping(program_of(plain), skips)
    winner = tuning.fastest(program, problem_for(program, 130, 64, 130), torch.device("cpu"), may_unfuse=True)
    assert winner.skips == skips if skips else winner is None

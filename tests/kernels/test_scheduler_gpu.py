"""Whichever cluster draws a tile, and whatever else runs, a GEMM gives the same bits."""

import dataclasses

import pytest
import torch
from epilogues import (
    column_sums,
    norm_backward,
    plain,
    problem_for,
    program_of,
    skipping,
    tilings_of,
    transposed,
)
from kernel_runs import carved_out, compare, poisoned, skipping_operands

from coda_compile.kernels.sm90.launcher import Launcher
from coda_compile.kernels.sm90.schedule import counters
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands

pytestmark = pytest.mark.gpu
SIZE = (9001, 2001, 1096)  # rows, width and depth: several tiles for each cluster
SKIPPING_SIZES = {
    "rows": [(9001, 1001, 200), (700, 264, 8), (1, 8, 200)],
    "depth": [(3001, 2001, 1096), (129, 264, 4200), (129, 8, 2048), (1, 8, 8)],
}
REPEATS = 8
SLEEP_CYCLES = 10**8


class Gemm:
    """A launch with fixed operands, and the results that it gave on an idle GPU."""

    def __init__(self, program, problem):
        self.operands = random_operands(program, problem, "cuda")
        self._launcher = Launcher(program, 3)
        self._like = allocate_outputs(program, self.operands)
        self.expected = self.run()
        torch.cuda.synchronize()

    def new_outputs(self):
        return [poisoned(like)[1] for like in self._like]

    def launch(self, outputs):
        self._launcher.launch(*self.operands, *outputs)

    def run(self):
        outputs = self.new_outputs()
        self.launch(outputs)
        return outputs

    def assert_same(self, *runs):
        torch.cuda.synchronize()
        for outputs in runs:
            assert all(map(torch.equal, outputs, self.expected))


def one_of_each_shape(program, problem):
    return list({(x.tiling.schedule, x.tiling.cluster): x for x in tilings_of(program, problem)}.values())


@pytest.fixture(params=["pingpong", "cooperative"])
def gemm(request):
    """It has a tile and a column sum among its outputs, and a tile that nobody computes stays NaN."""
    problem = problem_for(program_of(norm_backward), *SIZE)
    variants = tilings_of(program_of(norm_backward), problem)
    return Gemm(next(x for x in variants if x.tiling.schedule == request.param), problem)


def test_other_streams_hold_multiprocessors(gemm):
    runs, streams = [gemm.new_outputs() for _ in range(REPEATS)], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLEEP_CYCLES)
    for outputs in runs:
        gemm.launch(outputs)
    gemm.assert_same(*runs)


def test_streams_run_one_kernel_at_the_same_time(gemm):
    runs, streams = [gemm.new_outputs() for _ in range(REPEATS)], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    # Each launch takes 16 multiprocessors, so all four streams fit side by side.
    with carved_out(torch.cuda.get_device_properties().multi_processor_count - 16):
        for number, outputs in enumerate(runs):
            with torch.cuda.stream(streams[number % len(streams)]):
                gemm.launch(outputs)
    gemm.assert_same(*runs)


@pytest.mark.parametrize("has_counters", [True, False])
def test_a_graph_replays_beside_the_stream_that_captured_it(gemm, has_counters, monkeypatch):
    if not has_counters:
        monkeypatch.setattr(counters, "next_address", lambda device: 0)
    *captured, beside = runs = [gemm.new_outputs() for _ in range(3)]
    graph, capturing, replaying = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with carved_out(torch.cuda.get_device_properties().multi_processor_count - 16):
        with torch.cuda.graph(graph, stream=capturing):
            for outputs in captured:
                gemm.launch(outputs)
        for _ in range(3):
            gemm.operands[0].normal_()
            gemm.expected = gemm.run()
            torch.cuda.synchronize()
            with torch.cuda.stream(replaying):
                graph.replay()
            with torch.cuda.stream(capturing):
                gemm.launch(beside)
            gemm.assert_same(*runs)


@pytest.mark.parametrize("processors", [1, 8, 1000])
def test_a_carve_out_changes_no_bit(gemm, processors):
    with carved_out(processors):
        gemm.assert_same(gemm.run(), gemm.run())


def test_a_launch_whose_flag_is_clear_leaves_the_counter_ready(gemm):
    program = dataclasses.replace(program_of(column_sums), is_conditional=True)
    idle = Gemm(program, problem_for(program, SIZE[0], 256, 64))
    idle.operands[-1].fill_(False)
    assert all(output.isnan().all() for output in idle.run())
    gemm.assert_same(gemm.run())


@pytest.mark.parametrize(("case", "skips"), [(plain, "rows"), (norm_backward, "rows"), (transposed, "depth")])
def test_dead_blocks_are_never_read(case, skips):
    program = skipping(program_of(case), skips)
    problems = [problem_for(program, *size) for size in SKIPPING_SIZES[skips]]
    variants = one_of_each_shape(program, problems[0])
    assert {x.tiling.schedule for x in variants} == {"pingpong", "cooperative"}
    for variant in variants:
        builder.request(variant)
    for variant in variants:
        for problem in problems:
            for live_share in (0, 0.15, 0.6, 1):
                compare(variant, problem, operands=skipping_operands(variant, problem, live_share))

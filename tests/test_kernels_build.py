"""Generated kernels compile for sm_90a, with no GPU."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from epilogues import CASES, problem_for, program_of, qk_norm_rope
from language_models import Loss, tokens

from benchmarks.models import WORKLOADS, build_model
from coda_compile import tiling
from coda_compile.explaining import explain_without_running
from coda_compile.kernels import binary

TMA_LOAD = "cp.async.bulk.tensor.2d.shared::c"
TMA_STORE = "cp.async.bulk.tensor.2d.global.shared::cta"


def with_default_tiling(program):
    problem = problem_for(program, 16384, 3000, 1024)
    return dataclasses.replace(program, tiling=tiling.choose(program.sections, problem))


@pytest.mark.parametrize("case", CASES)
def test_gemms_use_wgmma_and_tma(case):
    program = with_default_tiling(program_of(case))
    built = binary.inspect(program)
    assert "wgmma.mma_async" in built.ptx
    assert TMA_LOAD in built.ptx
    assert "multicast::cluster" in built.ptx
    assert (TMA_STORE in built.ptx) == any(output.kind == "tile" for output in program.outputs)
    assert built.spilled_bytes == 0


def test_a_pass_uses_tma_alone():
    built = binary.inspect(with_default_tiling(program_of(qk_norm_rope).without_gemm()))
    assert TMA_LOAD in built.ptx
    assert TMA_STORE in built.ptx
    assert "wgmma" not in built.ptx


TIMED = {name: workload for name, workload in WORKLOADS.items() if name != "tiny"}
TIMED |= {f"gpt2, batch {batch}": dataclasses.replace(WORKLOADS["gpt2"], batch=batch) for batch in (1, 4, 8)}


@pytest.mark.parametrize("name", TIMED)
def test_no_kernel_of_a_benchmark_workload_spills(name):
    workload = dataclasses.replace(TIMED[name], layers=2)
    with torch.device("meta"):
        model = build_model(workload)
    model = Loss(model.to_empty(device="cpu"))
    report = explain_without_running(model, {"coda.target": "reference"})(
        tokens(workload.batch, workload.sequence)
    )
    programs = list({entry.program for entry in (*report.fusions, *report.leftovers) if entry.program})
    assert len(programs) >= 9
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        spills = {
            program: built.spilled_bytes
            for program, built in zip(programs, pool.map(binary.inspect, programs))
        }
    assert not [(program.name, program.tiling, size) for program, size in spills.items() if size]

"""Generated kernels compile for sm_90a, with no GPU."""

import dataclasses

import pytest
import torch
from epilogues import (
    CASES,
    adding,
    expert_wgrad,
    fp8_programs,
    norm_backward,
    problem_for,
    program_of,
    qk_norm_rope,
    skipping,
    transposed,
)
from language_models import Loss, tokens

from benchmarks.workloads.models import WORKLOADS, build_model
from coda_compile.api.explaining import explain_without_running
from coda_compile.kernels.sm90 import binary, tiling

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


@pytest.mark.parametrize(("case", "skips"), [(norm_backward, "rows"), (transposed, "depth")])
def test_a_gemm_that_skips_does_not_spill(case, skips):
    """Its scheduler and loader read the flags, with 24 registers each."""
    built = binary.inspect(with_default_tiling(skipping(program_of(case), skips)))
    assert "vote.sync.ballot" in built.ptx
    assert built.spilled_bytes == 0


@pytest.mark.parametrize("program", [expert_wgrad("weight"), fp8_programs()["wgrad"]], ids=["experts", "fp8"])
def test_a_wgrad_that_adds_to_float32_does_not_spill(program):
    section = program.sections[0]
    wide = dataclasses.replace(section, outputs=(dataclasses.replace(section.outputs[0], dtype="float32"),))
    assert (
        binary.inspect(
            with_default_tiling(adding(dataclasses.replace(program, sections=(wide,))))
        ).spilled_bytes
        == 0
    )


def test_a_pass_uses_tma_alone():
    built = binary.inspect(with_default_tiling(program_of(qk_norm_rope).without_gemm()))
    assert TMA_LOAD in built.ptx
    assert TMA_STORE in built.ptx
    assert "wgmma" not in built.ptx


TIMED = [workload for name, workload in WORKLOADS.items() if name != "tiny"]
TIMED += [dataclasses.replace(WORKLOADS["gpt2"], batch=batch) for batch in (1, 4, 8)]


def programs_of(workload, **options):
    torch.compiler.reset()
    with torch.device("meta"):
        model = build_model(dataclasses.replace(workload, layers=2))
    explain = explain_without_running(
        Loss(model.to_empty(device="cpu")),
        {"coda.target": "reference"} | {f"coda.{name}": value for name, value in options.items()},
    )
    report = explain(tokens(workload.batch, workload.sequence))
    return {entry.program for entry in (*report.fusions, *report.leftovers) if entry.program}


@pytest.mark.parametrize("family", dict.fromkeys(workload.family for workload in TIMED))
def test_no_kernel_of_a_benchmark_workload_spills(family):
    """Workloads of one family share many kernels."""
    planned = [programs_of(workload) for workload in TIMED if workload.family == family]
    assert min(map(len, planned)) >= 9
    spills = [(x.name, x.tiling, binary.inspect(x).spilled_bytes) for x in set().union(*planned)]
    assert not [spill for spill in spills if spill[-1]]


def test_no_fp8_kernel_of_a_llama_spills():
    recipes = (programs_of(WORKLOADS["llama-1b"], precision="fp8", fp8_forward=x) for x in (False, True))
    planned = [x for x in set().union(*recipes) if x.scaling]
    assert len(planned) >= 12
    assert not [(x.name, x.tiling) for x in planned if binary.inspect(x).spilled_bytes]

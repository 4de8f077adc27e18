"""compute-sanitizer finds no stray access and no race in the kernels."""

import os
import shutil
import subprocess
import sys

import pytest
import sanitized_launches

from coda_compile.kernels.sm90.toolchain import builder

pytestmark = pytest.mark.gpu
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed (0 errors, 0 warnings)"}
PARTS = 4  # racecheck takes seconds for each kernel


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="the CUDA toolkit is not on the PATH")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", CLEAN)
def test_reports_nothing(tool, part):
    programs = sanitized_launches.programs()[part::PARTS]
    built = [builder.request(program) for program in programs]
    assert all(entry.result() for entry in built)
    # Torch's cached blocks would hide an overrun. Probing the driver for newer functions is no error.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    watch = ["compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=coda_", "--report-api-errors=no"]
    # Following child processes can hang it, and CuTeDSL's import starts one.
    watch.append("--target-processes=application-only")
    watch.append("--launch-timeout=300")  # by default it gives up, and hangs, if the imports take ten seconds
    command = [*watch, sys.executable, sanitized_launches.__file__]
    lines = "\n".join(program.to_json() for program in programs)
    run = subprocess.run(command, input=lines, env=environment, capture_output=True, text=True, timeout=600)
    assert f"launched {len(built)} kernels" in run.stdout, run.stdout + run.stderr
    assert CLEAN[tool] in run.stdout, run.stdout

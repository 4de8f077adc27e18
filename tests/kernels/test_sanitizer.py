"""compute-sanitizer finds no stray access and no race in the kernels."""

import os
import shutil
import subprocess
import sys

import pytest
import sanitized_launches

from coda_compile.kernels import cache

pytestmark = pytest.mark.gpu
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed (0 errors, 0 warnings)"}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="the CUDA toolkit is not on the PATH")
@pytest.mark.parametrize("tool", CLEAN)
def test_reports_nothing(tool):
    built = [cache.request(program) for program in sanitized_launches.programs()]
    assert all(entry.result() for entry in built)
    # Torch's cached blocks would hide an overrun. Probing the driver for newer functions is no error.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    watch = ["compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=coda_", "--report-api-errors=no"]
    command = [*watch, sys.executable, sanitized_launches.__file__]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert f"launched {len(built)} kernels" in run.stdout, run.stdout + run.stderr
    assert CLEAN[tool] in run.stdout, run.stdout

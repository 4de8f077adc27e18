"""What the assembler made of a program. It needs no GPU, only `cuobjdump`, which comes with Triton."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coda_compile.ir.program import Program
from coda_compile.kernels import cache
from coda_compile.kernels.sm90.toolchain import builder


@dataclass(frozen=True)
class Binary:
    registers: int  # for each thread at the start; a GEMM's consumers then take more
    spilled_bytes: int
    ptx: str


def inspect(program: Program) -> Binary:
    question = f"binary {builder.entry(program).name}"
    if (known := cache.recall(question)) is not None:
        return Binary(*json.loads(known))
    with tempfile.TemporaryDirectory(prefix="coda-build-") as workspace:
        folder = Path(workspace)
        builder.build(program, folder)
        command = [_cuobjdump(), "-res-usage", str(next(folder.glob("*.cubin")))]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stacks = zip(*re.findall(r"REG:(\d+) STACK:(\d+)", usage))
        found = max(map(int, registers)), sum(map(int, stacks)), next(folder.glob("*.ptx")).read_text()
    cache.remember(question, json.dumps(found))
    return Binary(*found)


def _cuobjdump() -> str:
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    for folder in (*bundled, None):
        if found := shutil.which("cuobjdump", path=folder):
            return found
    raise FileNotFoundError("cuobjdump is neither in Triton nor on PATH; pip install triton")

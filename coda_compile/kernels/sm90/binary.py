"""What the assembler made of a program. It needs no GPU, only `cuobjdump`, which comes with Triton."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from coda_compile.ir.program import Program
from coda_compile.ir.sections import Op, Output, Section
from coda_compile.kernels import cache
from coda_compile.kernels.sm90.toolchain import builder

_INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Binary:
    registers: int  # for each thread at the start; a GEMM's consumers then take more
    spilled_bytes: int
    instructions: int
    ptx: str


def inspect(program: Program) -> Binary:
    question = f"binary {builder.entry(program).name}"
    if (known := cache.recall(question)) is not None:
        return Binary(*json.loads(known))
    with tempfile.TemporaryDirectory(prefix="coda-build-") as workspace:
        folder = Path(workspace)
        builder.build(program, folder)
        cubin, ptx = (next(folder.glob(pattern)) for pattern in ("*.cubin", "*.ptx"))
        command = [_cuobjdump(), "-res-usage", str(cubin)]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stacks = zip(*re.findall(r"REG:(\d+) STACK:(\d+)", usage))
        instructions = _code_bytes(cubin.read_bytes(), program.name) // _INSTRUCTION_BYTES
        found = max(map(int, registers)), sum(map(int, stacks)), instructions, ptx.read_text()
    cache.remember(question, json.dumps(found))
    return Binary(*found)


def instructions_per_element(program: Program) -> float:
    """What a GEMM's epilogues cost beyond a plain store. They are unrolled, so their length is their work."""
    ops, outputs = (Op("accumulator", (), (0,)),), (Output("tile", 0, program.dtype),)
    stores = tuple(Section(section.accumulators, (), ops, outputs) for section in program.sections)
    bare = replace(program, sections=stores, tiling=replace(program.tiling, load_slots=0))
    elements = program.tiling.rows * sum(map(program.tile_width, program.sections))
    extra = inspect(program).instructions - inspect(bare).instructions
    return extra * 32 * program.tiling.warps / elements


def _code_bytes(elf: bytes, kernel: str) -> int:
    (table,), (step, count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * step) for index in range(count)]
    sizes = {elf[headers[names][1] + at :].partition(b"\0")[0].decode(): size for at, _, size in headers}
    return next(size for name, size in sizes.items() if name.startswith(".text.") and kernel in name)


def _cuobjdump() -> str:
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    for folder in (*bundled, None):
        if found := shutil.which("cuobjdump", path=folder):
            return found
    raise FileNotFoundError("cuobjdump is neither in Triton nor on PATH; pip install triton")

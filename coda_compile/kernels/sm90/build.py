"""Compiling a folder's `program.json` to `kernel.py`, `kernel.o` and the kernel's PTX and cubin."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from coda_compile.kernels.sm90.column_sums import ColumnSums
from coda_compile.kernels.sm90.gemm import Gemm
from coda_compile.kernels.sm90.memory_pass import MemoryPass
from coda_compile.kernels.sm90.tma import ELEMENT_TYPES
from coda_compile.kernels.source import module_source
from coda_compile.program import ITEM_BYTES, Input, Output, Program


def _matrix(dtype: str, shape: tuple[Any, Any], major: int = 1) -> Any:
    pitch = cute.sym_int64(divisibility=16 // ITEM_BYTES[dtype])
    return _tensor(dtype, shape, (pitch, 1) if major else (1, pitch), 16)


def _tensor(dtype: str, shape: tuple[Any, ...], stride: tuple[Any, ...], alignment: int) -> Any:
    element = cutlass.Boolean if dtype == "bool" else ELEMENT_TYPES[dtype]
    return cute.runtime.make_fake_tensor(element, shape, stride, assumed_align=alignment)


def _fake(part: Input | Output, rows: Any, width: Any) -> Any:
    if part.kind in ("tile", "table"):
        return _matrix(part.dtype, (rows, part.period or width))
    shapes = {
        "scalar": (1,),
        "row": (rows,),
        "column": (part.period or width,),
        "group": (rows, cute.sym_int()),
        "column_sum": (cute.sym_int(), width),
        "full_column_sum": (width,),
    }
    shape = shapes.get(part.kind, (cute.sym_int(), rows))
    return _tensor(part.dtype, shape, tuple(cute.sym_int64() for _ in shape), ITEM_BYTES[part.dtype])


def _fake_arguments(program: Program) -> list[Any]:
    """Sizes are dynamic; those that must agree share a symbol, which every launch checks."""
    rows, depths = cute.sym_int(), [cute.sym_int() for _ in range(program.terms)]
    operands = [_matrix(program.dtype, (rows, k), int(program.a_major == "k")) for k in depths]
    outputs = []
    for section in program.sections:
        width = cute.sym_int(divisibility=1 if program.tiling.ragged else program.tiling.box)
        operands += [
            _matrix(program.dtype, (k, width), int(program.b_major == "n")) for k in depths * section.lanes
        ]
        operands += [_fake(operand, rows, width) for operand in section.inputs]
        outputs += [_fake(output, rows, width) for output in section.outputs]
    operands += (
        [_fake(Input("scalar" if program.terms else "row", "bool"), rows, None)]
        if program.is_conditional
        else []
    )
    if program.full_sums:
        outputs.append(_tensor("float32", (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1), 4))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return [*operands, *outputs, cutlass.Int32(1), cutlass.Int32(1), stream]


def build(folder: Path) -> None:
    program = Program.from_json((folder / "program.json").read_text())
    path = folder / "kernel.py"
    path.write_text(module_source(program))
    spec = importlib.util.spec_from_file_location(program.name, path)
    assert spec and spec.loader
    module = sys.modules[program.name] = importlib.util.module_from_spec(spec)
    vars(module)["kernel"] = Gemm(program) if program.terms else MemoryPass(program)
    vars(module)["column_sums"] = ColumnSums(program)
    spec.loader.exec_module(module)
    options = "--enable-tvm-ffi --gpu-arch sm_90a --keep-ptx --keep-cubin"
    compiled = cute.compile(module.launch, *_fake_arguments(program), options=options)
    compiled.export_to_c(str(folder / "kernel.o"), function_name=program.name)

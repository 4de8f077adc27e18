"""Compiling a folder's `program.json` to `kernel.py`, `kernel.o` and the kernel's PTX and cubin."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from coda_compile.ir.program import Argument, Problem, Program
from coda_compile.ir.sizes import ALIGNMENT, ITEM_BYTES
from coda_compile.kernels.sm90.epilogue.column_sums import ColumnSums
from coda_compile.kernels.sm90.gemm import Gemm
from coda_compile.kernels.sm90.memory_pass import MemoryPass
from coda_compile.kernels.sm90.source import module_source
from coda_compile.kernels.sm90.tiling import column_sum_slots
from coda_compile.kernels.sm90.tma import ELEMENT_TYPES


def _tensor(dtype: str, shape: tuple[Any, ...], stride: tuple[Any, ...], alignment: int) -> Any:
    element = (ELEMENT_TYPES | {"bool": cutlass.Boolean, "uint8": cutlass.Uint8})[dtype]
    return cute.runtime.make_fake_tensor(element, shape, stride, assumed_align=alignment)


def _fake(argument: Argument, shape: tuple[Any, ...]) -> Any:
    item = ITEM_BYTES[argument.dtype]
    if argument.contiguous_axis is None:
        return _tensor(argument.dtype, shape, tuple(cute.sym_int64() for _ in shape), item)
    strides = tuple(
        1 if axis == argument.contiguous_axis else cute.sym_int64(divisibility=ALIGNMENT // item)
        for axis in range(len(shape))
    )
    return _tensor(argument.dtype, shape, strides, ALIGNMENT)


def _fake_arguments(program: Program) -> list[Any]:
    """Sizes are dynamic; those that must agree share a symbol, which every launch checks."""
    step = 1 if program.tiling.ragged else program.tiling.box
    widths = tuple(cute.sym_int(divisibility=step) for _ in program.sections)
    depths = tuple(cute.sym_int() for _ in range(program.terms))
    problem = Problem(
        cute.sym_int(), widths, depths, experts=cute.sym_int(), is_wgrad=program.by_expert == "depth"
    )
    shapes = [program.shape_of(x, problem, divide=lambda *sizes: cute.sym_int()) for x in program.arguments]
    tensors = list(map(_fake, program.arguments, shapes))
    if column_sum_slots(program):
        tensors.append(_tensor("float32", (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1), 4))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return [*tensors, cutlass.Int32(1), cutlass.Int32(1), cutlass.Int64(0), stream]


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

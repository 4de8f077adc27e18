"""Calling a program on tensors. Inductor's generated wrappers hold one launcher per kernel."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.kernels import cache, interpreter
from coda_compile.kernels.samples import random_operands, smallest_problem
from coda_compile.program import Program, aligned_pitch
from coda_compile.torch_internals import disable_current_modes

_proven_devices: set[torch.device] = set()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allocate_outputs(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    layouts = program.output_layouts([operand.shape for operand in operands])
    return [
        torch.empty_strided(shape, strides, dtype=getattr(torch, output.dtype), device=operands[0].device)
        for output, (shape, strides) in zip(program.outputs, layouts)
    ]


def launcher(program_json: str, target: str, band: int) -> Callable[..., None]:
    """A function of the program's operands, then its outputs, which it fills."""
    program = Program.from_json(program_json)
    if target == "sm90":
        return Launcher(program, band).launch
    count = len(program.contiguous_axes())
    return lambda *tensors: interpreter.run(program, tensors[:count], tensors[count:])


class Launcher:
    """The kernel runs on its tensors' device and that device's current stream, both read at each launch."""

    def __init__(self, program: Program, band: int) -> None:
        self._program = program
        cache.request(program)
        self._kernel: Any = None
        self._processors, self._band = 0, band
        axes = program.contiguous_axes()
        self._full_sums = [len(axes) + slot for slot in program.full_sums]
        self._first_matrix = next(index for index, axis in enumerate(axes) if axis is not None)

    def launch(self, *tensors: Tensor) -> None:
        if self._kernel is None:
            self._prepare(tensors)
        settings = self._settings(tensors)
        try:
            self._kernel(*tensors, *settings)
        except ValueError:
            # The kernel checks its arguments before it starts, so aligned calls pay for no check here.
            self._launch_on_copies(tensors)

    def _settings(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The kernel's arguments after the outputs."""
        if not self._full_sums:
            return self._processors, self._band
        matrix = tensors[self._first_matrix]
        columns = sum([tensors[index].size(0) for index in self._full_sums])
        workspace = matrix.new_empty((self._program.row_bands(matrix.size(0)), columns), dtype=torch.float32)
        return workspace, self._processors, self._band

    def _prepare(self, tensors: Sequence[Tensor]) -> None:
        self._processors = torch.cuda.get_device_properties(tensors[0].device).multi_processor_count
        self._kernel = _load(self._program)

    def _launch_on_copies(self, tensors: Sequence[Tensor]) -> None:
        axes = self._program.contiguous_axes() + [
            1 if out.kind == "tile" else None for out in self._program.outputs
        ]
        copies = [tensor if axis is None else _aligned(tensor, axis) for tensor, axis in zip(tensors, axes)]
        self._kernel(*copies, *self._settings(tensors))
        count = len(self._program.outputs)
        for output, copy in zip(tensors[-count:], copies[-count:]):
            if copy is not output:
                output.copy_(copy)


def _aligned(matrix: Tensor, axis: int) -> Tensor:
    pitch_bytes = matrix.stride(1 - axis) * matrix.element_size()
    if matrix.stride(axis) == 1 and pitch_bytes % 16 == 0 and matrix.data_ptr() % 16 == 0:
        return matrix
    pitch = aligned_pitch(matrix.shape[axis], dtype_name(matrix.dtype))
    return matrix.new_empty_strided(matrix.shape, (pitch, 1) if axis else (1, pitch)).copy_(matrix.detach())


def check_kernel(program: Program, device: torch.device) -> None:
    """Raises `KernelCompileError` unless the kernel builds and loads, and the driver runs our kernels."""
    _load(program)
    if device not in _proven_devices:
        try:
            with disable_current_modes(), torch.cuda.device(device):
                operands = random_operands(program, smallest_problem(program), device)
                Launcher(program, 1).launch(*operands, *allocate_outputs(program, operands))
        except Exception as error:
            raise cache.KernelCompileError(
                f"{program.name} does not start; is the driver old? {error}"
            ) from error
        _proven_devices.add(device)


@functools.cache
def _load(program: Program) -> Any:
    code = cache.request(program).result()
    try:
        from cutlass import cute

        # From a private copy, since the cache may be deleted or changed at any time.
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(code)
            file.flush()
            return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[program.name]
    except Exception as error:
        raise cache.KernelCompileError(f"loading {program.name} failed: {error}") from error

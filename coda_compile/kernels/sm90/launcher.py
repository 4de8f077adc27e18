"""Calling a program on tensors. Inductor's generated wrappers hold one launcher per kernel."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ir.program import Problem, Program
from coda_compile.ir.sizes import ALIGNMENT, aligned_strides, ceil_div, dtype_name
from coda_compile.ir.target import KernelError
from coda_compile.kernels.sm90.schedule import counters
from coda_compile.kernels.sm90.tiling import column_sum_slots, k_tile
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs, random_operands
from coda_compile.torch_internals import real_tensors, sm_carveout

_LARGEST_CLUSTER = 2
_proven_devices: set[torch.device] = set()


class Launcher:
    """The kernel runs on its tensors' device and that device's current stream, both read at each launch."""

    def __init__(self, program: Program, band: int) -> None:
        self._program = program
        builder.request(program)
        self._kernel: Any = None
        self._processors, self._band = 0, band
        self._column_sums = column_sum_slots(program)
        self._first_matrix = next(i for i, x in enumerate(program.arguments) if x.contiguous_axis is not None)

    def launch(self, *tensors: Tensor) -> None:
        device = tensors[0].get_device()
        if self._kernel is None:
            self._prepare(device)
        counter = counters.next_address(device) if self._program.terms else 0
        if self._program.terms and not counter:
            own = tensors[0].new_zeros(1, dtype=torch.int32)
            counter = own.data_ptr()
        processors = max(self._processors - (sm_carveout() or 0), _LARGEST_CLUSTER)
        settings = (*self._workspace(tensors), processors, self._band, counter)
        try:
            self._kernel(*tensors, *settings)
        except ValueError:
            # The kernel checks its arguments before it starts, so aligned calls pay for no check here.
            self._launch_on_copies(tensors, settings)

    def _workspace(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """For each warp's partial column sums, if there are any."""
        if not self._column_sums:
            return ()
        matrix = tensors[self._first_matrix]
        columns = sum([tensors[index].size(0) for index in self._column_sums])
        tiling = self._program.tiling
        warps = ceil_div(matrix.size(0), tiling.rows) * tiling.warps
        return (matrix.new_empty((warps, columns), dtype=torch.float32),)

    def _prepare(self, device: int) -> None:
        counters.prepare(device)
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._kernel = _load(self._program)

    def _launch_on_copies(self, tensors: Sequence[Tensor], settings: Sequence[Any]) -> None:
        axes = [argument.contiguous_axis for argument in self._program.arguments]
        copies = [tensor if axis is None else _aligned(tensor, axis) for tensor, axis in zip(tensors, axes)]
        self._kernel(*copies, *settings)
        count = len(self._program.outputs)
        for output, copy in zip(tensors[-count:], copies[-count:]):
            if copy is not output:
                output.copy_(copy)


def _aligned(matrix: Tensor, axis: int) -> Tensor:
    steps = [stride * matrix.element_size() for dim, stride in enumerate(matrix.stride()) if dim != axis]
    if matrix.stride(axis) == 1 and not any(x % ALIGNMENT for x in (*steps, matrix.data_ptr())):
        return matrix
    strides = aligned_strides(matrix.shape, axis, dtype_name(matrix.dtype))
    return matrix.new_empty_strided(matrix.shape, strides).copy_(matrix.detach())


def check_kernel(program: Program, device: torch.device) -> None:
    """Raises `KernelError` unless the kernel builds and loads, and the driver runs our kernels."""
    _load(program)
    if device not in _proven_devices:
        try:
            with real_tensors(), torch.cuda.device(device):
                widths = tuple(map(program.tile_width, program.sections))
                depths, is_wgrad = (k_tile(program),) * program.terms, program.by_expert == "depth"
                one_tile = Problem(program.tiling.rows, widths, depths, experts=2, is_wgrad=is_wgrad)
                operands = random_operands(program, one_tile, device)
                Launcher(program, 1).launch(*operands, *allocate_outputs(program, operands))
        except Exception as error:
            raise KernelError(f"{program.name} does not start; is the driver old? {error}") from error
        _proven_devices.add(device)


@functools.cache
def _load(program: Program) -> Any:
    code = builder.request(program).result()
    try:
        from cutlass import cute

        # From a private copy, since the cache may be deleted or changed at any time.
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(code)
            file.flush()
            return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[program.name]
    except Exception as error:
        raise KernelError(f"loading {program.name} failed: {error}") from error

"""The worker's side of the single-kernel benchmark: one row under one contender, at every size."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.harness.compilers import backend_outside_turn
from benchmarks.harness.turns import GpuLock
from benchmarks.workloads import kernel_quack
from benchmarks.workloads.kernel_rows import ROWS, Size, Tensors

Launch = Callable[[], object]

TOLERANCE = 0.01  # A few bf16 roundings.
_CALIBRATION_LAUNCHES = 3


def elapsed_ms(launch: Launch, untimed: int, timed: int, device: str) -> float:
    """Time per launch. The GPU gets no pause before the timed launches in which to raise its clock."""
    for _ in range(untimed):
        launch()
    if device == "cpu":
        started = time.perf_counter()
        for _ in range(timed):
            launch()
        return (time.perf_counter() - started) * 1e3 / timed
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(timed):
        launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / timed


def sustained_ms(launch: Launch, seconds: float, device: str) -> float:
    """Run for `seconds` untimed, then as long again timed."""
    estimate_ms = elapsed_ms(launch, 1, _CALIBRATION_LAUNCHES, device)
    launches = math.ceil(seconds * 1e3 / estimate_ms)
    return elapsed_ms(launch, launches, launches, device)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"an output has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    error = ((actual - expected).norm() / expected.norm()).item()
    return error if math.isfinite(error) else math.inf


class KernelRunner:
    """Inputs are drawn anew in each turn, so that a waiting worker holds no GPU memory."""

    def __init__(self, row: str, sizes: Sequence[Size], contender: str, device: str, lock: GpuLock) -> None:
        self._row = ROWS[row]
        self._sizes = sizes
        self._contender = contender
        self._device = device
        self._lock = lock
        self._compiled: dict[Size, Any] = {}
        self._tiles: dict[Size, kernel_quack.Tile] = {}

    def compile(self) -> None:
        if self._contender == "quack":
            # Its kernels take any size, and a small one disturbs no other worker's autotuning.
            inputs = self._row.draw_inputs(Size(512, 512, 512, 512), self._device)
            for tile in kernel_quack.TILES:
                kernel_quack.bind(self._row, inputs, tile)[0]()
            return
        for size in self._sizes:
            self._compile_size(size)
            self._lock.end_turn()

    def check(self, size: Size, tuning_s: float) -> dict[str, Any]:
        """Choose QuACK's tile, and compare every output with a float32 run."""
        self._lock.acquire()
        inputs = self._row.draw_inputs(size, self._device)
        findings: dict[str, Any] = {}
        if self._contender == "quack":
            times_ms = {
                tile: sustained_ms(kernel_quack.bind(self._row, inputs, tile)[0], tuning_s, self._device)
                for tile in kernel_quack.TILES
            }
            self._tiles[size] = best = min(times_ms, key=times_ms.__getitem__)
            findings = {"tile": str(best), "tile_times_ms": {str(t): ms for t, ms in times_ms.items()}}
            launch, finish = kernel_quack.bind(self._row, inputs, best)
            launch()
            outputs = finish()
        elif self._contender == "cublas":
            return findings  # No epilogue, so nothing of ours or a peer's to check.
        else:
            outputs = self._compiled[size](*inputs)
        expected = self._row.function(*(tensor.float() for tensor in inputs))
        error = max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))
        return findings | {"error": error, "mismatch": error > TOLERANCE}

    def time(self, size: Size, seconds: float) -> float:
        self._lock.acquire()
        launch = self._bind(size, self._row.draw_inputs(size, self._device))
        return sustained_ms(launch, seconds, self._device)

    def _compile_size(self, size: Size) -> None:
        inputs = self._row.draw_inputs(size, self._device)
        if self._contender == "inductor":
            backend = backend_outside_turn("inductor", self._device, self._lock, {})
            self._compiled[size] = torch.compile(self._row.function, backend=backend, dynamic=False)
        elif self._contender == "coda":
            from benchmarks.harness.standalone import fuse

            self._compiled[size] = fuse(self._row.function, *inputs)
        self._bind(size, inputs)()

    def _bind(self, size: Size, inputs: Tensors) -> Launch:
        if self._contender == "quack":
            return kernel_quack.bind(self._row, inputs, self._tiles[size])[0]
        if self._contender == "cublas":
            a, b = self._row.bare_operands(inputs)
            product = a.new_empty(a.shape[0], b.shape[1])
            return lambda: torch.mm(a, b, out=product)
        compiled = self._compiled[size]
        return compiled.bind(*inputs) if self._contender == "coda" else lambda: compiled(*inputs)

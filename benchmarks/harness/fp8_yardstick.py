"""What FP8 results are held against: eager with e4m3 operands, as in torchao's rowwise recipe."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.trainer import Builder, Trainer
from benchmarks.harness.turns import GpuLock

aten = torch.ops.aten


def _rounded(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Each scale is a power of two, so bfloat16 holds every step."""
    peaks = x.abs().amax(axis, keepdim=True).float()
    scales = (peaks / 448).clamp(min=2**-126).log2().ceil().exp2().to(x.dtype)
    return (x / scales).to(torch.float8_e4m3fn).to(x.dtype).mul_(scales)


class Fp8Matmuls(TorchDispatchMode):
    """Rounds with a scale for each row and column. A GEMM with a side among `spared` is left alone."""

    def __init__(self, *spared: int) -> None:
        super().__init__()
        self._spared = set(spared)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.addmm.default):
            *bias, left, right = args
            if left.dtype == torch.bfloat16 and self._spared.isdisjoint([*left.shape, *right.shape]):
                args = *bias, _rounded(left, 1), _rounded(right, 0)
            if left.is_cpu and left.element_size() == 2:  # the same sum, much sooner
                return op(*(x.float() for x in args), **(kwargs or {})).to(left.dtype)
        if op is aten._grouped_mm.default and args[1].dim() == 3 and args[0].dtype == torch.bfloat16:
            left, right, *rest = args
            if self._spared.isdisjoint(right.shape[1:]):
                args = _rounded(left, 1), torch.empty_like(right).copy_(_rounded(right, 1)), *rest
        return op(*args, **(kwargs or {}))


class Yardstick(Trainer):
    """Only its first step is run. Sizes cannot tell a head from other GEMMs, so that is rounded too."""

    def __init__(self, build: Builder, device: str, lock: GpuLock) -> None:
        super().__init__(build, "eager", device, {}, lock)

    def _step(self) -> tuple[torch.Tensor, ...]:
        with Fp8Matmuls():
            return super()._step()

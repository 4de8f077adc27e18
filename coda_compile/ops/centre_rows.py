"""`coda::centre_rows`: subtracts large row means before the GEMM, to avoid cancellation."""

from __future__ import annotations

import torch
from torch import Tensor

_library = torch.library.Library("coda", "FRAGMENT")
# `weighted = x * gain` [M, N] becomes `(x - centres) * gain`. A row's centre is zero unless it `is_far`.
# `gain` is [N], or [B, N] for B samples.
_library.define(
    "centre_rows(Tensor weighted, Tensor x, Tensor gain, Tensor centres, Tensor is_far) -> Tensor"
)
centre_rows = torch.ops.coda.centre_rows.default


@torch.library.register_fake("coda::centre_rows", lib=_library)
def _centred(weighted: Tensor, x: Tensor, gain: Tensor, centres: Tensor, is_far: Tensor) -> Tensor:
    if gain.dim() == 2:
        gain = gain[:, None].expand(-1, x.shape[0] // gain.shape[0], -1).flatten(0, 1)
    return ((x - centres[:, None]) * gain).to(weighted.dtype).contiguous()


_library.impl("centre_rows", _centred, "CompositeExplicitAutograd")

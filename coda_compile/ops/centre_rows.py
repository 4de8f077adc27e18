"""`coda::centre_rows`: subtracts large row means before the GEMM, to avoid cancellation."""

from torch import Tensor

from coda_compile.ops.library import define


def _centred(weighted: Tensor, x: Tensor, gain: Tensor, centres: Tensor, is_far: Tensor) -> Tensor:
    if gain.dim() == 2:
        gain = gain[:, None].expand(-1, x.shape[0] // gain.shape[0], -1).flatten(0, 1)
    return ((x - centres[:, None]) * gain).to(weighted.dtype).contiguous()


# `weighted = x * gain` [M, N] becomes `(x - centres) * gain`. A row's centre is zero unless it `is_far`.
# `gain` is [N], or [B, N] for B samples.
centre_rows = define(
    "centre_rows(Tensor weighted, Tensor x, Tensor gain, Tensor centres, Tensor is_far) -> Tensor", _centred
)

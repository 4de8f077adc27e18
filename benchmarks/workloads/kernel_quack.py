"""The table's rows as calls to QuACK's own epilogues, on the interleaved layouts that it prefers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.workloads import kernel_rows as rows
from benchmarks.workloads.kernel_rows import Row, Tensors


class Tile(NamedTuple):
    m: int
    n: int
    cluster_m: int
    cluster_n: int
    pingpong: bool

    def __str__(self) -> str:
        schedule = "ping-pong" if self.pingpong else "cooperative"
        return f"{self.m}x{self.n} {schedule}, cluster {self.cluster_m}x{self.cluster_n}"


TILES = (
    Tile(128, 192, 2, 1, pingpong=True),
    Tile(128, 192, 1, 2, pingpong=True),
    Tile(192, 128, 1, 2, pingpong=True),
    Tile(128, 128, 2, 1, pingpong=True),
    Tile(128, 256, 2, 1, pingpong=False),
    Tile(256, 128, 1, 2, pingpong=False),
)


def bind(row: Row, inputs: Tensors, tile: Tile) -> tuple[Callable[[], object], Callable[[], Tensors]]:
    """A launch of the kernel alone, and a function that then finishes the row's outputs."""
    library = importlib.import_module("quack.epilogue.library")
    a, b = row.bare_operands(inputs)
    m, n = a.shape[0], b.shape[1]

    def poisoned(height: int, width: int, dtype: torch.dtype = a.dtype) -> Tensor:
        return torch.full((height, width), torch.nan, dtype=dtype, device=a.device)

    def launcher(
        epilogue: Any, b: Tensor, d: Tensor, c: Tensor | None, **named: Tensor
    ) -> Callable[[], object]:
        b_nk = b.T
        schedule = {"tile_M": tile.m, "tile_N": tile.n, "pingpong": tile.pingpong}
        schedule |= {"cluster_M": tile.cluster_m, "cluster_N": tile.cluster_n}
        return lambda: epilogue.gemm(a, b_nk, d, c, epi_args=named, **schedule)

    d = poisoned(m, 2 * n if row.function is rows.swiglu_backward else n)
    row_partials = poisoned(m, -(-n // tile.n), torch.float32)
    match row.function, inputs[2:]:
        case rows.plain, ():
            return launcher(library.identity_epi, b, d, None), lambda: (d,)
        case rows.residual_rms, (residual, norm_weight):
            hidden = poisoned(m, n)
            launch = launcher(
                library.rms_partial_epi,
                b,
                d,
                residual,
                weight=norm_weight,
                resid_out=hidden,
                sqsum=row_partials,
            )
            return launch, lambda: (hidden, d, row_partials.sum(1, keepdim=True))
        case rows.scale_swiglu, (up_weight, scale):
            interleaved = torch.stack((inputs[1], up_weight), dim=1).flatten(0, 1).T
            activation = poisoned(m, n // 2)
            launch = launcher(
                library.rstd_swiglu_preact_epi,
                interleaved,
                d,
                None,
                rstd=scale.view(1, m),
                postact=activation,
            )
            return launch, lambda: (d[:, 0::2], d[:, 1::2], activation)
        case rows.scale_logsumexp, (scale,):
            launch = launcher(library.rstd_lse_epi, b, d, None, rstd=scale.view(1, m), lse=row_partials)
            return launch, lambda: (d, row_partials.logsumexp(1, keepdim=True))
        case rows.swiglu_backward, (gate, up):
            interleaved = torch.stack((gate, up), dim=2).flatten(1)
            activation = poisoned(m, n)
            launch = launcher(
                library.dswiglu_dpreact_mod, b, d, interleaved, postact=activation, dsum=row_partials
            )
            return launch, lambda: (d[:, 0::2], d[:, 1::2], activation, row_partials.sum(1, keepdim=True))
        case rows.rms_backward, (grad_residual, hidden, norm_weight, slope):
            partials = poisoned(-(-m // tile.m), n, torch.float32)
            operands = {"y": hidden, "w": norm_weight, "corr": slope.view(1, m), "dw": partials}
            launch = launcher(library.rms_bwd_apply_epi, b, d, grad_residual, **operands)
            return launch, lambda: (d, partials.sum(0, keepdim=True))
    raise ValueError(f"QuACK has no kernel for {row.title}")


def varlen_launches(left: Tensor, right: Tensor, offsets: Tensor) -> list[Callable[[], object]]:
    """What `F.grouped_mm` computes, on each tile."""
    gemm, is_wgrad = importlib.import_module("quack.gemm").gemm, right.dim() == 2
    result = left.new_empty(*[len(offsets)] * is_wgrad, len(left), right.shape[-1])
    starts = {"cu_seqlens_k" if is_wgrad else "cu_seqlens_m": torch.cat((offsets.new_zeros(1), offsets))}
    operands = left, right.mT, result, None, None
    return [partial(gemm, *operands, *tile[:4], pingpong=tile.pingpong, **starts) for tile in TILES]

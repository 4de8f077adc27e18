"""The kernels of the CODA paper, each as a few lines of PyTorch.

python -m coda_compile check examples/paper_kernels.py:scale_swiglu
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_compile import gemm_epilogue

HEAD = 64
Tensors = tuple[Tensor, ...]


def example(*operands: str, weights: int = 1) -> Callable[[int, int, int], tuple[Any, ...]]:
    """Makes random arguments: the GEMM's, and then an operand of each named kind."""

    def make(m: int, n: int, k: int) -> tuple[Any, ...]:
        draw: dict[str, Callable[[], Tensor]] = {
            "tile": lambda: torch.randn(m, n).bfloat16(),
            "row": lambda: torch.rand(m, 1) + 0.5,
            "column": lambda: torch.randn(n).bfloat16(),
            "table": lambda: torch.randn(m, 1, HEAD // 2).bfloat16(),
            "labels": lambda: torch.randint(n, (m, 1)),
        }
        b = tuple((torch.randn(n, k) * k**-0.5).bfloat16().T for _ in range(weights))
        return torch.randn(m, k).bfloat16(), b, *(draw[kind]() for kind in operands)

    return make


@gemm_epilogue(example=example("row"))
def scale(acc: Tensor, r: Tensor) -> Tensor:
    return (acc * r).bfloat16()


@gemm_epilogue(example=example("tile", "column"))
def residual_rms(acc: Tensor, residual: Tensor, gain: Tensor) -> Tensors:
    hidden = acc + residual
    return hidden.bfloat16(), (hidden * gain).bfloat16(), hidden.square().sum(1)


@gemm_epilogue(example=example(weights=2))
def swiglu(gate: Tensor, up: Tensor) -> Tensors:
    return gate.bfloat16(), up.bfloat16(), (F.silu(gate) * up).bfloat16()


@gemm_epilogue(example=example("row", weights=2))
def scale_swiglu(gate: Tensor, up: Tensor, r: Tensor) -> Tensors:
    return swiglu.function(gate * r, up * r)


@gemm_epilogue(example=example("table", "table"))
def rope(acc: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = acc.unflatten(1, (-1, HEAD)).chunk(2, dim=2)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=2).flatten(1).bfloat16()


@gemm_epilogue(example=example("row", "table", "table"))
def scale_rope(acc: Tensor, r: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope.function(acc * r, cos, sin)


@gemm_epilogue(example=example("labels"))
def cross_entropy(acc: Tensor, labels: Tensor) -> Tensor:
    return acc.logsumexp(1, keepdim=True) - acc.gather(1, labels)


@gemm_epilogue(example=example("row", "labels"))
def scale_cross_entropy(acc: Tensor, r: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy.function(acc * r, labels)


@gemm_epilogue(example=example("tile", "tile"))
def swiglu_backward(acc: Tensor, gate: Tensor, up: Tensor) -> Tensors:
    gate, up = gate.float(), up.float()
    sigmoid = torch.sigmoid(gate)
    silu = gate * sigmoid
    to_gate, to_up = acc * up * (sigmoid + silu * (1 - sigmoid)), acc * silu
    return to_gate.bfloat16(), to_up.bfloat16(), (to_gate * gate + to_up * up).sum(1)


@gemm_epilogue(example=example("tile", "tile", "column", "row", "row"))
def rms_backward(
    acc: Tensor, hidden: Tensor, carried: Tensor, gain: Tensor, r: Tensor, slope: Tensor
) -> Tensors:
    normed = hidden * r
    return (r * (acc * gain - normed * slope) + carried).bfloat16(), (acc * normed).sum(0)

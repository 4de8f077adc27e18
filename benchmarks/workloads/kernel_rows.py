"""The rows of the single-kernel table: one GEMM and its epilogue each, in plain PyTorch.

Weights are laid out as `nn.Linear` has them. On float32 inputs each function is its own reference.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Size:
    tokens: int
    width: int
    mlp: int
    vocabulary: int


def plain(x: Tensor, weight: Tensor) -> Tensors:
    return (x @ weight.T,)


def residual_rms(x: Tensor, weight: Tensor, residual: Tensor, norm_weight: Tensor) -> Tensors:
    hidden = (x @ weight.T).float() + residual.float()
    weighted = hidden * norm_weight.float()
    return hidden.to(x.dtype), weighted.to(x.dtype), (hidden * hidden).sum(1, keepdim=True)


def scale_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor, scale: Tensor) -> Tensors:
    gate, up = x @ gate_weight.T, x @ up_weight.T
    activation = torch.nn.functional.silu(gate.float() * scale) * (up.float() * scale)
    return gate, up, activation.to(x.dtype)


def scale_logsumexp(x: Tensor, weight: Tensor, scale: Tensor) -> Tensors:
    logits = (x @ weight.T).float() * scale
    return logits.to(x.dtype), torch.logsumexp(logits, 1, keepdim=True)


def swiglu_backward(grad: Tensor, weight: Tensor, gate: Tensor, up: Tensor) -> Tensors:
    grad_activation, gate, up = (grad @ weight).float(), gate.float(), up.float()
    sigmoid = torch.sigmoid(gate)
    silu = gate * sigmoid
    grad_gate = grad_activation * up * (sigmoid + silu * (1 - sigmoid))
    grad_up = grad_activation * silu
    row_statistic = (grad_gate * gate + grad_up * up).sum(1, keepdim=True)
    # In a step the epilogue makes this for a wgrad. With none here, it must depend on the GEMM to be timed.
    activation = silu * up + 0 * grad_activation
    return grad_gate.to(grad.dtype), grad_up.to(grad.dtype), activation.to(grad.dtype), row_statistic


def rms_backward(
    grad: Tensor, weight: Tensor, grad_residual: Tensor, hidden: Tensor, norm_weight: Tensor, slope: Tensor
) -> Tensors:
    """`grad` already carries the row scale, and `slope` is the norm's backward statistic."""
    grad_weighted, hidden = (grad @ weight).float(), hidden.float()
    grad_hidden = grad_weighted * norm_weight.float() + grad_residual.float() + hidden * slope
    return grad_hidden.to(grad.dtype), (grad_weighted * hidden).sum(0, keepdim=True)


@dataclass(frozen=True)
class Row:
    title: str
    function: Callable[..., Tensors]
    n_and_k: Callable[[Size], tuple[int, int]]  # N of one weight: gate and up have it each.

    def draw_inputs(self, size: Size, device: str) -> Tensors:
        """The same in every process, and scaled so that each term of an epilogue counts in its result."""
        m, (n, k) = size.tokens, self.n_and_k(size)
        generator = torch.Generator(device).manual_seed(0)

        def normal(rows: int, columns: int, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
            empty = torch.empty(rows, columns, dtype=torch.bfloat16, device=device)
            return empty.normal_(mean, deviation, generator=generator)

        def weight(rows: int, columns: int) -> Tensor:
            return normal(rows, columns, deviation=k**-0.5)

        norm_weight, scale = normal(1, n, 1.0, 0.2), normal(m, 1, 1.0, 0.2).float()
        operands: dict[Callable[..., Tensors], Callable[[], Tensors]] = {
            plain: lambda: (weight(n, k),),
            residual_rms: lambda: (weight(n, k), normal(m, n), norm_weight),
            scale_swiglu: lambda: (weight(n, k), weight(n, k), scale),
            scale_logsumexp: lambda: (weight(n, k), scale),
            swiglu_backward: lambda: (weight(k, n), normal(m, n), normal(m, n)),
            rms_backward: lambda: (weight(k, n), normal(m, n), normal(m, n), norm_weight, scale),
        }
        return normal(m, k), *operands[self.function]()

    def bare_operands(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """A (M, K) and B (K, N) of the row's GEMM."""
        if self.function is scale_swiglu:
            return inputs[0], torch.cat(inputs[1:3]).T
        return inputs[0], inputs[1] if self.function in (swiglu_backward, rms_backward) else inputs[1].T


ROWS = {
    "up": Row("up, no epilogue", plain, lambda s: (s.mlp, s.width)),
    "o": Row("o + residual + partial RMS", residual_rms, lambda s: (s.width, s.width)),
    "down": Row("down + residual + partial RMS", residual_rms, lambda s: (s.width, s.mlp)),
    "gate-up": Row("gate/up + scale + SwiGLU", scale_swiglu, lambda s: (s.mlp, s.width)),
    "head": Row("head + scale + log-sum-exp", scale_logsumexp, lambda s: (s.vocabulary, s.width)),
    "swiglu-backward": Row("dgrad + SwiGLU backward", swiglu_backward, lambda s: (s.mlp, s.width)),
    "norm-backward": Row("dgrad + RMSNorm backward", rms_backward, lambda s: (s.width, 2 * s.mlp)),
}

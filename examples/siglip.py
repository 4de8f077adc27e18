"""SigLIP's loss, in plain PyTorch and as an epilogue that makes its gradient too.

python -m coda_compile check examples/siglip.py:pair_losses
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_compile import gemm_epilogue


def plain_loss(texts: Tensor, images: Tensor, log_scale: Tensor, bias: Tensor) -> Tensor:
    """For `torch.compile(backend="coda")`. Text i and image i are a pair, and both have unit length."""
    logits = (texts @ images.T).float() * log_scale.exp() + bias
    signs = 2 * torch.eye(len(texts), device=texts.device) - 1
    return -F.logsigmoid(signs * logits).sum(1).mean()


def example(m: int, n: int, k: int) -> tuple[Any, ...]:
    texts, images = (F.normalize(torch.randn(count, k), dim=1).bfloat16() for count in (m, n))
    return texts, images.T, {"scale": torch.tensor(10.0), "bias": torch.tensor(-10.0)}


@gemm_epilogue(example=example)
def pair_losses(acc: Tensor, *, scale: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Each text's loss against all images, and its slopes in the logits, the scale and the bias."""
    rows, columns = (torch.arange(size, device=acc.device) for size in acc.shape)
    signs = torch.where(rows[:, None] == columns, -1.0, 1.0)
    errors = signs * (acc * scale + bias)
    slopes = signs * errors.sigmoid()
    return F.softplus(errors).sum(1), slopes.bfloat16(), (slopes * acc).sum(1), slopes.sum(1)


class EpilogueLoss(torch.autograd.Function):
    """`EpilogueLoss.apply` is `plain_loss` in bfloat16, with no pass over the logits but three GEMMs."""

    @staticmethod
    def forward(ctx: Any, texts: Tensor, images: Tensor, log_scale: Tensor, bias: Tensor) -> Tensor:
        scale = log_scale.exp()
        losses, *slopes = pair_losses(texts, images.T, scale=scale, bias=bias)
        ctx.save_for_backward(texts, images, scale, *slopes)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        texts, images, scale, slopes, in_scale, in_bias = ctx.saved_tensors
        factor = gradient * scale / len(texts)
        to_scalars = in_scale.sum() * factor, (in_bias.mean() * gradient).expand_as(scale)
        return (slopes @ images) * factor, (slopes.T @ texts) * factor, *to_scalars

"""A stack of DiT blocks, in which each sample shifts, scales and gates its own rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.trainer import Problem

_HEAD = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        both = self.modulation(F.silu(condition)).unsqueeze(1).chunk(2, -1)
        for branch, vectors in zip((self._attend, self._feed_forward), both):
            shift, scale, gate = vectors.chunk(3, -1)
            x = x + gate * branch(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


def build_problem(layers: int, batch: int, sequence: int, width: int, device: str) -> Problem:
    blocks = nn.ModuleList(Block(width) for _ in range(layers)).to(device, torch.bfloat16)

    def loss(x: Tensor, condition: Tensor) -> tuple[Tensor]:
        for block in blocks:
            x = block(x, condition)
        return (x.float().square().mean(),)

    inputs = torch.randn(batch, sequence, width), torch.randn(batch, width)
    return Problem(blocks, loss, tuple(x.to(device, torch.bfloat16) for x in inputs))

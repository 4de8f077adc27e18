"""`python -m coda_compile demo`: a small Llama-style model, its report, its error and its speed."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import coda_compile
from coda_compile.cli import trials
from coda_compile.cli.workloads import Workload
from coda_compile.kernels.sm90.machine import why_no_hopper

_HEAD = 64


@dataclass(frozen=True)
class Size:
    width: int
    mlp: int
    layers: int
    vocabulary: int
    batch: int
    sequence: int


SMALL = Size(width=128, mlp=384, layers=2, vocabulary=1000, batch=2, sequence=72)
LARGE = Size(width=1024, mlp=3072, layers=4, vocabulary=32000, batch=8, sequence=2048)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width, 1e-6), nn.RMSNorm(size.width, 1e-6)
        self.q, self.k, self.v, self.o = (nn.Linear(size.width, size.width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(size.width, size.mlp, bias=False) for _ in range(2))
        self.down = nn.Linear(size.mlp, size.width, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        q, k, v = (
            project(normed).unflatten(2, (-1, _HEAD)).transpose(1, 2) for project in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(
            _rotate(q, cos, sin), _rotate(k, cos, sin), v, is_causal=True
        )
        hidden = hidden + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(hidden)
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    """Returns the loss of predicting each next token."""

    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, 1e-6)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        angles = torch.outer(torch.arange(size.sequence), 1e4 ** -(torch.arange(0, _HEAD, 2) / _HEAD))
        self.register_buffer("cos", angles.repeat(1, 2).cos())
        self.register_buffer("sin", angles.repeat(1, 2).sin())
        for module in self.modules():
            if isinstance(module, nn.RMSNorm):
                nn.init.normal_(module.weight, 1.0, 0.2)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, self.cos, self.sin)
        logits = self.head(self.norm(hidden))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def run() -> None:
    obstacle = why_no_hopper()
    size, device = (SMALL, "cpu") if obstacle else (LARGE, "cuda")
    options: dict[str, Any] = {"coda.target": "reference", "coda.min_rows": 1} if obstacle else {}
    if obstacle:
        print(f"Using the reference target, which runs the same plan in plain PyTorch: {obstacle}.\n")
    torch.manual_seed(0)
    model = Model(size).to(device, torch.bfloat16)
    tokens = torch.randint(size.vocabulary, (size.batch, size.sequence), device=device)
    print(coda_compile.explain(model, options)(tokens), "\n\nCompiling ...", flush=True)

    steps, names = (0, ("eager", "coda")) if obstacle else (15, trials.COMPILERS)
    results, notes = trials.measure(trials.step_of(Workload(model, (tokens,))), options, steps, names)
    print("\nOne bfloat16 step. Errors are relative, against float32.")
    print(trials.table(results, shows_speed=not obstacle), *notes, sep="\n")

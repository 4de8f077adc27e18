"""Time one Llama-style layer, forward and backward, from one attention to the next (both left out)."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness import training
from benchmarks.harness.command import make_parser, positive_int, recording, render_stored
from benchmarks.harness.trainer import Problem

HEAD_SIZE = 128
# As the paper's authors benchmark it: as many KV heads as query heads, and an MLP of 8/3 of the width,
# rounded up to a multiple of 256. The last width is for trying the benchmark itself.
MLP_SIZES = {2048: 5632, 4096: 11008, 8192: 22016, 128: 512}


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, dtype=torch.bfloat16))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * (wide * scale).to(hidden.dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin


class Layer(nn.Module):
    """Takes attention's output and the residual stream; returns the stream and the next q, k and v."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        self.o = linear(width, width)
        self.mlp_norm = RMSNorm(width)
        self.gate = linear(width, MLP_SIZES[width])
        self.up = linear(width, MLP_SIZES[width])
        self.down = linear(MLP_SIZES[width], width)
        self.attention_norm = RMSNorm(width)
        self.q = linear(width, width)
        self.k = linear(width, width)
        self.v = linear(width, width)

    def forward(self, attended: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        residual = residual + self.o(attended)
        normed = self.mlp_norm(residual)
        residual = residual + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))
        normed = self.attention_norm(residual)
        q, k, v = (project(normed).unflatten(-1, (-1, HEAD_SIZE)) for project in (self.q, self.k, self.v))
        return residual, rotate(q, cos, sin), rotate(k, cos, sin), v


def build_problem(width: int, batch: int, sequence: int, contender: str, device: str) -> Problem:
    def random(*size: int) -> Tensor:
        return torch.randn(batch, sequence, *size, dtype=torch.bfloat16)

    with torch.device(device):
        layer = Layer(width)
        frequencies = 10000.0 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(sequence), frequencies).repeat(1, 2)[None, :, None, :]
        attended, residual = random(width).requires_grad_(), random(width).requires_grad_()
        qkv_gradients = [random(width // HEAD_SIZE, HEAD_SIZE) for _ in "qkv"]
        inputs = (attended, residual, angles.cos().bfloat16(), angles.sin().bfloat16())
        return Problem(layer, layer.forward, inputs, (random(width), *qkv_gradients))


def main() -> None:
    parser = make_parser("layer", __doc__)
    parser.add_argument(
        "--widths", nargs="+", type=int, choices=MLP_SIZES, default=[2048, 4096, 8192], help="model widths"
    )
    parser.add_argument("--batch", type=positive_int, default=2, help="sequences per step")
    parser.add_argument("--sequence", type=positive_int, default=8192, help="their length")
    training.add_arguments(parser, ["eager", "inductor", "coda"])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    batch, sequence = arguments.batch, arguments.sequence
    builders = {
        f"width {width}, {batch * sequence:,} tokens": partial(build_problem, width, batch, sequence)
        for width in arguments.widths
    }
    with recording("layer", arguments, builders) as results:
        training.run(builders, arguments, results)


if __name__ == "__main__":
    main()

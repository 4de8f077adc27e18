"""Small models in the spellings of torchtitan, nanochat, nanoGPT and litgpt."""

import torch
import torch.nn.functional as F
from language_models import LAYERS
from torch import nn

WIDTH, HEAD, MLP, VOCABULARY, LENGTH = 128, 32, 384, 1000, 72
HEADS = WIDTH // HEAD


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def angles():
    return torch.outer(torch.arange(LENGTH), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))


def attend(q, k, v):
    """From [batch, sequence, heads, size] to [batch, sequence, width]."""
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


class Titan(nn.Module):
    """Two-dimensional activations, and RoPE as a product of complex numbers."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.q, self.k, self.v, self.o = (
            linear(WIDTH, WIDTH),
            linear(WIDTH, 64),
            linear(WIDTH, 64),
            linear(WIDTH, WIDTH),
        )
        self.gate, self.up, self.down = linear(WIDTH, MLP), linear(WIDTH, MLP), linear(MLP, WIDTH)

    def forward(self, hidden):
        turns = torch.polar(torch.ones(()), angles()).to(hidden.device)[None, :, None]

        def rotate(x):
            pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns).flatten(3).type_as(x)

        flat = hidden.flatten(0, 1)
        normed = self.norms[0](flat)
        q, k, v = (project(normed).view(*hidden.shape[:2], -1, HEAD) for project in (self.q, self.k, self.v))
        flat = flat + self.o(attend(rotate(q), rotate(k), v).flatten(0, 1))
        normed = self.norms[1](flat)
        return (flat + self.down(F.silu(self.gate(normed)) * self.up(normed))).view_as(hidden)


class Chat(nn.Module):
    """Norms without weights, QK-norm after RoPE, a squared ReLU, and a learned mix of the residual."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = linear(WIDTH, MLP), linear(MLP, WIDTH)
        self.mix = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden):
        cos, sin = (table.to(hidden)[None, :, None] for table in (angles().cos(), angles().sin()))

        def norm(x):
            return F.rms_norm(x, (x.shape[-1],))

        def rotate(x):
            first, second = x[..., : HEAD // 2], x[..., HEAD // 2 :]
            return norm(torch.cat([first * cos + second * sin, first * (-sin) + second * cos], 3)).to(x.dtype)

        hidden = self.mix[0] * hidden
        normed = norm(hidden)
        q, k, v = (
            F.linear(normed, x.weight.to(normed.dtype)).unflatten(2, (-1, HEAD))
            for x in (self.q, self.k, self.v)
        )
        hidden = hidden + self.o(attend(rotate(q), rotate(k), v))
        return hidden + self.down(F.relu(self.up(norm(hidden))).square())


class Nano(nn.Module):
    """LayerNorm without a bias, one merged projection, and the exact GELU."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.o = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.up, self.down = linear(WIDTH, MLP), linear(MLP, WIDTH)

    def forward(self, hidden):
        q, k, v = (x.unflatten(2, (HEADS, HEAD)) for x in self.qkv(self.norms[0](hidden)).split(WIDTH, dim=2))
        hidden = hidden + self.o(attend(q, k, v))
        return hidden + self.down(F.gelu(self.up(self.norms[1](hidden))))


class Lit(nn.Module):
    """A norm written out in float32, one merged projection, and partial RoPE."""

    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.zeros(WIDTH) for _ in range(2))
        self.qkv, self.o = linear(WIDTH, WIDTH + 128), linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = linear(WIDTH, MLP), linear(WIDTH, MLP), linear(MLP, WIDTH)

    def forward(self, hidden):
        turned = angles()[:, ::2].repeat(1, 2).to(hidden.device)[:, None]

        def norm(x, gain):
            wide = x.float()
            return (wide * torch.rsqrt(torch.mean(wide * wide, -1, True) + 1e-5) * (1 + gain).float()).to(
                x.dtype
            )

        def rotate(x):
            part = x[..., :16]
            swapped = torch.cat((-part[..., 8:], part[..., :8]), -1)
            return torch.cat(((part * turned.cos() + swapped * turned.sin()).to(x.dtype), x[..., 16:]), -1)

        merged = self.qkv(norm(hidden, self.gains[0]))
        q, k, v = (x.unflatten(2, (-1, HEAD)) for x in merged.split((WIDTH, 64, 64), dim=-1))
        hidden = hidden + self.o(attend(rotate(q), rotate(k), v))
        normed = norm(hidden, self.gains[1])
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Stack(nn.Module):
    """The head is padded, sliced and capped, as nanochat has it."""

    def __init__(self, block):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), linear(WIDTH, 1024)
        self.layers = nn.Sequential(*(block() for _ in range(LAYERS)))

    def forward(self, tokens):
        logits = self.head(F.rms_norm(self.layers(self.embedding(tokens)), (WIDTH,)))[
            ..., :VOCABULARY
        ].float()
        return F.cross_entropy(
            (15 * torch.tanh(logits / 15)).flatten(0, 1), tokens.roll(1, 1).flatten(), ignore_index=-1
        )

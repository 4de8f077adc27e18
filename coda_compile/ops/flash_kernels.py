"""What runs `coda::flash_attention`: flash-attn-4, torch's flash kernel, or plain PyTorch.

Operands are [rows, heads, size] with documents. Without, they are [batch, length, heads, size] and causal.
"""

import functools
import importlib
import importlib.metadata
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_compile.notices import warn_once
from coda_compile.ops.documents import Documents

# flash-attn-4 costs the host about 0.2 ms more in each pass than torch's kernel, and below this gains less.
LEAST_PRODUCTS = 2e10
_LATENT_SIZES = 192, 128  # of keys and values; flash-attn-4 has tiles for these
_TWO_TILES = 256  # flash-attn-4 builds other kernels for shorter documents


class Settings(NamedTuple):
    sinks: Tensor | None
    documents: Documents | None
    scale: float
    softcap: float
    dropout: float


@functools.cache
def version() -> str | None:
    """Of flash-attn-4."""
    return next((x.version for x in importlib.metadata.distributions(name="flash-attn-4")), None)


@functools.cache
def flash_4() -> Any:
    """Its interface, if it is installed."""
    if not version():
        return None
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        interface = importlib.import_module("flash_attn.cute.interface")
    except Exception as error:
        warn_once(f"flash-attn-4 is installed but does not import, so it is not used: {error!r}")
        return None
    warnings.filterwarnings("ignore", "Argument aux_data .* cannot be converted to a JitArgument")
    return interface


def has_flash_4(device: torch.device) -> bool:
    return device.type == "cuda" and flash_4() is not None


def flash_4_takes(heads: int, key_heads: int, key_size: int, value_size: int) -> bool:
    """Without padding the values. Its backward pass takes groups only with keys and values of one size."""
    return key_size == value_size or ((key_size, value_size) == _LATENT_SIZES and heads == key_heads)


def kernel_for_all(operands: list[Tensor], settings: Settings) -> Any:
    query, key, value = operands
    kernel = kernel_for(query, settings)
    is_taken = kernel is Flash4 and flash_4_takes(
        query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1]
    )
    return kernel if is_taken or key.shape[-1] == value.shape[-1] else WithPaddedValues(kernel)


def kernel_for(query: Tensor, settings: Settings) -> Any:
    if not query.is_cuda or query.element_size() != 2:
        return Plain if settings.documents else PlainCausal
    sinks, documents, _, softcap, dropout = settings
    if documents is None or sinks is not None or softcap:
        return Flash4
    is_long = documents.pairs * query.shape[-2] * query.shape[-1] >= LEAST_PRODUCTS
    return Flash4 if is_long and not dropout and flash_4() else Torch


class WithPaddedValues(NamedTuple):
    """Values that are narrower than the keys, filled up with zeros."""

    kernel: Any

    def forward(self, operands: list[Tensor], settings: Settings) -> tuple[Any, ...]:
        query, key, value = operands
        result, *others = self.kernel.forward([query, key, _as_wide_as(key, value)], settings)
        return result[..., : value.shape[-1]], *others

    def backward(self, operands: list[Tensor], settings: Settings, *saved: Tensor) -> tuple[Any, ...]:
        (query, key, value), (result, totals, seed, gradient) = operands, saved
        saved = _as_wide_as(key, result), totals, seed, _as_wide_as(key, gradient)
        found = self.kernel.backward([query, key, _as_wide_as(key, value)], settings, *saved)
        return *found[:2], found[2][..., : value.shape[-1]], *found[3:]


def _as_wide_as(key: Tensor, tensor: Tensor) -> Tensor:
    return torch.constant_pad_nd(tensor, (0, key.shape[-1] - tensor.shape[-1])).contiguous()


class Flash4:
    @staticmethod
    def _arguments(settings: Settings) -> dict[str, Any]:
        sinks, documents, scale, softcap, _ = settings
        named = {"softmax_scale": scale, "softcap": softcap, "learnable_sink": sinks}
        if documents is None:
            return named | {"causal": True}
        longest = max(documents.longest, _TWO_TILES)
        return named | {
            "cu_seqlens_q": documents.query_starts,
            "cu_seqlens_k": documents.key_starts,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
            "window_size_left": documents.left,
            "window_size_right": documents.right,
        }

    @classmethod
    def forward(cls, operands: list[Tensor], settings: Settings) -> tuple[Any, ...]:
        result, totals, *_ = flash_4()._flash_attn_fwd(*operands, return_lse=True, **cls._arguments(settings))
        return result, totals, result.new_empty(2, dtype=torch.int64)

    @classmethod
    def backward(cls, operands: list[Tensor], settings: Settings, *saved: Tensor) -> tuple[Any, ...]:
        result, totals, _, gradient = saved
        named = cls._arguments(settings) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        named |= {name: x.new_empty(x.shape) for name, x in zip(("dq", "dk", "dv"), operands)}
        return flash_4()._flash_attn_bwd(*operands, result, gradient, totals, **named)


class Torch:
    @staticmethod
    def _arguments(settings: Settings) -> tuple[tuple[Any, ...], dict[str, Any]]:
        assert settings.documents and settings.sinks is None and not settings.softcap
        query_starts, key_starts, _, longest, left, right, _ = settings.documents
        window = {"window_size_left": left, "window_size_right": right}
        named = {name: -1 if side is None else side for name, side in window.items()}
        given = query_starts, key_starts, longest, longest, settings.dropout, right == 0
        return given, named | {"scale": settings.scale}

    @classmethod
    def forward(cls, operands: list[Tensor], settings: Settings) -> tuple[Any, ...]:
        given, named = cls._arguments(settings)
        result, totals, seed, *_ = torch.ops.aten._flash_attention_forward(*operands, *given, False, **named)
        return result, totals, seed.view(torch.int64)

    @classmethod
    def backward(cls, operands: list[Tensor], settings: Settings, *saved: Tensor) -> tuple[Any, ...]:
        result, totals, seed, gradient = saved
        given, named = cls._arguments(settings)
        seed = seed.view(torch.uint64)
        return torch.ops.aten._flash_attention_backward(
            gradient, *operands, result, totals, *given, seed, seed[0], **named
        )


class Plain:
    @staticmethod
    def _weights(
        query: Tensor, key: Tensor, settings: Settings, seed: Tensor
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Any, Any]]:
        """For each document: its rows and keys, the weights, the totals, the softcap's slope, and dropout."""
        sinks, documents, scale, softcap, dropout = settings
        assert documents
        generator = torch.Generator(query.device).manual_seed(int(seed[0]))
        starts = list(zip(documents.query_starts.tolist(), documents.key_starts.tolist()))
        for rows, keys in (map(slice, *ends) for ends in itertools.pairwise(starts)):
            scores = query[:, rows] @ key[:, keys].mT * scale
            slope = scale * (1 - (scores / softcap).tanh().square() if softcap else 1)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            queries, places = (torch.arange(-size, 0, device=query.device) for size in scores.shape[1:])
            for side, distance in ((documents.left, -1), (documents.right, 1)):
                if side is not None:
                    scores = scores.masked_fill((places - queries[:, None]) * distance > side, -math.inf)
            totals = scores.logsumexp(-1)
            totals = totals if sinks is None else totals.logaddexp(sinks.float()[:, None])
            draws = torch.rand(scores.shape, generator=generator, device=query.device) if dropout else 1
            kept = (draws >= dropout) / (1 - dropout)
            yield rows, keys, (scores - totals.nan_to_num()[..., None]).exp(), totals, slope, kept

    @staticmethod
    def _by_head(tensors: list[Tensor]) -> list[Tensor]:
        heads = tensors[0].shape[1]
        return [x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in tensors]

    @classmethod
    def forward(cls, operands: list[Tensor], settings: Settings) -> tuple[Any, ...]:
        query, key, value = cls._by_head(operands)
        seed = query.new_zeros(2, dtype=torch.int64)
        seed = seed.random_() if settings.dropout else seed
        result, totals = query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2])
        with torch.autocast(query.device.type, enabled=False):
            for rows, keys, weights, own, _, kept in cls._weights(query, key, settings, seed):
                result[:, rows], totals[:, rows] = (weights * kept) @ value[:, keys], own
        return result.transpose(0, 1).to(operands[0].dtype), totals, seed

    @classmethod
    def backward(cls, operands: list[Tensor], settings: Settings, *saved: Tensor) -> tuple[Any, ...]:
        _, totals, seed, gradient = saved
        query, key, value, gradient = cls._by_head([*operands, gradient])
        found, means = list(map(torch.zeros_like, (query, key, value))), torch.zeros_like(totals)
        with torch.autocast(query.device.type, enabled=False):
            for rows, keys, weights, _, slope, kept in cls._weights(query, key, settings, seed):
                of_weights = gradient[:, rows] @ value[:, keys].mT * kept
                means[:, rows] = (weights * of_weights).sum(-1)
                of_scores = weights * (of_weights - means[:, rows, None]) * slope
                found[0][:, rows], found[1][:, keys] = of_scores @ key[:, keys], of_scores.mT @ query[:, rows]
                found[2][:, keys] = (weights * kept).mT @ gradient[:, rows]
        found = [
            x.transpose(0, 1).unflatten(1, (own.shape[1], -1)).sum(2).to(own.dtype)
            for x, own in zip(found, operands)
        ]
        if (sinks := settings.sinks) is not None:
            found.append(-((sinks.float()[:, None] - totals).exp() * means).sum(1).to(sinks.dtype))
        return tuple(found)


class PlainCausal:
    """Each batch entry is a document."""

    @staticmethod
    def _as_documents(operands: list[Tensor], settings: Settings) -> tuple[list[Tensor], Settings]:
        batch, length = operands[0].shape[:2]
        starts = torch.arange(batch + 1) * length
        documents = Documents(starts, starts, None, length, None, 0, batch * length**2)
        return [x.flatten(0, 1) for x in operands], settings._replace(documents=documents)

    @classmethod
    def forward(cls, operands: list[Tensor], settings: Settings) -> tuple[Any, ...]:
        result, totals, seed = Plain.forward(*cls._as_documents(operands, settings))
        return result, totals.unflatten(1, operands[0].shape[:2]).transpose(0, 1).contiguous(), seed

    @classmethod
    def backward(cls, operands: list[Tensor], settings: Settings, *saved: Tensor) -> tuple[Any, ...]:
        result, totals, seed, gradient = saved
        saved = result, totals.transpose(0, 1).flatten(1), seed, gradient.flatten(0, 1)
        found = Plain.backward(*cls._as_documents(operands, settings), *saved)
        return *(x.reshape(own.shape) for x, own in zip(found, operands)), *found[3:]

"""ColBERT's MaxSim and SPLADE's pooling, in plain PyTorch and as epilogues that never store the scores.

python -m coda_compile check examples/retrieval.py:best_in_documents
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_compile import gemm_epilogue

CHUNKS = 4  # the backward pass holds this share of the scores' gradient at a time


def plain_max_sim(queries: Tensor, documents: Tensor, mask: Tensor) -> Tensor:
    """Each query [Q, S, D] against each document [C, T, D]. `mask` [C, T] shows the documents' tokens."""
    scores = torch.einsum("qsd,ctd->qcst", queries, documents)
    return scores.masked_fill(~mask[:, None], -math.inf).max(3).values.float().sum(2)


def plain_pooling(hidden: Tensor, head: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """Each text's weight for each word, from hidden states [B, S, D] and their mask [B, S]."""
    return (F.linear(hidden, head, bias).relu().log1p() * mask[..., None]).max(1).values


def documents_example(m: int, n: int, k: int) -> tuple[Any, ...]:
    return torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16().T, torch.rand(n // 128, 128) < 0.9


@gemm_epilogue(example=documents_example)
def best_in_documents(acc: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """For each query token and document, the best score and its token. T must be a multiple of 32."""
    return tuple(acc.bfloat16().view(-1, *mask.shape).masked_fill(~mask, -math.inf).max(2))


def texts_example(m: int, n: int, k: int) -> tuple[Any, ...]:
    return *documents_example(m, n, k)[:2], torch.randn(n).bfloat16(), torch.rand(m // 128, 128) < 0.9


@gemm_epilogue(example=texts_example)
def best_in_texts(acc: Tensor, bias: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """For each text and word, the best logit and its token."""
    logits = (acc + bias).bfloat16().view(*mask.shape, -1)
    return tuple(logits.masked_fill(~mask[..., None], -math.inf).max(1))


def gradients(vectors: Tensor, texts: Tensor, places: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Of the best products [N, B] of `vectors` [N, D] with the tokens of `texts` [B, S, D]."""
    tokens, to_vectors, to_texts = torch.arange(texts.shape[1], device=texts.device), [], []
    for own, place, slope in zip(texts.chunk(CHUNKS), places.chunk(CHUNKS, 1), gradient.chunk(CHUNKS, 1)):
        picks = torch.where(place[..., None] == tokens, slope[..., None], 0).flatten(1)
        to_vectors.append(picks @ own.flatten(0, 1))
        to_texts.append(picks.T @ vectors)
    return sum(to_vectors[1:], to_vectors[0].float()), torch.cat(to_texts).view_as(texts)


class BestInDocuments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, documents: Tensor, mask: Tensor) -> Tensor:
        scores, places = best_in_documents(tokens, documents.flatten(0, 1).T, mask)
        ctx.save_for_backward(tokens, documents, places)
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tokens, documents, places = ctx.saved_tensors
        return *gradients(tokens, documents, places, gradient), None


class BestInTexts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        logits, places = best_in_texts(hidden.flatten(0, 1), head.T, bias, mask)
        ctx.save_for_backward(head, hidden, places)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        head, hidden, places = ctx.saved_tensors
        to_head, to_hidden = gradients(head, hidden, places.T.contiguous(), gradient.T.contiguous())
        return to_hidden, to_head, gradient.sum(0), None


def max_sim(queries: Tensor, documents: Tensor, mask: Tensor) -> Tensor:
    scores = BestInDocuments.apply(queries.flatten(0, 1), documents, mask)
    return scores.view(*queries.shape[:2], -1).float().sum(1)


def pooling(hidden: Tensor, head: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """The activation never falls, so it may follow the maximum."""
    return BestInTexts.apply(hidden, head, bias, mask).relu().log1p()

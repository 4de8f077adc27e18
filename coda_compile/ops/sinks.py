"""`coda::attention_with_sinks`: masked attention whose softmax has one more score, which weights no value.

A sink only adds to each query's total. Given that total and the rescaled result, the backward kernel of plain
attention makes the same weights as the model, and so the same gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import library
from coda_compile.ops.masked_attention import OPERANDS, masked_attention, masked_attention_backward

_LARGEST = 1e38  # of a sink, so that it stays finite to base 2


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, *masking: Any) -> Tensor:
        mask, blocks, ctx.formula, ctx.scale = masking
        result, of_keys = masked_attention(query, key, value, *masking)
        totals = torch.logaddexp2(of_keys, sinks / math.log(2))
        kept, ctx.tables = (of_keys - totals).exp2()[..., None], len(mask)
        ctx.save_for_backward(sinks, query, key, value, result, kept, totals, *mask, *blocks)
        return (result * kept).to(result.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        sinks, query, key, value, result, kept, totals, *rest = ctx.saved_tensors
        # In float32: a second rounding would show in the gradients of queries and keys.
        result = result * kept
        masking = rest[: ctx.tables], rest[ctx.tables :], ctx.formula, ctx.scale
        gradients = masked_attention_backward(query, key, value, *masking, result, totals, gradient)
        shares = (sinks / math.log(2) - totals).exp2()
        return -shares * (gradient * result).sum(-1), *gradients, *[None] * len(masking)


def _attend(sinks: Tensor, *others: Any) -> Tensor:
    """`sinks` are [B, H, Q, 1]."""
    return _WithSinks.apply(sinks[..., 0].float().clamp(-_LARGEST, _LARGEST), *others)


library.impl(
    library.define(f"attention_with_sinks(Tensor sinks, {OPERANDS}) -> Tensor"),
    _attend,
    "CompositeImplicitAutograd",
)
attention_with_sinks = torch.ops.coda.attention_with_sinks.default

"""`coda::flash_attention` and its gradient, on operands [B, S, H, D]. Keys and values may have fewer heads.

Values may be narrower than keys. With a table and a header, all B * S rows are one run of documents.
Without, each of the B is causal.
"""

from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.documents import Documents
from coda_compile.ops.flash_kernels import Settings, kernel_for_all
from coda_compile.ops.library import define, library

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? table, Tensor? header,"
    " float scale, float softcap, float dropout"
)
_ALIGNMENT = 8  # elements


def _aligned(tensor: Tensor) -> Tensor:
    *outer, inner = tensor.stride()
    is_aligned = inner == 1 and all(x and x % _ALIGNMENT == 0 for x in outer) and tensor.data_ptr() % 16 == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _prepared(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[list[Tensor], Settings]:
    sinks, table, header, *numbers = others
    documents = None if table is None else Documents.read(table, header)
    operands = [query, key, value]
    if documents:
        operands = [query.flatten(0, 1), documents.keys_of(key), documents.keys_of(value)]
    return list(map(_aligned, operands)), Settings(sinks, documents, *numbers)


def _forward(query: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    operands, settings = _prepared(query, *others)
    result, totals, seed = kernel_for_all(operands, settings).forward(operands, settings)
    return result.contiguous().view(*query.shape[:3], -1), totals, seed


def _backward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *others, result, totals, seed, gradient = others  # type: ignore[assignment]
    operands, settings = _prepared(query, key, value, *others)
    if documents := settings.documents:
        result, gradient = result.flatten(0, 1), gradient.flatten(0, 1)
    saved = _aligned(result), totals.contiguous(), seed, _aligned(gradient)
    of_query, of_key, of_value, *of_sinks = kernel_for_all(operands, settings).backward(
        operands, settings, *saved
    )
    if documents:
        of_key, of_value = documents.rows_of(of_key, key), documents.rows_of(of_value, value)
    found = of_query.reshape(query.shape), of_key, of_value, *(of_sinks or [query.new_empty(0)])
    return tuple(x.contiguous() for x in found)


def _results(query: Tensor, key: Tensor, value: Tensor, sinks: Any, table: Any, *unused: Any) -> Any:
    batch, length, heads, _ = query.shape
    totals = (batch, heads, length) if table is None else (heads, batch * length)
    return (
        query.new_empty(batch, length, heads, value.shape[3]),
        query.new_empty(totals, dtype=torch.float32),
        query.new_empty(2, dtype=torch.int64),
    )


def _gradients(query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(query.new_empty(0) if x is None else x.new_empty(x.shape) for x in (query, *others[:3]))


_RESULTS, _FLEXIBLE = "(Tensor, Tensor, Tensor)", torch.Tag.flexible_layout
# Beside the result, these give each query's log-sum-exp and the seed of the dropout.
flash_attention = define(f"flash_attention({_OPERANDS}) -> {_RESULTS}", _forward, _results, [_FLEXIBLE])
_with_dropout = define(
    f"flash_attention_with_dropout({_OPERANDS}) -> {_RESULTS}",
    _forward,
    _results,
    [_FLEXIBLE, torch.Tag.nondeterministic_seeded],
)
_flash_attention_backward = define(
    f"flash_attention_backward({_OPERANDS}, Tensor result, Tensor totals, Tensor seed, Tensor gradient)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _gradients,
    [_FLEXIBLE],
)


class _Differentiable(torch.autograd.Function):
    """Apart from the operators, so that a compiled graph's calls do not pass through autograd."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        results = (_with_dropout if operands[-1] else flash_attention)(*operands)
        ctx.save_for_backward(*operands[:6], *results)
        ctx.numbers = operands[6:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        *gradients, of_sinks = _flash_attention_backward(*saved[:6], *ctx.numbers, *saved[6:], gradient)
        return *gradients, None if saved[3] is None else of_sinks, *[None] * 5


library.impl(
    library.define(f"attention_by_flash({_OPERANDS}) -> Tensor"),
    _Differentiable.apply,
    "CompositeImplicitAutograd",
)
attention_by_flash = torch.ops.coda.attention_by_flash.default

"""`coda::masked_attention` and its gradient, with their meaning in plain PyTorch.

Queries are [B, H, Q, D], and keys and values may have fewer heads. A query that sees no key gives zeros.

`mask` holds the formula's tables. `blocks` holds four counts, each followed by its list: the partly
and the wholly visible key blocks of each query block, and the same with queries and keys swapped.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.flop_counter import register_flop_formula

from coda_compile.ops.library import define, library
from coda_compile.ops.mask_formula import AXES, BLOCK, QUERY, MaskFormula

OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor[] mask, Tensor[] blocks, str formula, float scale"


def laid_out_like(model: Tensor, width: int) -> Tensor:
    """Sequence-major or head-major, as the model is."""
    batch, heads, length, _ = model.shape
    if not statically_known_true(model.stride(2) == model.shape[3]):
        return model.new_empty(batch, length, heads, width).transpose(1, 2)
    return model.new_empty(batch, heads, length, width)


def _results(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return laid_out_like(query, value.shape[-1]), query.new_empty(query.shape[:3], dtype=torch.float32)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(laid_out_like(x, x.shape[-1]) for x in arguments[:3])


def _listed(counts: Tensor, lists: Tensor) -> Tensor:
    """For each block, whether it is in its row's list."""
    is_counted = torch.arange(lists.shape[-1], device=lists.device) < counts[..., None]
    return torch.zeros_like(is_counted).scatter(-1, lists.long(), is_counted)


def _visible_rows(
    sizes: Sequence[int], mask: Sequence[Tensor], blocks: Sequence[Tensor], formula: str, by_keys: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Each block of queries and its part of the mask, so that no Q x K matrix is ever held.

    As the kernels see it: they trust the lists, and evaluate the formula only in partly visible blocks.
    """
    parts = [slice(start, start + BLOCK) for start in range(0, sizes[QUERY], BLOCK)]
    device, steps = blocks[0].device, MaskFormula.from_json(formula)
    batches, heads, queries, keys = (
        torch.arange(size, dtype=torch.int32, device=device).view([-1 if x == axis else 1 for x in AXES])
        for axis, size in enumerate(sizes)
    )
    listed = [_listed(*blocks[i : i + 2]) for i in ((4, 6) if by_keys else (0, 2))]
    for block, rows in enumerate(parts):
        indices = batches, heads, queries[:, :, rows], keys
        seen = steps.evaluate(lambda op, *a, **k: op(*a, **k), indices, mask, device)
        partly, wholly = ((x.mT if by_keys else x)[:, :, block, keys[0, 0] // BLOCK] for x in listed)
        yield rows, torch.logical_or(wholly, partly & seen)


def _scores(
    query: Tensor, keys: Tensor, mask: Any, blocks: Any, formula: str, scale: float, by_keys: bool
) -> Iterator[tuple[slice, Tensor]]:
    for rows, visible in _visible_rows((*query.shape[:3], keys.shape[2]), mask, blocks, formula, by_keys):
        yield rows, (query[:, :, rows].float() @ keys.mT * scale).masked_fill_(~visible, -math.inf)


def _for_each_query_head(heads: Tensor, query: Tensor) -> Tensor:
    return heads.float().repeat_interleave(query.shape[1] // heads.shape[1], 1)


def _weights(scores: Tensor, totals: Tensor) -> Tensor:
    return (scores - totals.masked_fill(totals == -math.inf, 0)[..., None] * math.log(2)).exp_()


def _forward(query: Tensor, key: Tensor, value: Tensor, *masking: Any) -> tuple[Tensor, Tensor]:
    result, totals = _results(query, key, value)
    keys, values = (_for_each_query_head(x, query) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        for rows, scores in _scores(query, keys, *masking, False):  # type: ignore[call-arg]
            totals[:, :, rows] = scores.logsumexp(-1) / math.log(2)
            result[:, :, rows] = _weights(scores, totals[:, :, rows]) @ values
    return result, totals


def _backward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    mask, blocks, formula, scale, result, totals, gradients = others
    of_query, of_key, of_value = _gradients(query, key, value)
    keys, values = (_for_each_query_head(x, query) for x in (key, value))
    of_keys, of_values = torch.zeros_like(keys), torch.zeros_like(values)
    with torch.autocast(query.device.type, enabled=False):
        for rows, scores in _scores(query, keys, mask, blocks, formula, scale, True):
            weights, gradient = _weights(scores, totals[:, :, rows]), gradients[:, :, rows].float()
            mean = (gradient * result[:, :, rows]).sum(-1, keepdim=True)
            of_scores = weights * (gradient @ values.mT - mean) * scale
            of_query[:, :, rows] = of_scores @ keys
            of_keys += of_scores.mT @ query[:, :, rows].float()
            of_values += weights.mT @ gradient
    for total, repeated in ((of_key, of_keys), (of_value, of_values)):
        total.copy_(repeated.unflatten(1, (key.shape[1], -1)).sum(2))
    return of_query, of_key, of_value


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    query, key, value, mask, blocks, ctx.formula, ctx.scale = inputs
    ctx.tables = len(mask)
    ctx.save_for_backward(query, key, value, *output, *mask, *blocks)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Any, ...]:
    query, key, value, result, totals, *rest = ctx.saved_tensors
    mask, blocks = rest[: ctx.tables], rest[ctx.tables :]
    masking = mask, blocks, ctx.formula, ctx.scale
    gradients = masked_attention_backward(query, key, value, *masking, result, totals, gradient)
    return *gradients, [None] * len(mask), [None] * len(blocks), None, None


# The second result is each query's log-sum-exp, to base 2.
masked_attention = define(f"masked_attention({OPERANDS}) -> (Tensor, Tensor)", _forward, _results)
masked_attention_backward = define(
    f"masked_attention_backward({OPERANDS}, Tensor result, Tensor totals, Tensor gradient)"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _gradients,
)
torch.library.register_autograd(masked_attention, _differentiate, setup_context=_save, lib=library)


@register_flop_formula(torch.ops.coda.masked_attention)
def _flops(query: torch.Size, key: torch.Size, value: torch.Size, *unused: Any, **results: Any) -> int:
    """As torch counts attention: without regard to the mask."""
    return 2 * math.prod(query[:3]) * key[2] * (key[3] + value[3])


@register_flop_formula(torch.ops.coda.masked_attention_backward)
def _backward_flops(
    query: torch.Size, key: torch.Size, value: torch.Size, *unused: Any, **results: Any
) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (3 * key[3] + 2 * value[3])

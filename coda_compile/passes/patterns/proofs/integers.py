"""Values to try for a pattern's integer and boolean inputs, such as labels and masks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from coda_compile.passes.patterns.proofs.sides import Side

_USUAL = (-100, -1, 0, 1, 2, 2**24 + 1)  # an ignored label, and the first integer that float32 lacks
_RANDOM_DRAWS = 4


def varied_integers(sides: Sequence[Side], examples: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The examples with other integers: random ones, and each special value in some and in all places."""
    generator = torch.Generator().manual_seed(0)
    marks = {size for x in examples for size in x.shape}.union(*(side.literals for side in sides))
    special = sorted({*_USUAL, *(mark + step for mark in marks for step in (-1, 0, 1))})
    for index, example in enumerate(examples):
        if example.is_floating_point() or example.is_complex() or not example.numel():
            continue
        for variant in _variants(example.cpu(), special, generator):
            point = [*examples[:index], variant.to(example.device), *examples[index + 1 :]]
            if _is_safe(sides, point, index, example):
                yield point


def _variants(example: Tensor, special: Sequence[int], generator: torch.Generator) -> Iterator[Tensor]:
    if example.dtype == torch.bool:
        least, most = 0, 1
    else:
        least, most = torch.iinfo(example.dtype).min, torch.iinfo(example.dtype).max
    for value in (value for value in special if least <= value <= most):
        filled = torch.full_like(example, value)
        yield filled
        yield torch.where(torch.arange(example.numel()).view(example.shape) % 2 == 0, filled, example)
        for _ in range(_RANDOM_DRAWS if 0 < value <= max(example.numel(), 64) else 0):
            yield torch.randint(value + 1, example.shape, generator=generator).to(example.dtype)


def _is_safe(sides: Sequence[Side], point: Sequence[Tensor], index: int, example: Tensor) -> bool:
    """An index out of range raises in torch's CPU operators, but may crash a GPU or an opaque operator."""
    checked = [side for side in sides if not side.is_opaque]
    if len(checked) == len(sides) and all(x.is_cpu for x in point):
        return True
    if not checked:
        return bool(example.min() <= point[index].min() and point[index].max() <= example.max())
    try:
        with torch.no_grad():
            for side in checked:
                side.function(*(x.cpu() for x in point))
    except Exception:
        return False
    return True

"""Whether two functions of tensors are equal: by sympy where it can tell, and always in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from coda_compile.proofs import numeric, symbolic
from coda_compile.proofs.numeric import PatternError

__all__ = ["Evidence", "PatternError", "prove"]

Evidence = Literal["proved with sympy", "tested in float64"]
_SECONDS = 10.0


def prove(
    left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor], seconds: float = _SECONDS
) -> Evidence:
    """Raises `PatternError` with a counterexample if values or gradients differ.

    The float64 test runs in any case, since equal values do not make equal gradients.
    """
    with torch.random.fork_rng([]):
        small = _shrunk(left, right, examples)
        numeric.compare(left, right, small)
        if small is not examples:
            numeric.compare(left, right, examples)
        return "proved with sympy" if symbolic.are_equal(left, right, small, seconds) else "tested in float64"


def _shrunk(
    left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Tiny inputs whose sizes are equal where the examples' are, if both functions take them."""
    sizes = sorted({size for example in examples for size in example.shape if size > 1})
    if not all(example.is_floating_point() for example in examples) or max(sizes, default=0) <= 8:
        return examples
    for step in (1, 2):
        smaller = {size: step * (index + 2) for index, size in enumerate(sizes)}
        small = [
            example.new_ones([smaller.get(size, size) for size in example.shape]) for example in examples
        ]
        try:
            left(*small), right(*small)
        except Exception:  # a size is written into a function; any error may tell us so
            continue
        return small
    return examples

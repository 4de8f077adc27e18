"""Whether two functions of tensors are equal: by sympy where it can tell, and always at random points."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.passes.hints import hint
from coda_compile.passes.patterns.proofs import numeric, symbolic
from coda_compile.passes.patterns.proofs.numeric import PatternError

Evidence = str  # "proved with sympy", or "tested in" and a type
_SECONDS = 10.0
_MOST_ELEMENTS = 2**24


def prove(
    left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor], seconds: float = _SECONDS
) -> Evidence:
    """Raises `PatternError` with a counterexample if values or gradients differ.

    The float64 test runs in any case, since equal values do not make equal gradients.
    """
    with torch.random.fork_rng([]):
        is_large = any(size > 8 for example in examples for size in example.shape)
        can_shrink = is_large and all(example.is_floating_point() for example in examples)
        small = (_small(left, right, examples) if can_shrink else None) or examples
        dtype = numeric.compare(left, right, small)
        if small is not examples:
            numeric.compare(left, right, examples)
        # sympy would see only the examples' own integers.
        is_general = dtype == torch.float64 and all(example.is_floating_point() for example in examples)
        if is_general and symbolic.are_equal(left, right, small, seconds):
            return "proved with sympy"
        return f"tested in {str(dtype).removeprefix('torch.')}"


def doubt_at(left: Callable[..., Any], right: Callable[..., Any], fakes: Sequence[Tensor]) -> str | None:
    """Why the functions cannot be trusted on tensors like these, as the end of a sentence."""
    widths = {str(x.shape[-1]) for x in fakes if x.dim()}
    with torch.random.fork_rng([]), torch.inference_mode(False):
        # A size that is written into a function is most often a width.
        small = _small(left, right, fakes) or _small(left, right, fakes, widths)
        if not small and sum(hint(x.numel()) for x in fakes) > _MOST_ELEMENTS:
            return "runs on no small inputs of this kind, so it cannot be checked"
        try:
            numeric.compare(left, right, small or [_blank(x, list(map(hint, x.shape))) for x in fakes])
        except PatternError:
            return "does not hold for inputs of these shapes and numbers"
    return None


def _small(
    left: Callable[..., Any],
    right: Callable[..., Any],
    examples: Sequence[Tensor],
    kept: Collection[str] = (),
) -> list[Tensor] | None:
    """Tiny inputs whose sizes are equal where the examples' are, if both functions take them."""
    sizes = {str(size): hint(size) for example in examples for size in example.shape}
    free = sorted((name for name in sizes if sizes[name] > 1 and name not in kept), key=sizes.__getitem__)
    for step in (1, 2):
        smaller = sizes | {name: step * (index + 2) for index, name in enumerate(free)}
        small = [_blank(example, [smaller[str(size)] for size in example.shape]) for example in examples]
        try:
            left(*small), right(*small)
        except Exception:  # a size is written into a function; any error may tell us so
            continue
        return small
    return None


def _blank(example: Tensor, sizes: Sequence[int]) -> Tensor:
    """Zero is a valid index and label. Floats are drawn later."""
    return torch.zeros(sizes, dtype=example.dtype, device=example.device)

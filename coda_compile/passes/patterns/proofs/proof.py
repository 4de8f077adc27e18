"""Whether two functions of tensors are equal: by sympy where it can tell, and always at random points."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.passes.hints import hint
from coda_compile.passes.patterns.proofs import numeric, symbolic

Evidence = str  # "proved with sympy", or "tested in" and a type
_SECONDS = 10.0


def prove(
    left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor], seconds: float = _SECONDS
) -> Evidence:
    """Raises `PatternError` with a counterexample if values or gradients differ.

    The float64 test runs in any case, since equal values do not make equal gradients.
    """
    with torch.random.fork_rng([]):
        is_large = any(size > 8 for example in examples for size in example.shape)
        can_shrink = is_large and all(example.is_floating_point() for example in examples)
        smaller = small_inputs(examples, {}) if can_shrink else ()
        small = next((x for x in smaller if _runs(left, right, x)), examples)
        dtype = numeric.compare(left, right, small)
        if small is not examples:
            numeric.compare(left, right, examples)
        # sympy would see only the examples' own integers.
        is_general = dtype == torch.float64 and all(example.is_floating_point() for example in examples)
        if is_general and symbolic.are_equal(left, right, small, seconds):
            return "proved with sympy"
        return f"tested in {str(dtype).removeprefix('torch.')}"


def small_inputs(examples: Sequence[Tensor], kept: Mapping[str, int]) -> Iterator[list[Tensor]]:
    """Tiny tensors whose sizes are equal where the examples' are. `kept` gives some sizes, by name."""
    sizes = {str(size): hint(size) for example in examples for size in example.shape}
    free = sorted((name for name in sizes if sizes[name] > 1 and name not in kept), key=sizes.__getitem__)
    for step in (1, 2):
        smaller = sizes | {name: step * (index + 2) for index, name in enumerate(free)} | dict(kept)
        # Zero is a valid index and label. Floats are drawn later.
        yield [
            torch.zeros([smaller[str(size)] for size in x.shape], dtype=x.dtype, device=x.device)
            for x in examples
        ]


def _runs(left: Callable[..., Any], right: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    try:
        left(*inputs), right(*inputs)
    except Exception:  # a size is written into a function; any error may tell us so
        return False
    return True

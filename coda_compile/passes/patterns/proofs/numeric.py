"""Comparing values and gradients at random points, in float64 where the operators allow it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.passes.patterns.proofs.integers import varied_integers
from coda_compile.passes.patterns.proofs.sides import Side, tensors_in
from coda_compile.torch_internals import TorchDispatchMode, tree_map

_SCALES = (1.0, 1.0, 0.01, 30.0)
# An opaque operator may compute in float32, where we cannot see it.
_TOLERANCE, _OPAQUE_TOLERANCE = 1e-9, 1e-5
_COARSEST_TOLERANCE = 1 / 32
_ROUNDINGS = 4  # the tolerance in a narrower type, in its epsilons
_MOST_PRINTED = 64


class PatternError(ValueError):
    """A pattern's two sides differ. `counterexample` holds inputs that show it."""

    def __init__(self, message: str, counterexample: Sequence[Tensor] = ()) -> None:
        super().__init__(message)
        self.counterexample = tuple(counterexample)


class _Float64(TorchDispatchMode):
    """Casts to narrower floats do nothing, since rounding is no part of a function's meaning."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        return op(*args, **kwargs)


def _widen(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point() and argument.dtype != torch.float64:
        return argument.double()
    return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def compare(left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor]) -> torch.dtype:
    """Raises `PatternError` if the sides differ. Returns the type in which they were compared."""
    sides = [Side(function, examples) for function in (left, right)]
    if sides[0].forms != sides[1].forms:
        raise PatternError(
            f"the two sides give different shapes or types: {sides[0].forms} and {sides[1].forms}", examples
        )
    dtype = _widest_type(sides, examples)
    if dtype != torch.float64:
        tolerance = _ROUNDINGS * torch.finfo(dtype).eps
    else:
        tolerance = _OPAQUE_TOLERANCE if any(side.is_opaque for side in sides) else _TOLERANCE
    generator = torch.Generator().manual_seed(0)
    points = [(scale, examples) for scale in (*_SCALES, *_scales_of_numbers(sides, dtype))]
    for scale, like in points + [(1.0, x) for x in varied_integers(sides, examples)]:
        point = [_draw(x, scale, generator, dtype == torch.float64) for x in like]
        with _Float64() if dtype == torch.float64 else contextlib.nullcontext():
            try:
                expected = _results(left, point, sides[0].has_gradient)
            except Exception:
                if like is examples:
                    raise
                continue  # these integers are outside the function's domain
            try:
                actual = _results(right, point, sides[0].has_gradient)
            except Exception as error:
                raise PatternError(
                    f"only the second side raises {error!r} for {_shown(point)}", point
                ) from error
        for name, wanted in expected.items():
            if scale <= max(_SCALES):
                _check(name, wanted, actual[name], tolerance, point)
            elif actual[name].isfinite().all():  # so far out, an exponential overflows or loses digits
                _check(name, wanted, actual[name], min(tolerance * scale, _COARSEST_TOLERANCE), point)
    return dtype


def _scales_of_numbers(sides: Sequence[Side], dtype: torch.dtype) -> list[float]:
    """A bound that only one side has tells only beyond itself, and an eps only beside a square like it."""
    numbers = {abs(x) for x in sides[0].numbers ^ sides[1].numbers}
    limits = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    large = [2 * x for x in numbers if max(_SCALES) < x < limits.max**0.25]
    return sorted(large + [x**0.5 for x in numbers if limits.tiny**0.5 < x < min(_SCALES) ** 2])


def _widest_type(sides: Sequence[Side], examples: Sequence[Tensor]) -> torch.dtype:
    """float64, unless an opaque operator takes only the examples' own types."""
    try:
        with _Float64(), torch.no_grad():
            for side in sides:
                side.function(*map(_widen, examples))
    except Exception:
        own = [x.dtype for x in examples if x.is_floating_point()]
        return max(own, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
    return torch.float64


def _draw(example: Tensor, scale: float, generator: torch.Generator, is_wide: bool = True) -> Tensor:
    if not example.is_floating_point():
        return example
    drawn = torch.randn(example.shape, generator=generator, dtype=torch.float64) * scale
    return drawn.to(example.device, torch.float64 if is_wide else example.dtype)


def _results(function: Callable[..., Any], point: list[Tensor], with_gradients: bool) -> dict[str, Tensor]:
    inputs = [x.detach().clone().requires_grad_(with_gradients and x.is_floating_point()) for x in point]
    with torch.enable_grad():
        outputs = tensors_in(function(*inputs))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    generator = torch.Generator().manual_seed(1)
    seeds = [_draw(output, 1.0, generator, is_wide=False) for output in outputs]
    if live := [index for index, output in enumerate(outputs) if output.requires_grad]:
        torch.autograd.backward([outputs[i] for i in live], [seeds[i] for i in live])
    for index, x in enumerate(inputs):
        results[f"the gradient of input {index}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return results


def _check(name: str, wanted: Tensor, actual: Tensor, tolerance: float, point: list[Tensor]) -> None:
    wanted, actual = wanted.double().flatten(), actual.double().flatten()
    defined = wanted.isfinite()
    size = wanted[defined].abs().max().item() if defined.any() else 0.0
    floats = [x for x in point if x.is_floating_point() and x.numel()]
    # The second term allows for a result that is all cancellation.
    allowed = tolerance * size + 1e-12 * max((x.abs().max().item() for x in floats), default=0)
    wrong = defined & ~((wanted - actual).abs() <= allowed)
    if wrong.any():
        index = int(wrong.nonzero()[0])
        raise PatternError(
            f"the two sides differ in {name}, at element {index}: "
            f"{wanted[index]:.9g} and {actual[index]:.9g}. "
            f"The inputs, which are also in this error's `counterexample`: {_shown(point)}",
            point,
        )


def _shown(point: Sequence[Tensor]) -> list[Any]:
    return [x.tolist() if x.numel() <= _MOST_PRINTED else f"a tensor of shape {list(x.shape)}" for x in point]

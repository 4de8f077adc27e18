"""Comparing values and gradients at random points, in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.torch_internals import TorchDispatchMode, tree_leaves, tree_map

_SCALES = (1.0, 1.0, 0.01, 30.0)
# An opaque operator may compute in float32, where we cannot see it.
_TOLERANCE, _OPAQUE_TOLERANCE = 1e-9, 1e-5
_MOST_PRINTED = 64


class PatternError(ValueError):
    """A pattern's two sides differ. `counterexample` holds inputs that show it."""

    def __init__(self, message: str, counterexample: Sequence[Tensor] = ()) -> None:
        super().__init__(message)
        self.counterexample = tuple(counterexample)


class _Float64(TorchDispatchMode):
    """Casts to narrower floats do nothing, since rounding is no part of a function's meaning."""

    met_opaque = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.met_opaque |= op.namespace not in ("aten", "prims")
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        return op(*args, **kwargs)


def _widen(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point() and argument.dtype != torch.float64:
        return argument.double()
    return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def compare(left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor]) -> None:
    with torch.no_grad():
        forms = [[(x.shape, x.dtype) for x in _tensors(side(*examples))] for side in (left, right)]
    if forms[0] != forms[1]:
        raise PatternError(
            f"the two sides give different shapes or types: {forms[0]} and {forms[1]}", examples
        )
    generator = torch.Generator().manual_seed(0)
    for scale in _SCALES:
        point = [_draw(example, scale, generator) for example in examples]
        with _Float64() as mode:
            expected, actual = _results(left, point), _results(right, point)
        for name, wanted in expected.items():
            _check(name, wanted, actual[name], _OPAQUE_TOLERANCE if mode.met_opaque else _TOLERANCE, point)


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _draw(example: Tensor, scale: float, generator: torch.Generator) -> Tensor:
    if not example.is_floating_point():
        return example
    return (torch.randn(example.shape, generator=generator, dtype=torch.float64) * scale).to(example.device)


def _results(function: Callable[..., Any], point: list[Tensor]) -> dict[str, Tensor]:
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in point]
    with torch.enable_grad():
        outputs = _tensors(function(*inputs))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    generator = torch.Generator().manual_seed(1)
    seeds = [_draw(output, 1.0, generator) for output in outputs]
    if live := [index for index, output in enumerate(outputs) if output.requires_grad]:
        torch.autograd.backward([outputs[i] for i in live], [seeds[i] for i in live])
    for index, x in enumerate(inputs):
        results[f"the gradient of input {index}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return results


def _check(name: str, wanted: Tensor, actual: Tensor, tolerance: float, point: list[Tensor]) -> None:
    wanted, actual = wanted.double().flatten(), actual.double().flatten()
    defined = wanted.isfinite()
    size = wanted[defined].abs().max().item() if defined.any() else 0.0
    # The second term allows for a result that is all cancellation.
    allowed = tolerance * size + 1e-12 * max(x.double().abs().max().item() for x in point)
    wrong = defined & ~((wanted - actual).abs() <= allowed)
    if wrong.any():
        index = int(wrong.nonzero()[0])
        shown = [
            x.tolist() if x.numel() <= _MOST_PRINTED else f"a tensor of shape {list(x.shape)}" for x in point
        ]
        raise PatternError(
            f"the two sides differ in {name}, at element {index}: "
            f"{wanted[index]:.9g} and {actual[index]:.9g}. "
            f"The inputs, which are also in this error's `counterexample`: {shown}",
            point,
        )

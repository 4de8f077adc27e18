"""`coda::shifted_products`: a depthwise convolution with channels last, traced as elementwise operators.

Its backward is written out, because autograd's would store a float32 tensor for each tap.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_compile.ops.library import define, library
from coda_compile.torch_internals import register_lowering

# Inductor would otherwise compute a value again for each tap that reads it.
_stored = define("stored(Tensor value) -> Tensor", torch.clone)


@register_lowering(_stored, type_promotion_kind=None)
def _lower(value: Any) -> Any:
    value.realize()
    return value


def _windows(x: Tensor, ends: list[int], taps: int, dilation: int) -> list[Tensor]:
    padded, reach = F.pad(x, (0, 0, *ends)), (taps - 1) * dilation
    return [padded[:, start : start - reach or None].float() for start in range(0, reach + 1, dilation)]


def _weighted_sum(windows: list[Tensor], weight: Tensor) -> Tensor:
    first, *others = (x * column for x, column in zip(windows, weight.float().unbind(1)))
    return sum(others, first)


class _Convolution(torch.autograd.Function):
    """As `conv1d` does, it adds in float32 and rounds once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, ends: list[int], dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ends, ctx.dilation = ends, dilation
        total = _weighted_sum(_windows(x, ends, weight.shape[1], dilation), weight)
        return _stored((total if bias is None else total + bias).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), gradient = ctx.saved_tensors, _stored(gradient)
        taps, needs = weight.shape[1], ctx.needs_input_grad
        ends = [(taps - 1) * ctx.dilation - end for end in ctx.ends]
        windows = _windows(gradient, ends, taps, ctx.dilation)[::-1]
        gradients = (
            _weighted_sum(windows, weight) if needs[0] else None,
            torch.stack([(window * x).sum((0, 1)) for window in windows], 1) if needs[1] else None,
            gradient.float().sum((0, 1)) if needs[2] else None,
        )
        return *(None if own is None else own.to(x.dtype) for own in gradients), None, None


library.define("shifted_products(Tensor x, Tensor weight, Tensor? bias, int[] ends, int dilation) -> Tensor")
library.impl("shifted_products", _Convolution.apply, "CompositeImplicitAutograd")
shifted_products = torch.ops.coda.shifted_products.default

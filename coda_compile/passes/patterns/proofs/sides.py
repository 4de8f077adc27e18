"""What one run on the examples shows about a side of a pattern."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.torch_internals import TorchDispatchMode, tree_leaves


def tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


class Side(TorchDispatchMode):
    def __init__(self, function: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.function = function
        self.is_opaque = False  # whether it calls an operator from outside torch
        self.literals: set[int] = set()  # the whole numbers that it passes to operators
        self.numbers: set[float] = set()  # all that it passes outside of a list of sizes
        inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in examples]
        with torch.enable_grad(), self:
            outputs = tensors_in(function(*inputs))
        self.forms = [(x.shape, x.dtype) for x in outputs]
        self.has_gradient = not self.is_opaque or _can_differentiate(outputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_opaque |= op.namespace not in ("aten", "prims")
        numbers = [x for x in tree_leaves((args, kwargs)) if isinstance(x, (int, float))]
        self.literals.update(int(x) for x in numbers if abs(x) < 2**62)
        self.numbers.update(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, (int, float)))
        return op(*args, **(kwargs or {}))


def _can_differentiate(outputs: Sequence[Tensor]) -> bool:
    try:
        torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    except RuntimeError:  # an operator has no backward formula
        return False
    return True

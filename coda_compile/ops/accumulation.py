"""Operators of a backward graph that start from a weight's `.grad`, where nobody can tell.

Output number `slot`, of `slots`, is then the weight's whole gradient so far. A hook on the graph's autograd
node leaves that in `.grad`, and hands autograd nothing. Without that hook, they start from zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.report import journal
from coda_compile.report.entries import Declined
from coda_compile.torch_internals import (
    current_autograd_node,
    has_gradient_hooks,
    is_compiled_function,
    will_accumulate,
)

_LEDGER = "coda_ledger"


class _Ledger:
    """Of one autograd node. It holds no reference to the node, which would make a cycle."""

    def __init__(self) -> None:
        self.edges: list[tuple[int, Any]] = []
        self.taken: dict[int, Tensor] = {}

    def __call__(self, gradients: Sequence[Tensor | None], unused: Any) -> tuple[Tensor | None, ...] | None:
        taken, self.taken = self.taken, {}
        for place, held in taken.items():
            if (total := gradients[place]) is not None and total.data_ptr() != held.data_ptr():
                held.copy_(total)
            torch.autograd.graph.increment_version(held)
        return tuple(None if place in taken else x for place, x in enumerate(gradients)) if taken else None


def accumulating(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph whose inputs are plain tensors, so that its backward graph has one output for each."""

    def call(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        made = (x.grad_fn for x in outputs if isinstance(x, Tensor) and not any(x is own for own in inputs))
        if (node := next(filter(is_compiled_function, made), None)) and not hasattr(node, _LEDGER):
            setattr(node, _LEDGER, ledger := _Ledger())
            node.register_hook(ledger)
        return outputs

    return call


def _take(slot: int, slots: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    node: Any = current_autograd_node()
    if not (ledger := getattr(node, _LEDGER, None)) or len(node.needs_input_grad) != slots:
        return None
    if not ledger.edges:
        edges = ((place, edge) for place, (edge, _) in enumerate(node.next_functions) if edge)
        ledger.edges = [next(edges) if is_needed else (-1, None) for is_needed in node.needs_input_grad]
    place, edge = ledger.edges[slot]
    ledger.taken.pop(place, None)  # of a backward pass that raised
    weight = getattr(edge, "variable", None)
    if weight is None or (held := weight.grad) is None or not will_accumulate(edge):
        return None
    if has_gradient_hooks(weight):
        _tell("a weight has a gradient hook")
    elif type(held) is not Tensor or held.layout != torch.strided or held.requires_grad:
        _tell("a weight's gradient is not a plain tensor")
    elif (
        held.dtype != dtype or held.shape != tuple(sizes) or not held.is_contiguous() or held.data_ptr() % 16
    ):
        _tell("a weight's gradient has another type or layout")
    else:
        ledger.taken[place] = held
        return held.detach()
    return None


@functools.cache
def _tell(cause: str) -> None:
    journal.publish([Declined("backward", "", "the whole graph", f"{cause}, so autograd adds to it")], None)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype, slot: int, slots: int) -> Tensor:
    held = _take(slot, slots, sizes := (left.shape[0], right.shape[1]), dtype)
    if not left.is_cuda:
        with torch.autocast("cpu", enabled=False):
            product = left.float() @ right.float()
        return product.to(dtype) if held is None else held.add_(product)
    # Autocast leaves a call with `out` alone.
    wider: Any = {} if dtype == left.dtype else {"out_dtype": dtype}
    if held is None:
        return torch.mm(left, right, out=left.new_empty(sizes, dtype=dtype), **wider)
    return torch.addmm(held, left, right, out=held, **wider)


def _start(sizes: Sequence[int], dtype: torch.dtype, device: torch.device, slot: int, slots: int) -> Tensor:
    held = _take(slot, slots, sizes, dtype)
    return torch.zeros(sizes, dtype=dtype, device=device) if held is None else held


gradient_plus_product = define(
    "gradient_plus_product(Tensor left, Tensor right, ScalarType dtype, int slot, int slots) -> Tensor",
    _product,
    lambda left, right, dtype, *unused: left.new_empty(left.shape[0], right.shape[1], dtype=dtype),
    [torch.Tag.flexible_layout],
)
gradient_so_far = define(
    "gradient_so_far(SymInt[] sizes, ScalarType dtype, Device device, int slot, int slots) -> Tensor",
    _start,
    lambda sizes, dtype, device, *unused: torch.empty(sizes, dtype=dtype, device=device),
)

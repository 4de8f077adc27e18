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
    V,
    current_autograd_node,
    fallback_handler,
    has_gradient_hooks,
    is_compiled_function,
    register_lowering,
    will_accumulate,
)

_LEDGER = "coda_ledger"


class _Ledger:
    """Of one autograd node. It holds no reference to the node, which would make a cycle."""

    def __init__(self, node: Any) -> None:
        self.edges: list[tuple[int, Any]] = []
        self.taken: dict[int, Tensor] = {}
        self.is_watched = True
        node.register_prehook(self._start)
        self._hooks = node.register_hook(self).hooks_dict_ref

    def _start(self, unused: Any) -> None:
        """Under `create_graph`, anomaly detection or another hook, the node's gradients are seen."""
        self.taken = {}
        self.is_watched = torch.is_grad_enabled() or torch.is_anomaly_enabled() or len(self._hooks()) > 1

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
            setattr(node, _LEDGER, _Ledger(node))
        return outputs

    return call


def _take(slot: int, slots: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    node: Any = current_autograd_node()
    if (
        not (ledger := getattr(node, _LEDGER, None))
        or ledger.is_watched
        or len(node.needs_input_grad) != slots
    ):
        return None
    if not ledger.edges:
        edges = ((place, edge) for place, (edge, _) in enumerate(node.next_functions) if edge)
        ledger.edges = [next(edges) if is_needed else (-1, None) for is_needed in node.needs_input_grad]
    place, edge = ledger.edges[slot]
    weight = getattr(edge, "variable", None)
    if (
        weight is None
        or not weight.requires_grad
        or (held := weight.grad) is None
        or not will_accumulate(edge)
    ):
        return None
    if has_gradient_hooks(weight, edge):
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


def _products(
    lefts: list[Tensor], rights: list[Tensor], sizes: Sequence[int], dtype: torch.dtype, slot: int, slots: int
) -> Tensor:
    """The products are runs of its rows, one below the other."""
    held = _take(slot, slots, sizes, dtype)
    total = lefts[0].new_empty(sizes, dtype=dtype) if held is None else held
    matrix = total if len(sizes) == 2 else total.flatten(0, -2)
    runs = [matrix] if len(lefts) == 1 else matrix.split([x.shape[0] for x in lefts])
    for left, right, rows in zip(lefts, rights, runs):
        wider: Any = {} if dtype == left.dtype else {"out_dtype": dtype}
        if not left.is_cuda:
            with torch.autocast("cpu", enabled=False):
                rows.copy_(left.float() @ right.float() + (0 if held is None else rows))
        elif held is None:  # autocast leaves a call with `out` alone
            torch.mm(left, right, out=rows, **wider)
        else:
            torch.addmm(rows, left, right, out=rows, **wider)
    return total


def _start(sizes: Sequence[int], dtype: torch.dtype, device: torch.device, slot: int, slots: int) -> Tensor:
    held = _take(slot, slots, sizes, dtype)
    return torch.zeros(sizes, dtype=dtype, device=device) if held is None else held


gradient_plus_products = define(
    "gradient_plus_products(Tensor[] lefts, Tensor[] rights, SymInt[] sizes, ScalarType dtype,"
    " int slot, int slots) -> Tensor",
    _products,
    lambda lefts, rights, sizes, dtype, *unused: lefts[0].new_empty(sizes, dtype=dtype),
    [torch.Tag.flexible_layout],
)
gradient_so_far = define(
    "gradient_so_far(SymInt[] sizes, ScalarType dtype, Device device, int slot, int slots) -> Tensor",
    _start,
    lambda sizes, dtype, device, *unused: torch.empty(sizes, dtype=dtype, device=device),
)


def _keep_buffer(operator: Any) -> None:
    """Its result may be a `.grad`, which Inductor must not take for its own once it has read it."""

    @register_lowering(operator, type_promotion_kind=None)
    def lower(*arguments: Any) -> Any:
        result = fallback_handler(operator, add_to_fallback_set=False)(*arguments)
        V.graph.never_reuse_buffers.add(result.get_name())
        return result


_keep_buffer(gradient_plus_products)
_keep_buffer(gradient_so_far)

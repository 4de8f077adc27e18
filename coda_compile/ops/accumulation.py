"""Operators of a backward graph that start from a weight's `.grad`, where nobody can tell.

Output number `slot`, of `slots`, is then the weight's whole gradient so far. A hook on the graph's autograd
node leaves that in `.grad`, and hands autograd nothing. Without that hook, they start from zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ir.program import Program
from coda_compile.kernels.target import TARGETS
from coda_compile.ops.library import define
from coda_compile.report import journal
from coda_compile.report.entries import Declined
from coda_compile.torch_internals import (
    V,
    current_autograd_node,
    fallback_handler,
    has_gradient_hooks,
    ir,
    is_compiled_function,
    lowerings,
    make_fallback,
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


def is_held(slot: int) -> bool:
    """Whether `gradient_so_far` gave a `.grad` for this output, in the backward graph that is running."""
    ledger = getattr(current_autograd_node(), _LEDGER, None)
    return bool(ledger and ledger.edges and ledger.edges[slot][0] in ledger.taken)


def _start(
    sizes: Sequence[int], dtype: torch.dtype, device: torch.device, slot: int, slots: int, is_read: bool
) -> Tensor:
    if (held := _take(slot, slots, sizes, dtype)) is not None:
        return held
    return (torch.zeros if is_read else torch.empty)(sizes, dtype=dtype, device=device)


def _add_into(total: Tensor, addend: Tensor) -> None:
    total.add_(addend)


def _add_product(rows: Tensor, left: Tensor, right: Tensor, slot: int) -> None:
    wider: Any = {} if rows.dtype == left.dtype else {"out_dtype": rows.dtype}
    if not left.is_cuda:
        with torch.autocast("cpu", enabled=False):
            rows.copy_(left.float() @ right.float() + (rows if is_held(slot) else 0))
    elif is_held(slot):  # autocast leaves a call with `out` alone
        torch.addmm(rows, left, right, out=rows, **wider)
    else:
        torch.mm(left, right, out=rows, **wider)


def _add_launch(
    operands: list[Tensor],
    program: str,
    adding: str,
    target: str,
    band: int,
    text: str,
    rows: Tensor,
    slot: int,
) -> None:
    chosen, given = (adding, with_rows(operands, adding, rows)) if is_held(slot) else (program, operands)
    TARGETS[target].launcher(Program.from_json(chosen), band)(*given, rows)


def with_rows(operands: Sequence[Any], adding: str, rows: Any) -> list[Any]:
    """The operands of a program whose last input is its result so far."""
    program = Program.from_json(adding)
    place = program.group(range(len(operands) + 1)).sections[0].inputs[-1]
    return [*operands[:place], rows, *operands[place:]]


# With no `.grad` to start from, it is zeros if it `is_read`, and otherwise for a GEMM to fill.
gradient_so_far = define(
    "gradient_so_far(SymInt[] sizes, ScalarType dtype, Device device, int slot, int slots, bool is_read)"
    " -> Tensor",
    _start,
    lambda sizes, dtype, device, *unused: torch.empty(sizes, dtype=dtype, device=device),
)
add_into = define("add_into(Tensor(a!) total, Tensor addend) -> ()", _add_into, lambda *unused: None)
add_product = define(
    "add_product(Tensor(a!) rows, Tensor left, Tensor right, int slot) -> ()",
    _add_product,
    lambda *unused: None,
    [torch.Tag.flexible_layout],
)
# `adding` is `program` with one more input, which its one result is added to.
add_launch = define(
    "add_launch(Tensor[] operands, str program, str adding, str target, int band, str description,"
    " Tensor(a!) rows, int slot) -> ()",
    _add_launch,
    lambda *unused: None,
)


@register_lowering(gradient_so_far, type_promotion_kind=None)
def _keep_buffer(*arguments: Any) -> Any:
    """Its result may be a `.grad`, which Inductor must not take for its own once it has read it."""
    result = fallback_handler(gradient_so_far, add_to_fallback_set=False)(*arguments)
    V.graph.never_reuse_buffers.add(result.get_name())
    return result


@register_lowering(add_into, type_promotion_kind=None)
def _lower_sum(total: Any, addend: Any) -> None:
    """Inductor's own `add_` writes to a new buffer, unless the tensor is one of the graph's inputs."""
    cast = lowerings[torch.ops.prims.convert_element_type.default]
    wide = lowerings[torch.ops.aten.add.Tensor](cast(total, torch.float32), cast(addend, torch.float32))
    ir.MutationLayoutSHOULDREMOVE.realize_into(cast(wide, total.get_dtype()), total, unsafe_alias=True)


make_fallback(add_product, warn=False)

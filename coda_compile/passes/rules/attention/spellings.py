"""Reading attention that Dynamo's graph spells as a product, a mask, a softmax and a product."""

import dataclasses
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.nodes import arg, op_name, same, same_shape

_CASTS = {"to", "type", "type_as", "float", "bfloat16", "half"}
_LONGEST = 16  # steps from the scores to the second product


@dataclasses.dataclass
class Spelling:
    """`steps` run from the first product to the second. Nothing else reads any but the last."""

    steps: list[Node]
    scale: float = 1.0
    softcap: float = 0.0  # the scores are `softcap * tanh(scale * product / softcap)`
    added: Node | None = None
    hidden: Node | None = None  # where scores are replaced by `fill`
    fill: float = -math.inf
    sinks: Node | None = None
    dropout: float = 0.0


def _name(node: Node) -> str:
    """Of a call of torch's or Python's own, as opposed to a library's operator of the same name."""
    name = op_name(node)
    is_own = node.op == "call_method" or (
        node.op == "call_function"
        and any(node.target is getattr(x, name, None) for x in (torch, F, operator))
    )
    return name if is_own and node.kwargs.get("out") is None else ""


def _is_product(node: Node) -> bool:
    if _name(node) != "matmul" or node.kwargs:
        return False
    left, right = (tuple(example(x).shape) for x in node.args)  # type: ignore[arg-type]
    return len(left) == len(right) == 4 and same_shape(left[:2], right[:2])


def looks_like_attention(product: Node) -> bool:
    """Whether a batched product's result reaches a softmax, and then another such product."""
    if not _is_product(product):
        return False
    level, has_softmax = [product], False
    for _ in range(_LONGEST):
        level = list(
            {user: None for node in level for user in node.users if not _is_product(user) or has_softmax}
        )
        if any(map(_is_product, level)):
            return True
        has_softmax = has_softmax or any(_name(node) == "softmax" for node in level)
    return False


def stays(cause: str) -> Decline:
    return Decline(f"{cause}, so attention stays written out")


def read(product: Node) -> Spelling:
    """Raises `Decline` at the first step that a fused kernel does not have."""
    found = Spelling([product])
    _take(found, _is_scale)
    if _take(found, lambda found, x, step: _name(step) == "tanh", once=True):
        inner = found.scale
        _take(found, _is_scale)
        found.softcap = found.scale / inner
    _take(found, _is_mask, once=True)
    _take(found, _is_sink, once=True)
    _take_maximum(found)
    _expect(found, _is_softmax)
    if found.sinks:
        _expect(found, _drops_sink)
    _take(found, _is_dropout, once=True)
    _expect(found, lambda found, x, step: _is_product(step) and step.args[0] is x and step.args[1] is not x)
    return found


def _readers(node: Node) -> list[Node]:
    """Dynamo leaves a node for each part of a result, whether it is read or not."""
    return [x for x in node.users if x.users or not nodes.is_getitem(x)]


def _take(found: Spelling, matches: Any, once: bool = False) -> bool:
    """Takes casts, and the steps between them that match."""
    has_matched = False
    while len(readers := _readers(x := found.steps[-1])) == 1:
        if not _is_cast(x, readers[0]):
            if (once and has_matched) or not matches(found, x, readers[0]):
                break
            has_matched = True
        found.steps.append(readers[0])
        if _is_product(readers[0]):
            break
    return has_matched


def _expect(found: Spelling, matches: Any) -> None:
    if not _take(found, matches, once=True):
        step, *others = _readers(found.steps[-1]) or [found.steps[-1]]
        raise stays(
            "attention's scores or weights are also used elsewhere"
            if others
            else f"no fused kernel has this {op_name(step)}"
        )


def _keeps_form(x: Node, step: Node) -> bool:
    old, new = example(x), example(step)
    return (
        torch.is_tensor(new)
        and new.dtype in nodes.FLOATS
        and new.device == old.device
        and same_shape(old.shape, new.shape)
    )


def _is_cast(x: Node, step: Node) -> bool:
    return _name(step) in _CASTS and step.args[:1] == (x,) and _keeps_form(x, step)


def _number(argument: Any) -> float | None:
    """If it is the same in every call."""
    value = example(argument) if isinstance(argument, Node) else argument
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return float(value.node.expr) if value.node.expr.is_number else None
    return float(value) if isinstance(value, (int, float)) else None


def _other_operand(x: Node, step: Node, *names: str) -> Any:
    """Of a binary operator that commutes."""
    is_plain = _name(step) in names and len(step.args) == 2 and not step.kwargs and _keeps_form(x, step)
    return step.args[step.args[0] is x] if is_plain and step.args.count(x) == 1 else None


def _is_scale(found: Spelling, x: Node, step: Node) -> bool:
    factor = _number(_other_operand(x, step, "mul"))
    if step.args[:1] == (x,) and (divisor := _number(_other_operand(x, step, "truediv", "div"))):
        factor = 1 / divisor
    if factor is None or not 0 < factor < math.inf:
        return False
    found.scale *= factor
    return True


def _is_mask(found: Spelling, x: Node, step: Node) -> bool:
    if (
        isinstance(added := _other_operand(x, step, "add"), Node)
        and getattr(example(added), "dtype", None) in nodes.FLOATS
    ):
        found.added = added
    is_filled = _name(step) == "masked_fill" and step.args[:1] == (x,) and _keeps_form(x, step)
    if is_filled and (fill := _number(arg(step, 2, "value"))) is not None:
        found.hidden, found.fill = arg(step, 1, "mask"), fill
    return bool(found.added or found.hidden)


def _is_last_dim(step: Node) -> bool:
    return isinstance(dim := arg(step, 1, "dim"), int) and dim in (-1, 3)


def _is_sink(found: Spelling, x: Node, step: Node) -> bool:
    parts: Any = arg(step, 0, "tensors") if _name(step) == "cat" and _is_last_dim(step) else ()
    if len(parts) == 2 and parts[0] is x and parts[1] is not x and same(example(parts[1]).shape[-1], 1):
        found.sinks = parts[1]
    return bool(found.sinks)


def _take_maximum(found: Spelling) -> None:
    """`x - max(x)`, which changes no softmax."""
    if len(readers := sorted(_readers(x := found.steps[-1]))) != 2:
        return
    peak, difference = readers
    if _name(peak) not in ("max", "amax") or not _is_last_dim(peak) or arg(peak, 2, "keepdim") is not True:
        return
    steps = [peak]
    while len(readers := _readers(last := steps[-1])) == 1 and readers != [difference]:
        is_values = _name(last) == "max" and nodes.is_getitem(readers[0]) and readers[0].args[1] == 0
        if not is_values and _name(readers[0]) != "detach":
            return
        steps += readers
    if (
        readers == [difference]
        and _name(difference) == "sub"
        and difference.args == (x, last)
        and not difference.kwargs
    ):
        found.steps += [*steps, difference]


def _is_softmax(found: Spelling, x: Node, step: Node) -> bool:
    return _name(step) == "softmax" and _is_last_dim(step) and _keeps_form(x, step)


def _drops_sink(found: Spelling, x: Node, step: Node) -> bool:
    whole, last = slice(None), slice(None, -1)
    return nodes.is_getitem(step) and step.args[1] in ((..., last), (whole, whole, whole, last))


def _is_dropout(found: Spelling, x: Node, step: Node) -> bool:
    is_on, share = (arg(step, 2, "training", True), _number(arg(step, 1, "p", 0.5)))
    if step.target is not F.dropout or share is None or share >= 1 or not isinstance(is_on, bool):
        return False
    found.dropout = share * is_on
    return True

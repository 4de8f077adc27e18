"""Tensors that follow from their elements' indices alone, as a diagonal or a band does."""

import math
from typing import Any

import torch
from torch.fx import Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, prims

_LEAVES = (prims.iota, *nodes.CONSTANTS)
_FLOAT32_INTEGERS = 2**24
# Their results are no further from zero than their operands are together.
_NO_LARGER = (
    *(aten.add, aten.sub, aten.neg, aten.abs, aten.sign, aten.div, aten.remainder, aten.clone, aten.where),
    *(aten.minimum, aten.maximum, aten.clamp_min, aten.clamp_max, prims.convert_element_type),
)


def is_positional(node: Node) -> bool:
    """Whether a tensor is elementwise arithmetic on `arange`, sizes and constants."""
    return all(is_op(step, *_LEAVES) or _is_step(step) for step in _steps(node))


def fits_float32(argument: Any) -> bool:
    """Whether float32 holds an integer argument exactly in every call. It may add a guard on sizes."""
    bounds: dict[Node, Size] = {}
    if nodes.is_tensor(argument):
        if not is_positional(argument):
            return False
        for step in sorted(_steps(argument)):
            bounds[step] = _bound(step, bounds)
    bound = _known(argument, bounds)
    return bound is not None and holds(bound < _FLOAT32_INTEGERS)


def _is_step(node: Node) -> bool:
    return nodes.is_pointwise(node) or nodes.is_view(node) or node.target is aten.div.Tensor_mode


def _steps(node: Node) -> set[Node]:
    return nodes.reach([node], lambda x: nodes.tensor_inputs(x) if _is_step(x) else ())


def _known(argument: Any, bounds: dict[Node, Size]) -> Size:
    if not isinstance(argument, Node):
        return abs(argument)
    return bounds[argument] if nodes.is_tensor(argument) else abs(fake(argument))


def _bound(node: Node, bounds: dict[Node, Size]) -> Size:
    """How far from zero an element may be, or None if that is not known."""
    if fake(node).is_floating_point():
        return None
    if is_op(node, prims.iota):
        start, step = (_known(node.kwargs[name], bounds) for name in ("start", "step"))
        return start + step * nodes.numel(node)
    if nodes.is_view(node):
        return bounds[arg(node, 0)]
    if fake(node).dtype not in nodes.INDICES:  # a narrower integer may wrap
        return 1 if fake(node).dtype is torch.bool else None
    if is_op(node, *nodes.CONSTANTS):
        return _known(arg(node, 1 if is_op(node, aten.full) else 0), bounds)
    operands = [_known(x, bounds) for x in (node.args[:1] if node.target is nodes.CAST else node.args)]
    if "alpha" in node.kwargs or not is_op(node, aten.mul, *_NO_LARGER) or any(x is None for x in operands):
        return None
    return math.prod(operands) if is_op(node, aten.mul) else sum(operands)

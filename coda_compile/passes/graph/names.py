"""What the report calls a node: its module, its line, and the idiom that it is a part of."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from coda_compile.passes.graph import nodes, tags

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = re.compile(
    r"\.__closure__\[\d+\]\.cell_contents|\.(__dict__|_modules|__self__|__wrapped__|__func__)\b"
    r"|\['_modules'\]|getattr\(|\.\w+\.__self__"
)
_FURTHEST = 4  # steps to a neighbour that knows its place


def module_of(node: Node) -> str:
    """As `named_modules` names it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return module_name(list(stack.values())[-1][0]) if stack else ""


def is_named(node: Node, pattern: str) -> bool:
    """A pattern stands for a run of whole parts of a dotted name."""
    return fnmatch.fnmatchcase(f".{module_of(node)}.", f"*.{pattern}.*")


def module_name(expression: str) -> str:
    """From the expression by which Dynamo reached a module."""
    path = re.sub(r"\['([^']*)'\]|\[(\d+)\]|, '([^']*)'\)", r".\1\2\3", _PLUMBING.sub("", expression))
    return re.sub(r"^([LG]\.)?((.*\b_orig_mod|self|fn|__import_\w+)(\.|$))?", "", path)


def source_of(node: Node) -> str:
    """The innermost line outside torch, as "file.py:12"."""
    return line_outside_torch(_FRAME.findall(node.meta.get("stack_trace") or ""))


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def line_outside_torch(frames: list[tuple[str, object]]) -> str:
    outside = [frame for frame in frames if not is_in_torch(frame[0])] or frames
    return f"{os.path.basename(outside[-1][0])}:{outside[-1][1]}" if outside else ""


def place_of(node: Node) -> tuple[str, str]:
    """The module and the line. Saved tensors, sums of gradients and our own nodes borrow a neighbour's."""
    has_own = source_of(node) and not node.meta.get("is_gradient_acc")
    placed = node if has_own else _nearest(node, module_of) or _nearest(node, source_of) or node
    return module_of(placed), source_of(placed) or "an unknown line"


def _nearest(node: Node, knows: Callable[[Node], str]) -> Node | None:
    ring = [node]
    for _ in range(_FURTHEST):
        if found := next(filter(knows, ring), None):
            return found
        ring = list(dict.fromkeys(x for near in ring for x in (*near.all_input_nodes, *near.users)))
    return None


def idioms_of(steps: Iterable[Node]) -> tuple[str, ...]:
    """The idioms that these nodes compute a part of, in order."""
    names = []
    for step in steps:
        # A norm's row scale keeps its label wherever a rule has moved the product.
        names += [name for x in nodes.tensor_inputs(step) for name in _norms_behind(x)]
        if not nodes.is_transparent(step):
            names.append(step.meta.get(tags.IDIOM, ""))
    return tuple(dict.fromkeys(filter(None, names)))


def _norms_behind(operand: Node) -> list[str]:
    """The norms whose statistics are factors of an operand [M, 1]."""
    node = nodes.origin(nodes.without_views(operand))
    if not nodes.is_tensor(node) or not nodes.same_shape(nodes.shape(node)[-1:], [1]):
        return []
    if (name := node.meta.get(tags.IDIOM, "")).endswith("Norm"):
        return [name]
    factors = nodes.tensor_inputs(node) if nodes.is_op(node, nodes.aten.mul) else []
    return [name for factor in factors for name in _norms_behind(factor)]

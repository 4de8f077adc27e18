"""Adding nodes to a graph, with the shapes and tags that the rest of the compiler expects."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from coda_compile.passes.graph import nodes, saving, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import (
    CAST,
    Size,
    aten,
    fake,
    is_tensor,
    prims,
    same_shape,
    shape,
    static,
)
from coda_compile.torch_internals import detect_fake_mode, enable_python_dispatcher

# Without the last three, the user's checkpointing would silently skip our nodes.
_INHERITED = (
    tags.IDIOM,
    tags.WHY_NOT_FP8,
    tags.SHARE,
    *("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "seq_nr", "custom"),
    *(*saving.KEYS, "partitioner_tag"),
)


class Emitter:
    """`emit(aten.mul.Tensor, x, y)` inserts a node before `before`, tagged as `like` is."""

    def __init__(self, before: Node, like: Node | None = None, **tags: Any) -> None:
        self.before, like = before, like or before
        self.graph = before.graph
        self.device = fake(like).device
        self._mode = detect_fake_mode([fake(like)])
        self.tags = {key: like.meta[key] for key in _INHERITED if key in like.meta} | tags

    @classmethod
    def after(cls, node: Node) -> Emitter:
        """Inserts right after a node, or after all of the graph's inputs if it is one."""
        last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
        return cls(last.next, node)

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        args = map_aggregate(args, self.size_node)
        result = self.evaluate(target, args, kwargs)
        while self.before._erased:  # inserting before it would link it into the graph again
            self.before = self.before.next
        with self.graph.inserting_before(self.before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self.tags, val=result)
        return node

    def as_glue(self) -> Emitter:
        """An emitter of the small nodes around a launch, which the report does not count as passes."""
        glue = copy.copy(self)
        glue.tags = self.tags | {tags.GLUE: True}
        return glue

    def evaluate(self, target: Any, args: Any, kwargs: Any) -> Any:
        values: Any = map_arg((args, kwargs), lambda node: node.meta["val"])
        assert self._mode is not None
        with self._mode, enable_python_dispatcher():
            return target(*values[0], **values[1])

    def cast(self, node: Node, dtype: torch.dtype = torch.float32) -> Node:
        return node if fake(node).dtype == dtype else self(CAST, node, dtype)

    def contiguous(self, node: Node) -> Node:
        return self(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        if same_shape(shape(node), sizes):
            return node
        sizes = list(sizes)
        unknown = [index for index, size in enumerate(sizes) if static(size) in (None, -1)]
        if len(unknown) == 1:
            sizes[unknown[0]] = -1
        return self(aten.reshape.default, node, sizes)

    def matrix(self, node: Node) -> Node:
        """The node with its leading dimensions merged."""
        return node if len(shape(node)) == 2 else self.reshape(node, [-1, (shape(node) or [1])[-1]])

    def like(self, node: Node, model: Node) -> Node:
        return self.cast(self.reshape(node, shape(model)), fake(model).dtype)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self(aten.permute.default, node, list(order))

    def expand(self, node: Node, sizes: Sequence[Size]) -> Node:
        return node if same_shape(shape(node), sizes) else self(aten.expand.default, node, list(sizes))

    def slice(self, node: Node, dim: int, start: int, stop: int) -> Node:
        return self(aten.slice.Tensor, node, dim % len(shape(node)), start, stop)

    def full(self, sizes: Sequence[Size], number: Any, dtype: torch.dtype = torch.float32) -> Node:
        return self(aten.full.default, list(sizes), number, dtype=dtype, device=self.device)

    def arange(self, count: Size) -> Node:
        placed = {"dtype": torch.int64, "device": self.device, "requires_grad": False}
        return self(prims.iota.default, count, start=0, step=1, **placed)

    def row_sum(self, node: Node) -> Node:
        return self(aten.sum.dim_IntList, node, [-1], True)

    def total(self, terms: Sequence[Node]) -> Node:
        return functools.reduce(functools.partial(self, aten.add.Tensor), terms)

    def size_node(self, size: Any) -> Any:
        return self._expression(size.node.expr) if isinstance(size, torch.SymInt) else size

    def _expression(self, expression: Any) -> Any:
        """Sizes are rebuilt from the graph's inputs, so that they depend on no tensor that is computed."""
        if expression.is_number:
            return int(expression)
        for node in self.graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and value.node.expr == expression:
                return node
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer and expression.exp > 0:
            combine, parts = operator.mul, [expression.base] * int(expression.exp)
        elif type(expression).__name__ in _COMBINERS:
            combine, parts = _COMBINERS[type(expression).__name__], expression.args
        else:
            return self._size_of_input(expression)
        return functools.reduce(functools.partial(self, combine), map(self._expression, parts))

    def _size_of_input(self, expression: Any) -> Node:
        for node in filter(is_tensor, self.graph.find_nodes(op="placeholder")):
            for dim, size in enumerate(shape(node)):
                if isinstance(size, torch.SymInt) and size.node.expr == expression:
                    return self(aten.sym_size.int, node, dim)
        raise Decline(f"the size {expression} is not known from the graph's inputs")


_COMBINERS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
}


def replace(old: Node, new: Node) -> None:
    """Hand `old`'s users to `new`, move any that came before it, and drop what that leaves dead."""
    old.replace_all_uses_with(new)
    nodes.delay_users([new], new)
    erase_if_dead(old)


def erase_if_dead(node: Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and not node._erased and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def refresh_views(sources: Iterable[Node]) -> None:
    """Bring the strides of these nodes' views up to date."""
    views = (user for source in sources for user in source.users if nodes.is_view(user))
    for view in sorted(nodes.followed(views, nodes.is_view)):
        view.meta["val"] = Emitter(view).evaluate(view.target, view.args, view.kwargs)

"""A mask as a formula: each element follows from elements of other tensors, through any views between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from coda_compile.passes.analysis import axes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same


class Element(NamedTuple):
    """Its index `at` has None where only position 0 is read. Any other entry is its reader's to interpret."""

    node: Node
    at: tuple[Any, ...]

    @property
    def operands(self) -> list[Any]:
        """Of a pointwise node: its arguments, each tensor as the element that this one reads."""
        return [element(x, self.at) if nodes.is_tensor(x) else x for x in self.node.args]  # type: ignore[arg-type]

    @property
    def constant(self) -> Any:
        """The number that fills its tensor, if one does. It may be a symbolic size's node."""
        node = self.node
        return arg(node, int(is_op(node, aten.full))) if is_op(node, *nodes.CONSTANTS) else None


def element(node: Node, index: Sequence[Any]) -> Element:
    """Of a tensor that broadcasts to an index, behind all copies and views that keep its positions."""
    tensor = fake(node)
    own = zip(index[len(index) - tensor.dim() :], tensor.shape, tensor.stride())
    index = [None if same(size, 1) or same(stride, 0) else position for position, size, stride in own]
    starts_at_zero = is_op(node, aten.slice) and arg(node, 2, "start") in (0, None)
    is_copy = is_op(node, *nodes.COPIES, aten.expand)
    if is_copy or (starts_at_zero and arg(node, 4, "step", 1) == 1):
        return element(arg(node, 0), index)
    if is_op(node, aten.permute, *nodes.RESHAPES):
        source = arg(node, 0)
        moved: list[Any] = [None] * len(nodes.shape(source))
        for dim in (dim for dim, size in enumerate(tensor.shape) if not same(size, 1)):
            behind = axes.behind(node, range(dim, dim + 1), source)
            if not behind or len(behind) > 1:
                return Element(node, tuple(index))
            moved[behind.start] = index[dim]
        return element(source, moved)
    return Element(node, tuple(index))

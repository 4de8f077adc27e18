"""A launch stores its results in the GEMM's rows, whatever copies it took over. Some operators mind that."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node, map_arg

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op
from coda_compile.torch_internals import inductor_prims


@contextlib.contextmanager
def kept_where_needed(graph: Graph) -> Iterator[None]:
    """Such an operator's operands get their earlier strides back, by a copy if the block changed them."""
    earlier = {
        (node, place): fake(operand).stride()
        for node in filter(_minds_strides, graph.nodes)
        for place, operand in enumerate(node.args)
        if nodes.is_tensor(operand)
    }
    yield
    for (node, place), strides in earlier.items():
        if not node._erased and not _has_strides(_afresh(operand := arg(node, place)), strides):
            emit = Emitter(node, operand).as_glue()
            node.update_arg(place, emit(inductor_prims.force_stride_order, operand, list(strides)))


def _minds_strides(node: Node) -> bool:
    if node.target is aten.view.dtype:
        return fake(node).itemsize != fake(arg(node, 0)).itemsize
    return is_op(node, aten.view_as_complex, *gemms.SCALED_PRODUCTS)


def _has_strides(value: torch.Tensor, strides: tuple[nodes.Size, ...]) -> bool:
    return all(
        nodes.same(size, 1) or nodes.same(own, wanted)
        for size, own, wanted in zip(value.shape, value.stride(), strides)
    )


def _afresh(node: Node) -> torch.Tensor:
    """As Inductor will see it. A pointwise result follows the strides of its operands."""

    def is_step(step: Node) -> bool:
        return nodes.is_light(step) or (step.target is aten.view.dtype and not _minds_strides(step))

    values: dict[Node, torch.Tensor] = {}
    for step in sorted(nodes.reach([node], lambda x: nodes.tensor_inputs(x) if is_step(x) else ())):
        if is_step(step):
            given = map_arg((step.args, step.kwargs), lambda x: values.get(x, x))  # type: ignore[arg-type, return-value]
            values[step] = Emitter(step).evaluate(step.target, *given)
    return values.get(node, fake(node))

"""A float32 router on bfloat16 tokens runs on the tensor cores, and the tokens are never widened.

A float32 number is a sum of three bfloat16 numbers, and a product of two of those is exact in float32.
So each small operand is cut into such parts, which lie side by side in one GEMM.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.wide_product import wide_product
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape

_EXACT = 3  # parts


def multiply_in_parts(graph: Graph, context: Context) -> None:
    products = nodes.find(graph, gemms.MM)
    for forward in [x for x in products if _is_a_router(x, context)]:
        tokens, weight = arg(forward, 0), arg(forward, 1)
        backward = [x for x in products if not x._erased and nodes.is_backward(x)]
        for wgrad in (x for x in backward if arg(x, 1) is tokens and gemms.is_transpose(arg(x, 0))):
            _replace_wgrad(wgrad)
        for dgrad in (x for x in backward if not x._erased and _is_dgrad(x, weight)):
            _replace_dgrad(dgrad)
        context.rewrote(forward, "experts", "the float32 router multiplies bfloat16 parts")
        emit = Emitter(forward)
        parts = _parts(emit, emit.permute(weight, [1, 0]), _EXACT)
        side_by_side = emit(wide_product, arg(tokens, 0), emit.permute(_joined(emit, parts, 0), [1, 0]))
        replace(forward, _sum_of_parts(emit, side_by_side, len(parts), 1))


def _is_widened(node: Node) -> bool:
    return nodes.is_widening(node) and fake(arg(node, 0)).dtype == torch.bfloat16


def _is_a_router(gemm: Node, context: Context) -> bool:
    """Few scores for each token, of which the best are chosen."""
    if nodes.is_backward(gemm) or not _is_widened(arg(gemm, 0)) or gemms.is_eligible(gemm, context):
        return False
    depth, experts = map(nodes.static, shape(arg(gemm, 1)))
    if not (depth and experts and experts % 8 == 0 and _EXACT * experts <= depth):
        return False
    if context.target.device_type not in (None, fake(gemm).device.type):
        return False

    def keeps_scores(user: Node) -> bool:
        return nodes.is_light(user) and not nodes.is_backward(user)

    return any(is_op(user, aten.topk) for user in nodes.users_through(gemm, keeps_scores))


def _is_dgrad(gemm: Node, weight: Node) -> bool:
    """Whose result is rounded to bfloat16 at once."""
    (own, is_flipped), (other, is_other_flipped) = map(gemms.without_transposes, (arg(gemm, 1), weight))
    is_rounded = all(nodes.is_float_cast(x) and fake(x).dtype == torch.bfloat16 for x in gemm.users)
    return own is other and is_flipped != is_other_flipped and is_rounded


def _parts(emit: Emitter, matrix: Node, count: int) -> list[Node]:
    """From the largest. Each has the leading bits of what the others leave."""
    source, is_transposed = gemms.without_transposes(matrix)
    if _is_widened(source):
        return [emit.permute(arg(source, 0), [1, 0] if is_transposed else [0, 1])]
    parts = []
    for _ in range(count - 1):
        # Inductor would drop a cast to bfloat16 and back.
        bits = emit(aten.bitwise_and.Scalar, emit(aten.view.dtype, matrix, torch.int32), -(2**16))
        parts.append(emit(aten.view.dtype, bits, torch.float32))
        matrix = emit(aten.sub.Tensor, matrix, parts[-1])
    return [emit.cast(part, torch.bfloat16) for part in (*parts, matrix)]


def _joined(emit: Emitter, parts: list[Node], dim: int) -> Node:
    return emit(aten.cat.default, parts, dim) if len(parts) > 1 else parts[0]


def _sum_of_parts(emit: Emitter, joined: Node, count: int, dim: int) -> Node:
    size = shape(joined)[dim] // count
    parts = [emit.slice(joined, dim, index * size, (index + 1) * size) for index in reversed(range(count))]
    if count == 1:
        return joined
    # An infinity makes the smaller parts NaN.
    return emit(aten.where.self, emit(aten.isinf.default, parts[-1]), parts[-1], emit.total(parts))


def _replace_wgrad(wgrad: Node) -> None:
    emit = Emitter(wgrad)
    parts = _parts(emit, arg(arg(wgrad, 0), 0), _EXACT)
    stacked = emit(wide_product, emit.permute(_joined(emit, parts, 1), [1, 0]), arg(arg(wgrad, 1), 0))
    replace(wgrad, _sum_of_parts(emit, stacked, len(parts), 0))


def _replace_dgrad(dgrad: Node) -> None:
    """The products that are left out are as small as float32's rounding."""
    emit = Emitter(dgrad)
    gradients, weights = (_parts(emit, arg(dgrad, side), _EXACT) for side in (0, 1))
    pairs = [(x, y) for place, x in enumerate(gradients) for y in weights[: _EXACT - place]]
    lefts, rights = map(list, zip(*pairs))
    product = emit(gemms.MM, _joined(emit, lefts, 1), _joined(emit, rights, 0))
    for cast in list(dgrad.users):
        replace(cast, product)

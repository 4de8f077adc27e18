"""The adapters rule: in `x @ W + s * (h @ B)`, with a narrow `h`, the second product joins the first's sum.

That is LoRA, where `h = x @ A`. Scalars move to the narrow side of each product, forward and backward, so
nothing as wide as the projection is scaled or stored on its own.
"""

import math
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, saving
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.gemms import MM
from coda_compile.passes.graph.match import column, full
from coda_compile.passes.graph.nodes import arg, aten, fake, same, shape


@dataclass(frozen=True)
class Adapter:
    """`total = x @ W + (scale * (x @ first)) @ second`."""

    total: Node
    first: Node
    second: Node
    scale: float


def join_adapters(graph: Graph, context: Context) -> None:
    context.notes[Fact.ADAPTERS] = {}
    for gemm in nodes.find(graph, MM):
        if not gemm._erased and gemms.is_thin(gemm) and fake(gemm).dtype != torch.float16:
            with context.attempt(gemm):
                if nodes.is_backward(gemm):
                    _match_dgrad(_scale_afterwards(gemm), context)
                else:
                    _join(gemm, context)


def as_scaled(node: Node) -> tuple[Node, float] | None:
    """Match `x * number`; return both."""
    if nodes.is_float_arithmetic(node, aten.mul) and isinstance(arg(node, 1), (int, float)):
        return arg(node, 0), arg(node, 1)
    return None


def _scale_afterwards(gemm: Node) -> Node:
    """`(s * a) @ b` becomes `s * (a @ b)`, if `a` is larger than the result. Returns the GEMM."""
    left = arg(gemm, 0)
    is_transposed = gemms.is_transpose(left)
    scaled = as_scaled(nodes.origin(arg(left, 0) if is_transposed else left))
    if not scaled or not cost.is_smaller(nodes.numel(gemm), nodes.numel(left)):
        return gemm
    emit = Emitter(gemm)
    operand = emit.like(scaled[0], arg(left, 0) if is_transposed else left)
    product = emit(MM, emit.permute(operand, [1, 0]) if is_transposed else operand, arg(gemm, 1))
    replace(gemm, emit(aten.mul.Tensor, product, scaled[1]))
    return product


def _as_term_of(base: Node, emit: Emitter, left: Node, right: Node, context: Context) -> Node:
    """A product with the base GEMM's layout."""
    axis = gemms.contiguous_axis(arg(base, 1))
    if not same(fake(right).stride(axis), 1):
        order = [1 - axis, axis]
        right = emit.permute(emit.contiguous(emit.permute(right, order)), order)
    product = emit(MM, left, right)
    gemms.check(product, context)
    return product


def _match_dgrad(gemm: Node, context: Context) -> None:
    """Match `dh @ A + dy @ W`. The fusion stage adds up GEMMs that have one type and layout."""
    others = gemms.summands(gemms.outermost_sum(gemm), shared=False)
    base = next((x for x in others if _is_base(x, gemm, context)), None)
    if base and fake(base).dtype == fake(gemm).dtype:
        emit = Emitter(gemm)
        replace(gemm, emit.like(_as_term_of(base, emit, arg(gemm, 0), arg(gemm, 1), context), gemm))
        context.rewrote(base, "adapters", "the adapter's input gradient is one more term of the dgrad")


def _is_rounded_to(dtype: torch.dtype, node: Node) -> bool:
    readers = nodes.users_through(node, lambda user: nodes.is_op(user, *nodes.RESHAPES))
    return fake(node).dtype == dtype or all(
        nodes.is_float_cast(x) and fake(x).dtype == dtype for x in readers
    )


def _is_low_rank_update(narrow: Node, base: Node) -> bool:
    """Whether both read one input, but for dropout. Rounding their sum loses no more than rounding each."""
    first, x = nodes.origin(narrow), nodes.origin(arg(base, 0))
    return first.target is MM and x in nodes.light_ancestors(arg(first, 0))


def _is_base(node: Node, thin: Node, context: Context) -> bool:
    return (
        node.target is MM
        and nodes.same_shape(shape(node), shape(thin))
        and cost.is_smaller(shape(arg(thin, 0))[1], shape(arg(node, 0))[1])
        and fake(node).dtype != torch.float16  # which a scale that moves, or a cast, could overflow
        and gemms.is_eligible(node, context)
    )


def _join(second: Node, context: Context) -> None:
    """Match `base [+ bias] + s * second`, with no other use of any part."""
    end, scale = nodes.only_user(second), 1.0
    while end and (scaled := as_scaled(end)):
        end, scale = nodes.only_user(end), scale * scaled[1]
    if not end or not gemms.is_plain_sum(end) or nodes.is_backward(end):
        return
    for operand in map(nodes.origin, nodes.tensor_inputs(end)):
        biased = (full("product") + column("bias")).match(operand)
        base = nodes.origin(biased["product"]) if biased else operand
        if (
            _is_base(base, second, context)
            and nodes.only_user(operand) is end
            and nodes.only_user(base) in (operand, end)
        ):
            _add_first(base, biased["bias"] if biased else None, second, scale, end, context)
            return


def _add_first(
    base: Node, bias: Node | None, second: Node, scale: float, end: Node, context: Context
) -> None:
    emit, narrow = Emitter(end, base), arg(second, 0)
    # What looks like an adapter may be features, such as times, whose differences a rounding would wipe out.
    if fake(second).dtype != fake(base).dtype:
        raise Decline("the adapter has another type than its GEMM, so its product stays apart; use autocast")
    if not (_is_rounded_to(fake(base).dtype, end) or _is_low_rank_update(narrow, base)):
        raise Decline("the sum with the adapter is kept in float32, so the adapter's product stays apart")
    if abs(math.frexp(scale)[0]) != 0.5 and not nodes.is_op(nodes.origin(narrow), aten.mm):
        raise Decline("the narrow product's scale would round an operand that no GEMM has rounded")
    inner = Emitter(end, base, **gemms.inner_emitter(base).tags)
    left = narrow if scale == 1 else inner(aten.mul.Tensor, narrow, scale)
    product = _as_term_of(base, inner, left, arg(second, 1), context)
    total = (inner if bias else emit)(aten.add.Tensor, base, product)
    result = emit(aten.add.Tensor, total, bias) if bias else total
    base.meta |= saving.for_steps_of(base)
    first = nodes.origin(narrow)
    if first.target is MM and nodes.origin(arg(first, 0)) is nodes.origin(arg(base, 0)):
        context.notes[Fact.ADAPTERS][base] = Adapter(total, arg(first, 1), arg(product, 1), scale)
    context.rewrote(base, "adapters", "the adapter's second product is one more term of the GEMM")
    replace(end, Emitter(end).like(result, end))

"""Which matrix products our kernels can take, and what surrounds one."""

from collections.abc import Callable

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from coda_compile.ir.sizes import ALIGNMENT, dtype_name
from coda_compile.ops.pin import pin
from coda_compile.passes import cost
from coda_compile.passes.graph import nodes, saving, tags
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import has_rows, holds
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape
from coda_compile.report import reasons
from coda_compile.torch_internals import inductor_config, saved_tensor_hooks

MM = aten.mm.default
SCALED_PRODUCTS = (aten._scaled_mm, aten._scaled_mm_v2, aten._scaled_grouped_mm, aten._scaled_grouped_mm_v2)
_PRODUCTS = (
    *nodes.GEMMS,
    *SCALED_PRODUCTS,
    *(aten._int_mm, aten._weight_int8pack_mm, aten._weight_int4pack_mm),
)


def contiguous_axis(operand: Node) -> int:
    """The axis along which TMA will read a matrix, or each one of a stack."""
    value = fake(operand)
    *stack, down, across = value.stride()
    axis = int(same(across, 1) or not same(down, 1))
    source = nodes.without_views(operand)
    # Inductor lays out what it computes as we ask; anything else would have to be copied each step.
    if source.op != "call_function" or is_op(source, MM.overloadpacket) or nodes.is_getitem(source):
        (pitch, step), start = (down, across) if axis else (across, down), value.storage_offset()
        if not same(step, 1) or cost.is_smaller(pitch, value.shape[axis - 2]):
            raise Decline(
                f"an operand's strides {value.stride()} are not those of a matrix; make it contiguous"
            )
        if not all(same(size * value.element_size() % ALIGNMENT, 0) for size in (*stack, pitch, start)):
            raise Decline(
                f"an operand's rows are {pitch} elements apart, "
                "and TMA needs multiples of 16 bytes; pad that size"
            )
    return axis


def check(gemm: Node, context: Context) -> None:
    """Raises `Decline` unless our kernel can run this `mm` or `addmm`."""
    _check_form(gemm, context)
    if not context.cost.has_epilogues:
        raise Decline(reasons.NO_KERNELS)


def _check_form(gemm: Node, context: Context) -> None:
    a, b = (arg(gemm, index) for index in (-2, -1))
    check_operands(gemm, a, b, context)
    check_padding(shape(b)[1])
    contiguous_axis(a), contiguous_axis(b)


def check_operands(gemm: Node, a: Node, b: Node, context: Context, token_axis: int = 0) -> None:
    """The device, types and sizes. `coda.min_rows` applies to that axis of `a`."""
    value, options = fake(gemm), context.options
    if context.target.device_type not in (None, value.device.type):
        raise Decline(f"the GEMM is on {value.device.type}, not on the GPU")
    if inductor_config.cpp_wrapper or inductor_config.fx_wrapper:
        raise Decline("the kernels are launched from Inductor's Python wrapper; turn off cpp_wrapper to fuse")
    if (name := dtype_name(value.dtype)) not in context.target.gemm_dtypes:
        raise Decline(
            f"the GEMM is {name}, and the kernels take bfloat16 or float16; use autocast or cast the model"
        )
    if not fake(a).dtype == fake(b).dtype == value.dtype:
        raise Decline("the GEMM's operands have different types")
    # Under expert parallelism, the count of tokens is data. A launch with none or one runs in plain PyTorch.
    rows, sides = shape(a)[token_axis], [*shape(a), *shape(b)]
    is_counted = gemm.target is aten._grouped_mm.default and bool(free_unbacked_symbols(rows))
    sides = [side for side in sides if not (is_counted and same(side, rows))]
    if free_unbacked_symbols(sides):
        raise Decline("the GEMM's size depends on tensor values; pad it to a fixed size")
    if not all(holds(side >= 2) for side in sides):
        raise Decline("the GEMM has a side of length 0 or 1")
    if not is_counted and not has_rows(rows, options.min_rows):
        raise Decline(
            f"{cost.in_words(rows)} rows are fewer than coda.min_rows = {options.min_rows}; lower it to fuse"
        )


def check_padding(width: nodes.Size, grain: int = 8) -> None:
    """We pad a ragged result's rows, and the backward pass is compiled for the one pitch that it has seen."""
    if same(width % grain, 0):
        return
    if nodes.static(width) is None:
        raise Decline("the GEMM's width changes between calls; fix it with torch._dynamo.mark_static")
    if may_copy_saved_tensors():
        raise Decline(
            f"a saved-tensor hook could undo our padding of rows; make the width a multiple of {grain}"
        )


def may_copy_saved_tensors() -> bool:
    """Whether hooks, such as those that offload activations, handle what the forward pass saves."""
    return saved_tensor_hooks(True) is not None


def is_eligible(node: Node, context: Context) -> bool:
    return context.cost.has_epilogues and is_large(node, context)


def is_large(node: Node, context: Context) -> bool:
    """Whether it would be eligible where there are epilogues."""
    is_product = node.target in (MM, aten.addmm.default) and tags.GLUE not in node.meta
    return is_product and accepts(_check_form, node, context)


def may_be_a_head(node: Node, context: Context) -> bool:
    return context.cost.rewrites_heads(context.options.low_memory_loss) and is_large(node, context)


def eligible(
    graph: Graph, context: Context, test: Callable[[Node, Context], bool] = is_eligible
) -> list[Node]:
    return [node for node in nodes.find(graph, MM, aten.addmm.default) if test(node, context)]


def single_products(graph: Graph, context: Context) -> list[Node]:
    """Each `bmm` with a batch of one, in a type and of sizes that our kernels take."""
    return [
        node
        for node in nodes.find(graph, aten.bmm.default)
        if same(shape(node)[0], 1) and dtype_name(fake(node).dtype) in context.target.gemm_dtypes
        if context.target.device_type in (None, fake(node).device.type) and context.cost.has_epilogues
        if not free_unbacked_symbols(sides := (*shape(node)[1:], shape(arg(node, 0))[2]))
        if all(nodes.static(side) not in (0, 1) for side in sides)
    ]


def is_weight_gradient(gemm: Node) -> bool:
    """Whether a GEMM sums over the tokens."""
    return (nodes.is_backward(gemm) or tags.EARLY_WEIGHT_GRADIENT in gemm.meta) and is_transpose(arg(gemm, 0))


def left_operand(product: Node) -> Node:
    return arg(product, int(is_op(product, aten.addmm, aten.baddbmm)))


def is_product(node: Node) -> bool:
    """Of any kind. An outer product, as of RoPE's positions and frequencies, does not count."""
    return is_op(node, *_PRODUCTS) and cost.is_smaller(1, shape(left_operand(node))[-1])


def is_thin(gemm: Node) -> bool:
    """Whether one side is far shorter than the other two, as in a low-rank product."""
    return cost.is_thin((*shape(gemm)[-2:], shape(left_operand(gemm))[-1]))


def is_transpose(node: Node) -> bool:
    return is_op(node, aten.permute) and [dim % 2 for dim in arg(node, 1)] == [1, 0]


def without_transposes(node: Node) -> tuple[Node, bool]:
    """Strip transposes of a matrix, or of each one of a stack; also return whether their number is odd."""
    is_transposed = False
    while is_transpose(node) or (is_op(node, aten.permute) and [x % 3 for x in arg(node, 1)] == [0, 2, 1]):
        node, is_transposed = arg(node, 0), not is_transposed
    return node, is_transposed


def summands(node: Node, shared: bool = True) -> list[Node]:
    """Match `a + b + ...`, all of one shape; return the terms. Without `shared`, stop at a sum with
    other users.
    """
    while nodes.is_transparent(node) and (shared or len(arg(node, 0).users) == 1):
        node = arg(node, 0)
    if not is_plain_sum(node):
        return [node]
    operands: list[Node] = list(node.args)  # type: ignore[arg-type]
    return [term for x in operands for term in (summands(x, shared) if shared or len(x.users) == 1 else [x])]


def outermost_sum(node: Node) -> Node:
    """The last of the sums that are a node's only use, or else the node."""
    last = node
    while len(node.users) == 1 and (
        nodes.is_transparent(user := next(iter(node.users))) or is_plain_sum(user)
    ):
        node = user
        last = node if is_plain_sum(node) else last
    return last


def is_plain_sum(node: Node) -> bool:
    return (
        nodes.is_float_arithmetic(node, aten.add)
        and all(nodes.is_tensor(x) and nodes.same_shape(shape(x), shape(node)) for x in node.args)  # type: ignore[arg-type]
    )


def stored_result(gemm: Node) -> Node:
    """A GEMM's result after the scale and bias that only it feeds, whatever the graph returns."""
    node = best = gemm
    while len(users := [user for user in node.users if user.op != "output"]) == 1:
        (node,) = users
        large = [x for x in nodes.tensor_inputs(node) if _is_dense(x, gemm)]
        is_affine = is_op(node, aten.add, aten.sub, aten.mul) and len(large) == 1
        is_affine |= is_plain_sum(node) and all(x.target is MM for x in large) and any(map(is_thin, large))
        if node.target is pin:
            return node
        if nodes.is_backward(node) or not (nodes.is_transparent(node) or is_affine):
            break
        if not nodes.is_view(node) and fake(node).element_size() <= fake(best).element_size():
            best = node
    return best


def _is_dense(node: Node, gemm: Node) -> bool:
    """Whether a node is as large as a GEMM's result, and not just a row vector times a column vector."""
    node = arg(node, 0) if is_op(node, *nodes.RESHAPES) else node
    sizes = (
        [nodes.numel(x) for x in nodes.tensor_inputs(node)] if is_op(node, aten.mul) else [nodes.numel(node)]
    )
    return any(nodes.same(size, nodes.numel(gemm)) for size in sizes)


def is_ragged(gemm: Node) -> bool:
    """Whether a GEMM has a fixed side that cuBLAS's fast kernels may refuse."""
    sizes = (*shape(arg(gemm, 0)), shape(gemm)[1])
    return any((nodes.static(size) or 0) % 8 for size in sizes)


def needs_our_kernel(gemm: Node) -> bool:
    return is_ragged(gemm) or tags.NEEDS_OUR_KERNEL in gemm.meta or tags.SHARE in gemm.meta


def inner_emitter(gemm: Node) -> Emitter:
    return Emitter(gemm, **saving.for_steps_of(gemm))

"""Gives each FP8 GEMM operands that are quantised along its K. The fuser then finds who stores them."""

from collections import defaultdict

from torch.fx import Graph, Node

from coda_compile.ir.sizes import dtype_name
from coda_compile.ops.centre_rows import centre_rows
from coda_compile.ops.quantize import dequantize
from coda_compile.passes.fusion import weight_gradients
from coda_compile.passes.fusion.skipping import Skips
from coda_compile.passes.graph import gemms, grouped, nodes, products, quantized, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, erase_if_dead, replace
from coda_compile.passes.graph.gemms import is_product
from coda_compile.passes.graph.nodes import arg, aten, fake, shape
from coda_compile.passes.rules.fp8 import experts
from coda_compile.passes.rules.fp8.choice import LOW_RANK, why_illegal
from coda_compile.report.entries import Precision

_UNKNOWN = "it belongs to no projection of the forward pass"


def quantize_operands(graph: Graph, context: Context) -> None:
    if context.options.precision != "fp8":
        return
    for matrix, wgrads in sibling_groups(graph).items():
        outputs = [shape(wgrad)[0] for wgrad in wgrads]
        is_few = len(wgrads) <= context.target.most_siblings
        if is_few and context.cost.joins_fp8_weight_gradients(shape(matrix)[1], outputs):
            weight_gradients.transpose(wgrads, Skips.of(context))
    reasons = _reasons(graph, context)
    _report(reasons, context)
    # The fuser quantises the operands of the experts' wgrads itself.
    for gemm in list(filter(grouped.is_weight_gradient, reasons)):
        gemm.meta[tags.WHY_NOT_FP8] = reasons.pop(gemm)
    chosen = [gemm for gemm, reason in reasons.items() if not reason]
    chosen = [
        x for gemm in chosen for x in (experts.split_joined(gemm) if grouped.offsets_of(gemm) else [gemm])
    ]
    _centre_in_the_same_pass(graph, set(chosen))
    operands = _Operands()
    for gemm in chosen:
        for side in (0, 1):
            old = arg(gemm, side)
            gemm.update_arg(side, operands.quantized(gemm, side))
            erase_if_dead(old)
        gemm.meta[tags.NEEDS_OUR_KERNEL] = True


def _report(reasons: dict[Node, str], context: Context) -> None:
    for gemm, reason in reasons.items():
        is_wgrad = gemms.is_weight_gradient(gemm) or grouped.is_weight_gradient(gemm)
        role = "wgrad" if is_wgrad else "dgrad" if nodes.is_backward(gemm) else "forward"
        dtype = dtype_name(fake(gemm).dtype) if reason else "fp8"
        context.record(Precision(*context.locate(gemm), role, dtype, reason))


def sibling_groups(graph: Graph) -> dict[Node, list[Node]]:
    """The wgrads that are meant for FP8, by the input that they share."""
    groups = defaultdict(list)
    for gemm in nodes.find(graph, gemms.MM):
        if gemms.is_weight_gradient(gemm) and gemm.meta.get(tags.WHY_NOT_FP8) == "":
            groups[arg(gemm, 1)].append(gemm)
    return groups


def _reasons(graph: Graph, context: Context) -> dict[Node, str]:
    """For each GEMM, why it stays as it is."""
    found = [
        x
        for x in nodes.find(graph, gemms.MM, aten.addmm.default, grouped.GROUPED_MM)
        if tags.GLUE not in x.meta
    ]
    reasons = {
        gemm: gemm.meta.get(tags.WHY_NOT_FP8, _UNKNOWN) or why_illegal(gemm, context)
        for gemm in filter(is_product, found)
    }
    for gemm in [gemm for gemm, reason in reasons.items() if not reason and not gemms.is_thin(gemm)]:
        # A low-rank term can share its base GEMM's accumulator only in the same precision.
        for term in gemms.summands(gemms.outermost_sum(gemm), shared=False):
            if reasons.get(term) == LOW_RANK:
                reasons[term] = why_illegal(term, context)
    return reasons


def _centre_in_the_same_pass(graph: Graph, chosen: set[Node]) -> None:
    """A LayerNorm's operand is final only once its rows are centred, so it takes a pass in any case."""
    for node in nodes.find(graph, centre_rows):
        if chosen.issuperset(node.users):
            _, x, gain, centres, _ = nodes.tensor_arguments(node)
            emit = Emitter(node, x)
            centred = emit(aten.sub.Tensor, emit.cast(x), emit(aten.unsqueeze.default, centres, 1))
            replace(node, emit.like(products.with_vectors(emit, aten.mul.Tensor, centred, gain), node))


def _saved_for_the_dgrad(operand: Node) -> Node | None:
    """Match `W.T`, where `W` is in the form that only a dgrad can read; return what that was made from."""
    restored, is_transposed = gemms.without_transposes(operand)
    if is_transposed and quantized.form_of(restored) == "transposed":
        return arg(arg(arg(restored, 0), 0), 0)
    return None


class _Operands:
    """Each matrix is quantised once for each form, and all its forms at one place."""

    def __init__(self) -> None:
        self._restored: dict[tuple[Node, str], Node] = {}
        self._transposes: dict[Node, Node] = {}
        self._stacks: dict[tuple[Node, str], list[Node]] = {}
        self._gathered: dict[Node, Node | None] = {}

    def quantized(self, gemm: Node, side: int) -> Node:
        operand = arg(gemm, side)
        if side == 1 and (weight := _saved_for_the_dgrad(operand)):
            operand = self._transpose(weight, gemm)
        if quantized.form_of(operand):
            return operand
        if grouped.offsets_of(gemm):
            if side == 1:
                return experts.quantized_weights(gemm, self._stacks)
            if operand not in self._gathered:
                self._gathered[operand] = experts.quantized_tokens(gemm)
            if gathered := self._gathered[operand]:
                return gathered
        # Each token keeps scales of its own, unless the GEMM sums over the tokens.
        has_tokens_as_rows = side == 0 and not gemms.is_weight_gradient(gemm)
        is_row_major = has_tokens_as_rows or gemms.contiguous_axis(operand) == 1
        is_k_major = is_row_major == (side == 0)
        form = ("rows", "blocks")[side] if is_k_major else "transposed"
        matrix = operand if is_row_major else self._transpose(operand, gemm)
        if (matrix, form) not in self._restored:
            emit = Emitter(min([gemm, *quantized.quantizers(matrix)]), gemm)
            self._restored[matrix, form] = emit(dequantize, *quantized.emit_form(emit, matrix, form), form)
        restored = self._restored[matrix, form]
        return restored if is_row_major else self._transpose(restored, gemm)

    def _transpose(self, matrix: Node, gemm: Node) -> Node:
        if gemms.is_transpose(matrix):
            return arg(matrix, 0)
        if matrix not in self._transposes:
            self._transposes[matrix] = Emitter(gemm).permute(matrix, [1, 0])
        return self._transposes[matrix]

"""The rules that run on the joint forward and backward graph, in order."""

from __future__ import annotations

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes import (
    adjoint,
    budget,
    chunked_loss,
    cleanup,
    complex_numbers,
    embedding,
    exponent,
    gemms,
    loss,
    merged,
    mutation,
    nodes,
    rounding,
    saving,
    scale,
)
from coda_compile.passes.context import Context
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, aten
from coda_compile.torch_internals import memory_budget

_HIDDEN = "coda_hidden"
_READ_BY_EAGER = "coda_read_by_eager"  # on the output node, for `finish`


def rewrite(graph: Graph, context: Context) -> None:
    if not gemms.eligible(graph, context):
        return
    notes = graph.output_node().meta
    if memory_budget(graph) < 1 and any(map(nodes.is_backward, graph.nodes)):
        notes[budget.ORIGINAL] = budget.copy_of(graph)
    notes[_READ_BY_EAGER] = mutation.read_by_eager(graph)
    complex_numbers.as_real_pairs(graph)
    cleanup.clean(graph)
    if context.enabled("merged"):
        merged.split_merged(graph, context)
    _separate_biases(graph, context)
    rounding.pin_shared_values(graph, context)
    graph.eliminate_dead_code()
    if context.enabled("loss"):
        loss.simplify_losses(graph, context)
    if context.enabled("scale"):
        norms = scale.move_scales(graph, context)
        if context.enabled("adjoint"):
            adjoint.move_statistics(graph, norms, _heads_with_rounded_logits(graph, context), context)
    graph.eliminate_dead_code()
    if context.options.low_memory_loss:
        chunked_loss.chunk_losses(graph, context)
    elif context.enabled("exponent"):
        exponent.store_exponentials(graph, context)
        graph.eliminate_dead_code()
    if context.enabled("embedding"):
        embedding.sum_by_token(graph, context)
    loss.tag_logits(graph, context)
    cleanup.merge_duplicates(graph)
    if context.enabled("recompute"):
        saving.steer(graph, context)
    _disguise(graph, context)
    graph.eliminate_dead_code()


def _heads_with_rounded_logits(graph: Graph, context: Context) -> set[Node]:
    """Those whose backward pass will read the logits from memory, in 16 bits."""
    heads = {head for head in loss.heads(graph, context) if nodes.fake(head).element_size() == 2}
    if context.options.low_memory_loss:
        return heads - chunked_loss.suitable_heads(graph, context)
    return heads - (exponent.suitable_heads(graph, context) if context.enabled("exponent") else set())


def _separate_biases(graph: Graph, context: Context) -> None:
    for gemm in gemms.eligible(graph, context):
        if gemm.target is aten.addmm.default:
            emit = scale.inner_emitter(gemm)
            replace(
                gemm, Emitter(gemm)(aten.add.Tensor, emit(gemms.MM, arg(gemm, 1), arg(gemm, 2)), arg(gemm, 0))
            )


def _disguise(graph: Graph, context: Context) -> None:
    """Keep Inductor's own joint patterns, which run next, off the nodes where they would do harm."""
    # It would pad these by copying their weights, which TMA makes needless.
    for gemm in filter(gemms.is_ragged, gemms.eligible(graph, context)):
        replace(gemm, Emitter(gemm, **{**gemm.meta, _HIDDEN: True})(aten.matmul.default, *gemm.args))
    # It would fold these into the next cast, and then save float32.
    for cast in nodes.find(graph, nodes.CAST):
        if cast.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            emit = Emitter(cast, **{**cast.meta, _HIDDEN: True})
            replace(cast, emit(aten._to_copy.default, arg(cast, 0), dtype=arg(cast, 1)))


def finish(graph: Graph, context: Context) -> None:
    """After Inductor's own joint passes, and just before the graph is partitioned."""
    _reveal(graph)
    notes = graph.output_node().meta
    read = notes.pop(_READ_BY_EAGER, None)
    if read and any(map(nodes.is_backward, graph.nodes)):
        # Under a budget, Inductor too recomputes from any input.
        mutation.copy_inputs(graph, None if budget.ORIGINAL in notes else read.inputs)
        mutation.copy_outputs(graph, read.outputs)


def _reveal(graph: Graph) -> None:
    for node in nodes.find(graph, aten.matmul.default, aten._to_copy.default):
        if node.meta.pop(_HIDDEN, False):
            target = gemms.MM if node.target is aten.matmul.default else nodes.CAST
            replace(node, Emitter(node, **node.meta)(target, *node.args, *node.kwargs.values()))

"""Of what feeds an expert, the backward pass keeps only the tokens and the pre-activations.

The gathered rows are `k` copies of each token, and the activation is cheap arithmetic on what is kept anyway.
"""

from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes import cost
from coda_compile.passes.graph import columns, grouped, nodes, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg, is_backward, is_op, shape


def recompute_operands(graph: Graph, context: Context) -> None:
    if not context.enabled("recompute") or not any(map(is_backward, graph.nodes)):
        return
    for gemm in grouped.eligible(graph, context):
        operand = arg(gemm, 0)
        steps = sorted(nodes.light_ancestors(operand))
        # The user's checkpointing has the last word, and a pinned value must not be rounded anew.
        if is_backward(gemm) or saving.is_decided(operand) or saving.is_decided(gemm):
            continue
        if any(step.target is pin for step in steps if nodes.same_shape(shape(step)[:1], shape(operand)[:1])):
            continue
        kept = {_stored_result(x, steps, context) for x in steps if grouped.is_by_rows(x)}
        again = {x for x in steps if _repeats_tokens(x, operand)}
        for step in steps:
            if step not in kept and not (kept | again).isdisjoint(step.all_input_nodes):
                again.add(step)
        for node in kept if _is_read_later(again | kept) else ():
            saving.advise(node)
        for node in again:
            # Alternate columns are read in pairs, from the whole matrix.
            if not nodes.is_view(node) or columns.first_of_alternate(node) is not None:
                saving.recompute(node)
        if _is_read_later(again):
            what = "activation" if kept else "gathered input"
            context.rewrote(gemm, "experts", f"the {what} is made again in the backward pass, and not saved")


def _is_read_later(values: set[Node]) -> bool:
    return any(is_backward(user) for value in values for user in value.users)


def _repeats_tokens(node: Node, operand: Node) -> bool:
    lookup = grouped.as_lookup(node)
    return lookup is not None and cost.byte_count(lookup[0]) <= cost.byte_count(operand)


def _stored_result(gemm: Node, steps: list[Node], context: Context) -> Node:
    """Our kernel adds the bias before it stores anything. After torch's, that would be a second copy."""
    user = nodes.only_user(gemm)
    has_bias = user in steps and is_op(user, nodes.aten.add) and context.fuses_experts
    return user if user and has_bias else gemm

"""The sum over each token's experts is unrolled, where Inductor would make it a reduction."""

from torch.fx import Graph, Node

from coda_compile.ir.program import Program
from coda_compile.ops.combine import combine
from coda_compile.ops.launch import run
from coda_compile.passes.graph import grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import aten, shape


def unroll_combines(graph: Graph, context: Context) -> None:
    launches = [Program.from_json(nodes.arg(launch, 1)) for launch in nodes.find(graph, run)]
    has_experts = grouped.eligible(graph, context) or any(program.by_expert for program in launches)
    for total in nodes.find(graph, aten.sum.dim_IntList) if has_experts else ():
        choices = _choices(total)
        if choices and context.cost.unrolls_combine(choices):
            context.rewrote(total, "experts", "the sum over a token's experts is unrolled")
            user, *others = total.users
            result = user if nodes.is_float_cast(user) and not others else total
            replace(result, Emitter(total)(combine, nodes.arg(total, 0), nodes.fake(result).dtype))


def _choices(total: Node) -> int | None:
    """Match `rows[order].view(T, k, N).sum(1)`, with any weights on its terms; return `k`."""
    terms = nodes.arg(total, 0)
    if total.kwargs or (len(shape(terms)), len(shape(total)), nodes.reduced_dims(total)) != (3, 2, {1}):
        return None
    product = nodes.origin(terms)
    factors = nodes.tensor_inputs(product) if nodes.is_op(product, aten.mul) else [terms]
    has_lookup = any(grouped.as_lookup(nodes.without_reshapes(x)) for x in factors)
    return nodes.static(shape(terms)[1]) if has_lookup else None

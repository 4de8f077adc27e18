"""Under autocast each weight is cast by a kernel of its own, whose launch may take longer than its work."""

import operator
from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, shape, static


def cast_together(graph: Graph, context: Context) -> None:
    """One kernel casts the weights at the start, and one their gradients at the end."""
    if any(nodes.is_mutation(x) and x.args[0] in graph.find_nodes(op="placeholder") for x in graph.nodes):
        return
    groups, output = defaultdict[Any, list[Node]](list), graph.output_node()
    for cast in filter(nodes.is_float_cast, nodes.find(graph, nodes.CAST)):
        source, readers = arg(cast, 0), nodes.consumers(cast)
        if len(shape(cast)) != 2 or not all(map(static, shape(cast))) or not fake(source).is_contiguous():
            continue
        is_small = context.cost.may_stay_alive(nodes.numel(cast))
        is_operand = not any(map(nodes.is_light, readers)) and not nodes.is_widening(cast)
        if source.op == "placeholder" and is_operand and (is_small or output in readers):
            groups[True, fake(cast).device, fake(cast).dtype, fake(source).dtype].append(cast)
        elif set(readers) == {output} and is_small and not nodes.is_light(nodes.strip(source, _is_unary)):
            groups[False, fake(cast).device, fake(cast).dtype, fake(source).dtype].append(cast)
    for (is_first, device, dtype, _), casts in groups.items():
        if len(casts) > 1:
            emit = Emitter(min(casts) if is_first else output, casts[0]).as_glue()
            blanks = [
                emit(aten.empty.memory_format, list(shape(x)), dtype=dtype, device=device) for x in casts
            ]
            together = emit(aten._foreach_copy.default, blanks, [arg(x, 0) for x in casts])
            for cast, result in [(x, emit(operator.getitem, together, i)) for i, x in enumerate(casts)]:
                for view in [] if is_first else sorted(nodes.followed([cast], nodes.is_view) - {cast}):
                    output.prepend(view)
                replace(cast, result)


def _is_unary(node: Node) -> bool:
    """Such a step, as by a constant scale, runs within the cast."""
    return (nodes.is_pointwise(node) and len(node.all_input_nodes) == 1) or nodes.is_op(node, aten.permute)

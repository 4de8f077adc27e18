"""Small edits around the launches, once all are in the graph."""

import operator

from torch.fx import Graph

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.ops.launch import run
from coda_compile.ops.sequencing import donate
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, shape


def patch_results_in_place(graph: Graph, context: Context) -> None:
    """Inductor would do so too, but would then copy a result whose rows are padded."""
    for node in nodes.find(graph, aten.index_put.default):
        matrix = arg(node, 0)
        is_our_result = nodes.is_getitem(matrix) and tags.GLUE in matrix.meta
        if tags.IN_PLACE in node.meta and is_our_result and len(matrix.users) == 1:
            replace(node, Emitter(node).as_glue()(aten.index_put_.default, *node.args))


def overwrite_dead_inputs(graph: Graph, context: Context) -> None:
    """A backward epilogue that is the last to read several launches' results writes its own over them."""
    for launch in nodes.find(graph, run) if context.phase == "backward" else ():
        program, operands = Program.from_json(arg(launch, 1)), list(arg(launch, 0))
        section, *others = program.sections
        if others or section.period != 1 or program.by_expert or program.skips or max(arg(launch, 4)) >= 0:
            continue
        sources = [nodes.without_views(x) for x in operands]
        spare = [
            (place, own.dtype)
            for place, own in zip(program.group(range(len(operands))).sections[0].inputs, section.inputs)
            if own.kind == "tile" and sources.count(source := sources[place]) == 1
            if nodes.is_getitem(source)
            and arg(source, 0).target is run
            and nodes.consumers(source) == [launch]
        ]
        reusable = [-1] * len(section.outputs)
        for index, output in enumerate(section.outputs if len(spare) > 1 else ()):
            if output.kind == "tile" and spare and spare[-1][1] == output.dtype:
                reusable[index], _ = spare.pop()
                operand = operands[reusable[index]]
                operands[reusable[index]] = Emitter(launch, operand).as_glue()(donate, operand)
        launch.update_arg(0, operands)
        launch.update_arg(4, reusable)


def spare_shared_operands(graph: Graph, context: Context) -> None:
    """A launch must not overwrite an operand that a node outside it still reads."""
    for launch in nodes.find(graph, run):
        operands, reusable = arg(launch, 0), arg(launch, 4)
        is_private = [
            i >= 0 and nodes.consumers(nodes.without_views(operands[i])) == [launch] for i in reusable
        ]
        launch.update_arg(4, [index if allowed else -1 for index, allowed in zip(reusable, is_private)])


def write_side_by_side(graph: Graph, context: Context) -> None:
    """A grouped GEMM's results of one shape need no copy to be concatenated along their columns."""
    for cat in nodes.find(graph, aten.cat.default):
        parts, launch = arg(cat, 0), arg(arg(cat, 0)[0], 0)
        is_own = all(nodes.is_getitem(x) and arg(x, 0) is launch and len(x.users) == 1 for x in parts)
        if not is_own or launch.target is not run or arg(launch, 6) or len(set(parts)) < len(parts):
            continue
        program, joined = Program.from_json(arg(launch, 1)), [arg(part, 1) for part in parts]
        is_alike = all(
            program.outputs[index].kind == "tile"
            and fake(part).dtype == fake(cat).dtype
            and nodes.same_shape(shape(cat), (shape(part)[0], shape(part)[1] * len(parts)))
            and nodes.same(shape(part)[1] * fake(part).element_size() % ALIGNMENT, 0)
            for index, part in zip(joined, parts)
        )
        if program.by_expert == "rows" and is_alike and fake(cat).is_contiguous():
            emit = Emitter(launch, parts[0]).as_glue()
            merged = emit(run, *launch.args, joined)
            kept = [index for index in range(len(program.outputs)) if index not in joined]
            places = {x: kept.index(arg(x, 1)) for x in launch.users if x not in parts} | {cat: len(kept)}
            results = [emit(operator.getitem, merged, place) for place in places.values()]
            for old, result in zip(places, results):
                replace(old, result)

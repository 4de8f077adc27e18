"""Turns `coda::centre_rows` into a memory pass that touches only the rows which need it."""

import operator

from torch.fx import Graph, Node

from coda_compile.ir.program import Problem, Program
from coda_compile.ir.sections import Input, Op, Output, Section
from coda_compile.ir.sizes import dtype_name
from coda_compile.ir.target import Target
from coda_compile.ops.centre_rows import centre_rows
from coda_compile.ops.launch import rerun, run
from coda_compile.passes import cost
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, fake, shape

_OPS = (*(Op("load", (), (slot,)) for slot in range(3)), Op("sub", (0, 2)), Op("mul", (3, 1)))


def launch_centring(graph: Graph, context: Context) -> None:
    for node in nodes.find(graph, centre_rows):
        weighted, x, gain, centres, is_far = nodes.tensor_arguments(node)
        emit, target = Emitter(node).as_glue(), context.target.name
        if fake(gain).dtype not in nodes.FLOATS:
            gain = emit.cast(gain)
        if _is_private_result(weighted, node):
            program = _program(node, x, gain, context.target, is_conditional=True)
            launch = emit(rerun, [x, gain, centres, is_far], program, target, 1, [weighted])
        else:
            program = _program(node, x, gain, context.target, is_conditional=False)
            launch = emit(run, [x, gain, centres], program, target, 1, [-1], "")
        replace(node, emit(operator.getitem, launch, 0))


def _is_private_result(weighted: Node, reader: Node) -> bool:
    """Whether one of our launches wrote it for this reader alone, who may then overwrite it."""
    result = nodes.without_views(weighted)
    is_ours = nodes.is_getitem(result) and arg(result, 0).target is run
    return (
        is_ours and nodes.consumers(result) == [reader] and nodes.without_views(arg(reader, 1)) is not result
    )


def _program(node: Node, x: Node, gain: Node, target: Target, is_conditional: bool) -> str:
    gain_kind = "column" if len(shape(gain)) == 1 else "sample"
    kinds = Input("tile", dtype_name(fake(x).dtype)), Input(gain_kind, dtype_name(fake(gain).dtype))
    output = Output("tile", len(_OPS) - 1, dtype_name(fake(node).dtype))
    sections = (Section(0, (*kinds, Input("row", "float32")), _OPS, (output,)),)
    rows, width = shape(x)
    chosen = target.choose_tiling(sections, cost.to_tile(Problem(rows, (width,), ())))
    assert chosen
    return Program("bfloat16", 0, sections, chosen, is_conditional=is_conditional).to_json()

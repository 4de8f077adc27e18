"""A matrix whose rows end off TMA's alignment is written once, with room after each row.

Inductor would write it without, and then copy it for each launch that reads it.
"""

from torch.fx import Graph, Node

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.ops.launch import rerun, run
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, refresh_views
from coda_compile.passes.graph.nodes import arg, aten, fake, shape


def pad_operand_rows(graph: Graph, context: Context) -> None:
    operands = [
        operand
        for launch in nodes.find(graph, run)
        for operand, own in zip(arg(launch, 0), Program.from_json(arg(launch, 1)).operands)
        if own.role == "left"
    ]
    for matrix in dict.fromkeys(gemms.without_transposes(x)[0] for x in operands):
        source, width = nodes.without_views(matrix), nodes.static(shape(matrix)[1]) or 0
        room = -width % (ALIGNMENT // fake(matrix).element_size())
        is_free = nodes.is_pointwise(source) and all(map(_takes_any_pitch, nodes.consumers(source)))
        if room and is_free and nodes.is_plain(matrix):
            emit, users = Emitter.after(matrix).as_glue(), list(matrix.users)
            padded = emit.slice(emit(aten.constant_pad_nd.default, matrix, [0, room]), 1, 0, width)
            for user in users:
                if gemms.is_transpose(user) or not nodes.is_view(user):
                    user.replace_input_with(matrix, padded)
            refresh_views([padded])


def _takes_any_pitch(reader: Node) -> bool:
    """Unlike the caller, `as_strided` or a user's kernel."""
    is_arithmetic = nodes.is_pointwise(reader) or nodes.is_op(reader, *nodes.GEMMS, *nodes.REDUCTIONS)
    return is_arithmetic or reader.target in (run, rerun)

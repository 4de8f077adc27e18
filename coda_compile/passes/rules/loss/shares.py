"""A weight gradient that is taken in shares of the rows, where eager takes it in one GEMM."""

from torch.fx import Node

from coda_compile.ops.sequencing import donate
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import aten


def add_share(emit: Emitter, total: Node | None, share: Node) -> Node:
    """In float32, in the share's epilogue: shares can nearly cancel, as those of opposite advantages do."""
    wide = emit.cast(share)
    return emit(aten.add.Tensor, emit.as_glue()(donate, total), wide) if total else wide

"""A weight gradient that is taken in shares of the rows, where eager takes it in one GEMM."""

from torch.fx import Graph, Node

from coda_compile.ops.sequencing import donate
from coda_compile.ops.wide_product import wide_product
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def add_share(emit: Emitter, total: Node | None, share: Node) -> Node:
    """In float32, in the share's epilogue: shares can nearly cancel, as those of opposite advantages do."""
    wide = emit.cast(share)
    return emit(aten.add.Tensor, emit.as_glue()(donate, total), wide) if total else wide


def leave_shares_unrounded(graph: Graph, context: Context) -> None:
    """Where no epilogue adds them, cuBLAS stores them in float32."""
    for cast in (
        () if context.cost.has_epilogues else filter(nodes.is_widening, nodes.find(graph, nodes.CAST))
    ):
        gemm, is_turned = gemms.without_transposes(arg(cast, 0))
        is_share = not gemm.meta.keys().isdisjoint((tags.SHARE, tags.EARLY_WEIGHT_GRADIENT))
        if gemm.target is gemms.MM and is_share and nodes.consumers(gemm) == [cast]:
            emit = Emitter(gemm)
            replace(cast, emit.permute(emit(wide_product, *gemm.args), [1, 0] if is_turned else [0, 1]))

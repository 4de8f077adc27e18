"""Around a grouped GEMM, a gate whose two halves alternate column by column, as gpt-oss has it.

In the forward GEMM a thread holds both halves of a pair, and stores one column for the two. The dgrad is half
as wide as the pre-activations and their gradient, so it moves each pair of bfloat16 as one float32.
"""

import dataclasses

import torch
from torch.fx import Node

from coda_compile.passes.graph import columns, frames, nodes
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape


def has_alternate_columns(frame: Frame) -> bool:
    """Whether a tensor is the result's even or its odd columns, as [M, N / 2]."""
    half = frames.of_matrix(frame.rows, frame.columns // 2)
    alternate = half.with_dim(1, dataclasses.replace(half.dims[1], step=2))
    return same(frame.columns % 16, 0) and frame.key[1:] == alternate.key[1:]


def pairs_read_by(node: Node) -> tuple[Node, int] | None:
    """Match `x[:, first::2]`, where `x` can be viewed as pairs; return `(x, first)`."""
    if (first := columns.first_of_alternate(node)) is None or fake(node).dtype != torch.bfloat16:
        return None
    return (arg(node, 0), first) if nodes.is_plain(arg(node, 0)) else None


def halves_paired_by(node: Node) -> list[Node]:
    """Match `cat([x, y], 2)` of bfloat16 tensors [M, N, 1]; return `[x, y]`."""
    if not is_op(node, aten.cat) or len(shape(node)) != 3 or not fake(node).is_contiguous():
        return []
    parts, (rows, width, count) = arg(node, 0), shape(node)
    is_alike = all(
        nodes.same_shape(shape(x), (rows, width, 1)) and fake(x).dtype == torch.bfloat16 for x in parts
    )
    return parts if is_alike and same(count, 2) else []

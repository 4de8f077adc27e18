"""The small graph that runs first, and tells the host what each mask shows and which rows are read."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, map_arg

from coda_compile.passes.analysis.masks.proofs import HIDING
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.padding import flat
from coda_compile.passes.padding.readers import Reader
from coda_compile.passes.padding.rows import Grid
from coda_compile.passes.padding.writer import Writer, with_rank
from coda_compile.torch_internals import autocast_calls

Sight = tuple[Node, bool, bool]


def build(
    source: Graph, grid: Grid, sights: Sequence[Sight], readers: Sequence[Reader]
) -> tuple[GraphModule, list[int]]:
    """The graph, and which of the source's inputs it takes. Its result is [4 * sights + 1, B, S], in int32.

    For each sight: a query's first key, its last, their count, and whether the row is some query's key.
    The count is -1 if the mask does more than hide keys. Then, if there are readers, whether a row is read.
    """
    writer, wanted = Writer(source), [sight[0] for sight in sights]
    map_arg([reader.given for reader in readers], wanted.append)
    wanted += [x for x in source.nodes if x.target in autocast_calls]
    for node in sorted(nodes.reach(wanted, flat.operands)):
        if node.op != "placeholder" and not flat.is_size(node):
            writer.copies[node] = writer.call(node)
    sizes = tuple(map(writer.size, grid))
    parts = [x for sight in sights for x in _summary(writer, sizes[1], *sight)]
    if read := [_rows_read(writer, grid, reader) for reader in readers]:
        parts.append(sum(x.int() for x in read))
    writer.graph.output((torch.stack([x.int().expand(sizes) for x in parts]).node,))  # type: ignore[attr-defined]
    inputs = writer.graph.find_nodes(op="placeholder")
    places = [place for place, x in enumerate(inputs) if x.users or not torch.is_tensor(example(x))]
    for node in set(inputs) - {inputs[place] for place in places}:
        writer.graph.erase_node(node)
    return GraphModule(torch.nn.Module(), writer.graph), places


def _summary(writer: Writer, length: Any, node: Node, may_see_none: bool, lowest_hides: bool) -> list[Any]:
    like = example(node)
    mask = with_rank(writer.value(node), like.dim(), 4)[:, 0].expand(-1, -1, length)
    seen = mask if like.dtype == torch.bool else mask == 0
    keys, count = writer.emit(torch.arange, length, device=like.device), seen.sum(2)
    is_plain = count >= (0 if may_see_none else 1)
    if like.dtype != torch.bool:
        only_hides = (seen | (mask.float() <= HIDING)).all(2)
        # Where all keys have the lowest number, softmax weights them all alike.
        is_plain = is_plain & only_hides & ((count > 0) | (mask == -torch.inf).all(2) | lowest_hides)
    first, last = torch.where(seen, keys, length - 1).amin(2), torch.where(seen, keys, 0).amax(2)
    return [first, last, torch.where(is_plain, count, -1), seen.any(1)]


def _rows_read(writer: Writer, grid: Grid, reader: Reader) -> Any:
    rows, like = reader.rows, example(reader.operand)
    batch, length = writer.size(grid.batch), writer.size(grid.window(rows))
    selected = reader.select(*map_arg(reader.given, writer.value))
    if reader.kind == "pick":
        numbers = writer.emit(torch.arange, batch * length, device=like.device)
        picked = numbers.view(batch, length)[selected].flatten()
        selected = torch.zeros_like(numbers).index_fill(0, picked, 1)
    elif reader.kind == "mask":
        selected = with_rank(selected, example(reader.given[0]).dim(), like.dim())
        leading = selected.movedim(rows.dims, tuple(range(len(rows.dims))))[..., None]
        selected = leading.flatten(len(rows.dims)).any(-1).expand(tuple(map(writer.size, grid.sizes(rows))))
    return F.pad(selected.reshape(batch, length), (rows.start, rows.cut))

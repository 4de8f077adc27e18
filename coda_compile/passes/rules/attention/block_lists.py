"""A masked attention's formula, its tables, and lists of the blocks in which something is visible.

They are made on the device, once for all layers that share a mask. The dense mask is then dead code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from coda_compile.ops.mask_formula import BATCH, BLOCK, KEY, QUERY, MaskFormula
from coda_compile.ops.visible_counts import visible_counts
from coda_compile.passes.analysis.masks import kernel_form
from coda_compile.passes.analysis.masks.formula import Element
from coda_compile.passes.analysis.masks.tracing import Recipe, to_aten
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example, passed_in
from coda_compile.passes.graph.guards import block_slack
from coda_compile.passes.graph.nodes import Size, same, static
from coda_compile.passes.rules.attention.calls import Call


class Masking(NamedTuple):
    tables: list[Node]
    lists: list[Node]
    formula: str
    obstacles: list[str]  # why a table is dense


def masking_for(call: Call, recipe: Recipe, made: dict[Any, Masking]) -> Masking:
    """In the call's own graph. `made` holds what earlier calls have put into any graph."""
    sizes = (*call.shape("query")[:3], call.shape("key")[2])
    # A mask that is changed in place may differ from one call to the next.
    places = [*call.blocks, call.node] if recipe.is_constant else [call.node]
    first = max(
        (index for index, x in enumerate(places) if x.graph is recipe.mask.graph), default=len(places) - 1
    )
    place = next(x for x in places[first:] if all(_finder(size, x) for size in sizes))
    key = recipe.mask if recipe.is_constant else call.node, place.graph, str(sizes)
    if key not in made:
        inputs = [passed_in(x, call.blocks, place.graph) for x in recipe.inputs]
        made[key] = _emit(recipe, inputs, sizes, place)
    tables, lists = ([passed_in(x, call.blocks, call.node.graph) for x in own] for own in made[key][:2])
    return made[key]._replace(tables=tables, lists=lists)


def _finder(size: Size, place: Node) -> Callable[[], Any] | None:
    """A function that gives a size as an argument, if the graph knows it before a place."""
    if (number := static(size)) is not None:
        return lambda: number
    for node in (x for x in place.graph.nodes if x < place):
        value = example(node)
        if isinstance(value, torch.SymInt) and same(value, size):
            return lambda: node
        for dim, own in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if static(own) is None and same(own, size):
                return lambda: _with_example(place.graph.call_method("size", (node, dim)), own, place)
    return None


def _with_example(node: Node, value: Any, like: Node) -> Node:
    node.meta |= {key: like.meta[key] for key in ("stack_trace", "custom") if key in like.meta}
    node.meta["example_value"] = value
    return node


def _emit(recipe: Recipe, inputs: list[Node], sizes: Sequence[Size], place: Node) -> Masking:
    like, examples = example(recipe.mask), list(map(example, inputs))

    def is_visible(*given: Any) -> Tensor:
        mask = recipe.replay(*given)
        return mask if mask.dtype == torch.bool else mask == 0

    traced = to_aten(is_visible, examples, like)
    formula, tables = kernel_form.read(traced.output_node().all_input_nodes[0])
    traced.output_node().args = ([table.node for table in tables],)
    traced.eliminate_dead_code()

    def listed(*given: Any) -> list[Tensor]:
        return tables_and_lists(formula, tables, given[:4], given[4:], like.device)

    with place.graph.inserting_before(place):
        whole = _inline(traced, inputs, place)
        extents = [finder() for size in sizes if (finder := _finder(size, place))]
        known = [static(size) if static(size) is not None else size for size in sizes]
        results = _inline(to_aten(listed, [*known, *map(example, whole)], like), [*extents, *whole], place)
    makers = [_maker(x) for x, table in zip(whole, tables) if kernel_form.is_dense(table)]
    return Masking(results[: len(tables)], results[len(tables) :], formula.to_json(), makers)


def _maker(table: Node) -> str:
    return "is an input" if table.op == "placeholder" else f"is made with {nodes.op_name(table)}"


def _inline(traced: Graph, inputs: Sequence[Any], place: Node) -> list[Node]:
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs))
    for node in traced.nodes:
        if node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copy = place.graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            copies[node] = _with_example(copy, node.meta.get("val"), place)
    return [copies[x] for x in nodes.arg(traced.output_node(), 0)]


def tables_and_lists(
    formula: MaskFormula,
    tables: Sequence[Element],
    sizes: Sequence[Size],
    whole: Sequence[Tensor],
    device: Any,
) -> list[Tensor]:
    """`sizes` are those of [B, H, Q, K], and `whole` the tensors that the tables are read from."""
    own = [_squeezed(x, table.at, sizes[BATCH]) for x, table in zip(whole, tables)]
    blocks = [(sizes[x] + block_slack(sizes[x], BLOCK)) // BLOCK for x in (QUERY, KEY)]
    return [*own, *_lists(visible_counts(own, formula.to_json(), list(sizes), blocks, device=device))]


def _squeezed(table: Tensor, axes: Sequence[int | None], batch: Size) -> Tensor:
    """With one dimension for each axis that indexes it. The batch indexes a single number."""
    picked = table.detach()[tuple(0 if axis is None else slice(None) for axis in axes)]
    # As in eager, the backward pass gets a copy, so the model may go on to change its mask.
    return (picked if picked.dim() else picked.expand(batch)).clone(memory_format=torch.contiguous_format)


def _lists(counts: Tensor) -> list[Tensor]:
    whole = counts == BLOCK * BLOCK
    found = []
    for by_keys in (False, True):
        for is_listed in ((counts > 0) ^ whole, whole):
            flags = (is_listed.mT if by_keys else is_listed).int().contiguous()
            # Inductor would store a sum of integers as int64, whatever its `dtype`.
            found += [flags.sum(3).int(), flags.sort(stable=True, dim=3, descending=True).indices.int()]
    return found

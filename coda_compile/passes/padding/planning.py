"""Whether a graph runs on packed rows, and the two graphs that then replace it."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from coda_compile.ops.flash_kernels import Settings, has_flash_4
from coda_compile.passes import cost
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example, in_order
from coda_compile.passes.graph.guards import has_rows
from coda_compile.passes.graph.names import place_of
from coda_compile.passes.padding import attention, flat, forms, region, survey
from coda_compile.passes.padding.attention import Attention
from coda_compile.passes.padding.readers import Early
from coda_compile.passes.padding.region import Region
from coda_compile.passes.padding.rewriting import Rewriter
from coda_compile.passes.padding.rows import Grid
from coda_compile.passes.repeats import cuts
from coda_compile.report.entries import Entry

_LARGEST_DENSE_MASK = 2**28


@dataclasses.dataclass
class Plan:
    packed: GraphModule  # it takes the graph's inputs, and then the `extras`
    extras: list[str]
    survey: GraphModule | None
    surveyed: list[int]  # the inputs that it takes
    masks: int
    has_large_masks: bool
    drops_rows: bool  # or else only attention changes
    given: list[int]  # the inputs that it takes packed,
    returned: list[int]  # and the outputs that it leaves so
    device: torch.device
    calls: list[tuple[int, list[torch.Tensor], Settings]]  # of attention: its mask, and fake operands
    entries: list[Entry]  # for the report, once it runs


def plan(module: GraphModule, context: Context, takes_packed: bool, gives_packed: bool) -> Plan | None:
    """Where padding stays, the context is told why."""
    graph = module.graph
    has_masks, hidden = attention.has_masks(graph), list(filter(region.is_hidden_state, graph.nodes))
    is_row_wise = takes_packed and hidden and not any(nodes.is_attention(x) for x, _ in in_order(graph))
    if not (has_masks or is_row_wise) or not context.enabled("masks"):
        return None
    place = next((x for x, _ in in_order(graph) if nodes.is_attention(x)), graph.output_node())
    try:
        if obstacle := cuts.why_whole(graph):
            raise Decline(obstacle)
        return _plan(flat.flatten(module).graph, context, takes_packed, gives_packed)
    except Decline as decline:
        if context.enabled("padding") and any(map(_may_be_a_mask, graph.find_nodes(op="placeholder"))):
            context.declined(place, f"any padding is computed, since {decline}")
        return None


def _may_be_a_mask(node: Node) -> bool:
    return torch.is_tensor(value := example(node)) and (value.dtype == torch.bool or "mask" in node.name)


def _plan(graph: Any, context: Context, takes_packed: bool, gives_packed: bool) -> Plan | None:
    attentions = attention.mark(graph, context)
    is_early, ordered = Early(list(graph.nodes)), flat.needed(graph)
    attentions = {node: attentions[node] for node in ordered if node in attentions}
    masks = [x.call.mask for x in attentions.values()]
    if not is_early(masks):
        raise Decline("the attention mask is learned or random")
    for own in attentions.values():
        own.same_mask = is_early.first_like[own.call.mask]
    like = example(next(iter(attentions), None) or next(filter(region.is_hidden_state, ordered), ordered[-1]))
    if like is None or context.target.device_type not in (None, like.device.type):
        return None
    grid = Grid(like.shape[0], like.shape[2 if attentions else 1])
    has_data = any(x.op == "placeholder" and flat.tensors_of(x) for x in nodes.reach(masks, flat.operands))
    may_drop = (
        has_data
        if attentions
        else takes_packed and has_rows(grid.batch * grid.length, context.options.min_rows)
    )
    if context.enabled("padding") and may_drop and not nodes.same(grid.length, 1):
        found = region.find(ordered, grid, attentions, is_early, takes_packed, gives_packed)
        is_on_device = all(x.device == like.device for node in found.steps for x in flat.tensors_of(node))
        if (attentions or found.given) and found.steps.keys() >= attentions.keys() and is_on_device:
            return _written(graph, ordered, found, attentions, like.device, context)
        if culprit := next(filter(None, map(found.culprits.get, attentions)), None):
            what = (
                "the caller"
                if culprit.op == "output"
                else f"{nodes.op_name(culprit)} at {place_of(culprit)[1]}"
            )
            context.declined(
                next(iter(attentions)), f"any padding is computed, since {what} may read every row"
            )
    if context.enabled("flash") and _gains_from_flash(attentions, like.device):
        return _written(graph, ordered, Region(grid), attentions, like.device, context)
    return None


def _gains_from_flash(attentions: Mapping[Node, Attention], device: torch.device) -> bool:
    """torch's flash kernel is no faster than the block-sparse one, but it has dropout."""
    known: dict[Node, Any] = {}

    def needs_its_mask(own: Attention) -> bool:
        with contextlib.suppress(Decline):
            formula = own.call.recipe(known).formula
            return bool(own.sinks or own.softcap) or not (formula.is_causal() or formula.shows_all())
        return True

    return any((x.dropout or has_flash_4(device)) and needs_its_mask(x) for x in attentions.values())


def _written(
    graph: Any,
    ordered: Sequence[Node],
    found: Region,
    attentions: Mapping[Node, Attention],
    device: torch.device,
    context: Context,
) -> Plan:
    sights = list(dict.fromkeys(x.sight for x in attentions.values()))
    readers = [reader for own in found.readers.values() for reader in own]
    asked, surveyed = survey.build(graph, found.grid, sights, readers) if sights or readers else (None, [])
    rewriter = Rewriter(graph, found, sights, device)
    packed = rewriter.write(ordered, attentions)
    inputs, outputs = graph.find_nodes(op="placeholder"), nodes.arg(graph.output_node(), 0)
    _check_sizes_are_given(inputs)
    told = dataclasses.replace(context, entries=[])
    for node in attentions:
        told.rewrote(node, "flash", "attention runs document by document, and takes no mask")
    if found.steps:
        told.rewrote(next(iter(found.steps)), "padding", "rows that nothing reads are dropped")
    for loss in (node for node, own in found.readers.items() if own[0].kind == "loss"):
        told.rewrote(loss, "padding", "the head runs on labelled rows only")
    given = [place for place, x in enumerate(inputs) if x in found.given]
    returned = [place for place, x in enumerate(outputs) if x in found.returned]
    is_large = cost.is_smaller(_LARGEST_DENSE_MASK, found.grid.batch * found.grid.length**2)
    extras, drops_rows = list(rewriter.extras), bool(found.steps)
    return Plan(
        packed,
        extras,
        asked,
        surveyed,
        len(sights),
        is_large,
        drops_rows,
        given,
        returned,
        device,
        [(sights.index(x.sight), *x.as_flash_call(example(node).dtype)) for node, x in attentions.items()],
        told.entries,
    )


def _check_sizes_are_given(inputs: Sequence[Node]) -> None:
    known = [forms.form_of(x) for x in inputs]
    tensors = [x for x in known if isinstance(x, forms.Form)]
    sizes = [size for x in tensors for size in (*x.sizes, *(x.strides or ()), x.offset)]
    symbols = {x for x in known if not isinstance(x, forms.Form)}
    if not all(symbols >= size.free_symbols for size in (*sizes, *symbols)):
        raise Decline("a size does not follow from the graph's inputs")

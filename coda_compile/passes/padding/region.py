"""Which nodes of the flat graph run on packed rows.

Live rows are attention's keys and the rows that are read. After the last attention, only the latter are left.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch.fx import Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.padding import experts, flat
from coda_compile.passes.padding.attention import Attention
from coda_compile.passes.padding.readers import Early, Reader, partial_reader
from coda_compile.passes.padding.rows import Follower, Grid, Rows, Step
from coda_compile.passes.repeats.cuts import is_layout
from coda_compile.torch_internals import is_static_input, tree_leaves


@dataclasses.dataclass
class Region:
    grid: Grid
    steps: dict[Node, Step] = dataclasses.field(default_factory=dict)
    readers: dict[Node, list[Reader]] = dataclasses.field(default_factory=dict)
    returned: set[Node] = dataclasses.field(default_factory=set)  # packed, for the caller to complete
    given: list[Node] = dataclasses.field(default_factory=list)  # inputs that the caller packs
    live: set[Node] = dataclasses.field(default_factory=set)  # the others have only rows that are read
    culprits: dict[Node, Node] = dataclasses.field(default_factory=dict)  # what reads all of a node's rows


def is_hidden_state(node: Node) -> bool:
    value = example(node)
    is_input = node.op == "placeholder" and not is_static_input(node)
    return is_input and torch.is_tensor(value) and value.is_floating_point() and value.dim() == 3


def find(
    ordered: list[Node],
    grid: Grid,
    attentions: Mapping[Node, Attention],
    is_early: Early,
    takes_packed: bool,
    gives_packed: bool,
) -> Region:
    region, follower, count = Region(grid), Follower(grid), -1
    while count < len(region.culprits):
        count, region.steps = len(region.culprits), {}
        for node in ordered:
            is_free = node.op.startswith("call") and node not in region.culprits and flat.tensors_of(node)
            if step := is_free and (_attention_step if node in attentions else _step)(node, region, follower):
                region.steps[node] = step
        _drop_what_is_read_whole(ordered, region, is_early, gives_packed)
    if takes_packed:
        region.given = [x for x in filter(is_hidden_state, ordered) if _is_only_packed(x, ordered, region)]
    _find_live(ordered, region, attentions)
    return region


def _attention_step(node: Node, region: Region, follower: Follower) -> Step | None:
    rows, operands, sinks = region.grid.at(2), node.all_input_nodes, node.args[3]
    if sinks in region.steps or any(x in region.steps and region.steps[x].rows != rows for x in operands):
        return None
    return Step(rows, {x: (rows, 4) for x in operands if x not in region.steps and x is not sinks})


def _step(node: Node, region: Region, follower: Follower) -> Step | None:
    if given := {x: region.steps[x].rows for x in flat.operands(node) if x in region.steps}:
        return experts.step(node, given) or follower.step(node, given)
    source = next((x for x in flat.operands(node) if region.grid.leading(example(x))), None)
    if source is None or is_static_input(source):
        return None
    rows = region.grid.leading(example(source)) or Rows(0)
    step = follower.step(node, {source: rows})
    # Masks and labels stay as they are.
    if step and (step.is_product or is_hidden_state(source) or example(source).requires_grad):
        return step._replace(entries={**step.entries, source: (rows, example(source).dim())})
    return None


def _drop_what_is_read_whole(
    ordered: list[Node], region: Region, is_early: Early, gives_packed: bool
) -> None:
    region.readers, region.returned = {}, set()
    for node in (x for x in reversed(ordered) if x not in region.steps or x in region.culprits):
        for operand in (x for x in flat.operands(node) if x in region.steps):
            rows, value = region.steps[operand].rows, example(operand)
            if (
                node.op == "output"
                and gives_packed
                and rows == region.grid.at(1)
                and _is_plain(value, region)
            ):
                region.returned.add(operand)
            elif (reader := partial_reader(node, operand, rows, region.grid, is_early)) and not any(
                x in region.steps for x in tree_leaves(reader.given) if isinstance(x, Node)
            ):
                region.readers.setdefault(node, []).append(reader)
            else:
                region.culprits[operand] = region.culprits.get(node, node)


def _is_plain(value: torch.Tensor, region: Region) -> bool:
    is_hidden = value.dim() == 3 and value.is_floating_point() and value.is_contiguous()
    return is_hidden and nodes.same_shape(value.shape[:2], region.grid)


def _is_only_packed(node: Node, ordered: list[Node], region: Region) -> bool:
    users = [x for x in ordered if node in flat.operands(x)]
    entries = {x in region.steps and region.steps[x].entries.get(node) for x in users}
    return entries == {(region.grid.at(1), 3)} and nodes.same_shape(example(node).shape[:2], region.grid)


def _find_live(ordered: list[Node], region: Region, attentions: Mapping[Node, Attention]) -> None:
    def sources(node: Node) -> list[Node]:
        return [x for x in flat.operands(node) if x in region.steps]

    ends = [x for x in (*attentions, *region.returned) if x in region.steps]
    # A block stays like its neighbours, so that all share one compiled graph.
    blocks = {x.meta[flat.BLOCK] for x in ends} - {None}
    ends += [x for x in region.steps if x.meta[flat.BLOCK] in blocks]
    while ends:
        region.live |= nodes.reach(ends, sources)
        ends = []
        for node in (x for x in ordered if x in region.steps and x not in region.live):
            read = [x for x in sources(node) if x in region.live]
            if (read and is_layout(node) and read == sources(node)) or not all(
                region.steps[x].rows.is_plain and torch.is_tensor(example(x)) for x in read
            ):
                region.live.add(node)
                ends.append(node)

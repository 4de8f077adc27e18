"""The graph for packed rows. A packed tensor keeps its dimensions, with a batch of one.

Rows are filled up to a multiple of `ROW_UNIT` with copies that nothing reads. Its further inputs are:

    live_units, read_units          their counts, in that unit
    live_batches, live_positions    where each live row is in the batch; and the same for read rows
    read_picks                      where each read row is among the live ones
    read_is_real                    0 for the copies that fill up
    slots                           [B, S]: where each row is among the read ones. Any, if it is not.
    entries_N, table_N, header_N    the documents of the Nth mask
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from coda_compile.ops.documents import HEADER_LENGTH
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.padding import experts, flat
from coda_compile.passes.padding.attention import Attention
from coda_compile.passes.padding.forms import FORM, Form, formula
from coda_compile.passes.padding.readers import Reader, ignored_label
from coda_compile.passes.padding.region import Region
from coda_compile.passes.padding.rows import Rows, spelled_out
from coda_compile.passes.padding.survey import Sight
from coda_compile.passes.padding.writer import Writer, with_rank
from coda_compile.passes.rules.attention import flash

ROW_UNIT = 16
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "squeeze", "unflatten", "_unsafe_view"}
_EXPANDS = {"expand", "expand_as", "broadcast_to"}


class Rewriter(Writer):
    def __init__(self, source: Graph, region: Region, sights: Sequence[Sight], device: torch.device) -> None:
        super().__init__(source)
        self._region, self._grid, self._sights, self._device = region, region.grid, sights, device
        self._gathered: dict[Any, Any] = {}
        self.extras: dict[str, Any] = {}
        for node in region.given:
            like = example(node)
            sizes = 1, self._count("live"), formula(like.shape[2])
            self.copies[node].node.meta[FORM] = Form(sizes, like.dtype, like.device, like.requires_grad)

    def write(self, ordered: Sequence[Node], attentions: Mapping[Node, Attention]) -> GraphModule:
        for node in (x for x in ordered[:-1] if x.op != "placeholder" and not flat.is_size(x)):
            with self.like(node):
                if node in attentions:
                    self.copies[node] = self._attention(node, attentions[node])
                else:
                    self.copies[node] = (self._packed if node in self._region.steps else self._unpacked)(node)
        self.graph.output(self.create_arg(torch.fx.map_arg(ordered[-1].args[0], self.value)))
        return flat.with_blocks_again(self.graph)

    def _extra(self, name: str, form: Any) -> Any:
        if name not in self.extras:
            self.extras[name] = self.add_input(name, form)
        return self.extras[name]

    def _symbol(self, name: str) -> sympy.Expr:
        self._extra(name, symbol := sympy.Symbol(name, integer=True))
        return symbol

    def _units(self, level: str) -> Any:
        return self.extras[str(self._symbol(f"{level}_units"))]

    def _count(self, level: str) -> sympy.Expr:
        return ROW_UNIT * self._symbol(f"{level}_units")

    def _by_row(self, level: str, name: str) -> Any:
        return self._extra(f"{level}_{name}", Form([self._count(level)], torch.int32, self._device))

    def _level(self, node: Node) -> str:
        return "live" if node in self._region.live else "read"

    def _operands(self, node: Node) -> dict[Node, Any]:
        steps, level = self._region.steps, self._level(node)
        given = {x: self._at(x, level, node) for x in flat.operands(node) if x in steps}
        return given | {x: self._at(x, level, node, entry) for x, entry in steps[node].entries.items()}

    def _at(self, node: Node, level: str, user: Node, entry: tuple[Rows, int] | None = None) -> Any:
        is_given = node in self._region.given
        if (is_given and level == "live") or (not entry and self._level(node) == level):
            return self.copies[node]
        key = node, level, entry, user.meta[flat.HAS_GRAD]
        if key not in self._gathered:
            # A checkpointed block then saves the packed rows.
            block = user.meta[flat.BLOCK]
            is_inside = block and (node.meta[flat.BLOCK] is block or not user.meta[flat.HAS_GRAD])
            with self.like(user, block=block if is_inside else None):
                if entry and not is_given:
                    self._gathered[key] = self._gather(node, level, *entry)
                else:
                    dim = 1 if is_given else self._region.steps[node].rows.dim
                    self._gathered[key] = _along(self.copies[node], dim, self._by_row("read", "picks"))
        return self._gathered[key]

    def _gather(self, node: Node, level: str, rows: Rows, rank: int) -> Any:
        like = example(node)
        value, sizes = with_rank(self.copies[node], like.dim(), rank), (1,) * (rank - like.dim()) + like.shape
        batches, positions = self._by_row(level, "batches"), self._by_row(level, "positions")
        length = self.size(self._grid.window(rows))
        if rows.start or rows.cut:
            positions = (positions - rows.start).clamp(0, length - 1)
        if rows.batch is None:
            return _along(value, rows.dim, batches * length + positions)
        index = tuple(
            0 if nodes.same(sizes[dim], 1) else x for dim, x in zip(rows.dims, (batches, positions))
        )
        # Its gradient is then added up in float32, as eager's sum over a broadcast is.
        is_summed = like.requires_grad and like.is_floating_point() and any(isinstance(x, int) for x in index)
        picked = (value.to(torch.promote_types(like.dtype, torch.float32)) if is_summed else value).movedim(
            rows.dims, (0, 1)
        )[index]
        return picked.to(like.dtype)[None].movedim((0, 1), rows.dims)

    def _packed(self, node: Node) -> Any:
        given, rows, name = self._operands(node), self._region.steps[node].rows, nodes.op_name(node)
        first = nodes.arg(node, 0, "input")
        if name in _RESHAPES | _EXPANDS:
            count = self._units(self._level(node)) * (ROW_UNIT * rows.copies)
            sizes = [
                count if dim == rows.dim else 1 if dim == rows.batch else self.size(size)
                for dim, size in enumerate(example(node).shape)
            ]
            return given[first].expand(sizes) if name in _EXPANDS else given[first].reshape(sizes)
        if nodes.is_getitem(node) and first in given and torch.is_tensor(example(first)):
            own = self._region.steps[node].entries.get(first, self._region.steps.get(first, [None]))[0]
            if index := spelled_out(node):
                places = [place for place, x in enumerate(index) if x is not None]
                changed = [places[dim] for dim in own.dims if index[places[dim]] != slice(None)]  # type: ignore[union-attr]
                whole = tuple(slice(None) if place in changed else x for place, x in enumerate(index))
                return self.call(node, given, (first, whole) if changed else None)
        if rows.role == "inverse" and (count := experts.inverse_fill(node)):
            given[count] = self.emit(torch.arange, given[first].size(0), **count.kwargs)
        return self.call(node, given)

    def _attention(self, node: Node, attention: Attention) -> Any:
        given = self._operands(node) if node in self._region.steps else self.copies
        number, like = self._sights.index(attention.sight), example(node)
        table = self._extra(
            f"table_{number}", Form([self._symbol(f"entries_{number}")], torch.int32, self._device)
        )
        header = self._extra(f"header_{number}", Form([HEADER_LENGTH], torch.int64, torch.device("cpu")))
        sinks = attention.sinks and self.copies[attention.sinks][0, :, 0, 0].float().contiguous()
        operands = [given[x] for x in node.args[:3]]  # type: ignore[index]
        numbers = attention.softcap, attention.dropout
        result: Any = flash.attend(
            self.emit, operands, like.dtype, attention.call.scale, sinks, (table, header), *numbers
        )
        return result if node in self._region.steps else self._laid_out(result, like)

    def _laid_out(self, value: Any, like: torch.Tensor) -> Any:
        """The model's views may count on these strides."""
        order = nodes.memory_order(like)
        return value.permute(order).contiguous().permute(inverse(order))

    def _unpacked(self, node: Node) -> Any:
        readers = self._region.readers.get(node, [])
        if readers and readers[0].kind == "loss":
            return self._loss(node, readers[0])
        return self.call(node, {x.operand: self._for_reader(node, x) for x in readers})

    def _for_reader(self, node: Node, reader: Reader) -> Any:
        value = self._spread(self._at(reader.operand, "read", node), reader.rows)
        if reader.kind == "mask":  # or another row's infinity would meet a zero
            value = torch.where(reader.select(self.copies[reader.given[0]]), value, value.new_zeros(()))
        return self._laid_out(value, example(reader.operand))

    def _spread(self, value: Any, rows: Rows) -> Any:
        """Back in the batch's shape. A row that is not read gets another's values."""
        slots = self._extra("slots", Form(list(map(formula, self._grid)), torch.int32, self._device))
        slots = slots[:, rows.start : self.size(self._grid.length - rows.cut)]
        if rows.batch is None:
            return _along(value, rows.dim, slots.flatten())
        return value.movedim(rows.dims, (0, 1))[0][slots].movedim((0, 1), rows.dims)

    def _loss(self, node: Node, reader: Reader) -> Any:
        rows, labels = reader.rows, reader.given[0]
        ignored, whole = torch.fx.map_arg(ignored_label(node), self.value), self.copies[labels]
        by_sample = whole.reshape(self.size(self._grid.batch), self.size(self._grid.window(rows)))
        padded = F.pad(by_sample, (rows.start, rows.cut), value=ignored)
        picked = padded[self._by_row("read", "batches"), self._by_row("read", "positions")]
        own = with_rank(
            torch.where(self._by_row("read", "is_real") != 0, picked, ignored), 1, example(labels).dim()
        )
        loss = self.call(node, {reader.operand: self._at(reader.operand, "read", node), labels: own})
        if not example(node).dim():
            return loss
        spread = self._spread(loss.flatten(), Rows(0, None, rows.start, rows.cut))
        return torch.where(whole != ignored, spread.view(self.size(example(node).shape)), 0)


def _along(value: Any, dim: int, index: Any) -> Any:
    return value[(*[slice(None)] * dim, index)]

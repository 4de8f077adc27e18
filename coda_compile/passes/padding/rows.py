"""Where a batch's rows lie in a tensor, and whether a call keeps them apart.

A call is made again on fake tensors, and its ATen operators are followed. So its spelling does not matter.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from coda_compile.passes.analysis import axes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import callable_of, example
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import Size, same, static
from coda_compile.passes.padding import flat
from coda_compile.torch_internals import TorchDispatchMode, enable_python_dispatcher, tree_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names(
    "_to_copy clone detach alias native_dropout bernoulli bernoulli_ masked_fill masked_fill_ fill_ zero_"
    " empty_like zeros_like ones_like full_like rand_like randn_like floor_divide gelu gelu_ silu silu_ mish"
    " softplus elu leaky_relu leaky_relu_ hardtanh hardtanh_ hardswish hardsigmoid log_sigmoid_forward"
)
_ALONG_A_DIM = _names(
    "sum mean amax amin max min argmax argmin var var_mean std std_mean logsumexp linalg_vector_norm prod"
    " any all _softmax _log_softmax cumsum topk sort cat stack split split_with_sizes slice select unbind"
    " gather scatter scatter_ scatter_add scatter_add_ glu flip roll index_select"
)
_RESHAPES = _names("view _unsafe_view reshape _reshape_alias squeeze unsqueeze")
_PRODUCTS = _names("mm addmm embedding")


@dataclasses.dataclass(frozen=True)
class Rows:
    """Positions run along `dim`. Samples run along `batch`, or without one, along `dim` too."""

    dim: int
    batch: int | None = None
    start: int = 0  # positions that a slice has dropped before the rest,
    cut: int = 0  # and after
    copies: int = 1  # entries for each row, as for its chosen experts
    is_turned: bool = False  # without `batch`: the samples of one position are neighbours
    order: Node | None = None  # the sort that has shuffled them
    role: str = ""  # in a lookup of experts. Such values are no property of one row.

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.dim,) if self.batch is None else (self.batch, self.dim)

    @property
    def is_plain(self) -> bool:
        return self.copies == 1 and not (self.is_turned or self.order or self.role)

    def moved(self, move: Callable[[int], int]) -> Rows:
        batch = None if self.batch is None else move(self.batch)
        return dataclasses.replace(self, dim=move(self.dim), batch=batch)


class Grid(NamedTuple):
    batch: Size
    length: Size

    def window(self, rows: Rows) -> Size:
        return self.length - rows.start - rows.cut

    def sizes(self, rows: Rows) -> tuple[Size, ...]:
        """Of its `dims`."""
        length = self.window(rows)
        return (self.batch * length * rows.copies,) if rows.batch is None else (self.batch, length)

    def at(self, dim: int) -> Rows:
        """For a tensor whose first dimension is the batch."""
        return Rows(dim, None if same(self.batch, 1) else 0)

    def leading(self, value: Any) -> Rows | None:
        """Rows that a tensor's sizes suggest. To pack a tensor along any such dimensions is exact."""
        if not torch.is_tensor(value) or value.dim() < 2:
            return None
        if nodes.same_shape(value.shape[:2], self):
            return self.at(1)
        return Rows(0) if same(value.shape[0], self.batch * self.length) else None


class Mixed(Exception):
    """A row of the result reads other rows, or may."""


class Step(NamedTuple):
    """A call that keeps rows apart."""

    rows: Rows  # of its results
    entries: Mapping[Node, tuple[Rows, int]] = {}  # unpacked operands that vary by row, as of this rank
    is_product: bool = False


def is_torchs(call: Node) -> bool:
    """A library's function may use its operands' sizes in any way."""
    module = getattr(call.target, "__module__", None) or ""
    is_library = str(call.target).partition(".")[0] != "aten" and module.startswith("torch._ops")
    is_own = module.partition(".")[0] in ("torch", "_operator") or call.target is getattr
    return call.op == "call_method" or (is_own and not is_library)


class Follower:
    def __init__(self, grid: Grid) -> None:
        self.grid, self._known = grid, dict[str, Any]()

    def step(self, call: Node, given: Mapping[Node, Rows]) -> Step | None:
        """Given the rows of some operands."""
        tensors = [x for x in call.all_input_nodes if torch.is_tensor(example(x))]
        if not is_torchs(call) or any(rows.role for rows in given.values()) or _names_a_size(call, given):
            return None
        if nodes.is_getitem(call) and call.args[0] in given and len(tensors) <= 1:
            return self._sliced(call, given[nodes.arg(call, 0)])

        def spelled(x: Node) -> Any:
            value = example(x)
            if x not in tensors:
                return value
            return tensors.index(x), value.shape, value.dtype, value.device, given.get(x)

        key = repr((call.target, map_arg((call.args, call.kwargs), spelled)))
        if key not in self._known:
            self._known[key] = self._try(call, tensors, given)
        found = self._known[key]
        return found and found._replace(entries={tensors[index]: x for index, x in found.entries.items()})

    def _try(self, call: Node, tensors: list[Node], given: Mapping[Node, Rows]) -> Any:
        if not set(given) <= set(tensors):
            return None
        like = example(tensors[0])
        with like.fake_mode, enable_python_dispatcher(), torch.autocast(like.device.type, enabled=False):
            stand_ins = {x: _stand_in(example(x)) for x in tensors}
            watch = _Watch(self.grid, list(stand_ins.values()), {stand_ins[x]: given[x] for x in given})
            args, kwargs = map_arg((call.args, call.kwargs), lambda x: stand_ins.get(x, example(x)))
            try:
                with watch:
                    result = callable_of(call)(*args, **kwargs)
                results = tree_leaves(args[0] if flat.WRITES in call.meta else result)
                rows = _only([watch.rows.get(id(x)) for x in results])
                for value in flat.tensors_of(call):
                    watch.check_sizes(value, rows)
            except Exception:
                return None
        return None if watch.entries.keys() & watch.whole else Step(rows, watch.entries, watch.has_product)

    def _sliced(self, call: Node, rows: Rows) -> Step | None:
        source = example(nodes.arg(call, 0))
        if not torch.is_tensor(source):
            return Step(rows)
        if (index := spelled_out(call)) is None:
            return None
        places = [place for place, x in enumerate(index) if x is not None]
        if not all(isinstance(index[places[dim]], slice) for dim in rows.dims):
            return None
        found = rows.moved(lambda dim: sum(x is None or isinstance(x, slice) for x in index[: places[dim]]))
        for dim, new in zip(rows.dims, found.dims):
            part, size, kept = index[places[dim]], source.shape[dim], example(call).shape[new]
            if same(size, kept):
                continue
            start = map_arg(part.start or 0, example)
            start, dropped = static(start + size if start < 0 else start), static(size - kept)
            has_positions = dim == rows.dim and (rows.batch is not None or same(self.grid.batch, 1))
            is_fixed = start is not None and dropped is not None and start >= 0 and part.step in (None, 1)
            if not (has_positions and is_fixed and rows.is_plain and holds(kept > 1)):
                return None
            found = dataclasses.replace(found, start=rows.start + start, cut=rows.cut + dropped - start)  # type: ignore[operator]
        return Step(found)


def _names_a_size(call: Node, given: Mapping[Node, Rows]) -> bool:
    """Whether an argument would mean something else for packed rows, although no operator shows it."""
    if nodes.op_name(call) != "setitem":
        return nodes.op_name(call) in ("sum_to_size", "resize_") or "output_size" in call.kwargs
    index, rows = spelled_out(call), given.get(nodes.arg(call, 0))
    parts = [x for x in index or () if x is not None]
    return not (parts and rows and all(parts[dim] == slice(None) for dim in rows.dims))


def spelled_out(lookup: Node) -> list[Any] | None:
    """The index of `x[...]` with an entry for each dimension, if it holds only integers, slices and None."""
    source, index = example(nodes.arg(lookup, 0)), nodes.arg(lookup, 1)
    parts = list(index) if isinstance(index, tuple) else [index]
    values = [example(x) if isinstance(x, Node) else x for x in parts]
    if not all(x is None or x is ... or type(x) in (int, slice, torch.SymInt) for x in values):
        return None
    at = next((place for place, x in enumerate(parts) if x is ...), len(parts))
    missing = source.dim() - sum(x is not None and x is not ... for x in parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def _stand_in(value: Tensor) -> Tensor:
    dtype = torch.float32 if value.is_floating_point() else value.dtype  # in place of autocast
    return torch.empty(value.shape, dtype=dtype, device=value.device)


def _only(found: Sequence[Any]) -> Any:
    if len(set(found)) != 1 or found[0] is None:
        raise Mixed
    return found[0]


class _Watch(TorchDispatchMode):
    def __init__(self, grid: Grid, operands: list[Tensor], given: Mapping[Tensor, Rows]) -> None:
        super().__init__()
        self._grid, self._alive = grid, list(operands)
        self._places = {id(x): place for place, x in enumerate(operands)}
        self.rows = {id(x): rows for x, rows in given.items()}
        self.entries: dict[Any, tuple[Rows, int]] = {}
        self.whole: set[int | None] = set()  # operands that are also read as they are
        self.has_product = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.prim.device.default:
            return result
        tensors, results = (list(filter(torch.is_tensor, tree_leaves(x))) for x in ((args, kwargs), result))
        self._alive += results  # or their ids would be used again
        self._entered = set[int]()
        if any(id(x) in self.rows for x in tensors):
            if (
                op.namespace != "aten"
                or not results
                or (op._schema.is_mutable and id(args[0]) not in self.rows)
            ):
                raise Mixed
            named = {x.name: x.default_value for x in op._schema.arguments}
            named |= dict(zip(named, args)) | (kwargs or {})
            rows = self._follow(op, named, tensors, results[0])
            self.rows |= {id(x): rows for x in results}
        self.whole |= {self._places.get(id(x)) for x in tensors if id(x) not in self._entered}
        return result

    def check_sizes(self, value: Tensor, rows: Rows) -> None:
        if not all(holds(value.shape[dim] == size) for dim, size in zip(rows.dims, self._grid.sizes(rows))):
            raise Mixed

    def _enter(self, tensor: Tensor, rows: Rows, rank: int) -> None:
        """An operand that broadcasts against rows."""
        dims = [dim - rank + tensor.dim() for dim in rows.dims]
        if id(tensor) in self.rows or all(dim < 0 or same(tensor.shape[dim], 1) for dim in dims):
            return
        place = self._places.get(id(tensor))
        if place is None or not rows.is_plain or self.entries.setdefault(place, (rows, rank)) != (rows, rank):
            raise Mixed
        self._entered.add(id(tensor))

    def _follow(self, op: Any, named: dict[str, Any], tensors: list[Tensor], result: Tensor) -> Rows:
        name, rank = op.overloadpacket.__name__, result.dim()
        packed = [x for x in tensors if id(x) in self.rows]
        source, rows = packed[0], self.rows[id(packed[0])]
        self.has_product |= name in _PRODUCTS
        if torch.Tag.pointwise in op.tags or name in _ELEMENTWISE or name == "expand":
            rows = _only([self.rows[id(x)].moved(lambda dim, x=x: dim + rank - x.dim()) for x in packed])  # type: ignore[misc]
            for tensor in tensors:
                self._enter(tensor, rows, rank)
            return rows
        if name in _ALONG_A_DIM:
            return self._along(name, named, packed, tensors, rank)
        if len(packed) > 1 and name != "addmm":
            raise Mixed
        if name in _RESHAPES and op is not torch.ops.aten.view.dtype:
            return self._reshaped(rows, source.shape, result.shape)
        if name in ("permute", "transpose", "t"):
            swapped = [named.get("dim0", 0) % rank, named.get("dim1", -1) % rank]
            order = [sum(swapped) - dim if dim in swapped else dim for dim in range(rank)]
            return rows.moved([dim % rank for dim in named.get("dims", order)].index)
        if name in ("mm", "addmm"):
            *bias, left, right = tensors
            rows = _only([self.rows.get(id(x)) for x in (left, *(x for x in bias if id(x) in self.rows))])
            if id(right) in self.rows or rows.dims != (0,):
                raise Mixed
            for tensor in bias:
                self._enter(tensor, rows, rank)
            return rows
        if self._keeps_leading(name, named, source) > max(rows.dims):
            return rows
        raise Mixed

    def _keeps_leading(self, name: str, named: dict[str, Any], source: Tensor) -> int:
        """How many of an operand's first dimensions the result has unmixed."""
        if name in ("native_layer_norm", "_fused_rms_norm") and source is named["input"]:
            return source.dim() - len(named["normalized_shape"])
        if name == "embedding" and source is named["indices"] and not named["scale_grad_by_freq"]:
            return source.dim() * (not named["sparse"])
        if name == "index" and len(named["indices"]) == 1 and source is named["indices"][0]:
            return source.dim() * (source.dtype in nodes.INDICES and source.dtype != torch.uint8)
        if name == "constant_pad_nd":
            return source.dim() - len(named["pad"]) // 2
        return {"view_as_real": source.dim(), "view_as_complex": source.dim() - 1}.get(name, 0)

    def _along(
        self, name: str, named: dict[str, Any], packed: list[Tensor], tensors: list[Tensor], rank: int
    ) -> Rows:
        rows, own = _only([self.rows[id(x)] for x in packed]), packed[0].dim()
        given = named.get("dim", named.get("dims"))
        dims = [dim % max(own, rank) for dim in ([given] if isinstance(given, int) else given or range(own))]
        if name == "index_select":
            if any(x is not named["self"] for x in packed):
                raise Mixed
            tensors = packed
        if name != "stack" and set(dims) & set(rows.dims):
            raise Mixed
        for tensor in tensors:
            self.check_sizes(tensor, rows)
            self._enter(tensor, rows, own)
        if name == "stack":
            return rows.moved(lambda dim: dim + (dim >= dims[0]))
        return rows if rank == own else rows.moved(lambda dim: dim - sum(x < dim for x in dims))

    def _reshaped(self, rows: Rows, old: Sequence[Size], new: Sequence[Size]) -> Rows:
        batch, length = self._grid.batch, self._grid.window(rows)
        before_batch, before_length = (math.prod(old[:dim]) for dim in (rows.dims[0], rows.dim))
        if rows.batch is None:
            before_batch *= length if rows.is_turned else 1
            before_length *= 1 if rows.is_turned else batch
        samples, positions = axes.find(new, before_batch, batch), axes.find(new, before_length, length)
        if (
            samples
            and positions
            and len(samples) == len(positions) == 1
            and not (rows.order or same(batch, 1))
        ):
            return dataclasses.replace(rows, batch=samples[0], dim=positions[0], copies=1, is_turned=False)
        is_turned = not same(before_length, before_batch * batch)
        if is_turned and not same(before_batch, before_length * length):
            raise Mixed
        for dim, size in enumerate(new):
            is_placed = same(math.prod(new[:dim]), before_length if is_turned else before_batch)
            copies = rows.copies if rows.order else static(size // (batch * length))
            if is_placed and copies and same(size, copies * batch * length):
                return dataclasses.replace(rows, batch=None, dim=dim, copies=copies, is_turned=is_turned)
        raise Mixed

"""On the host: which rows of one batch are packed, and the documents that its masks make of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import numpy
import torch
from numpy import ndarray

from coda_compile.ops import documents
from coda_compile.passes.padding.rewriting import ROW_UNIT

_MOST_DOCUMENTS = 2**16 - 1  # they are a dimension of the kernels' grid


@dataclasses.dataclass(eq=False)
class Layout:
    batch: int
    length: int
    live: ndarray  # numbers of rows in the batch, ascending
    count: int  # with the copies that fill up
    device: torch.device
    known: dict[Any, Any] = dataclasses.field(default_factory=dict)  # from earlier layers' surveys

    @property
    def is_whole(self) -> bool:
        return len(self.live) == self.batch * self.length

    def places(self) -> ndarray:
        """Of each row among the live ones, or -1."""
        places = numpy.full(self.batch * self.length, -1)
        places[self.live] = numpy.arange(len(self.live))
        return places

    def filled(self) -> ndarray:
        return _filled(self.live, self.count)

    @functools.cached_property
    def rows(self) -> torch.Tensor:
        return torch.from_numpy(self.filled()).to(self.device, non_blocking=True)

    @functools.cached_property
    def is_live(self) -> torch.Tensor:
        flags = (self.places() >= 0).reshape(self.batch, self.length)
        return torch.from_numpy(flags).to(self.device, non_blocking=True)


def row_count(rows: int, least: int) -> int:
    """No count is so small that another graph would be compiled for it."""
    return -(-max(rows, least, 2 * ROW_UNIT) // ROW_UNIT) * ROW_UNIT


def _filled(rows: ndarray, count: int) -> ndarray:
    return numpy.concatenate([rows, numpy.resize(rows, count - len(rows))])


def further_inputs(
    layout: Layout, sights: ndarray, is_read: ndarray | None, least: int
) -> dict[str, Any] | None:
    """For the packed graph, by name. None if the layout lacks a row, or a mask makes no documents."""
    found: dict[str, Any] = {"live_units": layout.count // ROW_UNIT}
    found["live_batches"], found["live_positions"] = numpy.divmod(layout.filled(), layout.length)
    for number, sight in enumerate(sights):
        if not (made := _documents(layout, *sight)):
            return None
        found |= {f"table_{number}": made[0], f"entries_{number}": len(made[0]), f"header_{number}": made[1]}
    if is_read is None:
        return found
    read = numpy.flatnonzero(is_read)
    count = row_count(len(read), least)
    rows = _filled(read if len(read) else layout.live, max(count, len(layout.live)))[:count]
    found |= {"read_units": count // ROW_UNIT, "read_picks": layout.places()[rows]}
    found["read_batches"], found["read_positions"] = numpy.divmod(rows, layout.length)
    found["read_is_real"] = numpy.arange(count) < len(read)
    # Spread out, so that the gradients of unread rows, which are zeros, do not all meet in one row.
    slots = numpy.arange(len(is_read)) % count
    slots[read] = numpy.arange(len(read))
    found["slots"] = slots.reshape(layout.batch, layout.length)
    return found if found["read_picks"].min() >= 0 else None


def to_device(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """In one copy, for which the host does not wait."""
    arrays = {name: x for name, x in values.items() if isinstance(x, ndarray)}
    starts = [0, *itertools.accumulate(x.size + -x.size % ROW_UNIT for x in arrays.values())]
    joined = numpy.empty(starts[-1], numpy.int32)
    for start, array in zip(starts, arrays.values()):
        joined[start : start + array.size] = array.ravel()
    whole = torch.from_numpy(joined).to(device, non_blocking=True)
    return values | {
        name: whole[start : start + x.size].view(x.shape) for start, (name, x) in zip(starts, arrays.items())
    }


def _documents(layout: Layout, first: ndarray, last: ndarray, count: ndarray, is_key: ndarray) -> Any:
    """A guess at the documents and the window, which is then checked against each live query's keys."""
    live, rank = layout.live, numpy.cumsum(is_key) - 1
    key_rows, count, sample = numpy.flatnonzero(is_key[live]), count[live], live - live % layout.length
    sees, keys = count > 0, len(key_rows)
    low, high = rank[sample + first[live]], rank[sample + last[live]]
    if keys != rank[-1] + 1 or count.min() < 0 or (sees & (high - low + 1 != count)).any():
        return None
    unseen = numpy.append(0, numpy.maximum.accumulate(numpy.where(sees, high + 1, 0))[:-1])
    is_start = numpy.append(True, (sees & (low >= unseen))[1:] | (sees[1:] != sees[:-1]))
    query_starts = numpy.append(numpy.flatnonzero(is_start), len(live))
    key_starts = numpy.append(unseen[is_start], keys)
    own = (numpy.cumsum(is_start) - 1)[sees]
    low, high, start, stop = low[sees], high[sees], key_starts[own], key_starts[own + 1]
    place = numpy.flatnonzero(sees) - query_starts[own + 1] + stop
    left, right = (int(x.max(initial=0)) for x in (place - low, high - place))
    is_exact = (low == numpy.maximum(start, place - left)) & (high == numpy.minimum(stop - 1, place + right))
    sizes = numpy.diff(key_starts)
    is_odd = sizes[~sees[is_start]].any() or (sizes > numpy.diff(query_starts)).any()
    if not is_exact.all() or is_odd or not keys or len(sizes) >= _MOST_DOCUMENTS:
        return None
    if filler := layout.count - len(live):
        query_starts, key_starts = (
            numpy.append(query_starts, layout.count),
            numpy.append(key_starts, keys + filler),
        )
        key_rows = numpy.append(key_rows, numpy.arange(len(live), layout.count))
    left, right = -1 if (low == start).all() else left, -1 if right and (high == stop - 1).all() else right
    return documents.write(query_starts, key_starts, None if keys == len(live) else key_rows, left, right)

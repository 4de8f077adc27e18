"""On the host: which rows of one batch are packed, and the documents that its masks make of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection
from typing import Any

import numpy
import torch
from numpy import int32, ndarray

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
        places = numpy.full(self.batch * self.length, -1, int32)
        places[self.live] = numpy.arange(len(self.live), dtype=int32)
        return places

    def coordinates(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        batches = rows // self.length
        return batches, rows - batches * self.length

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
    return numpy.concatenate([rows, numpy.resize(rows[: count - len(rows)], count - len(rows))])


def further_inputs(
    layout: Layout, sights: ndarray, is_read: ndarray | None, least: int, names: Collection[str]
) -> dict[str, Any] | None:
    """For the packed graph, by name. None if the layout lacks a row, or a mask makes no documents."""
    found: dict[str, Any] = {"live_units": layout.count // ROW_UNIT}
    found["live_batches"], found["live_positions"] = layout.coordinates(layout.filled())
    for number, sight in enumerate(sights):
        if not (made := _documents(layout, *sight)):
            return None
        found |= {f"table_{number}": made[0], f"entries_{number}": len(made[0]), f"header_{number}": made[1]}
    if is_read is None:
        return found
    read = numpy.flatnonzero(is_read)
    count = row_count(len(read), least)
    rows = _filled(read if len(read) else layout.live[:count], count)
    found |= {"read_units": count // ROW_UNIT, "read_picks": layout.places().take(rows)}
    found["read_batches"], found["read_positions"] = layout.coordinates(rows)
    found["read_is_real"] = numpy.arange(count, dtype=int32) < len(read)
    if "slots" in names:
        # Spread out, so that the gradients of unread rows, which are zeros, do not all meet in one row.
        slots = numpy.resize(numpy.arange(count, dtype=int32), len(is_read))
        slots[read] = numpy.arange(len(read), dtype=int32)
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
    """A guess at the documents and the window, which is then checked against each live query's keys.

    Keys are numbered through the batch, and `low` and `high` are a query's first and last.
    """
    live, rank = layout.live, is_key.cumsum(dtype=int32)
    keys, count, is_key = int(rank[-1]), count.take(live), is_key.take(live)
    sees, sample = count > 0, live // layout.length * layout.length
    low, high = (rank.take(sample + x.take(live)) - 1 for x in (first, last))
    if keys != numpy.count_nonzero(is_key) or count.min() < 0 or (sees & (high - low + 1 != count)).any():
        return None
    seen = numpy.maximum.accumulate((high + 1) * sees)[:-1]
    starts = numpy.flatnonzero((sees[1:] & (low[1:] >= seen)) | (sees[1:] != sees[:-1]))
    query_starts = numpy.concatenate([[0], starts + 1, [len(live)]], dtype=int32)
    key_starts = numpy.concatenate([[0], seen[starts], [keys]], dtype=int32)
    queries, sizes = (x[1:] - x[:-1] for x in (query_starts, key_starts))
    if (
        not keys
        or sizes[~sees[query_starts[:-1]]].any()
        or (sizes > queries).any()
        or len(sizes) >= _MOST_DOCUMENTS
    ):
        return None
    own: Any = (key_starts[:-1], key_starts[1:] - 1, key_starts[1:] - query_starts[1:])
    start, end, place = (x.repeat(queries) for x in own)
    place += numpy.arange(len(live), dtype=int32)
    if not sees.all():
        low, high, start, end, place = (x[sees] for x in (low, high, start, end, place))
    left, right = _reach(place - low, place - start), _reach(high - place, end - place)
    if left is None or right is None:
        return None
    key_rows = (
        None if keys == len(live) else numpy.append(is_key.nonzero(), numpy.arange(len(live), layout.count))
    )
    if filler := layout.count - len(live):
        query_starts, key_starts = (
            numpy.append(query_starts, layout.count),
            numpy.append(key_starts, keys + filler),
        )
    return documents.write(query_starts, key_starts, key_rows, left, right)


def _reach(distances: ndarray, room: ndarray) -> int | None:
    """The one side of a window that gives these distances within their documents. -1 is no limit."""
    side = max(int(distances.max()), 0)
    if side and (distances == room).all():
        return -1
    return side if (distances == numpy.minimum(room, side)).all() else None

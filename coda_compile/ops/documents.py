"""How `coda::flash_attention` is told where its documents lie.

One table is on the device, and a header on the host. Both are tensors, so a compiled graph serves any.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

HEADER_LENGTH = 6
_ALIGNMENT = 4  # elements


class Documents(NamedTuple):
    """A query sees keys of its own document, from `left` before it to `right` after it. None is no limit.

    A document's last query stands at its last key. A query that sees no key gives zeros.
    """

    query_starts: Tensor
    key_starts: Tensor
    key_rows: Tensor | None  # unless all rows are keys
    longest: int
    left: int | None
    right: int | None
    pairs: int  # of a query and a key, at most

    @staticmethod
    def read(table: Tensor, header: Tensor) -> Documents:
        """All layers share a header, so it remembers the answer."""
        if (known := vars(header).get("documents")) and known.query_starts.data_ptr() == table.data_ptr():
            return known
        count, keys, longest, left, right, pairs = header.tolist()
        pitch = count + -count % _ALIGNMENT
        key_rows = table[2 * pitch : 2 * pitch + keys] if keys >= 0 else None
        left, right = (None if side < 0 else side for side in (left, right))
        found = Documents(table[:count], table[pitch : pitch + count], key_rows, longest, left, right, pairs)
        vars(header)["documents"] = found
        return found

    def keys_of(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(0, 1)
        return rows if self.key_rows is None else rows.index_select(0, self.key_rows)

    def rows_of(self, keys: Tensor, like: Tensor) -> Tensor:
        """The gradient of `keys_of`."""
        if self.key_rows is not None:
            keys = like.new_zeros(like.shape).flatten(0, 1).index_copy_(0, self.key_rows.long(), keys)
        return keys.reshape(like.shape)


def write(
    query_starts: numpy.ndarray,
    key_starts: numpy.ndarray,
    key_rows: numpy.ndarray | None,
    left: int,
    right: int,
) -> tuple[numpy.ndarray, Tensor]:
    """The table, still on the host, and the header. A negative side of the window is no limit."""
    gap = numpy.zeros(-len(query_starts) % _ALIGNMENT, int)
    table = numpy.concatenate([query_starts, gap, key_starts, gap, *([] if key_rows is None else [key_rows])])
    sizes = query_starts[1:] - query_starts[:-1].astype(numpy.int64)
    longest, seen = sizes.max(), sizes if min(left, right) < 0 else numpy.minimum(sizes, left + right + 1)
    header = [
        len(query_starts),
        -1 if key_rows is None else len(key_rows),
        longest,
        left,
        right,
        sizes @ seen,
    ]
    return table, torch.from_numpy(numpy.array(header))

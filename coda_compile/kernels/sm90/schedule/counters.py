"""The counters from which GEMMs draw their tiles. Each is zero between launches.

Launches that may run at the same time must not share one. So each stream has its own, and so has each
launch in a CUDA graph, which may be replayed on any stream.
"""

from __future__ import annotations

import itertools

import torch

from coda_compile.torch_internals import current_stream_handle, real_tensors

_CAPACITY = 2**16
_tables: dict[int, _Table] = {}


class _Table:
    def __init__(self, device: int) -> None:
        with real_tensors():
            self._memory = torch.zeros(_CAPACITY, dtype=torch.int32, device=torch.device("cuda", device))
        torch.cuda.current_stream(device).synchronize()  # other streams will use it too
        self.by_stream: dict[int, int] = {}
        self._unused = itertools.count(self._memory.data_ptr(), 4)

    def take(self) -> int:
        address = next(self._unused)
        return address if address < self._memory.data_ptr() + self._memory.nbytes else 0


def prepare(device: int) -> None:
    """Best called at compile time: it waits for the device, and its memory belongs in no graph's pool."""
    if device not in _tables and not torch.cuda.is_current_stream_capturing():
        _tables.setdefault(device, _Table(device))


def next_address(device: int) -> int:
    """Of the counter for a launch on the device's current stream, or 0 if none is to be had."""
    if (table := _tables.get(device)) is None:
        return 0
    if torch.cuda.is_current_stream_capturing():
        return table.take()
    stream = current_stream_handle(device)
    return table.by_stream.get(stream) or table.by_stream.setdefault(stream, table.take())

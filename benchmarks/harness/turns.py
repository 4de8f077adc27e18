"""A lock between processes, so that one worker at a time fills and measures the GPU."""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch


class GpuLock:
    """A file lock, because the system frees it when its holder dies.

    A holder that overstays `limit_s` writes its stack to `crash_log` and exits, so that one hung kernel
    does not stall every other worker.
    """

    def __init__(self, path: Path, limit_s: float, crash_log: IO[str]) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
        self._limit_s = limit_s
        self._crash_log = crash_log
        self._held = False

    def acquire(self) -> None:
        if not self._held:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._held = True
            faulthandler.dump_traceback_later(self._limit_s, exit=True, file=self._crash_log)

    def release(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lock for a moment, inside or outside a turn."""
        already_held = self._held
        self.acquire()
        try:
            yield
        finally:
            if not already_held:
                self.release()

    def end_turn(self) -> None:
        """Return cached memory to the driver before the next worker asks for it."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
        self.release()

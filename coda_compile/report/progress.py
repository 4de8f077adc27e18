"""One line on a terminal while a compile takes long. Elsewhere, as in a log file, nothing is written."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from coda_compile.kernels.builder import Builder

_QUIET_SECONDS, _INTERVAL = 3.0, 0.5
_ERASE = "\r\x1b[K"
_doing: list[str] = []


@contextlib.contextmanager
def showing(what: str) -> Iterator[None]:
    """Those that are nested add to the line."""
    is_done = threading.Event()
    is_outermost = not _doing and getattr(sys.stderr, "isatty", bool)()
    writer = threading.Thread(target=_write_until, args=(is_done,), daemon=True) if is_outermost else None
    _doing.append(what)
    if writer:
        writer.start()
    try:
        yield
    finally:
        is_done.set()
        if writer:
            writer.join()
        _doing.pop()


def _write_until(is_done: threading.Event) -> None:
    start, earlier = time.monotonic(), len(Builder.builds)
    if is_done.wait(_QUIET_SECONDS):
        return
    while True:
        builds = Builder.builds[earlier:]
        kernels = [f"{sum(x.is_set() for x in builds)} of {len(builds)} kernels built"] * bool(builds)
        parts = [*filter(None, _doing), *kernels, f"{time.monotonic() - start:.0f} s"]
        line = f"coda: compiling: {', '.join(parts)}"[: shutil.get_terminal_size().columns - 1]
        print(_ERASE + line, end="", file=sys.stderr, flush=True)
        if is_done.wait(_INTERVAL):
            print(_ERASE, end="", file=sys.stderr, flush=True)
            return

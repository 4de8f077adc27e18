"""`CODA_DUMP_DIR`: the graph before each stage and after each pass, as Python."""

import functools
import itertools
import os
import tempfile
from pathlib import Path

from torch.fx import Graph

_numbers = itertools.count()


def folder() -> str | None:
    return os.environ.get("CODA_DUMP_DIR") or None


def dump(graph: Graph, name: str) -> None:
    if parent := folder():
        path = _own_folder(parent, os.getpid()) / f"{next(_numbers):04}_{name}.py"
        path.write_text(graph.python_code("self", verbose=True).src)


@functools.cache
def _own_folder(parent: str, process: int) -> Path:
    """A new one for each process, so that no file is overwritten."""
    os.makedirs(parent, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{process}-", dir=parent))

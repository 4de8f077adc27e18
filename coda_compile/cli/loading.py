"""Finding what a command line names."""

import importlib.util
import sys
from pathlib import Path
from typing import Any


class UsageError(Exception):
    """Shown as one line, without a traceback."""


def load(reference: str) -> Any:
    """The object that `file.py:name` names."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"expected file.py:name, not {reference!r}")
    if not Path(file).is_file():
        raise UsageError(f"{file} does not exist")
    sys.path.insert(0, str(Path(file).resolve().parent))
    # Dynamo looks a function's globals up by its module's name.
    spec = importlib.util.spec_from_file_location(f"coda_user_{Path(file).stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True  # no __pycache__ appears among the user's files
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise UsageError(f"{file} defines no {name!r}")
    return getattr(module, name)

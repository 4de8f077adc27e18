"""Our passes inside Inductor itself, for frameworks that accept no other backend."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from coda_compile import backend
from coda_compile.kernels.target import TARGETS, is_blocked
from coda_compile.passes import hooks
from coda_compile.torch_internals import configure_inductor_in_all_threads

_undo: list[Callable[[], None]] = []


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options with which plain `torch.compile(options=...)` does what `backend="coda"` does."""
    ours, settings = backend.parse_options(options)
    # Only counting the GPUs does not start CUDA, after which the process could not fork. The hooks look
    # closer.
    if not torch.cuda.device_count() and is_blocked(ours.target):
        return settings
    # Inductor pickles its settings for a cache key, which a lambda would prevent.
    is_blocked_later = functools.partial(is_blocked, ours.target)
    return settings | hooks.hooks(ours, TARGETS[ours.target], settings, is_blocked=is_blocked_later)


def enable(options: Mapping[str, Any] | None = None) -> None:
    """Make every later Inductor compile in this process use coda, until `disable()`."""
    disable()
    for name, value in inductor_options(options).items():
        _undo.append(configure_inductor_in_all_threads(name, value))


def disable() -> None:
    """Put back the settings that `enable()` changed. What is already compiled stays as it is."""
    while _undo:
        _undo.pop()()

"""Our passes inside Inductor itself, for frameworks that accept no other backend."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from coda_compile import backend
from coda_compile.kernels.target import TARGETS, choose
from coda_compile.notices import warn_once
from coda_compile.passes import hooks
from coda_compile.torch_internals import configure_inductor_in_all_threads

_undo: list[Callable[[], None]] = []


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options with which plain `torch.compile(options=...)` does what `backend="coda"` does."""
    ours, settings = backend.parse_options(options)
    # Only counting the GPUs does not start CUDA, after which the process could not fork. The hooks look
    # closer.
    if not torch.cuda.device_count() and (warning := choose(ours.target)[1]):
        warn_once(warning)
        return settings
    # Inductor pickles its settings for a cache key, which a lambda would prevent.
    choose_later = functools.partial(choose, ours.target)
    return settings | hooks.hooks(ours, TARGETS[ours.target], settings, choose=choose_later)


def enable(options: Mapping[str, Any] | None = None) -> None:
    """Make every later Inductor compile in this process use coda, until `disable()`."""
    disable()
    for name, value in inductor_options(options).items():
        _undo.append(configure_inductor_in_all_threads(name, value))


def disable() -> None:
    """Put back the settings that `enable()` changed. What is already compiled stays as it is."""
    while _undo:
        _undo.pop()()

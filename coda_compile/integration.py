"""Our passes inside Inductor itself, for frameworks that accept no other backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from coda_compile import backend, hooks
from coda_compile.options import split_options
from coda_compile.torch_internals import inductor_config

_replaced: dict[str, Any] = {}


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options with which plain `torch.compile(options=...)` does what `backend="coda"` does."""
    ours, others = split_options(options)
    settings = backend.inductor_settings(None, others)
    ours, obstacle = backend.resolve_target(ours)
    if obstacle:
        backend.warn_of_obstacle(obstacle)
        return settings
    return settings | hooks.hooks(ours, settings, waits_for_kernels=True)


def enable(options: Mapping[str, Any] | None = None) -> None:
    """Make every later Inductor compile in this process use coda, until `disable()`."""
    disable()
    for name, value in inductor_options(options).items():
        _replaced[name] = getattr(inductor_config, name)
        setattr(inductor_config, name, value)


def disable() -> None:
    """Put back the settings that `enable()` changed. What is already compiled stays as it is."""
    while _replaced:
        setattr(inductor_config, *_replaced.popitem())

"""Defining a `coda::` operator."""

from collections.abc import Callable
from typing import Any

import torch

library = torch.library.Library("coda", "DEF")


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any] | None = None, tags: Any = ()
) -> Any:
    """Without a `fake`, `run` also serves fake tensors."""
    name = library.define(schema, tags=tags)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"coda::{name}", fake or run, lib=library)
    return getattr(torch.ops.coda, name).default

"""The training step that a command line names: a user's factory, or a Hugging Face model."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from coda_compile import backend
from coda_compile.cli.loading import UsageError, load
from coda_compile.kernels.target import why_blocked


@dataclass(frozen=True)
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def named(name: str, batch: int, sequence: int, device: str | None = None) -> Workload:
    """A Hugging Face model gets random weights on `device`. With none, its weights are never written."""
    return (
        _from_factory(name)
        if ".py:" in name or name.endswith(".py")
        else _from_transformers(name, batch, sequence, device)
    )


def _from_factory(reference: str) -> Workload:
    factory = load(reference)
    made = factory() if callable(factory) and not isinstance(factory, torch.nn.Module) else None
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[1], (tuple, list, Mapping))):
        raise UsageError(f"{reference} must return (model, inputs), with the inputs in a tuple or a dict")
    model, inputs = made
    return (
        Workload(model, (), dict(inputs)) if isinstance(inputs, Mapping) else Workload(model, tuple(inputs))
    )


def _from_transformers(name: str, batch: int, sequence: int, device: str | None) -> Workload:
    if not importlib.util.find_spec("transformers"):
        raise UsageError("a Hugging Face model needs transformers: pip install transformers")
    from coda_compile.cli import stock_models

    model = stock_models.build(name, device)
    model.register_forward_hook(lambda module, inputs, output: output.loss)
    return Workload(model, (), stock_models.random_batch(model, batch, sequence))


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    try:
        why_blocked(backend.parse_options(options)[0].target)
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from error
    return options

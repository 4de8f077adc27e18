"""`compile_layers`: a graph for each layer and one for the tail, so that collectives run between them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from coda_compile.api import tail
from coda_compile.api.forwards import check_is_plain_model, wrap_forward
from coda_compile.api.logits import Model, without_dropped_logits
from coda_compile.torch_internals import dynamo_config

_WRAPPED = "_forward_with_eager_tail"


def compile_layers(model: Model, options: Mapping[str, Any] | None = None, **arguments: Any) -> Model:
    """Compile each layer by itself, and the last norm, the head and the loss together.

    Layers are the members of the model's outermost `nn.ModuleList`s. `options` and the other arguments go
    to `torch.compile`. Changes `model` in place, and returns it.
    """
    check_is_plain_model(model, "compile_layers")
    if _WRAPPED in vars(model):
        raise ValueError("compile_layers was already applied to this model, or to the one that it copies")
    stacks = dict(_layer_lists(model))
    if not stacks:
        raise ValueError(f"{type(model).__name__} has no nn.ModuleList of layers; use torch.compile instead")
    arguments = {"backend": "coda", "options": options and dict(options)} | arguments
    compiled_tail = torch.compile(_new_tail(), **arguments)
    for stack in stacks.values():
        for layer in stack:
            layer.compile(**arguments)
    largest = max(stacks, key=lambda path: sum(weight.numel() for weight in stacks[path].parameters()))

    # A torch.compile around the whole model must not trace this.
    @torch.compiler.disable
    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        plain = getattr(model, _WRAPPED)
        # DDP's buckets already fill between our graphs. Cutting those again would only cost fusions.
        with dynamo_config.patch(optimize_ddp=False):
            if model.training and torch.is_grad_enabled():
                return tail.run(model, largest, plain, functools.partial(compiled_tail, model), args, kwargs)
            return plain(*args, **kwargs)

    wrap_forward(model, forward, _WRAPPED)
    return model


def _new_tail() -> tail.Forward:
    """Dynamo limits the compiles of each code object, so every model gets its own."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Logits that are dropped only after the graph would already have been paid for.
        return without_dropped_logits(self, getattr(self, _WRAPPED)(*args, **kwargs))

    forward.__code__ = forward.__code__.replace()
    return forward


def _layer_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _layer_lists(child, f"{prefix}{name}.")
        elif len(child):
            yield prefix + name, child

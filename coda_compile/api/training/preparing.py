"""`prepare`, and the two parts that it is made of."""

import os
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from coda_compile import backend
from coda_compile.api.training import adapted_parameters, outputs, structure
from coda_compile.api.training.calls import ROLE, Compiler, Role, on_call
from coda_compile.api.training.extension import check_is_plain_model, extend
from coda_compile.torch_internals import is_compiled

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: Model, options: Mapping[str, Any] | None = None) -> Model:
    """Compile the model's training steps for any batch and length, without logits and without a KV cache.

    Call it before anything wraps the model. Changes `model` in place, and returns it.
    """
    check_is_plain_model(model, "prepare")
    backend.parse_options(options)
    arguments = {"backend": "coda", "options": dict(options) if options else None}
    role, layers = _add_compiler(model, Compiler(arguments, is_dynamic=True), "prepare")
    role.drops_logits, role.cache_position = True, outputs.cache_position(structure.without_proxies(model))
    if os.environ.get("RANK", "0") == "0":
        parts = f", or its {layers} layers one by one under checkpointing, FSDP or a graph break" * (
            layers > 1
        )
        print(
            f"coda: {type(model).__name__} compiles in its first training step, as one graph{parts}; "
            "for any batch and length, with no KV cache, and with no logits beside a named loss.",
            file=sys.stderr,
        )
    return model


def drop_logits(model: Model) -> Model:
    """Leave `logits` out of the model's output when it is in training mode and the output has a `loss`.

    A compiled model must store the logits that it returns, and its backward pass adds a gradient for them
    even if that is zero. Changes `model` in place, and returns it.
    """
    check_is_plain_model(model, "drop_logits")
    role = _role_of(structure.without_proxies(model), "model")
    role.drops_logits = role.warns_of_tuples = True
    return model


def compile_layers(model: Model, options: Mapping[str, Any] | None = None, **arguments: Any) -> Model:
    """Compile each layer by itself, and the head and the loss together.

    `options` and the other arguments go to `torch.compile`. Changes `model` in place, and returns it.
    """
    check_is_plain_model(model, "compile_layers")
    if not any(True for _ in structure.layers_of(model)):
        raise ValueError(f"{type(model).__name__} has no nn.ModuleList of layers; use torch.compile instead")
    arguments = {"backend": "coda", "options": dict(options) if options else None} | arguments
    _add_compiler(model, Compiler(arguments), "compile_layers", is_split=True)
    return model


def _add_compiler(
    model: nn.Module, compiler: Compiler, caller: str, is_split: bool = False
) -> tuple[Role, int]:
    """Returns the model's role, and the number of its layers."""
    if any(getattr(x, ROLE, None) and getattr(x, ROLE).compiler for x in model.modules()):
        raise ValueError(
            "prepare or compile_layers was already applied to this model, or to one that it copies"
        )
    if any(map(is_compiled, model.modules())):
        raise ValueError(f"a part of the model is already compiled; call {caller} in place of that")
    model = structure.without_proxies(model)
    adapted_parameters.make_traceable(model)
    layers = set(structure.layers_of(model))
    holders = structure.holders_of(model, layers)
    bodies = [x for x in holders if not structure.has_all_weights(x, model)]
    kinds: dict[nn.Module, Any] = {model: "model"}
    kinds |= {x: "body" if x in bodies else "wrapper" for x in holders}
    kinds |= dict.fromkeys([*layers, *structure.last_norms(bodies, layers)], "layer")
    for module, kind in kinds.items():
        role = _role_of(module, kind)
        role.kind, role.compiler, role.is_always_split = kind, compiler, is_split and kind != "layer"
        role.defers = bool(bodies) and not is_split
    return getattr(model, ROLE), len(layers)


def _role_of(module: nn.Module, kind: Any) -> Role:
    if ROLE not in vars(module):
        # Some layers checkpoint themselves in `__call__`, and a graph that sees it recomputes less.
        extend(module, "__call__" if kind == "layer" else "forward", on_call)
        vars(module)[ROLE] = Role(kind)
    return vars(module)[ROLE]

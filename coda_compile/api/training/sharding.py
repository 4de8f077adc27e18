"""FSDP2 around a head that is a unit of its own. Its hooks would part the head from the loss."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from coda_compile.api.training.extension import replacing
from coda_compile.torch_internals import (
    MODULE_HOOKS,
    fsdp_unit,
    has_only_fsdp_hooks,
    tree_map,
    without_output_cast,
)


def heads_of(model: nn.Module, body: set[nn.Module]) -> list[nn.Module]:
    """The units outside the body whose only hooks are FSDP's. Any other hook expects the real arguments."""
    return [
        module
        for module in model.modules()
        if module is not model and module not in body and body.isdisjoint(module.modules())
        if fsdp_unit(module) and has_only_fsdp_hooks(module)
    ]


def call_within(head: nn.Module, call: Callable[[], Any], known: dict[Any, Any]) -> Any:
    """Runs `call` as the unit's forward, so that FSDP gathers its weights for that and for its backward.

    Meanwhile the unit's modules cast as its precision policy says, in steps that Dynamo can trace.
    Those stay in `known` between calls, since Dynamo guards on their identity.
    """
    modules, policy = fsdp_unit(head)
    taken = policy.param_dtype if policy.cast_forward_inputs else None

    def casting(module: nn.Module) -> Callable[..., Any]:
        own, given = module.forward, policy.output_dtype if module is head else None
        return known.setdefault((own, taken, given), functools.partial(_cast, own, taken, given))

    def forward() -> Any:
        with contextlib.ExitStack() as undo:
            for module, own in forwards.items():
                no_hooks: dict[str, Any] = {x: {} for x in MODULE_HOOKS if module is head}
                undo.enter_context(replacing(module, {"forward": own} | no_hooks))
            return call()

    forwards = {module: casting(module) for module in modules}
    with replacing(head, {"forward": forward}), without_output_cast(head):
        return head()


def _cast(forward: Callable[..., Any], taken: Any, given: Any, /, *args: Any, **kwargs: Any) -> Any:
    def cast(values: Any, dtype: Any) -> Any:
        return tree_map(lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, values)

    args, kwargs = cast((args, kwargs), taken) if taken else (args, kwargs)
    return cast(forward(*args, **kwargs), given) if given else forward(*args, **kwargs)

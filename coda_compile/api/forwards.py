"""Wrapping the `forward` of one model, and of no other model of its class."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from coda_compile.torch_internals import OptimizedModule


def check_is_plain_model(model: Any, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, (OptimizedModule, nn.parallel.DistributedDataParallel)):
        raise TypeError(f"call {caller} on the model itself, before torch.compile or DDP wraps it")


def wrap_forward(model: nn.Module, wrapper: Callable[..., Any], keep_as: str) -> None:
    """Make `wrapper` the model's `forward` method, and keep the present one in the attribute `keep_as`.

    Both are the model's own attributes, so `deepcopy` binds them to the copy.
    """

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, *args, **kwargs)

    # Trainer reads the signature. `functools.wraps` would also set `__wrapped__`, by which accelerate
    # strips every wrapper when it removes its own.
    signature = inspect.signature(model.forward)
    owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[owner, *signature.parameters.values()])
    forward.__doc__ = model.forward.__doc__
    vars(model).update({keep_as: model.forward, "forward": types.MethodType(forward, model)})

"""peft's LoRA on a bare parameter, such as the experts' weights, without a graph break.

In every call peft registers a parametrization and removes it again, which Dynamo cannot trace. While a graph
is traced, the adapted weight stands in for the parameter instead.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from coda_compile.api.training.extension import extend

_ACTIVATE = "_activate_lora"


def make_traceable(model: nn.Module) -> None:
    for module in model.modules():
        if all(hasattr(type(module), name) for name in (_ACTIVATE, "get_delta_factors")):
            extend(module, _ACTIVATE, _activate)


def _activate(wrapper: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        weight = wrapper.get_base_layer()._parameters.get(wrapper.parameter_name)
        if weight is not None and weight.dtype in (torch.bfloat16, torch.float16, torch.float32):
            return _standing_in(wrapper, *args, **kwargs)
    return inner(wrapper, *args, **kwargs)


@contextlib.contextmanager
def _standing_in(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    parameters, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    weight = original = parameters[name]
    for adapter in [x for x in active_adapters if x in wrapper.lora_A]:
        if wrapper.num_experts == 1:
            weight = weight + wrapper.get_delta_weight(adapter)
            continue
        left, right, scale = wrapper.get_delta_factors(adapter)
        with torch.autocast(weight.device.type, enabled=False):
            weight = torch.baddbmm(weight, left, right, alpha=scale)
    parameters[name] = weight
    try:
        yield
    finally:
        parameters[name] = original

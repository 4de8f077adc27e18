"""`drop_logits`: a training step that returns its loss without its logits."""

from typing import Any, TypeVar

import torch
from torch import nn

from coda_compile.api.forwards import check_is_plain_model, wrap_forward
from coda_compile.notices import warn_once

Model = TypeVar("Model", bound=nn.Module)

_WRAPPED = "_forward_with_logits"


def drop_logits(model: Model) -> Model:
    """Leave `logits` out of the model's output when it is in training mode and the output has a `loss`.

    A compiled model must store the logits that it returns, and its backward pass adds a gradient for them
    even if that is zero. Changes `model` in place, and returns it.
    """
    check_is_plain_model(model, "drop_logits")
    if _WRAPPED not in vars(model):
        wrap_forward(model, _forward, _WRAPPED)
    return model


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return without_dropped_logits(model, getattr(model, _WRAPPED)(*args, **kwargs))


def without_dropped_logits(model: nn.Module, output: Any) -> Any:
    if not (model.training and hasattr(model, _WRAPPED)):
        return output
    if not isinstance(output, dict):
        _warn_of_unnamed_outputs()
    elif output.get("loss") is not None and "logits" in output:
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output


@torch.compiler.assume_constant_result  # Dynamo then runs it while tracing, with no graph break.
def _warn_of_unnamed_outputs() -> bool:
    warn_once("drop_logits does nothing: the model's output is not a dict with 'loss' and 'logits'.")
    return True

"""What a training step need not return: its logits, and its KV cache."""

import inspect
from typing import Any

import torch
from torch import nn

from coda_compile.notices import warn_once


def cache_position(model: nn.Module) -> int | None:
    """Where `forward` takes `use_cache`, if it names that argument."""
    names = list(inspect.signature(model.forward).parameters)
    return names.index("use_cache") if "use_cache" in names else None


def without_logits(output: Any, warns: bool) -> Any:
    """Only an output that has a loss loses them."""
    if not isinstance(output, dict):
        if warns:
            _warn_of_unnamed_outputs()
        return output
    if output.get("loss") is None or "logits" not in output:
        return output
    fields = getattr(type(output), "__dataclass_fields__", output)
    kept = type(output)(**{name: x for name, x in output.items() if name != "logits" and name in fields})
    for name in output:
        if name not in fields:  # the model has added it afterwards
            kept[name] = output[name]
    return kept


@torch.compiler.assume_constant_result  # Dynamo then runs it while tracing, with no graph break.
def _warn_of_unnamed_outputs() -> bool:
    warn_once("drop_logits does nothing: the model's output is not a dict with 'loss' and 'logits'.")
    return True

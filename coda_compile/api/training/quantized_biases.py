"""A 4-bit layer of bitsandbytes gives its bias its compute type, for good, in its first call.

That breaks the graph in that call alone, so a checkpoint would recompute with other graphs, and fail.
"""

from torch import nn


def cast_ahead(model: nn.Module) -> None:
    for layer in model.modules():
        bias = layer.bias if getattr(layer, "compute_type_is_set", False) else None
        # FSDP hands the layer another tensor than the shard that it holds now.
        if type(bias) is nn.Parameter and not hasattr(bias, "_fsdp_flattened"):
            bias.data = bias.data.to(vars(layer)["compute_dtype"])

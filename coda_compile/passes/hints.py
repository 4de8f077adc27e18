"""Sizes as they are in the call that is being compiled.

They may decide what pays, never what is meant. So only the cost model, the report and trials on stand-ins
may import this, and `lint-imports` checks that. Rules ask `graph/guards.py`.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_UNKNOWN_COUNT = 8192  # for a size that depends on data


def hint(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return size.node.hint
    guessed = size.node.expr.subs(dict.fromkeys(free_unbacked_symbols(size), _UNKNOWN_COUNT))
    return int(guessed.subs(size.node.shape_env.backed_var_to_val))

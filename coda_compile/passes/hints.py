"""Sizes as they are in the call that is being compiled.

They may decide what pays, never what is meant. So only the cost model, the report and the trials of a
pattern may import this, and `lint-imports` checks that. Rules ask `graph/guards.py`.
"""

from typing import Any

import torch


def hint(size: Any) -> int:
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size

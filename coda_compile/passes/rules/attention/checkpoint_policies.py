"""Selective checkpointing decides by operator, and a user's policy does not know ours.

So it is asked about the attention operator that the call would have used with its dense mask.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node, map_arg

from coda_compile.ops.masked_attention import masked_attention
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.rules.attention.calls import Call
from coda_compile.torch_internals import CHECKPOINT_CONTEXTS, TorchDispatchMode


class _FindKernel(TorchDispatchMode):
    found: tuple[Any, Any, Any] | None = None  # the operator and its arguments

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "attention" in op.name():
            self.found = op, args, kwargs or {}
        return op(*args, **(kwargs or {}))


def keep_policy(call: Call) -> None:
    """For a call that is about to become `coda::masked_attention`."""
    notes = call.node.graph.owning_module.meta
    if CHECKPOINT_CONTEXTS not in notes or not (kernel := _kernel_of(call)):
        return
    make_contexts, (op, args, kwargs) = notes[CHECKPOINT_CONTEXTS], kernel

    def translated(policy: Any, context: Any, asked: Any, *given: Any, **named: Any) -> Any:
        if asked is masked_attention:
            return policy(context, op, *args, **kwargs)
        return policy(context, asked, *given, **named)

    @functools.wraps(make_contexts)
    def contexts() -> Any:
        modes = make_contexts()
        for mode in modes:
            if hasattr(mode, "policy_fn"):
                mode.policy_fn = functools.partial(translated, mode.policy_fn)
        return modes

    notes[CHECKPOINT_CONTEXTS] = contexts


def _kernel_of(call: Call) -> tuple[Any, Any, Any] | None:
    """None if attention is plain math."""
    result = example(call.node)

    def operand(node: Node) -> Any:
        """With autocast's casts."""
        value = example(node)
        return value.to(result.dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    with result.fake_mode, _FindKernel() as finder:
        arguments: Any = map_arg(call.arguments, operand)
        F.scaled_dot_product_attention(**arguments)
    return finder.found

"""Selective checkpointing decides by operator, and a user's policy does not know ours.

So it is asked about the attention operator that the call would have used.
"""

import functools
from typing import Any

from coda_compile.passes.rules.attention.calls import Call
from coda_compile.torch_internals import CHECKPOINT_CONTEXTS


def keep_policy(call: Call, ours: Any) -> None:
    """For a call that is about to become this operator."""
    notes = call.node.graph.owning_module.meta
    if CHECKPOINT_CONTEXTS not in notes or not (trial := call.try_with()) or not trial.kernel:
        return
    make_contexts, (op, args, kwargs) = notes[CHECKPOINT_CONTEXTS], trial.kernel

    def translated(policy: Any, context: Any, asked: Any, *given: Any, **named: Any) -> Any:
        if asked is ours:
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

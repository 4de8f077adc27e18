"""What one pass gives and a later one needs, besides tags. `pipeline.py` says which."""

import enum


class Fact(enum.Enum):
    # Of the graph.
    AS_TRACED = "it has the arithmetic that autograd traced"
    PHASES = "each node tells whether it belongs to the backward pass"
    TIDY = "it has no duplicates and no no-ops, so equal values are the same node"
    PLAIN_GEMMS = "each projection is an `mm` of its own, with any bias after it"
    PLAIN_HEADS = "each softmax runs over the last dimension of all of a head's rows"
    IDIOMS_WHOLE = "no norm, activation or loss has been taken apart"
    PINNED = "each value that meets a statistic of itself is pinned"
    SETTLED = "no more arithmetic will move"
    POLICIES = "the partitioner has been told what to save"
    UNFUSED = "it has no launches yet"
    LAUNCHES = "it has its launches"
    # In `Context.notes`, until the stage ends.
    MASKS = "what is known of each attention mask"
    HEADS = "the heads, before the adapters and scale rules replace them"
    HEAD_PLANS = "a `HeadPlan` for each head"
    ADAPTERS = "an `Adapter` for each base GEMM"
    NORMS = "each `ScaledNorm`"
    SKIPS = "the `Skips` of the graph's GEMMs"
    SMALLEST = "how many elements a tensor needs to be reported"

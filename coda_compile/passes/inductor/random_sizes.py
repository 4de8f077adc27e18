"""Dropout in a checkpointed block whose sizes change.

When torch 2.11 replaces a random operator, it tags for recomputation all that the operator's sizes follow
from, up to the graph's inputs. The partitioner then saves none of that, and fails.
"""

import torch
from torch.fx import Graph

from coda_compile.passes.graph import cleanup, saving
from coda_compile.passes.graph.context import Context


def keep_tags_from_spreading(graph: Graph, context: Context) -> None:
    random = (x for x in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()))
    if any(map(saving.is_recomputed, random)):
        cleanup.detach_sizes(graph, context)


def untag_inputs(graph: Graph, context: Context) -> None:
    for node in filter(saving.is_recomputed, graph.find_nodes(op="placeholder")):
        saving.forget(node.meta)

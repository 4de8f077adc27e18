"""Dynamo's graph breaks, as entries of a report."""

import dataclasses
import linecache
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.names import is_in_torch, line_outside_torch
from coda_compile.report import reasons
from coda_compile.report.entries import GraphBreak
from coda_compile.report.report import Report
from coda_compile.torch_internals import tree_leaves

_OURS = os.path.dirname(__file__)
_SIZED_BY_VALUES = re.compile(r"dynamic shape|data.dependent (?!branch)|tolist", re.IGNORECASE)


def picks_top_k(graph: Graph) -> bool:
    return any(nodes.op_name(node) == "topk" for node in graph.nodes)


def as_entries(causes: Sequence[Any], has_router: bool) -> list[GraphBreak]:
    """Dynamo meets a break once for each function on the way to it. This lists each line once."""
    found: dict[str, GraphBreak] = {}
    on_the_way = {(frame.filename, frame.lineno) for cause in causes for frame in cause.user_stack[:-1]}
    for cause in causes:
        frames = [frame for frame in cause.user_stack if not is_in_torch(frame.filename)] or cause.user_stack
        if frames and frames[-1].filename.startswith(_OURS):  # where a prepared model's parts meet
            continue
        source = line_outside_torch([(frame.filename, frame.lineno) for frame in frames])
        reason = cause.reason.strip().partition("\n")[0]
        if reason == "step_unsupported":
            if frames and (frames[-1].filename, frames[-1].lineno) in on_the_way:
                continue
            reason = "Dynamo cannot trace it"
        elif reason.startswith("generic_jump"):
            reason = "Data-dependent branching"
        code = (frames[-1].line or "").strip().partition("\n")[0] if frames else ""
        # A function with a break in a loop gives no graph, so only its source can show the router.
        source_text = "".join(line for frame in frames[-1:] for line in linecache.getlines(frame.filename))
        follows_routing = bool(_SIZED_BY_VALUES.search(reason)) and (has_router or "topk(" in source_text)
        is_in_library = bool(frames) and "-packages" in frames[-1].filename
        found.setdefault(
            source, GraphBreak("forward", "", source, reason, code, follows_routing, is_in_library)
        )
    return list(found.values())


def blame_for_logits(report: Report, result: Any) -> None:
    """After a break, a graph may return logits that the user's own function does not."""
    largest = max((x.nbytes for x in tree_leaves(result) if torch.is_tensor(x)), default=0)
    for place, entry in enumerate(report.declined if report.graph_breaks else ()):
        if entry.reason in (reasons.LOGITS_RETURNED, reasons.LOSS_OUTSIDE) and 2 * largest < entry.bytes:
            report.declined[place] = dataclasses.replace(entry, reason=reasons.LOGITS_CROSS_A_BREAK)

"""What every pass gets: the options, the target, and a place to say what it did."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from coda_compile.ir.target import Target
from coda_compile.options import Options
from coda_compile.passes.cost import CostModel
from coda_compile.passes.graph.nodes import is_backward
from coda_compile.report.entries import Declined, Entry, Rewrite

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Decline(Exception):
    """Something cannot be done exactly, or is not worth doing. The message says why."""


@dataclass
class Context:
    options: Options
    target: Target
    is_watched: bool = False  # whether anyone reads the entries
    entries: list[Entry] = field(default_factory=list)
    phase: str | None = None  # of a partitioned graph; in the joint graph each node has its own
    notes: dict[Any, Any] = field(default_factory=dict)  # from one pass to a later one of the same stage

    @property
    def cost(self) -> CostModel:
        return CostModel(self.target, self.options.min_rows)

    def enabled(self, rule: str) -> bool:
        return rule not in self.options.disable

    def locate(self, node: Node) -> tuple[str, str, str]:
        phase = self.phase or ("backward" if is_backward(node) else "forward")
        return phase, module_of(node), source_of(node)

    def record(self, entry: Entry) -> None:
        self.entries.append(entry)

    def rewrote(self, node: Node, rule: str, detail: str) -> None:
        self.record(Rewrite(*self.locate(node), rule, detail))

    def declined(self, node: Node, reason: str) -> None:
        self.record(Declined(*self.locate(node), reason))

    @contextlib.contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Rules add nodes first and redirect users last, so a decline leaves a valid graph."""
        try:
            yield
        except Decline as decline:
            self.declined(node, str(decline))


def module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]
    path = re.sub(r"\._modules\['([^']*)'\]", r".\1", path)
    path = re.sub(r"\.__closure__\[\d+\]\.cell_contents", "", path)
    path = re.sub(r"^[LG]\['([^']*)'\]", r"\1", path)
    return re.sub(r"^(self|fn|.*\b_orig_mod)\.", "", re.sub(r"\[(\d+)\]", r".\1", path))


def source_of(node: Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return f"{os.path.basename(outside[-1][0])}:{outside[-1][1]}" if outside else node.name

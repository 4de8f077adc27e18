"""What every pass gets: the options, the target, and a place to say what it did."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_compile.ir.target import Target
from coda_compile.options import Options
from coda_compile.passes.cost import CostModel, byte_count
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.names import place_of
from coda_compile.passes.graph.nodes import is_backward
from coda_compile.report.entries import Declined, Entry, Rewrite


class Decline(Exception):
    """Something cannot be done exactly, or is not worth doing. The message says why."""


def accepts(check: Callable[[Node, Context], None], node: Node, context: Context) -> bool:
    """Whether a check does not decline a node."""
    try:
        check(node, context)
    except Decline:
        return False
    return True


class Boundary(NamedTuple):
    """Of a piece of a larger graph: the positions of the inputs and outputs that only other pieces see."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


@dataclass
class Context:
    options: Options
    target: Target
    is_watched: bool = False  # whether anyone reads the entries
    boundary: Boundary | None = None
    float32_gradients: tuple[int, ...] = ()  # the inputs whose `grad_dtype` is that, and not their own
    is_explained: bool = False  # whether the graph is only planned, so that no kernel need be built
    entries: list[Entry] = field(default_factory=list)
    phase: str | None = None  # of a partitioned graph; in the joint graph each node has its own
    notes: dict[Fact, Any] = field(default_factory=dict)  # from one pass to a later one of the same stage

    @property
    def cost(self) -> CostModel:
        return CostModel(self.target, self.options.min_rows)

    @property
    def fuses_experts(self) -> bool:
        return self.options.fuse_experts and self.cost.has_epilogues

    def enabled(self, rule: str) -> bool:
        return rule not in self.options.disable and (rule != "fuse" or self.cost.has_epilogues)

    def locate(self, node: Node) -> tuple[str, str, str]:
        phase = self.phase or ("backward" if is_backward(node) else "forward")
        return phase, *place_of(node)

    def record(self, entry: Entry) -> None:
        self.entries.append(entry)

    def rewrote(self, node: Node, rule: str, detail: str) -> None:
        self.record(Rewrite(*self.locate(node), rule, detail))

    def declined(self, node: Node, reason: str) -> None:
        result = node.meta.get("val", example(node))
        size = byte_count(result) if isinstance(result, torch.Tensor) else 0
        self.record(Declined(*self.locate(node), reason, size))

    @contextlib.contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Rules add nodes first and redirect users last, so a decline leaves a valid graph."""
        try:
            yield
        except Decline as decline:
            self.declined(node, str(decline))

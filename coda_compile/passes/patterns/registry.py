"""The registry of users' patterns. `replacement` applies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Graph

from coda_compile.passes.patterns.proofs.doubts import doubt_at
from coda_compile.passes.patterns.proofs.proof import Evidence

registered: list[Pattern] = []


@dataclass(eq=False)
class Pattern:
    name: str
    evidence: Evidence
    search: Callable[..., Any]
    replace: Callable[..., Any]
    outlines: tuple[Graph, Graph] = field(repr=False)  # of both sides, at the examples' sizes
    _doubts: dict[str, str | None] = field(default_factory=dict, repr=False)

    def doubt_about(self, arguments: Sequence[Any], recorded: Sequence[Graph]) -> str | None:
        """Sides that are equal on the examples may differ at another rank, size or number."""
        key = repr([(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments])
        # Another compile may name other sizes alike, and take another branch.
        key += " ".join(map(str, recorded))
        if key not in self._doubts:
            self._doubts[key] = doubt_at((self.search, self.replace), arguments, recorded)
        return self._doubts[key]

    def remove(self) -> None:
        """Later compiles no longer apply this pattern."""
        if self in registered:
            registered.remove(self)


def fingerprint() -> list[str]:
    return [f"{pattern.name} {pattern.outlines[0]} {pattern.outlines[1]}" for pattern in registered]

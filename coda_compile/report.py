"""What the compiler did to a model, and what it left alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from coda_compile.kernels.source import epilogue_source
from coda_compile.program import Program


@dataclass(frozen=True)
class Entry:
    phase: str  # "forward" or "backward"
    module: str  # such as "model.layers.0.mlp.up_proj"; empty outside any module
    source: str  # the user's line, as "file.py:12"

    @property
    def where(self) -> str:
        return self.module or self.source


@dataclass(frozen=True)
class Rewrite(Entry):
    rule: str
    detail: str

    def __str__(self) -> str:
        return f"{self.phase} {self.where}: {self.rule} rule: {self.detail}"


@dataclass(frozen=True)
class Fusion(Entry):
    """One launch: GEMMs and their epilogues."""

    modules: tuple[str, ...]  # of every GEMM in the launch
    ops: tuple[str, ...]  # the graph's operations that the epilogue took over
    program: Program = field(repr=False)

    @property
    def kernel(self) -> str:
        """A part of the name under which a profiler shows this launch."""
        return self.program.name

    @property
    def code(self) -> str:
        return epilogue_source(self.program)

    def __str__(self) -> str:
        return f"{self.phase} {_siblings(self)}: fused {_listed(self.ops)} as {self.kernel}"


@dataclass(frozen=True)
class Declined(Entry):
    reason: str

    def __str__(self) -> str:
        return f"{self.phase} {self.where} ({self.source}): declined: {self.reason}"


@dataclass(frozen=True)
class Leftover(Entry):
    """An activation-sized pass that runs outside any GEMM or attention."""

    ops: tuple[str, ...]
    bytes: int  # read and written
    reason: str
    program: Program | None = field(default=None, repr=False)  # unless Inductor makes the kernel

    @property
    def kernel(self) -> str:
        return self.program.name if self.program else ""

    def __str__(self) -> str:
        return f"{self.phase} {self.where}: {format_bytes(self.bytes)} left in {_listed(self.ops)}: {self.reason}"


@dataclass
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        lists: dict[type, list] = {
            Rewrite: self.rewrites,
            Fusion: self.fusions,
            Declined: self.declined,
            Leftover: self.leftovers,
        }
        lists[type(entry)].append(entry)

    def __str__(self) -> str:
        tables = [
            _table("Rewrites", ("rule", "what"), [(e, e.where, e.rule, e.detail) for e in self.rewrites]),
            _table("Fusions", ("epilogue",), [(e, _siblings(e), _listed(e.ops)) for e in self.fusions]),
            _table("Declined", ("reason",), [(e, e.where, e.reason) for e in self.declined]),
            _table(
                "Leftovers",
                ("bytes", "ops", "reason"),
                [(e, e.where, format_bytes(e.bytes), _listed(e.ops, 4), e.reason) for e in self.leftovers],
            ),
        ]
        return "\n\n".join(tables)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _siblings(fusion: Fusion) -> str:
    others = [module.rpartition(".")[2] for module in fusion.modules if module and module != fusion.module]
    return " + ".join([fusion.where, *dict.fromkeys(others)])


def _listed(ops: Iterable[str], most: int = 9) -> str:
    names = list(dict.fromkeys(ops))
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "none"


def _table(title: str, headings: Sequence[str], entries: Sequence[tuple]) -> str:
    if not entries:
        return f"{title}: none"
    # Layers that differ only in their number share a row.
    counts = Counter(
        (entry.phase, re.sub(r"\.\d+(?=\.| |$)", ".*", where), *cells) for entry, where, *cells in entries
    )
    rows = [("count", "phase", "where", *headings), *((str(count), *row) for row, count in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([f"{title} ({len(entries)})", *lines])

"""What the compiler did to a model, and what it left alone."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coda_compile import page
from coda_compile.formats import folded, format_bytes, listed
from coda_compile.kernels.source import epilogue_source, formula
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
    removed_bytes: int = 0  # of memory traffic, against cuBLAS and one pass after it

    @property
    def kernel(self) -> str:
        """A part of the name under which a profiler shows this launch."""
        return self.program.name

    @property
    def formula(self) -> str:
        return formula(self.program)

    @property
    def code(self) -> str:
        return epilogue_source(self.program)

    def __str__(self) -> str:
        return f"{self.phase} {_siblings(self)}: fused {listed(self.ops)} as {self.kernel}"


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
    stopped_at: str = ""  # the operation that an epilogue could not take
    program: Program | None = field(default=None, repr=False)  # unless Inductor makes the kernel

    @property
    def kernel(self) -> str:
        return self.program.name if self.program else ""

    def __str__(self) -> str:
        return (
            f"{self.phase} {self.where}: {format_bytes(self.bytes)} left in {listed(self.ops)}: {self.reason}"
        )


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

    @property
    def summary(self) -> str:
        removed = format_bytes(sum(fusion.removed_bytes for fusion in self.fusions))
        left = format_bytes(sum(leftover.bytes for leftover in self.leftovers))
        return (
            f"{len(self.fusions)} fused launches, {len(self.rewrites)} rewrites, "
            f"{len(self.declined)} declined. "
            f"Memory traffic outside GEMMs and attention: {removed} removed, {left} left."
        )

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """Only lists, dicts, strings and numbers, so that it is valid as JSON."""
        return {x.name: list(map(_as_dict, getattr(self, x.name))) for x in dataclasses.fields(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It replaces an earlier report, but no other file."""
        target = Path(path)
        if target.exists() and page.MARK.encode() not in target.read_bytes()[:100]:
            raise FileExistsError(f"{target} exists and is not a coda report; choose another name")
        target.write_text(page.render(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __str__(self) -> str:
        tables = [
            self.summary,
            _table("Fusions", ("epilogue",), [(e, _siblings(e), listed(e.ops)) for e in self.fusions]),
            _table("Declined", ("line", "reason"), [(e, e.where, e.source, e.reason) for e in self.declined]),
            _table(
                "Leftovers",
                ("bytes", "ops", "reason"),
                [(e, e.where, format_bytes(e.bytes), listed(e.ops, 4), e.reason) for e in self.leftovers],
            ),
            _table("Rewrites", ("rule", "what"), [(e, e.where, e.rule, e.detail) for e in self.rewrites]),
        ]
        return "\n\n".join(tables)


def _as_dict(entry: Entry) -> dict[str, Any]:
    names = [x.name for x in dataclasses.fields(entry) if x.name != "program"]
    names += [name for name in ("kernel", "formula", "code") if hasattr(entry, name)]
    return {name: list(x) if isinstance(x := getattr(entry, name), tuple) else x for name in names}


def _siblings(fusion: Fusion) -> str:
    others = [module.rpartition(".")[2] for module in fusion.modules if module and module != fusion.module]
    return " + ".join([fusion.where, *dict.fromkeys(others)])


def _table(title: str, headings: Sequence[str], entries: Sequence[tuple]) -> str:
    if not entries:
        return f"{title}: none"
    # Layers that differ only in their number share a row.
    counts = Counter((entry.phase, folded(where), *cells) for entry, where, *cells in entries)
    rows = [("count", "phase", "where", *headings), *((str(count), *row) for row, count in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([f"{title} ({len(entries)})", *lines])

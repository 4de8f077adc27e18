"""The entries of a report: what the compiler did to a model, and what it left alone."""

from __future__ import annotations

from dataclasses import dataclass, field

from coda_compile.ir.program import Program
from coda_compile.ir.text import epilogue_source, formula
from coda_compile.report.formats import format_bytes, listed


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
    def title(self) -> str:
        """Its place, with the last names of the sibling modules."""
        others = [module.rpartition(".")[2] for module in self.modules if module and module != self.module]
        return " + ".join([self.where, *dict.fromkeys(others)])

    @property
    def formula(self) -> str:
        return formula(self.program)

    @property
    def code(self) -> str:
        return epilogue_source(self.program)

    def __str__(self) -> str:
        return f"{self.phase} {self.title}: fused {listed(self.ops)} as {self.kernel}"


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
class Entries:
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

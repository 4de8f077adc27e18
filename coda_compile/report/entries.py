"""The entries of a report: what the compiler did to a model, and what it left alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from coda_compile.ir.program import Program
from coda_compile.ir.text import epilogue_source, formula
from coda_compile.report.formats import apart, format_bytes, in_full


@dataclass(frozen=True)
class Entry:
    phase: str  # "forward" or "backward"
    module: str  # such as "model.layers.0.mlp.up_proj"; empty outside any module
    source: str  # the user's line, as "file.py:12"

    @property
    def where(self) -> str:
        return self.module or self.source

    def renamed(self, modules: Mapping[str, str]) -> Any:
        return replace(self, module=modules.get(self.module, self.module))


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
    idioms: tuple[str, ...] = ()  # the same as `ops`, in such words as "RMSNorm" and "SwiGLU"

    @property
    def kernel(self) -> str:
        """A part of the name under which a profiler shows this launch."""
        return self.program.name

    def renamed(self, modules: Mapping[str, str]) -> Any:
        return replace(super().renamed(modules), modules=tuple(modules.get(x, x) for x in self.modules))

    @property
    def title(self) -> str:
        """Its place, and the sibling modules without the path that they share with it."""
        _, *others = apart([self.module, *(x for x in self.modules if x and x != self.module)])
        return " + ".join([self.where, *dict.fromkeys(others)])

    @property
    def formula(self) -> str:
        return formula(self.program)

    @property
    def code(self) -> str:
        return epilogue_source(self.program)

    def __str__(self) -> str:
        return f"{self.phase} {self.title}: fused {in_full(self.idioms, self.ops)} as {self.kernel}"


@dataclass(frozen=True)
class Declined(Entry):
    reason: str
    bytes: int = field(default=0, compare=False)  # of the result that it concerns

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
    idioms: tuple[str, ...] = ()

    @property
    def kernel(self) -> str:
        return self.program.name if self.program else ""

    def __str__(self) -> str:
        work = in_full(self.idioms, self.ops)
        return f"{self.phase} {self.where}: {format_bytes(self.bytes)} left in {work}: {self.reason}"


@dataclass(frozen=True)
class Precision(Entry):
    """Of one GEMM, under `coda.precision="fp8"`."""

    gemm: str  # "forward", "dgrad" or "wgrad"
    dtype: str  # of its operands, such as "fp8" or "bfloat16"
    reason: str  # why it is not FP8

    def __str__(self) -> str:
        return (
            f"{self.phase} {self.where}: {self.gemm} GEMM in {self.dtype}{self.reason and ': '}{self.reason}"
        )


@dataclass(frozen=True)
class GraphBreak(Entry):
    """A line at which Dynamo ends a graph."""

    reason: str
    code: str  # the line's text
    follows_routing: bool = False  # it depends on tensor values, in a model that picks a top k
    is_in_library: bool = False  # in an installed package


@dataclass(frozen=True)
class Saved:
    """What one call of one graph keeps for the backward pass, weights aside."""

    bytes: int
    inductor_bytes: int


@dataclass
class Entries:
    rewrites: list[Rewrite] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    # Only `explain` fills these two.
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    precisions: list[Precision] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        lists: dict[type, list] = {
            Rewrite: self.rewrites,
            Fusion: self.fusions,
            Declined: self.declined,
            Leftover: self.leftovers,
            Precision: self.precisions,
            GraphBreak: self.graph_breaks,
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

    @property
    def overview(self) -> list[str]:
        """The sentences that open a report."""
        lines = [self.summary]
        if idioms := dict.fromkeys(name for fusion in self.fusions for name in fusion.idioms):
            lines.append(f"Fused into GEMMs: {', '.join(idioms)}.")
        if self.precisions:
            lines.append(
                f"In FP8: {sum(x.dtype == 'fp8' for x in self.precisions)} of {len(self.precisions)} GEMMs."
            )
        if self.saved:
            ours = format_bytes(sum(saved.bytes for saved in self.saved))
            theirs = format_bytes(sum(saved.inductor_bytes for saved in self.saved))
            lines.append(f"Saved for the backward pass: {ours}, against Inductor's {theirs}.")
        return lines

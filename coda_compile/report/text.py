"""A report as plain text."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from coda_compile.report.advice import advise
from coda_compile.report.entries import Entries
from coda_compile.report.formats import aligned, folded, format_bytes, listed


def render(report: Entries) -> str:
    fusions = [(e, e.title, ", ".join(e.idioms), listed(e.ops)) for e in report.fusions]
    leftovers = [
        (e, e.where, format_bytes(e.bytes), ", ".join(e.idioms), listed(e.ops, 4), e.reason)
        for e in report.leftovers
    ]
    tables = [
        opening(report),
        _table("Fusions", ("epilogue", "ops"), fusions),
        _table("Declined", ("line", "reason"), [(e, e.where, e.source, e.reason) for e in report.declined]),
        _table("Leftovers", ("bytes", "work", "ops", "reason"), leftovers),
        _table("Rewrites", ("rule", "what"), [(e, e.where, e.rule, e.detail) for e in report.rewrites]),
    ]
    if precisions := [(e, e.where, e.gemm, e.dtype, e.reason) for e in report.precisions]:
        tables.append(_table("Precision", ("GEMM", "type", "reason"), precisions))
    return "\n\n".join(tables)


def opening(report: Entries) -> str:
    """The overview and the advice."""
    items = [f"  {n}. {textwrap.indent(str(x), ' ' * 5).lstrip()}" for n, x in enumerate(advise(report), 1)]
    return "\n".join([*report.overview, *(["", "What to change", *items] if items else [])])


def _table(title: str, headings: Sequence[str], entries: Sequence[tuple]) -> str:
    if not entries:
        return f"{title}: none"
    # Layers that differ only in their number share a row.
    counts = Counter((entry.phase, folded(where), *cells) for entry, where, *cells in entries)
    rows = [("count", "phase", "where", *headings), *((str(count), *row) for row, count in counts.items())]
    return "\n".join([f"{title} ({len(entries)})", *aligned(rows)])

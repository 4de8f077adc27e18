"""A report as one self-contained HTML page."""

from collections import Counter, defaultdict
from dataclasses import replace
from html import escape

from coda_compile.report.advice import Advice, advise
from coda_compile.report.entries import Entries, Fusion, Leftover
from coda_compile.report.formats import apart, block_of, folded, format_bytes, listed

MARK = "<!-- coda-compile report -->"
# Scoped to one class, since a notebook shows the page inside its own.
_STYLE = """
.coda { font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; padding: 8px 16px; }
.coda h2 { font-size: 16px; margin: 22px 0 6px; }
.coda table { border-collapse: collapse; width: 100%; table-layout: fixed; }
.coda th, .coda td { text-align: left; vertical-align: top; padding: 4px 8px 4px 0; }
.coda th { color: #5a6475; font-weight: 500; border-bottom: 1px solid #d9dee7; }
.coda .box { display: inline-block; margin: 0 4px 3px 0; padding: 3px 8px; border-radius: 4px; }
.coda .compute { background: #dbe9ff; border: 1px solid #3b72c9; }
.coda .memory { background: #fff0d9; border: 1px dashed #b86e00; }
.coda summary { cursor: pointer; }
.coda small { color: #5a6475; }
.coda pre { background: #f4f6f9; padding: 8px; overflow-x: auto; font-size: 12px; }
"""


def render(report: Entries) -> str:
    return f'<!doctype html>{MARK}\n<meta charset="utf-8">\n<title>coda report</title>\n{fragment(report)}\n'


def fragment(report: Entries) -> str:
    blocks: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for fusion in report.fusions:
        blocks[fusion.phase, block_of(fusion.where)][_fusion_row(fusion)] += 1
    for leftover in report.leftovers:
        blocks[leftover.phase, block_of(leftover.where)][_leftover_row(leftover)] += 1
    overview = "<br>".join(map(escape, report.overview))
    parts = [f"<style>{_STYLE}</style><h1>coda report</h1><p>{overview}</p>"]
    if advice := advise(report):
        parts.append(f"<h2>What to change</h2><ol>{''.join(map(_advice_item, advice))}</ol>")
    parts.append(f"<p>{_box('compute', 'compute-bound')}{_box('memory', 'memory-bound')}</p>")
    for (phase, block), rows in sorted(blocks.items(), key=lambda item: item[0][0] == "backward"):
        body = "".join(f"<tr><td>{count} &times;</td>{row}</tr>" for row, count in rows.items())
        head = '<tr><th style="width:3.5em"></th><th>before</th><th>after</th></tr>'
        parts.append(f"<h2>{escape(block)}, {phase}</h2><table>{head}{body}</table>")
    parts.append(
        _list("Rewrites", [f"{folded(x.where)} ({x.phase}), {x.rule}: {x.detail}" for x in report.rewrites])
    )
    parts.append(
        _list("Declined", [f"{folded(x.where)} ({x.phase}), {x.source}: {x.reason}" for x in report.declined])
    )
    if report.precisions:
        parts.append(
            _list("Precision", [str(replace(x, module=folded(x.module))) for x in report.precisions])
        )
    return f'<div class="coda">{"".join(parts)}</div>'


def _box(kind: str, text: str) -> str:
    return f'<span class="box {kind}">{escape(text)}</span>'


def _advice_item(advice: Advice) -> str:
    places = "".join(f"<br><small>{escape(place)}</small>" for place in advice.places)
    return f"<li>{escape(advice.problem)} <b>{escape(advice.change)}</b>{places}</li>"


def _fusion_row(fusion: Fusion) -> str:
    names = [name or "GEMM" for name in apart(fusion.modules)]
    work = ", ".join(fusion.idioms) or listed(fusion.ops)
    before = "".join(_box("compute", name) for name in names) + (_box("memory", work) if fusion.ops else "")
    after = _box("compute", " + ".join(names) + (f" \u2192 {work}" if fusion.ops else ""))
    saved = (
        f"<small>{format_bytes(fusion.removed_bytes)} less traffic</small>" if fusion.removed_bytes else ""
    )
    source = "".join(f"<pre>{escape(x)}</pre>" for x in (listed(fusion.ops), fusion.formula, fusion.code))
    return f"<td>{before}</td><td><details><summary>{after}{saved}</summary>{source}</details></td>"


def _leftover_row(leftover: Leftover) -> str:
    box = _box("memory", ", ".join(leftover.idioms) or listed(leftover.ops, 5))
    note = f"<small>{format_bytes(leftover.bytes)}: {escape(leftover.reason)}</small>"
    return f"<td>{box}</td><td>{box}{note}</td>"


def _list(title: str, lines: list[str]) -> str:
    items = "".join(f"<li>{count} &times; {escape(line)}</li>" for line, count in Counter(lines).items())
    return f"<h2>{title}</h2>" + (f"<ul>{items}</ul>" if items else "<p>None.</p>")

"""Where entries go during a run: the `coda_compile` logger, `TORCH_TRACE`, and any report."""

import logging
import os
from collections.abc import Sequence

from coda_compile.report.entries import Entry, Fusion
from coda_compile.report.report import Report
from coda_compile.torch_internals import trace_log, trace_structured

log = logging.getLogger("coda_compile")
_announced: set[str] = set()

if os.environ.get("CODA_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("[coda] %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def is_on() -> bool:
    return log.isEnabledFor(logging.INFO) or bool(os.environ.get("TORCH_TRACE") and trace_log.handlers)


def publish(entries: Sequence[Entry], report: Report | None) -> None:
    own = Report()
    for entry in entries:
        log.info("%s", entry)
        own.add(entry)
        if report is not None:
            report.add(entry)
        elif isinstance(entry, Fusion):
            _announced.add(str(entry))
    if entries:
        _trace(own)


def replay(fusion: str) -> None:
    """A graph from Inductor's cache ran no pass, so its wrapper tells what was fused."""
    if fusion not in _announced:
        log.info("%s (cached)", fusion)
        _trace(fusion)


def _trace(content: object) -> None:
    metadata = {"name": "coda_report", "encoding": "string"}
    trace_structured("artifact", lambda: metadata, payload_fn=lambda: str(content), expect_trace_id=False)

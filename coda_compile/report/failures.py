"""What happens when a pass, or a kernel's build or load, fails: one warning, and nothing stays cached."""

import contextlib
import uuid
import warnings
from pathlib import Path

from coda_compile.report import journal
from coda_compile.report.entries import Declined
from coda_compile.report.report import Report
from coda_compile.torch_internals import inductor_cache_dir


def give_up(error: BaseException, what: str, phase: str, report: Report | None) -> None:
    """One warning, and the cause in the report."""
    summary = f"{what} failed with {type(error).__name__}"
    warnings.warn(f"coda: {summary}, so Inductor takes over. Set coda.strict to see the cause.", stacklevel=1)
    journal.publish([Declined(phase, "", "the whole graph", f"{summary}: {error}")], report)
    start_new_generation()


def generation() -> str:
    """A part of our keys in Inductor's caches."""
    with contextlib.suppress(OSError):
        return _marker().read_bytes().hex()
    return ""


def start_new_generation() -> None:
    """Inductor will store the unfused graph under the fused one's key. No later compile may use that key."""
    with contextlib.suppress(OSError):
        _marker().write_bytes(uuid.uuid4().bytes)


def _marker() -> Path:
    return Path(inductor_cache_dir()) / "coda_generation"

"""What a compile tells the user without being asked."""

import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from agreement import options_for

from coda_compile.passes.reporting import obstacles
from coda_compile.report import progress

pytestmark = pytest.mark.quick


class Terminal(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.has_text = lambda: is_terminal, threading.Event()

    def flush(self):
        self.has_text.set()


def test_a_long_compile_shows_one_line_on_a_terminal_and_erases_it(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Terminal(True))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.showing("part 1 of 3"):
        assert screen.has_text.wait(60)
    assert "coda: compiling: part 1 of 3" in screen.getvalue()
    assert "\n" not in screen.getvalue() and screen.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 600)])
def test_a_log_file_and_a_short_compile_get_nothing(is_terminal, quiet_seconds, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Terminal(is_terminal))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    with progress.showing(""):
        assert not screen.has_text.wait(0.1)


@pytest.mark.parametrize(
    ("costly", "returns_logits", "count"), [(2**16, True, 1), (2**16, False, 0), (2**17, True, 0)]
)
def test_large_returned_logits_get_one_warning(costly, returns_logits, count, monkeypatch, without_codegen):
    def step(x, w, labels):
        loss = F.cross_entropy((logits := x @ w).float(), labels)
        return (loss, logits) if returns_logits else loss

    monkeypatch.setattr(obstacles, "_COSTLY_LOGITS", costly)
    compiled = torch.compile(step, backend="coda", options=options_for("cpu"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (64, 72):
            w = torch.randn(32, 512).bfloat16().requires_grad_()
            compiled(torch.randn(rows, 32).bfloat16(), w, torch.zeros(rows).long())
    assert sum("coda_compile.prepare" in str(x.message) for x in caught) == count

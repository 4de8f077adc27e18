"""What the compiler did, as entries, text, a page and a log."""

from coda_compile.report.entries import Declined, Entry, Fusion, Leftover, Rewrite
from coda_compile.report.report import Report

__all__ = ["Declined", "Entry", "Fusion", "Leftover", "Report", "Rewrite"]

"""The report that users get."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from coda_compile.report import page, text
from coda_compile.report.advice import Advice, advise
from coda_compile.report.entries import Entries


class Report(Entries):
    @property
    def advice(self) -> list[Advice]:
        """The things that cost most, each with what to change."""
        return advise(self)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """Only lists, dicts, strings and numbers, so that it is valid as JSON."""
        names = [*(x.name for x in dataclasses.fields(self)), "advice"]
        return {name: list(map(_as_dict, getattr(self, name))) for name in names}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It replaces an earlier report, but no other file."""
        target = Path(path)
        if target.exists() and page.MARK.encode() not in target.read_bytes()[:100]:
            raise FileExistsError(f"{target} exists and is not a coda report; choose another name")
        target.write_text(page.render(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __str__(self) -> str:
        return text.render(self)


def _as_dict(entry: Any) -> dict[str, Any]:
    names = [x.name for x in dataclasses.fields(entry) if x.name != "program"]
    names += [name for name in ("kernel", "formula", "code") if hasattr(entry, name)]
    return {name: list(x) if isinstance(x := getattr(entry, name), tuple) else x for name in names}

"""Text that the printed report and the HTML page share."""

from __future__ import annotations

import re
from collections.abc import Iterable


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def listed(ops: Iterable[str], most: int = 9) -> str:
    distinct = list(dict.fromkeys(ops))
    names = [name for name in distinct if name != "convert_element_type"] or ["cast"] * len(distinct)
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "none"


def folded(where: str) -> str:
    """The same for layers that differ only in their number."""
    return re.sub(r"\.\d+(?=\.| |$)", ".*", where)


def block_of(where: str) -> str:
    layer, star, _ = folded(where).partition(".*")
    return layer + star if star else "outside the layers"

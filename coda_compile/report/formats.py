"""Text that the printed report and the HTML page share."""

import re
from collections.abc import Iterable, Sequence


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{int(count < 10 and unit != 'B')}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def listed(ops: Iterable[str], most: int = 9) -> str:
    distinct = list(dict.fromkeys(ops))
    names = [name for name in distinct if name != "convert_element_type"] or ["cast"] * len(distinct)
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "none"


def in_full(idioms: Sequence[str], ops: Iterable[str]) -> str:
    return f"{', '.join(idioms)} ({listed(ops)})" if idioms else listed(ops)


def apart(modules: Sequence[str]) -> list[str]:
    """Without the path that they all share."""
    paths = [module.split(".") for module in modules]
    shared = next((index for index, names in enumerate(zip(*paths)) if len(set(names)) > 1), None)
    shared = min(map(len, paths), default=1) - 1 if shared is None else shared
    return [".".join(path[shared:]) for path in paths]


def folded(where: str) -> str:
    """The same for layers that differ only in their number."""
    return re.sub(r"\.\d+(?=\.| |$)", ".*", where)


def block_of(where: str) -> str:
    layer, star, _ = folded(where).partition(".*")
    return layer + star if star else "outside the layers"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]

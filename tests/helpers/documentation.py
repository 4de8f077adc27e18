"""Running the code in the docs."""

import functools
import re
from pathlib import Path

from coda_compile.options import Options

DOCS = Path(__file__).parents[2] / "docs"
# The recipes use the default options, which fuse only on an H100 and with a large batch.
SmallOptions = functools.partial(Options, target="reference", min_rows=0, strict=True)


def run_code(page, heading="", **names):
    """Runs the Python blocks of a page, or of its section with this heading, and returns their names."""
    sections = [part for part in (DOCS / page).read_text().split("\n## ") if part.startswith(heading)]
    blocks = re.findall(r"```python\n(.*?)```", "".join(sections), re.S)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), names)
    return names

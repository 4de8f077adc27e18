"""Real text for the benchmarks that train, with no download."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

_SHORTEST_PARAGRAPH = 120  # characters


def add_model_and_text(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hugging Face Hub, or a folder")
    add("--text", nargs="+", type=Path, default=[], help="files, instead of Python's language reference")


def read_paragraphs(files: list[Path]) -> list[str]:
    try:
        texts = [path.read_text() for path in files] or list(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: cannot read --text: {error}")
    found = {" ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")}
    return sorted(paragraph for paragraph in found if len(paragraph) >= _SHORTEST_PARAGRAPH)

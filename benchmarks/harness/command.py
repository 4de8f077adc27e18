"""What the commands share: arguments, output files and the exit status."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.harness.results import Record, Results
from benchmarks.harness.tables import render_table


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def make_parser(benchmark: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{benchmark}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, help="folder for the JSON, table and chart: results/, or that of --render's file")
    add("--overwrite", action="store_true", help="replace results that are already there")
    add("--render", type=Path, metavar="JSON", help="only redraw the table and chart of stored results")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for testing the benchmark itself")
    add("--rounds", type=positive_int, default=3, help="turns per contender, in shuffled order")
    add("--time-limit", type=positive_float, default=400.0, help="seconds for a worker to compile or reply")
    add("--turn-limit", type=positive_float, default=90.0, help="seconds for a worker to hold the GPU")
    return parser


def add_contenders(parser: argparse.ArgumentParser, choices: Sequence[str], default: Sequence[str]) -> None:
    parser.add_argument(
        "--contenders", nargs="+", choices=choices, default=list(default), help="whom to time"
    )


def _claim_files(stem: Path, suffixes: Iterable[str], overwrite: bool) -> None:
    existing = [str(path) for suffix in suffixes if (path := Path(f"{stem}{suffix}")).exists()]
    if existing and not overwrite:
        sys.exit(f"error: would replace {', '.join(existing)}; choose another --out, or pass --overwrite")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot make the folder {stem.parent}: {error.strerror}")


def _render(record: Record, stem: Path) -> None:
    table = render_table(record)
    Path(f"{stem}.md").write_text(table)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.harness.charts import draw_chart

        draw_chart(record, Path(f"{stem}.png"))
    else:
        print("Skipping the chart: matplotlib is not installed")
    print(f"\n{table}\nResults are in {stem}.*", flush=True)


def render_stored(arguments: argparse.Namespace) -> None:
    source = arguments.render
    try:
        record = json.loads(source.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {source}: {error}")
    if not isinstance(record, dict) or not {"benchmark", "environment", "settings", "cases"} <= set(record):
        sys.exit(f"error: {source} does not hold benchmark results")
    stem = (arguments.out or source.parent) / source.stem
    _claim_files(stem, (".md", ".png"), arguments.overwrite)
    _render(record, stem)


@contextmanager
def recording(benchmark: str, arguments: argparse.Namespace, cases: Iterable[str]) -> Iterator[Results]:
    """Results to fill in. They are then saved and drawn, and a failure or mismatch gives exit status 1."""
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU; --render and --device cpu work without one")
    name = f"{benchmark}-cold-start" if vars(arguments).get("cold_start") else benchmark
    stem = (arguments.out or Path("results")) / name
    _claim_files(stem, (".json", ".md", ".png"), arguments.overwrite)
    results = Results(benchmark, Path(f"{stem}.json"), vars(arguments), cases)
    results.save()
    yield results
    results.save()
    _render(results.record, stem)
    if not results.all_passed():
        sys.exit("error: a contender failed or gave wrong results")

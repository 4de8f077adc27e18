"""Time single GEMM + epilogue kernels: bare cuBLAS, cuBLAS + Inductor, QuACK's best tile, and ours."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Collection, Mapping
from functools import partial

from benchmarks.harness.command import (
    add_contenders,
    make_parser,
    positive_float,
    positive_int,
    recording,
    render_stored,
)
from benchmarks.harness.kernel_runner import KernelRunner
from benchmarks.harness.results import Entry
from benchmarks.harness.workers import Pool, Worker, call_together, retire, shuffled_rounds
from benchmarks.workloads.kernel_rows import ROWS, Size

CONTENDERS = ("cublas", "inductor", "quack", "coda")
# MLP size and vocabulary by width. The last is for trying the benchmark itself.
SIZES = {1024: (3072, 32768), 2048: (8192, 32768), 4096: (14336, 32768), 128: (256, 512)}


def case_name(row: str, size: Size) -> str:
    return f"{ROWS[row].title} ({size.width}, {size.mlp})"


def _measure(
    team: Mapping[str, Worker], size: Size, entries: Mapping[str, Entry], arguments: argparse.Namespace
) -> None:
    for contender, worker in team.items():
        entries[contender].update(worker.call("check", size, arguments.tuning_seconds) or {})
    for contender, worker in shuffled_rounds(team, arguments.rounds):
        if ms := worker.call("time", size, arguments.seconds):
            entries[contender].setdefault("times_ms", []).append(ms)
    for contender, worker in team.items():
        entry = entries[contender]
        if worker.failure:
            entry["failure"] = worker.failure
        else:
            entry["ms"] = statistics.median(entry["times_ms"])


def _progress(case: str, entries: Mapping[str, Entry]) -> str:
    figures = (
        f"{name} {entry['ms']:.3f} ms{' MISMATCH' if entry.get('mismatch') else ''}"
        for name, entry in entries.items()
        if "ms" in entry
    )
    return f"{case}: {', '.join(figures)}"


def add_kernels(parser: argparse.ArgumentParser, rows: Collection[str], seconds: float) -> None:
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=list(rows), help="kernels")
    add("--sizes", nargs="+", type=int, choices=SIZES, default=[1024, 2048, 4096], help="model widths")
    add("--tokens", type=positive_int, default=16384, help="rows of every GEMM")
    add("--seconds", type=positive_float, default=seconds, help="length of a turn's untimed and timed halves")


def chosen_sizes(arguments: argparse.Namespace) -> list[Size]:
    return [Size(arguments.tokens, width, *SIZES[width]) for width in dict.fromkeys(arguments.sizes)]


def main() -> None:
    parser = make_parser("kernels", __doc__)
    add_kernels(parser, ROWS, seconds=0.3)
    parser.add_argument(
        "--tuning-seconds", type=positive_float, default=0.05, help="the same, to choose QuACK's tile"
    )
    add_contenders(parser, CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    sizes = chosen_sizes(arguments)
    cases = [case_name(row, size) for row in arguments.rows for size in sizes]
    with (
        recording("kernels", arguments, cases) as results,
        Pool(arguments.time_limit, arguments.turn_limit) as pool,
    ):
        # Each graph has a kernel or two, which is not worth a pool of compile processes.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        teams: dict[str, dict[str, Worker]] = {row: {} for row in arguments.rows}
        for row, team in teams.items():
            for contender in results.runnable(cases[0]):
                runner = partial(KernelRunner, row, sizes, contender, arguments.device)
                team[contender] = pool.start(f"{row} / {contender}", runner, environment)
        print(f"Compiling in {len(pool.workers)} workers", flush=True)
        call_together(pool.workers, "compile")
        for row, team in teams.items():
            for size in sizes:
                case = case_name(row, size)
                _measure(team, size, results.runnable(case), arguments)
                print(_progress(case, results.cases[case]), flush=True)
                results.save()
        retire(pool.workers)


if __name__ == "__main__":
    main()

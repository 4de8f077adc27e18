"""Train a small Llama with all its layers in FP8, beside bfloat16, and compare the final losses.

The runs are paired: under one seed, every contender gets the same weights and batches. `inductor` runs in
bfloat16 too, and so shows how far chance alone takes a run from eager's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import FP8, convert_for, strict_options
from benchmarks.harness.tables import gaps_to_eager
from examples.train import train

_LEAN = "coda-fp8-preactivations"
_MEAN_TOLERANCE, _SEED_TOLERANCE = 0.003, 0.01  # above bfloat16's final loss


def _losses(contender: str, text: bytes, settings: argparse.Namespace) -> list[float]:
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if contender.startswith("coda"):
        options: dict[str, Any] = {"coda.precision": "fp8", "coda.min_rows": 0}
        options |= {"coda.disable": settings.disable, "coda.fp8_preactivations": contender == _LEAN}
        return train("coda", text, settings, strict_options(settings.device) | options)
    backend = "eager" if contender == "eager" else "inductor"
    return train(backend, text, settings, convert=partial(convert_for, contender, device=settings.device))


def main() -> None:
    parser = make_parser("fp8_training", __doc__)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, default=[], help="files, instead of Python's standard library")
    add("--disable", nargs="+", default=[], metavar="RULE", help="rules to turn off in coda-fp8")
    sizes = {"seeds": 5, "steps": 1000, "width": 512, "layers": 4, "batch": 16, "sequence": 512, "jobs": 12}
    for name, default in sizes.items():
        add(f"--{name}", type=positive_int, default=default, help=name)
    add_contenders(
        parser,
        ["eager", "inductor", *FP8, _LEAN],
        default=["eager", "inductor", "torchao-rowwise", "coda-fp8"],
    )
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    files = arguments.text or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = b"\n".join(path.read_bytes() for path in files)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    if len(text) < arguments.sequence or arguments.width % 64:
        parser.error("the text must hold a whole --sequence, and --width must be a multiple of 64")
    arguments.contenders = list(dict.fromkeys(["eager", *arguments.contenders]))
    seeds = {f"seed {seed}": seed for seed in range(arguments.seeds)}
    with (
        recording("fp8_training", arguments, seeds) as results,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        runs = [
            (entry, pool.submit(_losses, contender, text, argparse.Namespace(**vars(arguments), seed=seed)))
            for case, seed in seeds.items()
            for contender, entry in results.runnable(case).items()
        ]
        for entry, run in runs:
            entry["losses"] = losses = run.result()
            entry["final_loss"] = statistics.fmean(losses[-max(len(losses) // 20, 1) :])
            results.save()
        if "coda-fp8" in arguments.contenders:
            gaps = gaps_to_eager(results.cases, "coda-fp8")
            is_near = statistics.fmean(gaps) <= _MEAN_TOLERANCE
            for row, gap in zip(results.cases.values(), gaps):
                row["coda-fp8"]["mismatch"] = not (is_near and gap <= _SEED_TOLERANCE)


if __name__ == "__main__":
    main()

"""Train a small Llama with all its layers in FP8, beside bfloat16, and compare the final losses."""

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
from examples.train import train

_TOLERANCE = 0.01  # of bfloat16's final loss, over all seeds


def _losses(contender: str, text: bytes, settings: argparse.Namespace) -> list[float]:
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if contender == "coda-fp8":
        options: dict[str, Any] = {"coda.precision": "fp8", "coda.min_rows": 0}
        options["coda.disable"] = settings.disable
        return train("coda", text, settings, strict_options(settings.device) | options)
    backend = "eager" if contender == "eager" else "inductor"
    return train(backend, text, settings, convert=partial(convert_for, contender, device=settings.device))


def main() -> None:
    parser = make_parser("fp8_training", __doc__)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, default=[], help="files, instead of Python's standard library")
    add("--disable", nargs="+", default=[], metavar="RULE", help="rules to turn off in coda-fp8")
    sizes = {"seeds": 3, "steps": 1000, "width": 512, "layers": 4, "batch": 16, "sequence": 512, "jobs": 12}
    for name, default in sizes.items():
        add(f"--{name}", type=positive_int, default=default, help=name)
    add_contenders(parser, ["eager", *FP8], default=["eager", "torchao-rowwise", "coda-fp8"])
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
            rows = results.cases.values()
            ours, theirs = (sum(row[name]["final_loss"] for row in rows) for name in ("coda-fp8", "eager"))
            for row in rows:
                row["coda-fp8"]["mismatch"] = not abs(ours / theirs - 1) <= _TOLERANCE


if __name__ == "__main__":
    main()

"""Train a small Llama with all its layers in FP8, beside Inductor's bfloat16, and compare final losses.

The runs are paired: under one seed, every contender gets the same weights and batches. Even so, a weight's
last bit can move a run's final loss as far as FP8 does. So a seed's figure is the mean of several repeats.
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

import numpy as np
import torch

from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import FP8, Function, convert_for, fp8_options, strict_options
from benchmarks.harness.tables import gaps_to_bfloat16
from benchmarks.workloads.small_llama import Runs

_LEAN = "coda-fp8-preactivations"
_MEAN_TOLERANCE, _SEED_TOLERANCE = 0.003, 0.01  # above bfloat16's final loss


def _losses(contender: str, text: bytes, settings: argparse.Namespace) -> np.ndarray:
    """By repeat, seed and step."""
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def compile(model: torch.nn.Module, loss: Function) -> Function:
        convert_for(contender, model, settings.device)
        if not contender.startswith("coda"):
            return loss if contender == "eager" else torch.compile(loss)
        options = fp8_options(contender) | {"coda.min_rows": 0, "coda.disable": settings.disable}
        return torch.compile(loss, backend="coda", options=strict_options(settings.device) | options)

    runs, losses = Runs(text, settings, compile), np.empty((settings.repeats, settings.seeds, settings.steps))
    for repeat, seed in np.ndindex(losses.shape[:2]):
        losses[repeat, seed] = runs.losses(seed, repeat)
        print(f"{contender}, seed {seed}, repeat {repeat}: {_final(losses[repeat, seed]):.4f}", flush=True)
    return losses


def _final(losses: np.ndarray) -> Any:
    return losses[..., -max(losses.shape[-1] // 20, 1) :].mean(-1)


def main() -> None:
    parser = make_parser("fp8_training", __doc__)
    add = parser.add_argument
    add("--text", nargs="+", type=Path, default=[], help="files, instead of Python's standard library")
    add("--disable", nargs="+", default=[], metavar="RULE", help="rules to turn off in coda-fp8")
    sizes = {"seeds": 5, "repeats": 3, "steps": 1000, "width": 512, "layers": 4, "batch": 16, "sequence": 512}
    for name, default in sizes.items():
        add(f"--{name}", type=positive_int, default=default, help=name)
    add_contenders(parser, ["eager", *FP8, _LEAN], default=["coda-fp8"])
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
    contenders = arguments.contenders = list(dict.fromkeys(["inductor", *arguments.contenders]))
    with (
        recording("fp8_training", arguments, [f"seed {seed}" for seed in range(arguments.seeds)]) as results,
        ProcessPoolExecutor(len(contenders), multiprocessing.get_context("spawn")) as pool,
    ):
        train = partial(_losses, text=text, settings=arguments)
        for contender, losses in zip(contenders, pool.map(train, contenders)):
            for row, own in zip(results.cases.values(), losses.swapaxes(0, 1)):
                row[contender]["losses"], row[contender]["final_losses"] = (
                    own.mean(0).tolist(),
                    _final(own).tolist(),
                )
            results.save()
        if "coda-fp8" in arguments.contenders:
            gaps = gaps_to_bfloat16(results.cases, "coda-fp8")
            is_near = statistics.fmean(gaps) <= _MEAN_TOLERANCE
            for row, gap in zip(results.cases.values(), gaps):
                row["coda-fp8"]["mismatch"] = not (is_near and gap <= _SEED_TOLERANCE)


if __name__ == "__main__":
    main()

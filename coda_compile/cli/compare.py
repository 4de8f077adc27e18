"""`compare MODEL`: the user's own training step under eager, Inductor and coda."""

from collections.abc import Sequence
from typing import Any

import torch

from coda_compile.api.explaining import explain
from coda_compile.cli import trials, workloads
from coda_compile.kernels.sm90.machine import why_no_hopper
from coda_compile.report import text


def run(
    model: str, batch: int, sequence: int, steps: int, autocast: bool, options: Sequence[tuple[str, Any]]
) -> None:
    chosen = workloads.checked_options(dict(options))
    work = workloads.named(model, batch, sequence, "cuda" if torch.cuda.is_available() else "cpu")
    step = trials.step_of(work, autocast)
    is_cuda = step.device.type == "cuda"
    if (
        obstacle := why_no_hopper([step.device])
        if is_cuda
        else f"the model is on the {step.device.type.upper()}"
    ):
        chosen.setdefault("coda.target", "reference")
        print(f"The kernels cannot run, since {obstacle}.")
    if is_reference := chosen.get("coda.target", "").startswith("reference"):
        print("The reference target runs coda's plan in plain PyTorch: its speed and memory mean nothing.\n")
    try:
        with torch.autocast(step.device.type, torch.bfloat16, enabled=autocast):
            print(text.opening(explain(work.model, chosen)(*work.args, **work.kwargs)), end="\n\n")
    except torch.OutOfMemoryError:
        print("The report does not fit in memory; the explain command gives it.\n")
    print("Compiling and timing ...", flush=True)
    results, notes = trials.measure(step, chosen, steps)
    place = torch.cuda.get_device_name(step.device) if is_cuda else f"the {step.device.type.upper()}"
    print(f"\nForward and backward pass on {place}. Errors are relative, against float32.")
    print(trials.table(results, not is_reference), *notes, sep="\n")

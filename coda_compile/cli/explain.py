"""`explain MODEL`: the plan for an H100, from any machine, without a model's weights."""

from collections.abc import Sequence
from typing import Any

import torch

from coda_compile.api.explaining import explain_without_running
from coda_compile.backend import rarely_collecting
from coda_compile.cli import workloads
from coda_compile.cli.loading import UsageError
from coda_compile.torch_internals import tree_leaves


def run(
    model: str,
    batch: int,
    sequence: int,
    html: str | None,
    autocast: bool = False,
    options: Sequence[tuple[str, Any]] = (),
) -> None:
    chosen = workloads.checked_options({"coda.target": "reference"} | dict(options))
    work = workloads.named(model, batch, sequence)
    tensors = filter(torch.is_tensor, tree_leaves((work.args, work.kwargs)))
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    with torch.autocast(device, torch.bfloat16, enabled=autocast), rarely_collecting():
        # Cuts change no fusion, and with one after every block, each kind is planned once.
        explain = explain_without_running(work.model, chosen, counts_saved=True, cuts_every_block=True)
        report = explain(*work.args, **work.kwargs)
    print(report)
    if html:
        try:
            report.save(html)
        except OSError as error:
            raise UsageError(str(error)) from error

"""Running what the passes leave eagerly: building Inductor's C++ takes most of a test's time."""

import torch

from coda_compile.api.explaining import run_fusion_pass


def interpret(graph, inputs, **unused):
    """Stands in for `backend.compile_fx_inner`."""
    run_fusion_pass(graph, inputs)

    def call(arguments):
        with torch.autocast("cpu", enabled=False):
            return graph(*arguments)

    call._boxed_call = True
    return call

"""Running what the passes leave eagerly: building Inductor's C++ takes most of a test's time."""

import torch

from coda_compile.api.explaining import run_fusion_pass


def interpret(graph, inputs, **unused):
    """Stands in for `backend.compile_fx_inner`."""
    run_fusion_pass(graph, inputs)

    def call(arguments):
        with torch.autocast("cpu", enabled=False):
            results = graph(*arguments)
        # Autograd does not see Inductor's views.
        return [x.detach() if torch.is_tensor(x) and x._base is not None else x for x in results]

    call._boxed_call = True
    return call

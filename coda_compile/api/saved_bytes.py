"""How much a graph keeps for its backward pass. Inductor's figure takes a second trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from coda_compile.passes import hooks
from coda_compile.passes.inductor import budget
from coda_compile.passes.stages import Stage
from coda_compile.torch_internals import compile_fx, inductor_config


@dataclasses.dataclass
class Meter(hooks.Partitioner):
    """Notes what the partition keeps. `kept` stays None for a graph with no backward pass."""

    kept: int | None = None

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> budget.Halves:
        forward, backward = super().__call__(gm, joint_inputs, **kwargs)
        weights = kwargs.get("static_lifetime_input_indices") or ()
        self.kept = budget.kept_bytes(forward.graph, kwargs["num_fwd_outputs"], weights)
        return forward, backward

    def __deepcopy__(self, memo: Any) -> Meter:
        return self


def kept_by_inductor(graph: GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]) -> int | None:
    def stop(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only the partition is wanted")

    plain = hooks.without_ours(settings)
    meter = Meter(plain.get(hooks.PARTITIONER, getattr(inductor_config, hooks.PARTITIONER)))
    # The first stage works in place, and this graph is still to be planned.
    # Inductor alone may also fail, as on an operator whose backward comes from a user's pattern.
    with contextlib.suppress(Exception):
        compile_fx(graph, inputs, stop, plain | {hooks.PARTITIONER: meter, Stage.DYNAMO.value: None})
    return meter.kept

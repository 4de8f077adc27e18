"""How much a graph keeps for its backward pass. Inductor's figure takes a second trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from coda_compile.parts import Part
from coda_compile.passes import hooks
from coda_compile.passes.graph import nodes
from coda_compile.passes.inductor import budget
from coda_compile.passes.stages import Stage
from coda_compile.torch_internals import compile_fx, inductor_config

# Bytes, by what holds them: an "input" or an "output", or the graph's "own".
Kept = dict[tuple[str, int], int]


@dataclasses.dataclass
class Meter(hooks.Partitioner):
    """Notes what the partition keeps. `kept` stays None for a graph with no backward pass."""

    kept: Kept | None = None

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> budget.Halves:
        inputs, outputs = nodes.input_positions(gm.graph), nodes.output_positions(gm.graph)
        forward, backward = super().__call__(gm, joint_inputs, **kwargs)
        results = nodes.arg(forward.graph.output_node(), 0)
        ends = {("input", inputs[x.name]): x for x in forward.graph.nodes if x.name in inputs}
        ends |= {("output", place): results[own] for own, place in outputs.items()}
        holders = {nodes.storage(node): end for end, node in reversed(ends.items()) if nodes.is_tensor(node)}
        weights = kwargs.get("static_lifetime_input_indices") or ()
        sizes = budget.kept_memory(forward.graph, kwargs["num_fwd_outputs"], weights).items()
        self.kept = {
            holders.get(memory, ("own", number)): size for number, (memory, size) in enumerate(sizes)
        }
        return forward, backward

    def __deepcopy__(self, memo: Any) -> Meter:
        return self


def kept_by_inductor(part: Part, settings: Mapping[str, Any]) -> Kept | None:
    def stop(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only the partition is wanted")

    plain = hooks.without_ours(settings)
    meter = Meter(plain.get(hooks.PARTITIONER, getattr(inductor_config, hooks.PARTITIONER)))
    # The first stage works in place, and this graph is still to be planned.
    # Inductor alone may also fail, as on an operator whose backward comes from a user's pattern.
    with contextlib.suppress(Exception):
        compile_fx(
            part.module, part.inputs, stop, plain | {hooks.PARTITIONER: meter, Stage.DYNAMO.value: None}
        )
    return meter.kept


def total(measured: Sequence[tuple[Part, Kept]]) -> int:
    """Of one call of the whole graph. A tensor that several pieces keep counts once."""
    sizes = {}
    for part, kept in measured:
        pieces: Sequence[Any] = part.pieces or [None]
        for piece in pieces:
            for (holder, place), size in kept.items():
                is_shared = piece and holder != "own"
                ends = (piece.inputs if holder == "input" else piece.outputs) if piece else []
                sizes[ends[place] if is_shared else (piece, holder, place)] = size
    return sum(sizes.values())

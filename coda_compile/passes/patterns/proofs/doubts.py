"""Whether a pattern also holds for the ranks, sizes and numbers that a model gives it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from coda_compile.passes.graph import nodes
from coda_compile.passes.hints import hint
from coda_compile.passes.patterns.proofs import numeric
from coda_compile.passes.patterns.proofs.proof import small_inputs
from coda_compile.passes.patterns.recording import as_recorded, numbers_in, on_tensors, record

Sides = Sequence[Callable[..., Any]]
_MOST_ELEMENTS = 2**24
_LARGEST_INDEX = 1024  # a size is not tried beyond a larger number
_OTHER_NUMBERS = {torch.SymInt: (-1, 0, 1, 2, 7), torch.SymFloat: (-1.5, 0.0, 0.25, 3.0)}


def doubt_at(sides: Sides, arguments: Sequence[Any], recorded: Sequence[Graph]) -> str | None:
    """Why the sides, as `recorded` for these arguments, cannot be trusted. It ends a sentence."""
    fakes = [x for x in arguments if isinstance(x, Tensor)]
    first = [x.node.hint if type(x) in _OTHER_NUMBERS else x for x in arguments]
    # A number that changes between calls may come to be any.
    later = [
        [*first[:place], value, *first[place + 1 :]]
        for place, x in enumerate(arguments)
        for value in _OTHER_NUMBERS.get(type(x), ())
        if not x.node.expr.is_number
    ]
    with torch.random.fork_rng([]), torch.inference_mode(False):
        for numbers in (first, *later):
            own = [on_tensors(side, numbers) for side in sides]
            trials = list(_trials(own, fakes, recorded))
            if not trials and numbers is first:
                return "runs on no small inputs of this kind, so it cannot be checked"
            try:
                for inputs in trials:
                    numeric.compare(as_recorded(own[0]), as_recorded(own[1]), inputs)
            except numeric.PatternError:
                return "does not hold for inputs of these shapes and numbers"
            except Exception as error:
                return f"raises {error!r} on small inputs of this kind, so it cannot be checked"
    return None


def _trials(sides: Sides, fakes: Sequence[Tensor], recorded: Sequence[Graph]) -> Iterator[list[Tensor]]:
    """The smallest inputs for which the sides make the same calls, and some with one larger size."""

    def smallest(kept: dict[str, int]) -> tuple[list[Tensor], list[Graph]] | None:
        if sum(math.prod(kept.get(str(size), 2) for size in x.shape) for x in fakes) > _MOST_ELEMENTS:
            return None
        for inputs in small_inputs(fakes, kept):
            with contextlib.suppress(
                Exception
            ):  # a size is written into a function; any error may tell us so
                graphs = [record(side, inputs) for side in sides]
                if list(map(_targets, graphs)) == list(map(_targets, recorded)):
                    return inputs, graphs
        return None

    sizes = {str(size): size for x in fakes for size in x.shape}
    # A size that is written into a function is most often a width.
    for names in ((), [str(x.shape[-1]) for x in fakes if x.dim()], sizes):
        kept = {name: hint(sizes[name]) for name in names}
        if found := smallest(kept):
            break
    else:
        return
    yield found[0]
    # A slice, a diagonal or a count tells only along a size that is beyond it.
    indices = [abs(x) for graph in found[1] for x in numbers_in(graph) if isinstance(x, int)]
    beyond = 2 * max((x for x in indices if x <= _LARGEST_INDEX), default=0)
    tried = {str(size): own for x, small in zip(fakes, found[0]) for size, own in zip(x.shape, small.shape)}
    for name, size in sizes.items():
        larger = min(beyond, nodes.static(size) or beyond)
        if larger > tried[name] and (more := smallest(kept | {name: larger})):
            yield more[0]


def _targets(side: Graph) -> list[Any]:
    return [node.target for node in side.nodes]

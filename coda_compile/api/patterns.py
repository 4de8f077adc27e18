"""`register_pattern`: a user's own rewrite, checked before it is used."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.api.epilogues import with_plain_epilogues
from coda_compile.passes.patterns.proofs.numeric import PatternError, compare
from coda_compile.passes.patterns.proofs.proof import prove
from coda_compile.passes.patterns.recording import Unrecordable, as_recorded, on_tensors, record
from coda_compile.passes.patterns.registry import Pattern, registered


def register_pattern(
    search: Callable[..., Any],
    replace: Callable[..., Any],
    example_inputs: Sequence[Tensor | float],
    *,
    name: str | None = None,
) -> Pattern:
    """In every later compile, run `replace` wherever a model makes the calls that `search` makes.

    Both take the same tensors and numbers, and return one tensor or several.
    Raises `PatternError` if they differ.
    """
    examples: list[Any] = [x.detach() if isinstance(x, Tensor) else x for x in example_inputs]
    tensors = [x for x in examples if isinstance(x, Tensor)]
    has_others = any(not isinstance(x, Tensor) and type(x) not in (int, float) for x in examples)
    if isinstance(example_inputs, Tensor) or not tensors or has_others:
        raise PatternError("example_inputs must be a list of tensors, with or without numbers")
    name = name or getattr(search, "__name__", "pattern")
    search, replace = map(with_plain_epilogues, (search, replace))
    with _as_pattern_error(), torch.no_grad(), torch.random.fork_rng([]):
        outlines = record(search, examples), record(replace, examples)
    if any(not node.users for node in outlines[0].find_nodes(op="placeholder")):
        raise PatternError(
            "search must pass each of its inputs to torch as it is, or a match could not tell what they are"
        )
    if any(node.op == "placeholder" for node in outlines[0].output_node().all_input_nodes):
        raise PatternError("search must compute each of its results")
    with _as_pattern_error():
        sides = on_tensors(search, examples), on_tensors(replace, examples)
        evidence = prove(*sides, tensors)
        for role, side in zip(("search", "replace"), sides):
            _check_recording(role, side, tensors)
    if len(tensors) < len(examples):
        evidence += " for the examples' numbers, and tested for others"
    registered.append(Pattern(name, evidence, search, replace, outlines))
    return registered[-1]


def _check_recording(role: str, side: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
    try:
        with torch.random.fork_rng([]):
            compare(side, as_recorded(side), tensors)
    except PatternError as error:
        raise PatternError(
            f"{role} does more than its calls to torch show, as a custom autograd.Function, no_grad or "
            "autocast does; use detach and casts, or make it a torch.library.custom_op"
        ) from error


@contextlib.contextmanager
def _as_pattern_error() -> Iterator[None]:
    try:
        yield
    except PatternError:
        raise
    except Unrecordable as error:
        raise PatternError(f"a pattern {error}") from error
    except Exception as error:
        raise PatternError(f"a pattern raises {error!r} on its example inputs") from error

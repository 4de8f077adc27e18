"""`register_pattern`: a user's own rewrite, checked before it is used."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.passes.patterns.proofs.numeric import PatternError
from coda_compile.passes.patterns.proofs.proof import prove
from coda_compile.passes.patterns.recording import Unrecordable, record
from coda_compile.passes.patterns.registry import Pattern, registered


def register_pattern(
    search: Callable[..., Tensor],
    replace: Callable[..., Tensor],
    example_inputs: Sequence[Tensor],
    *,
    name: str | None = None,
) -> Pattern:
    """In every later compile, run `replace` wherever a model makes the calls that `search` makes.

    Both take the same tensors and return one tensor. Raises `PatternError` if they differ.
    """
    examples: list[Any] = list(example_inputs)
    if isinstance(example_inputs, Tensor) or not all(isinstance(example, Tensor) for example in examples):
        raise PatternError("example_inputs must be a list of tensors; write any number into both functions")
    examples = [example.detach() for example in examples]
    with _as_pattern_error(), torch.no_grad(), torch.random.fork_rng([]):
        outlines = record(search, examples), record(replace, examples)
    if any(not node.users for node in outlines[0].find_nodes(op="placeholder")):
        raise PatternError("search must use each of its inputs, or a match could not tell what they are")
    if outlines[0].output_node().all_input_nodes[0].op == "placeholder":
        raise PatternError("search must compute something")
    name = name or getattr(search, "__name__", "pattern")
    with _as_pattern_error():
        registered.append(Pattern(name, prove(search, replace, examples), search, replace, outlines))
    return registered[-1]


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

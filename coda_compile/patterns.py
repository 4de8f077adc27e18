"""The registry of users' patterns. `passes.replacement` applies them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from coda_compile.passes.recording import Unrecordable, record
from coda_compile.proofs import Evidence, PatternError, doubt_at, prove

registered: list[Pattern] = []


@dataclass(eq=False)
class Pattern:
    name: str
    evidence: Evidence
    search: Callable[..., Tensor]
    replace: Callable[..., Tensor]
    outlines: tuple[Graph, Graph] = field(repr=False)  # of both sides, at the examples' sizes
    _doubts: dict[str, str | None] = field(default_factory=dict, repr=False)

    def doubt_about(self, inputs: Sequence[Tensor]) -> str | None:
        """Sides that are equal on the examples may differ at another rank, or where other sizes are equal."""
        key = repr([(x.shape, x.dtype, x.device) for x in inputs])
        if key not in self._doubts:
            self._doubts[key] = doubt_at(self.search, self.replace, inputs)
        return self._doubts[key]

    def remove(self) -> None:
        """Later compiles no longer apply this pattern."""
        if self in registered:
            registered.remove(self)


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


def fingerprint() -> list[str]:
    return [f"{pattern.name} {pattern.outlines[0]} {pattern.outlines[1]}" for pattern in registered]

"""Hidden states whose dead rows are computed only if something asks for them.

A prepared model's layers, and its body, return their results to code that no graph shows. They return a
`Deferred`, whose dead rows hold NaN. The next graph reads only its live rows, and so may a lookup. Any other
use first fills in the rest, for which the layers run again on all rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.packing.layout import Layout
from coda_compile.packing.rerun import Habit, Rerun, WithDeadRows
from coda_compile.torch_internals import TracingContext, plain_tensors, tree_leaves

_STATE = "_coda_deferred"
_READ_NO_VALUES = frozenset(
    "shape dtype device layout ndim requires_grad is_leaf is_cuda is_cpu is_meta is_sparse is_nested size dim"  # noqa: SIM905
    " numel stride storage_offset is_contiguous __len__ is_floating_point is_complex element_size get_device"
    " _base __hash__ grad grad_fn register_hook retain_grad".split()
)
_MAY_RETURN_ITSELF = {"to", "contiguous"}
_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Permit:
    """For the graphs that run meanwhile: they may get deferred inputs, and perhaps give such outputs."""

    habit: Habit
    gives: bool


def permit() -> Permit | None:
    return getattr(_thread, "permit", None)


@contextlib.contextmanager
def permitting(given: Permit | None, inputs: Any = ()) -> Iterator[None]:
    """The `inputs` of a call that is one graph look plain meanwhile, so that all layers share that graph."""
    earlier = permit(), getattr(_thread, "disguised", ())
    _thread.permit, _thread.disguised = given, [x for x in tree_leaves(inputs) if type(x) is Deferred]
    for tensor in _thread.disguised:
        tensor.__class__ = Tensor
    try:
        yield
    finally:
        end_disguises()
        _thread.permit, _thread.disguised = earlier


def end_disguises() -> None:
    for tensor in getattr(_thread, "disguised", ()):
        tensor.__class__ = Deferred if state_of(tensor) else Tensor


@dataclasses.dataclass
class Gaps:
    """Of one memory, which several views may share."""

    data: Tensor  # which autograd does not watch
    layout: Layout
    rerun: Rerun | None  # until they are filled
    output: int


@dataclasses.dataclass
class State:
    gaps: Gaps
    slices: tuple[Any, ...] = ()  # that lead to this view


def state_of(value: Any) -> State | None:
    state = getattr(value, _STATE, None)
    return state if state and state.gaps.rerun else None


def defer(
    outputs: dict[int, Tensor], layout: Layout, run_whole: Any, inputs: Sequence[Any], habit: Habit
) -> dict[int, Tensor]:
    """From a graph's packed outputs, by their places. `run_whole(*inputs)` would give all of their rows."""
    with plain_tensors():
        places = [place for place, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        kept = [(own.gaps.rerun, own.gaps.output) if (own := state_of(x)) else x for x in inputs]
        rerun, read = Rerun(run_whole, kept, places, habit, layout.device.type), (inputs[x] for x in places)
        made = dict(zip(outputs, WithDeadRows.apply(layout, rerun, list(outputs), *outputs.values(), *read)))
    return {place: _as_deferred(x, State(Gaps(x.data, layout, rerun, place))) for place, x in made.items()}


def _as_deferred(tensor: Tensor, state: State) -> Tensor:
    setattr(tensor, _STATE, state)
    tensor.__class__ = Deferred
    return tensor


def completed(value: Any) -> Any:
    """The same object, which from now on is a plain tensor with all of its rows."""
    if state := getattr(value, _STATE, None):
        gaps = state.gaps
        if gaps.rerun and not gaps.layout.is_whole:
            whole = gaps.rerun.outputs[gaps.output].detach()
            gaps.data.copy_(torch.where(gaps.layout.is_live[..., None], gaps.data, whole))
        gaps.rerun = None
        delattr(value, _STATE)
        value.__class__ = Tensor
    return value


class Deferred(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and _is_our_graph():
            with plain_tensors():
                return function(*args, **(kwargs or {}))
        return _call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return completed(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return completed(self).__deepcopy__(memo)


@torch.compiler.assume_constant_result
def _is_our_graph() -> bool:
    return permit() is not None


@torch.compiler.disable(reason='a hidden state lacks its padded rows; add "padding" to coda.disable')  # type: ignore[misc]
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    with plain_tensors():
        if name in _READ_NO_VALUES or TracingContext.try_get():
            return function(*args, **kwargs)
        state = state_of(args[0]) if args else None
        if state and name in _MAY_RETURN_ITSELF and function(*args, **kwargs) is args[0]:
            return args[0]
        if state and name == "detach":
            return _as_deferred(function(*args), state)
        if state and name == "__getitem__" and (found := _looked_up(args[0], state, args[1])) is not None:
            return found
    for value in tree_leaves((args, kwargs)):
        completed(value)
    return function(*args, **kwargs)


def _looked_up(tensor: Tensor, state: State, index: Any) -> Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    parts = (
        parts[:2] if len(parts) == 3 and isinstance(parts[2], slice) and parts[2] == slice(None) else parts
    )
    is_known = all(type(x) in (int, slice, Tensor) for x in parts)
    if not is_known or sum(x.dim() if _is_mask(x) else 1 for x in parts) > 2:
        return None
    if all(isinstance(x, slice) for x in parts):
        return _as_deferred(tensor[index], State(state.gaps, (*state.slices, parts)))
    # Only then is the result a copy, and not a view.
    if not any(torch.is_tensor(x) and x.dim() for x in parts):
        return None
    is_live = functools.reduce(Tensor.__getitem__, state.slices, state.gaps.layout.is_live)
    return tensor[index] if is_live[parts].all() else None


def _is_mask(index: Any) -> bool:
    return torch.is_tensor(index) and index.dtype in (torch.bool, torch.uint8)

"""Hidden states whose dead rows are computed only if something asks for them.

A prepared model's layers, and its body, return their results to code that no graph shows. They return a
`Deferred`. The next graph reads only its live rows, and so may a lookup. Any other use first fills in the
rest, for which the layers run again on all rows.

A `Deferred` has no memory, so nothing can read it unnoticed. Its values are in a plain twin, and the two
swap contents when it must look or become plain.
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
from coda_compile.packing.rerun import Call, Habit, Rerun, WithDeadRows
from coda_compile.torch_internals import (
    TracingContext,
    plain_tensors,
    swap_contents,
    tree_leaves,
    tree_map,
    view_without_memory,
)

_STATE, _TWIN = "_coda_deferred", "_coda_twin"
_LACKS_ROWS = 'a hidden state lacks its padded rows; clone it first, or add "padding" to coda.disable'
_READ_NO_VALUES = frozenset(
    "shape dtype device layout ndim requires_grad is_leaf is_cuda is_cpu is_meta is_sparse is_nested size dim"  # noqa: SIM905
    " numel stride storage_offset is_contiguous __len__ is_floating_point is_complex element_size get_device"
    " _base __hash__ grad".split()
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
        _become(tensor, Tensor)
    try:
        yield
    finally:
        end_disguises()
        _thread.permit, _thread.disguised = earlier


def end_disguises() -> None:
    for tensor in getattr(_thread, "disguised", ()):
        _become(tensor, Deferred if hasattr(tensor, _TWIN) else Tensor)


def _become(tensor: Tensor, kind: type[Tensor]) -> None:
    if type(tensor) is not kind:
        swap_contents(tensor, twin := getattr(tensor, _TWIN))
        tensor.__class__, twin.__class__ = kind, Tensor if kind is Deferred else _Unfilled


@dataclasses.dataclass
class Gaps:
    """Of one memory, which several views may share."""

    data: Tensor  # which autograd does not watch
    layout: Layout
    rerun: Rerun | None  # until they are filled
    output: int

    def fill(self) -> None:
        if self.rerun and not self.layout.is_whole:
            self.rerun.fill(self.output, self.data, self.layout)
        self.rerun = None


@dataclasses.dataclass
class State:
    gaps: Gaps
    data: Tensor
    slices: tuple[Any, ...] = ()  # that lead to this view


def state_of(value: Any) -> State | None:
    state = getattr(value, _STATE, None)
    return state if state and state.gaps.rerun else None


def defer(
    outputs: dict[int, Tensor], layout: Layout, call: Call, inputs: Sequence[Any], habit: Habit
) -> dict[int, Tensor]:
    """From a graph's packed outputs, by their places."""
    earlier = {
        place: (own.gaps.rerun, own.gaps.output) for place, x in enumerate(inputs) if (own := state_of(x))
    }
    rerun = Rerun(call, inputs, earlier, habit, layout.device)
    read = (inputs[place] for place in rerun.differentiable)
    made = WithDeadRows.apply(layout, rerun, list(outputs), *outputs.values(), *read)
    return {place: _as_deferred(x, Gaps(x.data, layout, rerun, place)) for place, x in zip(outputs, made)}


def _as_deferred(twin: Tensor, gaps: Gaps, slices: tuple[Any, ...] = ()) -> Tensor:
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        tensor, state = view_without_memory(twin, _Unfilled, _LACKS_ROWS), State(gaps, twin.data, slices)
    setattr(twin, _STATE, state)
    # Dynamo would not trace a class that has its own `__torch_dispatch__`. The dispatcher asks the object.
    vars(tensor).update({_STATE: state, _TWIN: twin, "__torch_dispatch__": _Unfilled.__torch_dispatch__})
    tensor.__class__ = Deferred
    return tensor


def plain(value: Any) -> Any:
    """For a reader of live rows alone."""
    return getattr(value, _TWIN) if type(value) is Deferred else value


def completed(value: Any) -> Any:
    """The same object, which from now on is a plain tensor with all of its rows."""
    if state := getattr(value, _STATE, None):
        state.gaps.fill()
        if hasattr(value, _TWIN):
            _become(value, Tensor)
            for name in (_STATE, _TWIN, "__torch_dispatch__"):
                delattr(value, name)
    return value


def complete_all(values: Any) -> None:
    for value in tree_leaves(values):
        completed(value)


class _Unfilled(Tensor):
    """Serves the readers that pass `__torch_function__` by, such as TorchScript and `torch.vmap`."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def filled(value: Any) -> Any:
            if state := getattr(value, _STATE, None):
                state.gaps.fill()
            return state.data if state else value

        return function(*tree_map(filled, args), **tree_map(filled, kwargs or {}))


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


@torch.compiler.disable(reason=_LACKS_ROWS)  # type: ignore[misc]
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    is_harmless = name in _READ_NO_VALUES and function is not torch.autograd.grad
    if is_harmless or TracingContext.try_get():
        with plain_tensors():
            return function(*args, **kwargs)
    if args and (state := state_of(args[0])):
        twin, rest = plain(args[0]), args[1:]
        if name in ("register_hook", "grad_fn"):  # a lookup's gradient reaches only the twin
            state.gaps.rerun.keep()  # type: ignore[union-attr]
            return function(twin, *rest, **kwargs)
        if name in _MAY_RETURN_ITSELF and function(twin, *rest, **kwargs) is twin:
            return args[0]
        if name == "detach":
            return _as_deferred(twin.detach(), state.gaps, state.slices)
        if name == "__getitem__" and (found := _looked_up(twin, state, *rest)) is not None:
            return found
    complete_all((args, kwargs))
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
        return _as_deferred(tensor[index], state.gaps, (*state.slices, parts))
    # Only then is the result a copy, and not a view.
    if not any(torch.is_tensor(x) and x.dim() for x in parts):
        return None
    is_live = functools.reduce(Tensor.__getitem__, state.slices, state.gaps.layout.is_live)
    return tensor[index] if is_live[parts].all() else None


def _is_mask(index: Any) -> bool:
    return torch.is_tensor(index) and index.dtype in (torch.bool, torch.uint8)

"""Hidden states whose dead rows are computed only if something asks for them.

A prepared model's layers, and its body, return their results to code that no graph shows. They return a
`Deferred` in their place: a tensor of the full shape, which stands for the packed rows. The next graph takes
those, and so does a lookup of live rows. Any other use first runs the layers again on all rows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.packing.layout import Layout
from coda_compile.report import journal
from coda_compile.torch_internals import TracingContext, plain_tensors, tree_leaves

_STATE = "_coda_deferred"
_METADATA = {
    *(
        "shape",
        "dtype",
        "device",
        "layout",
        "ndim",
        "requires_grad",
        "is_leaf",
        "is_cuda",
        "is_cpu",
        "is_meta",
    ),
    *(
        "is_sparse",
        "is_nested",
        "size",
        "dim",
        "numel",
        "stride",
        "storage_offset",
        "is_contiguous",
        "__len__",
    ),
    *("is_floating_point", "is_complex", "element_size", "get_device", "_base", "__hash__"),
}
_MAY_RETURN_ITSELF = {"to", "contiguous"}
_thread = threading.local()


@dataclasses.dataclass
class Habit:
    """Of one model. Once its dead rows have been read, they are always computed."""

    reads_all: bool = False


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


class Rerun:
    """A graph's call on all rows. It keeps the first layer's inputs alive, and no later one's."""

    def __init__(self, run: Callable[..., Any], inputs: Sequence[Any], habit: Habit, device: str) -> None:
        self._run, self._habit = run, habit
        self._inputs = [own.source if (own := state_of(x)) else x for x in inputs]
        self._versions = self._current_versions()
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def _current_versions(self) -> list[Any]:
        return [(x._version, x.untyped_storage().size()) for x in self._inputs if isinstance(x, Tensor)]

    @functools.cached_property
    def outputs(self) -> Sequence[Tensor]:
        if self._versions != self._current_versions():
            raise RuntimeError(
                "the padded rows of a hidden state are read after the weights or inputs have changed. "
                'Read them earlier, or add "padding" to coda.disable.'
            )
        if not self._habit.reads_all:
            journal.log.info("%s", "padded rows of a hidden state are read, so from now on they are computed")
        self._habit.reads_all = True
        inputs = [x[0].outputs[x[1]] if isinstance(x, tuple) else x for x in self._inputs]
        with torch.autocast(*self._autocast):
            return self._run(*inputs)


@dataclasses.dataclass
class State:
    rows: Tensor  # [1, count, width]
    layout: Layout
    source: tuple[Rerun, int]
    # Of a slice: the tensor that it is a view of, and the indices that lead from there.
    base: Tensor | None = None
    slices: tuple[Any, ...] = ()

    def places(self) -> Tensor:
        """Of its rows among the packed ones, or -1."""
        places = torch.from_numpy(self.layout.places()).view(self.layout.batch, -1).to(self.rows.device)
        return functools.reduce(Tensor.__getitem__, self.slices, places)


def state_of(value: Any) -> State | None:
    return getattr(value, _STATE, None)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout) -> Tensor:
        """NaN, so that code which reads the memory behind torch's back cannot go unnoticed."""
        ctx.layout = layout
        return rows.new_full((layout.batch, layout.length, rows.shape[2]), torch.nan)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout, by_row = ctx.layout, gradient.flatten(0, 1)
        is_live = torch.from_numpy(layout.places() >= 0).to(gradient.device)
        if by_row[~is_live].nan_to_num(0, 0, 0).any():
            raise RuntimeError(
                'a custom autograd.Function gives padded rows a gradient; add "padding" to coda.disable'
            )
        return torch.nn.functional.pad(by_row[is_live], (0, 0, 0, layout.count - len(layout.live)))[
            None
        ], None


def defer(rows: Tensor, layout: Layout, source: tuple[Rerun, int]) -> Tensor:
    return _as_deferred(_StandIn.apply(rows, layout), State(rows, layout, source))


def _as_deferred(tensor: Tensor, state: State) -> Tensor:
    setattr(tensor, _STATE, state)
    tensor.__class__ = Deferred
    return tensor


def completed(value: Any) -> Any:
    """The same object, which from now on is a plain tensor with all of its rows."""
    if not (state := state_of(value)):
        return value
    if state.base is not None:
        completed(state.base)
    else:
        with plain_tensors(), torch.inference_mode(False), torch.enable_grad():
            places = state.places()
            whole = state.rows[0][places]
            if not state.layout.is_whole:
                whole = torch.where(places[..., None] >= 0, whole, state.source[0].outputs[state.source[1]])
            value.copy_(whole)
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


@torch.compiler.disable
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    with plain_tensors():
        if name in _METADATA or TracingContext.try_get():
            return function(*args, **kwargs)
        state = state_of(args[0]) if args else None
        if state and name in _MAY_RETURN_ITSELF and function(*args, **kwargs) is args[0]:
            return args[0]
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
    if (
        not is_known
        or sum(x.dim() if _is_mask(x) else 1 for x in parts) > 2
        or not state_of(_base_of(tensor))
    ):
        return None
    if all(isinstance(x, slice) for x in parts):
        view = dataclasses.replace(state, base=_base_of(tensor), slices=(*state.slices, parts))
        return _as_deferred(tensor[index], view) if torch.is_grad_enabled() else None
    # Only then is the result a copy, and not a view.
    if not any(torch.is_tensor(x) and x.dim() for x in parts):
        return None
    places = state.places()[parts]
    return state.rows[0][places] if bool((places >= 0).all()) else None


def _base_of(tensor: Tensor) -> Tensor:
    state = state_of(tensor)
    return tensor if state is None or state.base is None else state.base


def _is_mask(index: Any) -> bool:
    return torch.is_tensor(index) and index.dtype in (torch.bool, torch.uint8)

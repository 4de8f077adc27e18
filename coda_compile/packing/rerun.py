"""Between packed rows and the whole batch, with the gradient of dead rows if something has read them."""

from __future__ import annotations

import concurrent.futures
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_compile.packing.layout import Layout
from coda_compile.report import journal
from coda_compile.torch_internals import keeps_graph, version_of

_ONLY_LIVE = "_coda_only_live"  # on a gradient: the layout whose dead rows are zeros in it, at which version
_NOISE_MARGIN = 4  # two replays differ only where atomics reorder sums
_CHANGED = (
    "the padded rows of a hidden state are read after the weights or inputs have changed. "
    'Read them earlier, or add "padding" to coda.disable.'
)


@dataclasses.dataclass
class Habit:
    """Of one model. Once its dead rows have been read, they are always computed."""

    reads_all: bool = False


class Call(NamedTuple):
    """Of a graph for packed rows, and the graph that would have given all rows."""

    packed: Callable[..., Any]
    given: Sequence[Any]
    random_state: Tensor
    whole: Callable[..., Any]


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class Rerun:
    """A graph's call on all rows, made when it is first needed, and apart from the model's autograd graph.

    An input that was deferred itself is a pair of its `Rerun` and its place, so no layer's input stays alive.
    """

    node: Callable[[], Any]  # a weak reference to the `WithDeadRows` of its results

    def __init__(
        self, call: Call, inputs: Sequence[Any], earlier: dict[int, Any], habit: Habit, device: torch.device
    ) -> None:
        def kept(values: Sequence[Any]) -> list[Any]:
            return [earlier.get(place, x) for place, x in enumerate(values)]

        self.differentiable = [place for place, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        self._call, self._inputs = call._replace(given=kept(call.given)), kept(inputs)
        self._habit, self._device, self._versions = habit, device, self._current_versions()
        self._autocast = (
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    def _current_versions(self) -> list[Any]:
        return [(version_of(x), x.untyped_storage().size()) for x in self._inputs if isinstance(x, Tensor)]

    def keep(self) -> None:
        """Dead rows may now get a gradient. Otherwise this, with its inputs, goes when its results do."""
        if (node := self.node()) and not node.rerun:
            node.rerun = self
            for earlier, _ in (x for x in self._inputs if isinstance(x, tuple)):
                earlier.keep()

    def fill(self, place: int, data: Tensor, layout: Layout) -> None:
        """Writes the dead rows of one output."""

        def distance(first: Tensor, second: Tensor) -> Tensor:
            return (first.float().nan_to_num(0, 0, 0) - second.float().nan_to_num(0, 0, 0)).norm()

        def check_and_write() -> None:
            # A fused optimizer and a write to `.data` change no version, but they change the live rows.
            now, again = (self._replayed({})[place][0, : len(layout.live)] for _ in range(2))
            if distance(data[layout.is_live], now) > _NOISE_MARGIN * distance(again, now):
                raise RuntimeError(_CHANGED)
            data.copy_(torch.where(layout.is_live[..., None], data, self._outputs[place].detach()))

        self._apart(check_and_write)
        self.keep()

    def _apart(self, work: Callable[[], Any]) -> Any:
        """A new thread has none of the reader's modes, transforms and hooks, and is on the default stream."""
        is_cuda = self._device.type == "cuda"
        start = functools.partial(torch.cuda.set_device, self._device) if is_cuda else None
        with concurrent.futures.ThreadPoolExecutor(1, initializer=start) as thread:
            result = thread.submit(contextvars.copy_context().run, work).result()
        if is_cuda:
            torch.cuda.current_stream(self._device).wait_stream(torch.cuda.default_stream(self._device))
        return result

    def _replayed(self, done: dict[Rerun, Sequence[Tensor]]) -> Sequence[Tensor]:
        """The packed call once more, with the same dropout."""
        if self in done:
            return done[self]
        if self._versions != self._current_versions():
            raise RuntimeError(_CHANGED)
        given = [x[0]._replayed(done)[x[1]] if isinstance(x, tuple) else x for x in self._call.given]
        generator = generator_of(self._device)
        current = generator.get_state()
        generator.set_state(self._call.random_state)
        try:
            with torch.no_grad(), torch.autocast(*self._autocast):
                return done.setdefault(self, self._call.packed(*given))
        finally:
            generator.set_state(current)

    @functools.cached_property
    def _outputs(self) -> Sequence[Tensor]:
        if not self._habit.reads_all:
            journal.log.info("%s", "padded rows of a hidden state are read, so from now on they are computed")
        self._habit.reads_all = True
        given = [x[0]._outputs[x[1]].detach() if isinstance(x, tuple) else x for x in self._inputs]
        for place in self.differentiable:
            given[place] = given[place].detach().requires_grad_()
        self._leaves = [given[place] for place in self.differentiable]
        with torch.autocast(*self._autocast):
            return self._call.whole(*given)

    def gradients(self, of_outputs: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """Of the differentiable inputs."""
        whole = self._apart(lambda: self._outputs)
        outputs, seeds = [whole[place] for place in of_outputs], list(of_outputs.values())
        return torch.autograd.grad(
            outputs, self._leaves, seeds, retain_graph=keeps_graph(), allow_unused=True
        )


def _spread(rows: Tensor, layout: Layout, fill: float) -> Tensor:
    count = len(layout.live)
    whole = rows.new_full((layout.batch, layout.length, rows.shape[2]), fill)
    whole.flatten(0, 1).index_copy_(0, layout.rows[:count], rows[0, :count])
    return whole


class LiveRows(torch.autograd.Function):
    """[B, S, D] becomes [1, count, D]. The rows that fill up are copies, whose gradients are zeros."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return whole.flatten(0, 1)[layout.rows[None]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        whole = _spread(gradient, ctx.layout, 0)
        setattr(whole, _ONLY_LIVE, (ctx.layout, version_of(whole)))
        return whole, None


class WithDeadRows(torch.autograd.Function):
    """Takes a graph's packed outputs, and its differentiable inputs, which a dead row's gradient reaches."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, rerun: Rerun, places: list[int], *tensors: Tensor) -> Any:
        ctx.layout, ctx.rerun, ctx.places, rerun.node = layout, None, places, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        made = tuple(_spread(rows, layout, torch.nan) for rows in tensors[: len(places)])
        ctx.mark_non_differentiable(*(x for x, rows in zip(made, tensors) if not rows.requires_grad))
        return made

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        layout, rerun, of_rows, of_dead = ctx.layout, ctx.rerun, list[Any](), {}
        ctx.rerun = rerun if keeps_graph() else None  # it holds the first layer's inputs
        for place, whole in zip(ctx.places, gradients):
            of_rows.append(None if whole is None else whole.flatten(0, 1)[layout.rows[None]])
            if whole is None:
                continue
            of_rows[-1][:, len(layout.live) :] = 0
            is_known = layout.is_whole or getattr(whole, _ONLY_LIVE, None) == (layout, version_of(whole))
            if rerun and not is_known and (whole.any(2) & ~layout.is_live).any():
                of_dead[place] = whole.masked_fill(layout.is_live[..., None], 0)
        unused = [None] * (len(ctx.needs_input_grad) - 3 - len(of_rows))
        return None, None, None, *of_rows, *(rerun.gradients(of_dead) if of_dead else unused)

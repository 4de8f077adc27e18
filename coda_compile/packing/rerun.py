"""Between packed rows and the whole batch, with the gradient of dead rows if something has read them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from coda_compile.packing.layout import Layout
from coda_compile.report import journal
from coda_compile.torch_internals import keeps_graph, version_of

_ONLY_LIVE = "_coda_only_live"  # on a gradient: the layout whose dead rows are zeros in it, at which version


@dataclasses.dataclass
class Habit:
    """Of one model. Once its dead rows have been read, they are always computed."""

    reads_all: bool = False


@functools.cache
def _optimizer_steps() -> list[int]:
    """A fused optimizer changes no version counter."""
    count = [0]
    register_optimizer_step_post_hook(lambda *unused: count.append(count.pop() + 1))
    return count


class Rerun:
    """A graph's call on all rows, made when it is first needed, and apart from the model's autograd graph.

    An input that was deferred itself is a pair of its `Rerun` and its place, so no layer's input stays alive.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        inputs: Sequence[Any],
        differentiable: list[int],
        habit: Habit,
        device: str,
    ) -> None:
        self._run, self._habit, self._inputs, self.differentiable = run, habit, inputs, differentiable
        self._versions = self._current_versions()
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def _current_versions(self) -> list[Any]:
        tensors = (x for x in self._inputs if isinstance(x, Tensor))
        return [*_optimizer_steps(), *((version_of(x), x.untyped_storage().size()) for x in tensors)]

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
        given = [x[0].outputs[x[1]].detach() if isinstance(x, tuple) else x for x in self._inputs]
        # The reader's own hooks, such as a checkpoint's, must not count what this saves.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(*self._autocast), own_hooks:
            for place in self.differentiable:
                given[place] = given[place].detach().requires_grad_()
            self._leaves = [given[place] for place in self.differentiable]
            return self._run(*given)

    def gradients(self, of_outputs: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """Of the differentiable inputs."""
        outputs, seeds = [self.outputs[place] for place in of_outputs], list(of_outputs.values())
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
    """Takes a graph's packed outputs, and its differentiable inputs, which a dead row's gradient reaches.

    Dead rows hold NaN, so that code which reads their memory behind torch's back cannot go unnoticed.
    """

    @staticmethod
    def forward(ctx: Any, layout: Layout, rerun: Rerun, places: list[int], *tensors: Tensor) -> Any:
        ctx.layout, ctx.rerun, ctx.places = layout, rerun, places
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
            if not is_known and (whole.any(2) & ~layout.is_live).any():
                of_dead[place] = whole.masked_fill(layout.is_live[..., None], 0)
        unused = [None] * (len(ctx.needs_input_grad) - 3 - len(of_rows))
        return None, None, None, *of_rows, *(rerun.gradients(of_dead) if of_dead else unused)

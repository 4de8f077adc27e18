"""`torch.compile(backend="coda")`: Inductor, with our passes hooked into one compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from coda_compile import failures, hooks, lowering, target
from coda_compile.journal import warn_once
from coda_compile.kernels.cache import KernelCompileError
from coda_compile.options import split_options
from coda_compile.torch_internals import (
    compile_fx,
    compile_fx_inner,
    inductor_config,
    list_mode_options,
    reset_cudagraph_trees,
)


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {key.replace("-", "_"): value for key, value in options.items()}
    if unknown := settings.keys() - inductor_config.get_config_copy().keys():
        raise ValueError(
            f"unknown option {min(unknown)!r}: it is not Inductor's, and ours start with 'coda.'"
        )
    return settings


def devices_of(inputs: Sequence[Any]) -> set[torch.device]:
    return {x.device for x in inputs if isinstance(x, torch.Tensor)}


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The Dynamo backend."""
    ours, others = split_options(options)
    settings = inductor_settings(mode, others)
    if obstacle := target.obstacle(ours.target, devices_of(inputs)):
        target.warn_of(obstacle)
        return compile_fx(graph, inputs, config_patches=settings)
    with lowering.raising_kernel_errors():
        return compile_fx(graph, inputs, _compile_or_unfuse, settings | hooks.hooks(ours, settings))


def _compile_or_unfuse(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Kernels build while Inductor works, so one that fails is found only at the end."""
    ours: Any = getattr(inductor_config, hooks.FUSE)
    snapshot = hooks.Snapshot(graph.graph)
    try:
        with lowering.raising_kernel_errors():
            return compile_fx_inner(graph, inputs, **kwargs)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, KernelCompileError):
            cause = cause.__cause__ or cause.__context__
        if ours.options.strict or cause is None:
            raise
    failures.give_up(cause, "a kernel's build", "backward" if kwargs.get("is_backward") else "forward", None)
    snapshot.restore()
    graph.recompile()
    unfused = dataclasses.replace(ours, options=dataclasses.replace(ours.options, disable=("fuse",)))
    with inductor_config.patch({hooks.FUSE: unfused}):
        return compile_fx_inner(graph, inputs, **kwargs)


def _reset() -> None:
    warn_once.cache_clear()
    if torch.cuda.is_initialized():
        reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]

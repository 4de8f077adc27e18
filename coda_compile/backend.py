"""`torch.compile(backend="coda")`: Inductor, with our passes hooked into one compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from coda_compile.ir.target import KernelError
from coda_compile.kernels.target import TARGETS, is_blocked
from coda_compile.notices import warn_once
from coda_compile.ops import flex_lowering, loading
from coda_compile.ops.masked_attention import masked_attention_backward
from coda_compile.options import Options, split_options
from coda_compile.passes import hooks
from coda_compile.passes.pipeline import RULES
from coda_compile.passes.rules.attention.calls import masked_calls
from coda_compile.report import failures
from coda_compile.torch_internals import (
    InductorError,
    compile_fx,
    compile_fx_inner,
    inductor_config,
    list_mode_options,
    reset_cudagraph_trees,
)

_TRITON_FAILURE = "PassManager::run failed"


def parse_options(
    options: Mapping[str, Any] | None, mode: str | None = None
) -> tuple[Options, dict[str, Any]]:
    """Ours, and Inductor's settings."""
    ours, others = split_options(options, TARGETS, RULES)
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {key.replace("-", "_"): value for key, value in others.items()}
    if unknown := settings.keys() - inductor_config.get_config_copy().keys():
        raise ValueError(
            f"unknown option {min(unknown)!r}: it is not Inductor's, and ours start with 'coda.'"
        )
    return ours, settings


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
    ours, settings = parse_options(options, mode)
    if is_blocked(ours.target, devices_of(inputs)):
        return compile_fx(graph, inputs, config_patches=settings)
    if ours.strict or "masks" in ours.disable or not any(masked_calls(graph.graph)):
        return _compile(graph, inputs, ours, settings)
    blocks = [(x, hooks.Snapshot(x.graph)) for x in graph.modules() if isinstance(x, GraphModule)]
    try:
        return _compile(graph, inputs, ours, settings)
    except InductorError as error:
        for block, snapshot in blocks:
            snapshot.restore()
            block.recompile()
        # If attention was not the cause, this fails too.
        dense = dataclasses.replace(ours, disable=(*ours.disable, "masks"))
        compiled = _compile(graph, inputs, dense, settings)
        failures.give_up(error, "the build of block-sparse attention", "forward", None)
        return compiled


def _compile(graph: GraphModule, inputs: Sequence[Any], ours: Options, settings: dict[str, Any]) -> Any:
    settings = settings | hooks.hooks(ours, TARGETS[ours.target], settings)
    with loading.raising_kernel_errors():
        return compile_fx(graph, inputs, _compile_or_drop_flex, settings)


def _compile_or_drop_flex(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """A backward graph is compiled after its forward pass has run, too late to keep the dense mask."""
    calls = graph.graph.find_nodes(op="call_function", target=masked_attention_backward)
    if not calls or getattr(inductor_config, hooks.FUSE).options.strict:
        return _compile_or_unfuse(graph, inputs, **kwargs)
    snapshot = hooks.Snapshot(graph.graph)
    try:
        return _compile_or_unfuse(graph, inputs, **kwargs)
    except InductorError as error:
        snapshot.restore()
        graph.recompile()
        with flex_lowering.turned_off():
            compiled = _compile_or_unfuse(graph, inputs, **kwargs)
        failures.give_up(error, "the build of block-sparse attention", "backward", None)
        warn_once('attention\'s backward pass runs slowly, in plain PyTorch. Add "masks" to coda.disable.')
        return compiled


def _compile_or_unfuse(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Kernels build while Inductor works, so one that fails is found only at the end."""
    ours: Any = getattr(inductor_config, hooks.FUSE)
    snapshot = hooks.Snapshot(graph.graph)
    try:
        with loading.raising_kernel_errors():
            return _compile_or_part_kernels(graph, inputs, snapshot, **kwargs)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, KernelError):
            cause = cause.__cause__ or cause.__context__
        if ours.options.strict or cause is None:
            raise
    failures.give_up(cause, "a kernel's build", "backward" if kwargs.get("is_backward") else "forward", None)
    snapshot.restore()
    graph.recompile()
    unfused = dataclasses.replace(ours, options=dataclasses.replace(ours.options, disable=("fuse",)))
    with inductor_config.patch({hooks.FUSE: unfused}):
        return compile_fx_inner(graph, inputs, **kwargs)


def _compile_or_part_kernels(
    graph: GraphModule, inputs: Sequence[Any], snapshot: hooks.Snapshot, **kwargs: Any
) -> Any:
    """Triton fails on some kernels that Inductor merges from what our epilogues leave."""
    try:
        return compile_fx_inner(graph, inputs, **kwargs)
    except InductorError as error:
        if getattr(inductor_config, hooks.FUSE).options.strict or _TRITON_FAILURE not in str(error):
            raise
    warn_once("Triton failed on a kernel, so Inductor merges none in this graph, which is slower")
    snapshot.restore()
    graph.recompile()
    with inductor_config.patch(max_fusion_size=1):
        return compile_fx_inner(graph, inputs, **kwargs)


def _reset() -> None:
    warn_once.cache_clear()
    if torch.cuda.is_initialized():
        reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]

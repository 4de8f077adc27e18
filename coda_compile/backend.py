"""`torch.compile(backend="coda")`: Inductor, with our passes hooked into one compile."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from coda_compile.fingerprint import source_digest
from coda_compile.options import Options, split_options
from coda_compile.passes import algebra, fuse
from coda_compile.passes.context import Context
from coda_compile.report import Report
from coda_compile.target import why_no_hopper
from coda_compile.torch_internals import (
    CustomGraphPass,
    compile_fx,
    inductor_config,
    list_mode_options,
    reset_cudagraph_trees,
)

_PASSES: dict[str, Callable[[Graph, Context], None]] = {
    "joint_custom_pre_pass": algebra.rewrite,
    "joint_custom_post_pass": algebra.reveal,
    "post_grad_custom_pre_pass": fuse.fuse,
}


class _Hook(CustomGraphPass):
    """One of our passes, after whatever the user has put on the same hook."""

    def __init__(self, name: str, options: Options, earlier: Any, report: Report | None) -> None:
        self._name, self._options, self._report = name, options, report
        self._earlier = list(earlier) if isinstance(earlier, (list, tuple)) else [earlier] if earlier else []

    def __call__(self, graph: Graph) -> None:
        for hook in self._earlier:
            hook(graph)
        _PASSES[self._name](graph, Context(self._options, self._report))

    def uuid(self) -> Any:
        earlier = [hook.uuid() if isinstance(hook, CustomGraphPass) else None for hook in self._earlier]
        if None in earlier:
            return None
        return repr((source_digest("**/*.py"), self._name, self._options, earlier))

    def __deepcopy__(self, memo: Any) -> _Hook:
        # Inductor copies its configuration; entries must still reach the one report.
        return self


def hooks(options: Options, settings: Mapping[str, Any], report: Report | None = None) -> dict[str, Any]:
    """The Inductor settings that run our passes."""
    return {
        name: _Hook(name, options, settings.get(name, getattr(inductor_config, name)), report)
        for name in _PASSES
    }


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {key.replace("-", "_"): value for key, value in options.items()}
    if unknown := settings.keys() - inductor_config.get_config_copy().keys():
        raise ValueError(
            f"unknown option {min(unknown)!r}: it is not Inductor's, and ours start with 'coda.'"
        )
    return settings


def resolve_target(options: Options, inputs: Sequence[Any]) -> tuple[Options, str | None]:
    """The options with a definite target, and why our kernels cannot run, if they cannot."""
    if options.target == "reference":
        return options, None
    obstacle = why_no_hopper({x.device for x in inputs if isinstance(x, torch.Tensor)})
    if obstacle and options.target == "sm90":
        raise RuntimeError(
            f'coda.target is "sm90", but {obstacle}. Use "reference" to run the plan without one.'
        )
    return dataclasses.replace(options, target="sm90"), obstacle


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"coda: {obstacle}, so this model is compiled by plain Inductor", stacklevel=1)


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
    ours, obstacle = resolve_target(ours, inputs)
    if obstacle:
        _warn_once(obstacle)
    else:
        settings |= hooks(ours, settings)
    return compile_fx(graph, inputs, config_patches=settings)


def _reset() -> None:
    _warn_once.cache_clear()
    if torch.cuda.is_initialized():
        reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]

"""`torch.compile(backend="coda")`: Inductor, with our passes hooked into one compile."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from coda_compile import fallbacks, parts
from coda_compile.kernels.target import TARGETS, choose
from coda_compile.notices import warn_once
from coda_compile.ops import accumulation, loading
from coda_compile.options import Options, split_options
from coda_compile.packing import running
from coda_compile.passes import hooks
from coda_compile.passes.pipeline import RULES
from coda_compile.passes.rules import hub_layers
from coda_compile.report import progress
from coda_compile.torch_internals import (
    FakeTensor,
    compile_fx,
    compile_fx_inner,
    inductor_config,
    innermost_backend,
    list_mode_options,
    reset_cudagraph_trees,
)
from coda_compile.torch_repairs import allowing_retain_graph, report_symbolic_strides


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


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """A full garbage collection walks through torch and transformers. They take 8% of a compile."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, 100_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The Dynamo backend."""
    ours, settings = parse_options(options, mode)
    target, warning = choose(ours.target, devices_of(inputs))
    if warning:
        warn_once(warning)
    if not target:
        return compile_fx(graph, inputs, config_patches=settings)

    ours = dataclasses.replace(ours, target=target.name)
    target.warm_up()

    def compile_one(graph: GraphModule, inputs: Sequence[Any], own: Options) -> Any:
        def compile_without(rules: tuple[str, ...]) -> Any:
            return parts.compile_each(graph, inputs, own.without(rules), settings, _compile_part)

        with progress.showing(""), rarely_collecting():
            return fallbacks.attempt(
                compile_without, graph, () if ours.strict else fallbacks.OF_DYNAMOS_GRAPH, "forward"
            )

    def compile_opened(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        return running.compile_graph(graph, inputs, ours, settings, compile_one)

    return parts.with_weights_opened(graph, inputs, ours, settings, compile_opened)


def _compile_part(part: parts.Part) -> Any:
    tensors = [x for x in part.inputs if isinstance(x, torch.Tensor)]
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter, FakeTensor) for x in tensors)
    wide = tuple(place for place, x in enumerate(part.inputs) if is_plain and _has_float32_gradient(x))
    fuser = dataclasses.replace(part.settings[hooks.FUSE], float32_gradients=wide)
    with loading.raising_kernel_errors():
        compiled: Any = compile_fx(
            part.module, part.inputs, _compile_partition, part.settings | {hooks.FUSE: fuser}
        )
    if not any(x.requires_grad for x in tensors):
        return compiled
    # A CUDA graph expects the saved tensors at their own addresses.
    if not part.settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
        compiled = allowing_retain_graph(compiled)
    return accumulation.accumulating(compiled) if is_plain else compiled


def _has_float32_gradient(value: Any) -> bool:
    """As FSDP2's weights have, where it reduces in float32."""
    return isinstance(value, torch.nn.Parameter) and value.grad_dtype == torch.float32 != value.dtype


def _compile_partition(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    hook: Any = getattr(inductor_config, hooks.FUSE)

    def compile_without(rules: tuple[str, ...]) -> Any:
        changed = {hooks.FUSE: dataclasses.replace(hook, options=hook.options.without(rules))}
        with loading.raising_kernel_errors(), inductor_config.patch(changed if rules else {}):
            compiled = compile_fx_inner(graph, inputs, **kwargs)
        report_symbolic_strides(compiled)
        return compiled

    phase = "backward" if kwargs.get("is_backward") else "forward"
    with progress.showing(f"the {phase} pass"), rarely_collecting():
        return fallbacks.attempt(
            compile_without, graph, () if hook.options.strict else fallbacks.OF_A_PARTITION, phase
        )


def _reset() -> None:
    warn_once.cache_clear()
    if torch.cuda.is_initialized():
        reset_cudagraph_trees()


def _options_of(backend: Any) -> Options | None:
    """None unless it is ours. Such a backend has `coda_options`, which override the caller's."""
    ddp_optimizer = getattr(backend, "__self__", None)
    backend = innermost_backend(getattr(ddp_optimizer, "backend_compile_fn", backend))
    if getattr(backend, "compiler_name", None) == "inductor":
        hook = getattr(backend, "config", {}).get(hooks.FUSE, getattr(inductor_config, hooks.FUSE))
        return hook.options if isinstance(hook, hooks.Hook) else None
    if (own := getattr(getattr(backend, "compiler_fn", backend), "coda_options", None)) is None:
        return None
    return split_options({**getattr(backend, "kwargs", {}).get("options", {}), **own}, TARGETS, RULES)[0]


vars(compile_graph).update(reset=_reset, coda_options={})
hub_layers.install(_options_of)

"""What happens when a prepared module is called.

The outermost one tries to compile all that it runs as one graph. If Dynamo cannot, nothing has run yet, and
from then on that module is split: its `forward` runs once, and each prepared module in it tries for itself.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from coda_compile.api.training import library_kernels, outputs, quantized_biases, sharding
from coda_compile.api.training.extension import replacing
from coda_compile.packing import deferred
from coda_compile.packing.rerun import Habit
from coda_compile.report import journal
from coda_compile.torch_internals import (
    GRAPH_BREAKS,
    dynamo_config,
    error_on_graph_break,
    fsdp_unit,
    maybe_mark_dynamic,
    note_graph_break,
    tree_leaves,
)
from coda_compile.torch_repairs import mend_nested_graph_breaks

ROLE = "_coda_role"
Arguments = dict[str, Any]  # of `torch.compile`
_thread = threading.local()
_SETTINGS = {
    # DDP's buckets already fill between our graphs. Cutting those again would only cost fusions.
    "optimize_ddp": False,
    # A checkpointed block's side effects then happen once, and not again in the backward pass.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    # Layers share a graph, which must not serve one that has other hooks.
    "skip_nnmodule_hook_guards": False,
}


@dataclasses.dataclass(eq=False)
class Compiler:
    """All modules of one model share it. A copy of the model starts with nothing compiled."""

    arguments: Arguments | None
    is_dynamic: bool = False
    split: set[Any] = dataclasses.field(default_factory=set)
    frames: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    habit: Habit = dataclasses.field(default_factory=Habit)

    def __reduce__(self) -> Any:
        return Compiler, (self.arguments, self.is_dynamic)

    def compiled(self, function: Callable[..., Any], kind: Any, **changes: Any) -> Callable[..., Any]:
        """Each kind gets a code object of its own, since Dynamo limits the compiles of each."""
        if kind not in self.frames:

            def call(*args: Any, **kwargs: Any) -> Any:
                return function(*args, **kwargs)

            call.__code__ = call.__code__.replace()
            self.frames[kind] = torch.compile(call, **(self.arguments or {}) | changes)
        return self.frames[kind]

    def mark_sizes(self, values: Any) -> None:
        for tensor in filter(torch.is_tensor, tree_leaves(values) if self.is_dynamic else ()):
            _mark_batch_and_length(tensor)


@dataclasses.dataclass
class Role:
    """A "wrapper" has all of the model's weights, and a "body" leaves some out, such as the head's."""

    kind: Literal["model", "wrapper", "body", "layer"]
    compiler: Compiler | None = None
    is_always_split: bool = False
    defers: bool = False  # whether hidden states within the model may lack their dead rows
    cache_position: int | None = None
    drops_logits: bool = False
    warns_of_tuples: bool = False


_overrides: list[Callable[[Compiler], Compiler]] = []


@contextlib.contextmanager
def compiling_with(change: Callable[[Arguments], Arguments | None]) -> Iterator[None]:
    """Meanwhile every prepared model compiles afresh with other arguments, or with None, runs eagerly."""
    _overrides.append(functools.cache(lambda own: Compiler(change(own.arguments or {}), own.is_dynamic)))
    try:
        yield
    finally:
        _overrides.pop()


def on_call(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    role = getattr(module, ROLE)
    if role.compiler is None or (torch.compiler.is_dynamo_compiling() and _is_inlined(role.kind)):
        return _step(inner, module, *args, **kwargs)
    return _dispatch(module, inner, args, kwargs)


@torch.compiler.assume_constant_result
def _is_inlined(kind: str) -> bool:
    """Never into a `torch.compile` of the user's, which would take the model from our backend."""
    return kind in getattr(_thread, "inlines", ())


def _step(inner: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    role = getattr(module, ROLE)
    if not torch.compiler.is_dynamo_compiling():
        deferred.end_disguises()
    is_unset = (
        role.cache_position is not None
        and len(args) <= role.cache_position
        and kwargs.get("use_cache") is None
    )
    if module.training and is_unset and not _has_cache(kwargs.values()):
        kwargs = {**kwargs, "use_cache": False}
    output = inner(module, *args, **kwargs)
    return (
        outputs.without_logits(output, role.warns_of_tuples)
        if role.drops_logits and module.training
        else output
    )


def _has_cache(arguments: Any) -> bool:
    return any(hasattr(x, "get_seq_length") for x in arguments)


@torch.compiler.disable
def _dispatch(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    output = _run(module, inner, args, kwargs)
    # FSDP is about to free the weights from which a deferred row would be computed.
    if fsdp_unit(module):
        deferred.complete_all(output)
    return output


def _run(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    role = getattr(module, ROLE)
    compiler = _overrides[-1](role.compiler) if _overrides else role.compiler
    if compiler.arguments is None or _runs_eagerly(module, role, args, kwargs):
        # Without gradients nothing is recomputed later, so all that it calls can follow it.
        with (
            replacing(_thread, {"is_eager": not torch.is_grad_enabled()}),
            replacing(module, {"_compiled_call_impl": None}),
        ):
            return _step(inner, module, *args, **kwargs)
    if not compiler.frames:
        quantized_biases.cast_ahead(module)
    compiler.mark_sizes((args, kwargs))
    kind, step = (role.kind, inner), functools.partial(_step, inner)
    if (kind, "whole") not in compiler.frames and (role.is_always_split or _is_checkpointed(module, role)):
        compiler.split.add(kind)
    if kind not in compiler.split:
        permit = (
            deferred.Permit(compiler.habit, gives=True)
            if role.defers and role.kind in ("body", "layer")
            else None
        )
        try:
            with (
                _compiling("model", "wrapper", "body", "layer"),
                error_on_graph_break(True),
                deferred.permitting(permit, (args, kwargs) if permit else ()),
            ):
                return compiler.compiled(step, (kind, "whole"))(module, *args, **kwargs)
        except GRAPH_BREAKS as error:
            if role.kind == "layer" and compiler.arguments.get("fullgraph"):
                raise
            note_graph_break(error)
            journal.log.info(
                "%s", f"{type(module).__name__} is compiled in parts: {str(error).splitlines()[0]}"
            )
            compiler.split.add(kind)
    if role.kind == "layer":
        # Its hooks, and any checkpointing around them, stay outside.
        own = compiler.compiled(type(module)._call_impl, (kind, "split"))
        vars(module)["_compiled_call_impl"] = functools.partial(_call_layer, own, module)
        return inner(module, *args, **kwargs)
    if role.kind == "body":
        compiler.mark_sizes(output := _step(inner, module, *args, **kwargs))  # for the head's graph
        return output
    call = functools.partial(
        compiler.compiled(step, (kind, "split"), fullgraph=False), module, *args, **kwargs
    )
    bodies = [x for x in module.modules() if getattr(x, ROLE, role).kind in ("body", "layer")]
    for head in sharding.heads_of(module, {x for body in bodies for x in body.modules()}):
        call = functools.partial(sharding.call_within, head, call, compiler.frames)
    # After the body, the head, the loss and the dropping of the logits then resume as one graph.
    mend_nested_graph_breaks()
    permit = deferred.Permit(compiler.habit, gives=False) if role.defers else None
    with _compiling("wrapper", nested_graph_breaks=True), deferred.permitting(permit):
        return call()


def _runs_eagerly(module: nn.Module, role: Role, args: Any, kwargs: Any) -> bool:
    """Evaluation and decoding wait for no compile. Nor does a layer, for its own slot of a cache."""
    has_cache = _has_cache([*args, *kwargs.values()])
    if torch.is_grad_enabled():
        return has_cache and role.kind == "layer"
    return not module.training or has_cache or kwargs.get("use_cache") or getattr(_thread, "is_eager", False)


def _call_layer(compiled: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    deferred.complete_all((args, kwargs))
    with _compiling(), deferred.permitting(None):
        return compiled(layer, *args, **kwargs)


def _is_checkpointed(module: nn.Module, role: Role) -> bool:
    """A graph is cut between checkpointed layers anyway, and Dynamo then need trace only one."""
    return role.kind != "layer" and any(vars(x).get("gradient_checkpointing") for x in module.modules())


@contextlib.contextmanager
def _compiling(*inlines: str, nested_graph_breaks: bool = False) -> Iterator[None]:
    with (
        replacing(_thread, {"inlines": inlines}),
        dynamo_config.patch(_SETTINGS | {"nested_graph_breaks": nested_graph_breaks}),
        library_kernels.as_operators(),
    ):
        yield


def _mark_batch_and_length(tensor: Tensor) -> None:
    """A size that a weight fixes stays fixed, so one mark too many does no harm."""
    dims = list(range(tensor.dim()))
    is_mask = tensor.dim() == 4 and tensor.shape[1] == 1 and tensor.shape[2] == tensor.shape[3]
    if tensor.is_floating_point() and not is_mask:
        dims = dims[:-1] if tensor.dim() <= 3 else dims[:1]
    if not isinstance(tensor, nn.Parameter):
        maybe_mark_dynamic(tensor, dims)

"""The kernels that transformers takes from the Hub, unasked, for its norms, activations and RoPE.

No rule can see into them. So while Dynamo traces for us, it follows the layer's own `forward`, which the
`kernels` package also runs wherever it has no kernel. The model does not change.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph

from coda_compile.options import Options
from coda_compile.passes.graph import dynamo_graphs, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import aten
from coda_compile.passes.hints import hint
from coda_compile.torch_internals import (
    FakeTensorMode,
    InstructionTranslatorBase,
    TorchDispatchMode,
    dynamo_variables,
    tree_leaves,
)

_LIBRARY, _DEFAULTS = "kernels._internals.layer.layer", "transformers.integrations.hub_kernels"
_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}
_COPIES = {aten._to_copy, aten._unsafe_view, aten.cat, aten.stack}
_MOST_OPERATORS = 64  # more are an unrolled loop


@functools.cache
def install(options_of: Callable[[Any], Options | None]) -> None:
    """`options_of` takes Dynamo's backend, and gives None if that is not ours."""
    inline = InstructionTranslatorBase.inline_user_function_return

    def inline_for_us(tx: Any, called: Any, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        function, tracer = getattr(called, "fn", None), tx.output.current_tracer
        if _switches_kernels(function) and options_of(tx.output.compiler_fn):
            # For this side effect, which the block undoes, Dynamo would leave a checkpointed block to eager.
            with mock.patch.object(tracer, "unsafe_allow_externally_visible_side_effects", True):
                return inline(tx, called, args, kwargs, *more, **named)
        kind = _kind_replaced_by(function, args)
        if kind and (options := options_of(tx.output.compiler_fn)) and "hub" not in options.disable:
            own, operands = _own_forward(kind, args)
            if _is_unpatched(own, kind.__module__) and _is_fusable(own, operands, kwargs):
                result = dynamo_variables.UserFunctionVariable(own).call_function(tx, operands, kwargs)
                tree_leaves(result.as_proxy())[0].node.meta[tags.HUB_LAYER] = kind.kernel_layer_name
                return result
        return inline(tx, called, args, kwargs, *more, **named)

    InstructionTranslatorBase.inline_user_function_return = inline_for_us  # type: ignore[assignment, method-assign]


def report_layers(graph: Graph, context: Context) -> None:
    for block, _ in dynamo_graphs.with_blocks(graph):
        for node in block.nodes:
            if name := node.meta.pop(tags.HUB_LAYER, None):
                context.rewrote(
                    node, "hub", f"{name} is compiled from its own code, in place of a Hub kernel"
                )


def _switches_kernels(function: Any) -> bool:
    """Each attention notes in a global which kernels its functions take."""
    switch = getattr(sys.modules.get(_LIBRARY), "CompileableContextVar", None)
    return switch is not None and function in (switch.set, switch.reset)


def _kind_replaced_by(function: Any, args: Sequence[Any]) -> Any:
    """The class of the layer whose default kernel this is. One that the user chose may be meant to differ."""
    loaded = getattr(sys.modules.get(_LIBRARY), "_CACHED_LAYER", {})
    if not (sources := [source for source, kernel in loaded.items() if kernel.forward is function and args]):
        return None
    layer = getattr(args[0].realize(), "value", None)
    kind: Any = next((x for x in type(layer).__mro__ if "kernel_layer_name" in vars(x)), None)
    defaults = getattr(sys.modules.get(_DEFAULTS), "_KERNEL_MAPPING_CACHE", None) or {}
    is_default = kind and any(x in sources for x in tree_leaves(defaults.get(kind.kernel_layer_name)))
    return kind if is_default else None


def _own_forward(kind: Any, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A function, such as RoPE, is wrapped in a layer whose `forward` would go to the kernel again."""
    if _home_of(kind.forward) == _LIBRARY:
        return inspect.getclosurevars(kind.forward).nonlocals.get("func"), list(args[1:])
    return kind.forward, list(args)


def _is_unpatched(forward: Any, module: str) -> bool:
    """Eager's kernel ignores a patch of the layer or of its helpers, and so must we."""
    if _home_of(forward) != module:
        return False
    helpers = filter(inspect.isfunction, inspect.getclosurevars(forward).globals.values())
    return all(_home_of(x) == module for x in helpers)


def _home_of(function: Any) -> str | None:
    """Not its `__module__`, which a wrapper copies."""
    return getattr(function, "__globals__", {}).get("__name__")


class _OnlyMemoryPasses(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += op.namespace != "prim"
        is_light = op.is_view or op.namespace == "prim" or op.overloadpacket in _COPIES
        if self.count > _MOST_OPERATORS or not (is_light or _ARITHMETIC.intersection(op.tags)):
            raise NotImplementedError(op)
        return op(*args, **kwargs or {})


def _is_fusable(forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A recurrence, a convolution or an attention is better off in its kernel."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    variables = [x.realize() for x in (*args, *kwargs.values())]  # outside `mode`, which Dynamo would refuse
    try:
        values = [_stand_in(x, mode) for x in variables]
        first = next(filter(torch.is_tensor, values))
        # The hooks of an inner layer would run, on fake tensors.
        if any(isinstance(x, torch.nn.Module) and list(x.children()) for x in values):
            return False
        # Libraries log their slow paths, unless they are being compiled.
        compiling = mock.patch.object(torch.compiler, "is_compiling", lambda: True)
        with compiling, torch.no_grad(), mode, _OnlyMemoryPasses():
            results = tree_leaves(forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :]))))
    except Exception:
        return False
    if not (results and all(map(torch.is_tensor, results))):
        return False
    # A kernel may keep its input's type where a float32 weight widens ours. Only autocast makes up for that.
    is_autocast = torch.is_autocast_enabled(first.device.type)
    return is_autocast or all(x.dtype == first.dtype for x in results)


def _stand_in(variable: Any, mode: FakeTensorMode) -> Any:
    if isinstance(variable, dynamo_variables.TensorVariable):
        x = dynamo_graphs.example(variable.as_proxy().node)
        with mode:
            return torch.empty(list(map(hint, x.shape)), dtype=x.dtype, device=x.device)
    if isinstance(variable, dynamo_variables.UnspecializedNNModuleVariable):
        return variable.value
    return variable.as_python_constant()

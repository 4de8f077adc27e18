"""A model's tail, from its last norm to its loss, as one graph.

The norm is called inside the body, which is the submodule that runs the layers, and the head and the loss
outside it. No function spans just those three, so the model's `forward` is entered twice:

1. Eagerly, until the body returns.
2. Compiled, with a stand-in for the body. That returns the same output, but computes the norm again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from coda_compile.notices import warn_once
from coda_compile.torch_internals import (
    MODULE_HOOKS,
    TorchDispatchMode,
    has_gradient_hooks,
    tree_flatten,
    tree_unflatten,
)

Forward = Callable[..., Any]


def run(
    model: nn.Module, layers: str, eager: Forward, compiled: Forward, args: Any, kwargs: Mapping[str, Any]
) -> Any:
    """Call the model's forward, given in both forms. `layers` is the path of the layers' list."""
    owner = model.get_submodule(layers.rpartition(".")[0])
    body = _find_body(model, layers)
    try:
        with _stopping_after(body, owner):
            output = eager(*args, **kwargs)
    except _BodyReturned as stop:
        stand_in = stop.args[0]
    else:
        warn_once(
            f"compile_layers leaves the head and the loss of {type(model).__name__} in eager: its forward "
            "does not start by calling one submodule that runs all the layers."
        )
        return output

    call = functools.partial(compiled, *args, **kwargs)
    for unit in _fsdp_units_outside(body, model):
        call = functools.partial(_call_within, unit, call)
    with _standing_in(body, stand_in.forward):
        return call()


def _find_body(model: nn.Module, layers: str) -> nn.Module:
    """The first module on the way to the layers that leaves some weights out, without its bare wrappers."""
    names = layers.split(".")
    path = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
    counts = [len(list(module.named_parameters(remove_duplicate=False))) for module in path]
    count = next((count for count in counts if count < counts[0]), counts[0])
    return [module for module, other in zip(path, counts) if other == count][-1]


class _BodyReturned(BaseException):
    """Not an `Exception`, which the model's own code might catch."""


class _Activity(TorchDispatchMode):
    has_computed = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_computed = True
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _stopping_after(body: nn.Module, owner: nn.Module) -> Iterator[None]:
    """Raise when the body returns, unless something was computed before it: that would be done twice."""
    norm_calls: list[_NormCall] = []

    def note(norm: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(output, Tensor) and output.grad_fn:
            norm_calls[:] = [_NormCall(norm, args[0], output)]

    def stop(body: nn.Module, args: Any, output: Any) -> None:
        if not activity.has_computed:
            raise _BodyReturned(_StandIn(output, norm_calls.pop() if norm_calls else None))

    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as watching:
        for norm in filter(_may_be_norm, owner.children()):
            hooks.enter_context(norm.register_forward_hook(note, prepend=True, with_kwargs=True))
        hooks.enter_context(body.register_forward_pre_hook(lambda *_: watching.close(), prepend=True))
        hooks.enter_context(body.register_forward_hook(stop))
        activity = watching.enter_context(_Activity())
        yield


def _may_be_norm(module: nn.Module) -> bool:
    """Whether a second call is cheap, and changes no running statistics."""
    has_matrices = any(weight.dim() > 1 for weight in module.parameters())
    return not has_matrices and not list(module.buffers())


class _NormCall:
    def __init__(self, norm: nn.Module, stream: Tensor, output: Tensor) -> None:
        self.norm, self.stream, self._output, self._origin = norm, stream, output, output.grad_fn

    def gave(self, value: Any) -> bool:
        """Whether `value` is the output or a view of its shape, with no write or hook to bypass."""
        if not isinstance(value, Tensor) or value.shape != self._output.shape:
            return False
        origin = value.grad_fn
        if origin is not self._origin and origin and origin.name() == "ViewBackward0":
            origin = origin.next_functions[0][0]
        is_hooked = has_gradient_hooks(value) or has_gradient_hooks(self._output)
        if origin is not self._origin or is_hooked:
            return False
        return value is self._output or value.is_set_to(self._output)


class _StandIn:
    """The body's output. It holds no result of the eager norm, so what that saved is freed."""

    def __init__(self, output: Any, call: _NormCall | None) -> None:
        leaves, self._structure = tree_flatten(output)
        self._is_normed = [call is not None and call.gave(leaf) for leaf in leaves]
        self._leaves = [None if is_normed else leaf for leaf, is_normed in zip(leaves, self._is_normed)]
        self._norm_and_stream = (call.norm, call.stream) if call and any(self._is_normed) else None
        self._was_called = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._was_called:
            raise RuntimeError(
                "compile_layers needs a forward that runs the layers once; "
                "apply it to the model that this forward calls several times"
            )
        self._was_called = True
        leaves = self._leaves
        if self._norm_and_stream is not None:
            norm, stream = self._norm_and_stream
            normed = norm.forward(stream)
            leaves = [normed if is_normed else leaf for leaf, is_normed in zip(leaves, self._is_normed)]
        return tree_unflatten(leaves, self._structure)


def _fsdp_units_outside(body: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Those whose only hooks are FSDP's two. Any other hook expects the module's real arguments."""
    inside = set(body.modules())
    return [
        module
        for module in model.modules()
        if isinstance(module, FSDPModule)
        and module not in inside
        and body not in module.modules()
        and sum(len(getattr(module, hooks)) for hooks in MODULE_HOOKS) == 2
    ]


def _call_within(unit: nn.Module, call: Callable[[], Any]) -> Any:
    """Run `call` as the unit's forward, so that FSDP gathers the weights before it and before its backward.

    Inside, the unit has no hooks, at each of which Dynamo would break the graph.
    """
    own_forward = unit.forward

    def forward() -> Any:
        with _standing_in(unit, own_forward):
            return call()

    with _replacing(unit, {"forward": forward}):
        return unit()


def _standing_in(module: nn.Module, forward: Forward) -> contextlib.AbstractContextManager[None]:
    return _replacing(module, {"forward": forward} | {hooks: {} for hooks in MODULE_HOOKS})


@contextlib.contextmanager
def _replacing(module: nn.Module, attributes: Mapping[str, Any]) -> Iterator[None]:
    present = vars(module)
    previous = {name: present[name] for name in attributes if name in present}
    present.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del present[name]
        present.update(previous)

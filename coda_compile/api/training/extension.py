"""Wrapping the calls of one module, by giving it a subclass of its class.

A wrapper in its attributes would stay bound to it in `DataParallel`'s replicas. The subclass has the name of
the class, and a pickle or a copy names the class itself.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from coda_compile.torch_internals import OptimizedModule

Wrapper = Callable[..., Any]  # of the module, the method that it wraps, and the call's arguments
_PATCHED = "_coda_patched_forward"


def check_is_plain_model(model: Any, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, (OptimizedModule, nn.parallel.DistributedDataParallel, nn.DataParallel)):
        raise TypeError(f"call {caller} on the model itself, before torch.compile or DDP wraps it")


def extend(module: nn.Module, method: str, wrapper: Wrapper) -> None:
    """`method` is "forward" or "__call__"."""
    if method == "forward" and "forward" in vars(module):  # which would hide ours
        vars(module)[_PATCHED] = vars(module).pop("forward")
    base: Any = type(module)
    module.__class__ = _extended(base, method, wrapper)


@functools.cache
def _extended(base: Any, method: str, wrapper: Wrapper) -> Any:
    def inner(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if method == "forward" and hasattr(self, _PATCHED):
            return getattr(self, _PATCHED)(*args, **kwargs)
        return getattr(super(extended, self), method)(*args, **kwargs)

    def outer(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, inner, args, kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        reduced = base.__reduce_ex__(self, protocol)
        return (_new, (base, method, wrapper), *reduced[2:]) if type(self) is extended else reduced

    # Trainer reads the signature. `functools.wraps` would also set `__wrapped__`, by which accelerate strips
    # every wrapper when it removes its own.
    vars(outer)["__signature__"] = inspect.signature(getattr(base, method))
    outer.__name__, outer.__doc__ = method, getattr(base, method).__doc__
    outer.__code__ = outer.__code__.replace()  # Dynamo limits the compiles of each code object
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    extended: Any = type(base)(base.__name__, (base,), {**names, method: outer, "__reduce_ex__": reduce})
    return extended


def _new(base: Any, method: str, wrapper: Wrapper) -> Any:
    return object.__new__(_extended(base, method, wrapper))


@contextlib.contextmanager
def replacing(owner: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    present = vars(owner)
    previous = {name: present[name] for name in attributes if name in present}
    present.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del present[name]
        present.update(previous)

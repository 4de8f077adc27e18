"""Calling a library's function on fake tensors, with its kernels left out, to learn what it does."""

import contextlib
import dataclasses
import gc
import importlib.util
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from coda_compile.api.training.shared_state import SharedState, is_framework
from coda_compile.ops.opaque import Form, Kernel, Tape, tensors_in
from coda_compile.torch_internals import (
    ConstantSource,
    FakeTensor,
    FakeTensorMode,
    ShapeEnv,
    TorchDispatchMode,
    enable_python_dispatcher,
    tracing,
    version_of,
)

RESULT = object()
_MACHINERY = ("importlib.", "triton.", "sympy.", "linecache", "torch.fx.", "torch._subclasses.")
_STATEFUL = ("_io", "_socket", "_random", "numpy.random")
_WRITERS = (print, open, os.open, os.write, os.mkdir, os.remove, os.unlink, os.rename, os.replace, os.system)


class Refusal(BaseException):
    """Why a call cannot be an operator. No `except Exception` of the function's catches it."""


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for a tensor among the arguments, or for one that is returned as it came."""

    place: int


class Rehearsal(NamedTuple):
    kernel: Kernel
    returned: Any  # with `RESULT` for each tensor
    conditions: list[Any]  # on the operands' sizes


def rehearse(name: str, function: Any, examples: Sequence[Tensor], state: SharedState) -> Rehearsal:
    """It has sizes of its own, so that a refusal leaves no guard behind."""
    sizes = ShapeEnv(duck_shape=False)
    mode, own = FakeTensorMode(shape_env=sizes), dict[Any, Any]()

    def symbolic(size: Any) -> Any:
        if isinstance(formula := _formula(size), int):
            return formula
        if (hint := size.node.hint) is None or hint < 2:
            raise Refusal("the size of an argument depends on data")
        if formula not in own:
            symbol = sizes.create_symbol(hint, ConstantSource(f"size_{len(own)}"))
            own[formula] = sizes.create_symintnode(symbol, hint=hint)
        return own[formula]

    needs = [x.requires_grad and torch.is_grad_enabled() for x in examples]
    forms = [Form(tuple(map(symbolic, x.shape)), x.dtype, x.device, on) for x, on in zip(examples, needs)]
    kernel = Kernel(name, function, [x._replace(sizes=tuple(map(_formula, x.sizes))) for x in forms])
    # The operator gets contiguous operands, but its results must be laid out as the model expects.
    layouts = [list(map(_order_in_memory, examples)), [list(range(x.dim())) for x in examples]]
    with tracing(None), mode, enable_python_dispatcher(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for orders in layouts[layouts[0] == layouts[1] :]:
            tape = Tape(kernel)
            returned, memories = _run(kernel, tape, forms, orders, state)
            if any(memory() is not None for memory in memories):
                gc.collect()
            if any(memory() is not None for memory in memories):
                raise Refusal("it keeps an argument or a result, and not by save_for_backward")
    if any(isinstance(_formula(size), int) for size in own.values()):
        raise Refusal("it would have to be compiled again for each size")
    return Rehearsal(kernel, returned, [guard.expr for guard in sizes.guards])


def _run(kernel: Kernel, tape: Tape, forms: list[Form], orders: Any, state: SharedState) -> tuple[Any, Any]:
    operands = [
        torch.empty_permuted(x.sizes, order, dtype=x.dtype, device=x.device)
        for x, order in zip(forms, orders)
    ]
    versions, watch = list(map(version_of, operands)), _Watch(state)
    try:
        with watch, watch.skipping_launches(), _profiling(watch.on_event):
            returned = tape.record(operands)
    except Exception as error:
        raise Refusal(f"it fails without real tensors ({type(error).__name__}: {error})") from None
    finally:
        has_changed = state.restore()
    results = tensors_in(returned)
    memories = [weakref.ref(x.untyped_storage()) for x in (*operands, *results)]
    faults = {
        "it changes Python state": has_changed,
        "it launches no kernel of its own": not watch.has_kernel,
        "it writes to an argument": versions != list(map(version_of, operands)),
        "it returns no new tensor": not results or len({id(x()) for x in memories}) < len(memories),
        "it returns a tensor that is not contiguous": not all(x.is_contiguous() for x in results),
    }
    if reason := next(filter(faults.get, faults), None):
        raise Refusal(reason)
    _check_are_fake(results)
    tape.hand_over([*operands, *results], range(len(memories)))
    kernel.kept = sorted(tape.kept)
    kernel.results = [
        Form(tuple(map(_formula, x.shape)), x.dtype, x.device, x.requires_grad) for x in results
    ]
    return _outline(returned), memories


def _outline(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_outline, value))
    if not (value is None or isinstance(value, (Tensor, Operand))):
        raise Refusal(f"it returns a {type(value).__name__}")
    return RESULT if torch.is_tensor(value) else value


def _formula(size: Any) -> Any:
    formula = size.node.expr if isinstance(size, torch.SymInt) else size
    return formula if getattr(formula, "free_symbols", None) else int(formula)


def hint_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _order_in_memory(x: Tensor) -> list[int]:
    strides = list(map(hint_of, x.stride()))
    return sorted(range(x.dim()), key=lambda dim: -(strides[dim] or 0)) if all(strides) else [*range(x.dim())]


def _check_are_fake(values: Any) -> None:
    if not all(isinstance(x, FakeTensor) for x in tensors_in(values)):
        raise Refusal("it uses a tensor that is not among its arguments")


@contextlib.contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    earlier = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        # A profiler that is written in C cannot be put back from Python.
        sys.setprofile(earlier if callable(earlier) else None)


class _Watch(TorchDispatchMode):
    """Stops the function just before it does what cannot be undone, or cannot be known."""

    def __init__(self, state: SharedState) -> None:
        super().__init__()
        self.has_kernel, self._memoised = False, state.memoised_code

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise Refusal("it reads a tensor's values, on which its shapes may depend")
        if torch.Tag.nondeterministic_seeded in op.tags or "c10d" in op.namespace:
            raise Refusal("it draws random numbers, or communicates")
        if op is not torch.ops.aten.lift_fresh.default:
            _check_are_fake((args, kwargs))
        self.has_kernel |= op.namespace not in ("aten", "prim", "prims", "profiler")
        with _profiling(None):
            return op(*args, **(kwargs or {}))

    def skipping_launches(self) -> contextlib.AbstractContextManager[Any]:
        """Triton's kernels, autotuners and heuristics all start by `kernel[grid](...)`."""
        if not importlib.util.find_spec("triton"):
            return contextlib.nullcontext()
        kernels = importlib.import_module("triton.runtime.jit").KernelInterface
        launcher, thread = kernels.__getitem__, threading.get_ident()

        def skip(*args: Any, **kwargs: Any) -> None:
            _check_are_fake((args, kwargs))
            self.has_kernel = True

        def get(kernel: Any, grid: Any) -> Any:
            return skip if threading.get_ident() == thread else launcher(kernel, grid)

        return mock.patch.object(kernels, "__getitem__", get)

    def on_event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call" and frame.f_code.co_name == "__dlpack__":
            raise Refusal("it hands a tensor to a compiled extension")
        if event != "c_call":
            return
        home = called.__module__ or type(called.__self__).__module__
        if (called in _WRITERS or home.startswith(_STATEFUL)) and not self._is_setting_up(frame):
            raise Refusal(f"it has a side effect: it calls {called.__qualname__}")
        is_foreign = called.__name__ == "data_ptr" or not is_framework(home)
        if (
            is_foreign
            and not is_framework(frame.f_globals.get("__name__"))
            and tensors_in(dict(frame.f_locals))
        ):
            raise Refusal("it hands a tensor to a compiled extension")

    def _is_setting_up(self, frame: types.FrameType | None) -> bool:
        """Imports, drivers, memoised queries and symbolic sizes read files, log and shuffle."""
        while frame and frame.f_code is not _run.__code__:
            if frame.f_globals.get("__name__", "").startswith(_MACHINERY) or frame.f_code in self._memoised:
                return True
            frame = frame.f_back
        return False

"""A call of a library's function as one operator, with the function's own autograd graph as its backward.

That graph, the tape, stays in Python. The forward operator returns a ticket for it, which the compiled graph
saves like any tensor, and the tape lives as long as the ticket does.
"""

import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from coda_compile.ops.library import define, library
from coda_compile.torch_internals import evaluate_size, tree_leaves, version_of, with_autograd


class Form(NamedTuple):
    """Of a contiguous tensor. Each size is a number, or a formula in the symbols of the operands' sizes."""

    sizes: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclasses.dataclass(eq=False)
class Kernel:
    name: str
    function: Callable[[Sequence[Tensor]], Any]  # with the call's other arguments, and under its autocast
    operands: list[Form]
    results: list[Form] = dataclasses.field(default_factory=list)
    kept: list[int] = dataclasses.field(default_factory=list)  # places among operands and results
    is_checked: bool = False
    backward_overwrites: bool | None = None

    def symbols(self, operands: Sequence[Tensor]) -> dict[Any, Any]:
        pairs = (pair for form, x in zip(self.operands, operands) for pair in zip(form.sizes, x.shape))
        return {symbol: size for symbol, size in pairs if not isinstance(symbol, int)}


class Tape:
    """Of one call. It holds no memory of an operand or a result, since the compiled graph owns that."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._saved, self._lent = kernel, list[list[Any]](), dict[int, Tensor]()
        self.kept: set[int] = set()

    def record(self, operands: Sequence[Tensor]) -> Any:
        """Returns what the function does."""
        needs = [form.requires_grad for form in self._kernel.operands]
        # The hooks last as long as the function's graph, and a cycle through that would never be freed.
        saved, lent = self._saved, self._lent

        def pack(tensor: Tensor) -> list[Any]:
            saved.append([tensor.detach()])
            return saved[-1]

        def unpack(box: list[Any]) -> Tensor:
            return box[0] if len(box) == 1 else lent[box[0]].view(box[1])

        with with_autograd(), torch.set_grad_enabled(any(needs)), saved_tensors_hooks(pack, unpack):
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            given = [_Entry.apply(anchor, x.detach()) if on else x.detach() for x, on in zip(operands, needs)]
            self._entries = [get_gradient_edge(x) for x in given if x.requires_grad]
            returned = self._kernel.function(given)
            self._exits = [get_gradient_edge(x) if x.requires_grad else None for x in tensors_in(returned)]
        return returned

    def hand_over(self, tensors: Sequence[Tensor], places: Sequence[int]) -> None:
        """Those at `places` will be lent to the backward pass. What it needs of any other is copied."""
        for box in self._saved:
            (saved,) = box
            sharing = [i for i, x in enumerate(tensors) if x.untyped_storage() is saved.untyped_storage()]
            if whole := [i for i in sharing if i in places and _is_all_of(saved, tensors[i])]:
                box[:] = whole[0], saved.shape
                self.kept.add(whole[0])
            elif sharing:
                box[0] = saved.clone()
        self._saved.clear()

    def gradients(self, seeds: Sequence[Tensor | None], lent: Sequence[Tensor]) -> Sequence[Tensor | None]:
        self._lent |= dict(zip(self._kernel.kept, lent))
        pairs = [(edge, x) for edge, x in zip(self._exits, seeds) if edge is not None and x is not None]
        try:
            with with_autograd():
                edges, given = zip(*pairs)
                return torch.autograd.grad(edges, self._entries, given, retain_graph=True, allow_unused=True)
        finally:
            self._lent.clear()


class _Entry(torch.autograd.Function):
    """Makes a tensor require a gradient. A leaf would be kept alive by its graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()


def tensors_in(value: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(value)))


def _is_all_of(part: Tensor, whole: Tensor) -> bool:
    forms = [(x.dtype, x.storage_offset(), x.numel(), x.is_contiguous()) for x in (part, whole)]
    return forms[0] == forms[1]


_kernels: dict[str, Kernel] = {}
_tapes: dict[int, Tape] = {}
_numbers = itertools.count()


def register(kernel: Kernel) -> str:
    """The operators' key. Inductor's cache sees only that, so it covers all that shapes a graph."""
    digest = hashlib.sha256(repr((kernel.operands, kernel.results, kernel.kept)).encode()).hexdigest()[:12]
    keys = (f"{kernel.name} {digest} {number}" for number in itertools.count())
    return next(key for key in keys if _kernels.setdefault(key, kernel) is kernel)


def _forward(key: str, operands: list[Tensor]) -> list[Tensor]:
    kernel, operands = _kernels[key], [x.contiguous() for x in operands]
    tape, versions = Tape(kernel), list(map(version_of, operands))
    # A kernel's own writes show in no version counter.
    copies = [] if kernel.is_checked else [x.clone() for x in operands]
    results = _with_own_memory(tensors_in(tape.record(operands)), operands)
    if versions != list(map(version_of, operands)) or _differ(copies, operands):
        raise _misbehaves(kernel, "wrote to an argument")
    found = [(x.shape, x.dtype) for x in results]
    if found != [(_sizes(form, kernel.symbols(operands)), form.dtype) for form in kernel.results]:
        raise _misbehaves(kernel, "returned other shapes or types than when it was compiled")
    kernel.is_checked = True
    tape.hand_over([*operands, *results], kernel.kept)
    ticket = torch.full((1,), number := next(_numbers), device="cpu")
    _tapes[number] = tape
    weakref.finalize(ticket.untyped_storage(), _tapes.pop, number)
    return [*results, ticket]


def _backward(
    key: str, seeds: list[Tensor | None], lent: list[Tensor], ticket: Tensor, sizes: list[int]
) -> list[Tensor]:
    kernel = _kernels[key]
    if (tape := _tapes.get(int(ticket))) is None:
        raise _misbehaves(kernel, "has lost what it saved to a saved-tensor hook that came after the compile")
    given = originals = [None if x is None else x.contiguous() for x in (*seeds, *lent)]
    if kernel.backward_overwrites is not False:  # some kernels use these as scratch memory
        given = [None if x is None else x.clone() for x in originals]
    found = tape.gradients(given[: len(seeds)], tensors_in(given[len(seeds) :]))
    # Scaling zeros or NaN in place would change nothing.
    if kernel.backward_overwrites is None and all(x.any() & x.isfinite().all() for x in tensors_in(seeds)):
        kernel.backward_overwrites = _differ(tensors_in(given), tensors_in(originals))
    forms = _gradient_forms(kernel, sizes)
    gradients = [_blank(form).zero_() if x is None else x for x, form in zip(found, forms)]
    return _with_own_memory(gradients, tensors_in(originals))


def _misbehaves(kernel: Kernel, how: str) -> RuntimeError:
    return RuntimeError(
        f"{kernel.name} {how}, so it cannot run inside a compiled graph. "
        "Give torch.compiler.disable a `reason`, and coda will break the graph there."
    )


def _differ(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    return not all(map(torch.equal, map(_bytes, these), map(_bytes, those)))


def _bytes(x: Tensor) -> Tensor:
    """A contiguous tensor of one element may have any stride."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def _with_own_memory(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    owned: list[Tensor] = []
    for x in map(Tensor.detach, tensors):
        is_shared = any(x.untyped_storage() is y.untyped_storage() for y in (*others, *owned))
        is_plain = x.is_contiguous() and not x.storage_offset() and not is_shared
        owned.append(x if is_plain else x.clone(memory_format=torch.contiguous_format))
    return owned


def _sizes(form: Form, symbols: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(
        x if isinstance(x, int) else symbols[x] if x in symbols else evaluate_size(symbols, x)
        for x in form.sizes
    )


def _blank(form: Form) -> Tensor:
    return torch.empty(form.sizes, dtype=form.dtype, device=form.device)


def _gradient_forms(kernel: Kernel, sizes: Sequence[Any]) -> list[Form]:
    each = iter(sizes)
    forms = [form._replace(sizes=tuple(next(each) for _ in form.sizes)) for form in kernel.operands]
    return [form for form in forms if form.requires_grad]


def _fake_forward(key: str, operands: list[Tensor]) -> list[Tensor]:
    symbols = _kernels[key].symbols(operands)
    results = [_blank(form._replace(sizes=_sizes(form, symbols))) for form in _kernels[key].results]
    return [*results, torch.empty(1, dtype=torch.int64, device="cpu")]


def _fake_backward(key: str, seeds: Any, lent: Any, ticket: Tensor, sizes: list[Any]) -> list[Tensor]:
    return list(map(_blank, _gradient_forms(_kernels[key], sizes)))


_TAGS = (torch.Tag.needs_contiguous_strides, torch.Tag.cudagraph_unsafe)
forward = define("opaque_forward(str key, Tensor[] operands) -> Tensor[]", _forward, _fake_forward, _TAGS)
# The ticket is on the CPU, and Inductor takes an operator's device from its first tensor.
backward = define(
    "opaque_backward(str key, Tensor?[] seeds, Tensor[] lent, Tensor ticket, SymInt[] sizes) -> Tensor[]",
    _backward,
    _fake_backward,
    _TAGS,
)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, *operands: Tensor) -> tuple[Tensor, ...]:
        *results, ticket = forward(key, list(operands))
        kernel, ctx.key, ctx.sizes = _kernels[key], key, [size for x in operands for size in x.shape]
        ctx.save_for_backward(ticket, *([*operands, *results][place] for place in kernel.kept))
        ctx.mark_non_differentiable(
            *(x for x, form in zip(results, kernel.results) if not form.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(x is None for x in seeds):
            return (None,) * len(ctx.needs_input_grad)
        ticket, *lent = ctx.saved_tensors
        dense = [None if x is None else x.contiguous() for x in seeds]
        found = iter(backward(ctx.key, dense, lent, ticket, ctx.sizes))
        return None, *(next(found) if form.requires_grad else None for form in _kernels[ctx.key].operands)


library.define("opaque(str key, Tensor[] operands) -> Tensor[]")
library.impl(
    "opaque",
    lambda key, operands: list(_Call.apply(key, *(x.contiguous() for x in operands))),
    "CompositeImplicitAutograd",
)
opaque = torch.ops.coda.opaque.default

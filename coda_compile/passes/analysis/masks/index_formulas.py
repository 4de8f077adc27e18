"""Tensors that depend on no input's values, as formulas of their indices.

Sizes stay symbols, so what is shown about a mask holds at every batch size and length.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.nodes import Size, aten, same, static
from coda_compile.torch_internals import TorchDispatchMode, tree_leaves

Index = Sequence[Any]  # sympy integers
Formula = Callable[[Index], Any]  # gives a number, or a sympy integer

NOT_CAUSAL = "the attention mask is not exactly causal at every size, so it stays"
FROM_INPUTS = "the attention mask depends on an input's values, so it stays"
CHANGED = "the attention mask is changed in place, so it stays"
# The lowest bfloat16 or float32 number hides a score as infinity does; float16's may not.
HIDING = -1e38
_INTEGERS = (torch.int32, torch.int64)
_LONGEST_SIDE = 2**24  # of a dense mask: a longer one would not fit in memory
_FILLS = {"ones": 1, "zeros": 0, "full": None, "scalar_tensor": None}
_RESHAPES = (*nodes.RESHAPES, *nodes.COPIES, aten.lift_fresh, aten.lift_fresh_copy)
_ARITHMETIC = ("add", "sub", "mul", "neg")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def cannot_follow(name: str) -> Decline:
    return Decline(f"the attention mask is made with {name}, which the rule cannot follow")


class Formulas(TorchDispatchMode):
    """Each fake tensor that is made under this mode gets a formula, or else `Decline` is raised."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, Formula]] = {}  # the tensor is kept so that its id is too
        self._largest: dict[Any, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            raise Decline(CHANGED)
        with self:
            result = op.decompose(*args, **kwargs) if op.namespace == "aten" else NotImplemented
        if result is NotImplemented:
            result = op(*args, **kwargs)
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
                self._known[id(result)] = result, self._formula(op, args, kwargs, result)
        return result

    def is_causal(self, mask: Tensor) -> bool:
        if mask.dim() < 2 or not same(*mask.shape[-2:]):
            return False
        *batch, first, gap = map(self._any_index, mask.shape)
        shown, hidden = (
            self._at(mask, [*batch, *at]) for at in ((first + gap, first), (first, first + gap + 1))
        )
        if mask.dtype == torch.bool:
            return bool(shown and not hidden)
        return mask.is_floating_point() and shown == 0 and hidden <= HIDING

    def shows_all(self, mask: Tensor) -> bool:
        return self._shows(mask, list(map(self._any_index, mask.shape)))

    def shows_diagonal(self, mask: Tensor) -> bool:
        """Then every query sees some key."""
        index = list(map(self._any_index, mask.shape))
        return mask.dim() >= 2 and same(*mask.shape[-2:]) and self._shows(mask, [*index[:-1], index[-2]])

    def _shows(self, mask: Tensor, index: Index) -> bool:
        return self._at(mask, index) == (mask.dtype == torch.bool)

    def _any_index(self, size: Size) -> Any:
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        if (fixed := static(size)) is not None:
            self._largest[symbol] = fixed - 1
        return symbol

    def _holds(self, comparison: str, left: Any, right: Any) -> bool:
        """The outcome of a comparison of integers, if it is the same for all indices and sizes."""
        ends = [0.0, 0.0]
        for term, factor in sympy.expand(left - right).as_coefficients_dict().items():
            least = 1 if term.is_positive and term.is_integer else 0 if term.is_nonnegative else -math.inf
            most = 1 if term == 1 else self._largest.get(term, math.inf)
            ends = list(map(operator.add, ends, sorted(float(factor) * end for end in (least, most))))
        differences = [*ends, 0] if ends[0] < 0 < ends[1] else ends
        outcomes = {getattr(operator, comparison)(difference, 0) for difference in differences}
        if len(outcomes) > 1:
            raise Decline(NOT_CAUSAL)
        return bool(outcomes.pop())

    def _stored(self, value: Any, dtype: torch.dtype) -> Any:
        """As a tensor of this type holds it. Raises `Decline` if an integer could wrap around."""
        if not isinstance(value, sympy.Basic):
            with nodes.real_tensors():
                return torch.full([], value, dtype=dtype, device="cpu").item()
        if not value.is_integer or dtype not in _INTEGERS:
            raise Decline(NOT_CAUSAL)
        largest = {symbol: self._largest.get(symbol, _LONGEST_SIDE) for symbol in value.free_symbols}
        terms = sympy.expand(value).as_coefficients_dict().items()
        if sum(abs(factor * term.subs(largest)) for term, factor in terms) > torch.iinfo(dtype).max:
            raise Decline("the attention mask's index arithmetic could wrap around, so it stays")
        return value

    def _at(self, value: Any, index: Index) -> Any:
        """An element of an operand that broadcasts to `index`."""
        if not isinstance(value, Tensor):
            return _expression(value)
        if id(value) not in self._known:
            raise Decline(FROM_INPUTS)
        own = index[len(index) - value.dim() :]
        return self._known[id(value)][1]([0 if same(size, 1) else i for i, size in zip(own, value.shape)])

    def _formula(self, op: Any, args: Any, kwargs: Any, result: Any) -> Formula:
        packet = op.overloadpacket
        name = packet.__name__.removeprefix("new_").removesuffix("_like")
        if op.namespace == "aten" and name in _FILLS:
            number = _expression(args[-1]) if _FILLS[name] is None else _FILLS[name]
            return lambda index: self._stored(number, result.dtype)
        if packet is aten.lift_fresh and id(args[0]) not in self._known and args[0].dim() == 0:
            with nodes.real_tensors():
                number = args[0].item()
            return lambda index: number
        if packet is aten.arange and result.dtype in _INTEGERS:
            start, _, step = map(_expression, (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
            return lambda index: self._stored(start + step * index[0], result.dtype)
        if source := self._source_index(op, args, result):
            return lambda index: self._at(args[0], source(index))
        if packet in (aten.tril, aten.triu):
            side, diagonal = "le" if packet is aten.tril else "ge", _expression((*args, 0)[1])
            return lambda index: (
                self._holds(side, index[-1] - index[-2], diagonal) and self._at(args[0], index)
            )
        if packet is aten.cat and all(part.dtype == result.dtype for part in args[0]):
            return lambda index: self._joined(args[0], (*args, 0)[1], index)
        if packet is aten.cumsum and result.dtype in _INTEGERS:
            return lambda index: self._stored(self._running_sum(args[0], args[1], index), result.dtype)
        is_pointwise = torch.Tag.pointwise in op.tags or packet in (
            aten._to_copy,
            aten.masked_fill,
            aten.rsub,
        )
        if is_pointwise and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags:
            return lambda index: self._pointwise(op, args, kwargs, result.dtype, index)
        raise cannot_follow(packet.__name__)

    def _source_index(self, op: Any, args: Any, result: Any) -> Callable[[Index], Index] | None:
        """For an operator that only moves elements: where each one comes from."""
        packet = op.overloadpacket
        if packet in _RESHAPES and args[0].dtype == result.dtype:
            old, new = ([d for d, n in enumerate(x.shape) if not same(n, 1)] for x in (args[0], result))
            if nodes.same_shape([args[0].shape[d] for d in old], [result.shape[d] for d in new]):
                return lambda index: [
                    index[new[old.index(d)]] if d in old else 0 for d in range(args[0].dim())
                ]
        if packet is aten.expand or packet is aten.repeat:
            pairs = zip(reversed(args[0].shape), reversed(result.shape))
            return list if all(same(old, 1) or same(old, new) for old, new in pairs) else None
        if packet is aten.permute:
            return lambda index: [index[d] for d in inverse(args[1])]
        if packet in (aten.transpose, aten.t):
            a, b = args[1:] or (0, -1)
            return lambda index: _with(_with(index, a, index[b]), b, index[a])
        if packet is aten.slice:
            dim, start, _, step = _with_defaults(args[1:], 0, 0, None, 1)
            first = self._position(_expression(0 if start is None else start), args[0].shape[dim])
            return lambda index: _with(index, dim, first + _expression(step) * index[dim])
        if packet is aten.select:
            dim = args[1] % args[0].dim()
            chosen = self._position(_expression(args[2]), args[0].shape[dim])
            return lambda index: [*index[:dim], chosen, *index[dim:]]
        if (
            packet is aten.index
            and sum(x is not None and x.dtype in _INTEGERS for x in args[1]) == args[0].dim()
        ):
            return lambda index: [
                self._position(self._at(x, index), n) for x, n in zip(args[1], args[0].shape)
            ]
        return None

    def _position(self, position: Any, size: Size) -> Any:
        """Counted from the start."""
        if self._holds("lt", position, 0):
            position += _expression(size)
        return position if self._holds("ge", position, 0) else 0

    def _joined(self, parts: Sequence[Tensor], dim: int, index: Index) -> Any:
        *others, last = (part for part in parts if not same(part.numel(), 0))
        for part in others:
            if self._holds("lt", index[dim], size := _expression(part.shape[dim])):
                return self._at(part, index)
            index = _with(index, dim, index[dim] - size)
        return self._at(last, index)

    def _running_sum(self, source: Tensor, dim: int, index: Index) -> Any:
        """Only of equal terms. The first is looked at apart, since `diff` treats it apart."""
        later = self._any_index(source.shape[dim]) + 1
        first, other = (self._at(source, _with(index, dim, position)) for position in (0, later))
        if first != other:
            raise Decline(NOT_CAUSAL)
        return self._stored(first, torch.int64) * (index[dim] + 1)

    def _pointwise(self, op: Any, args: Any, kwargs: Any, dtype: torch.dtype, index: Index) -> Any:
        values, name = [self._at(x, index) for x in args], op.overloadpacket.__name__
        values = [int(x) if isinstance(x, sympy.Integer) else x for x in values]
        if not any(isinstance(x, sympy.Expr) for x in values):
            with nodes.real_tensors():
                operands = [
                    torch.full([1] * x.dim(), value, dtype=x.dtype, device="cpu")
                    if torch.is_tensor(x)
                    else value
                    for x, value in zip(args, values)
                ]
                return op(*operands, **{key: x for key, x in kwargs.items() if key != "device"}).item()
        if all(
            x.dtype in _INTEGERS if torch.is_tensor(x) else isinstance(x, (int, torch.SymInt)) for x in args
        ):
            if name == "_to_copy":
                return self._stored(values[0], dtype)
            if name in _ARITHMETIC and not kwargs and len(args) <= 2:
                return self._stored(getattr(operator, name)(*values), dtype)
            if name in _COMPARISONS:
                common = torch.result_type(*args)
                return self._holds(name, *(self._stored(sympy.sympify(x), common) for x in values))
        raise Decline(NOT_CAUSAL)


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else value


def _with_defaults(args: Sequence[Any], *defaults: Any) -> list[Any]:
    return [*args, *defaults[len(args) :]]


def _with(index: Index, dim: int, position: Any) -> Index:
    changed = list(index)
    changed[dim] = position
    return changed

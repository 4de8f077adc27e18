"""What a mask's formula can give. Sizes stay symbols, so what is shown holds at every size."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from coda_compile.passes.analysis.masks.formula import Element, element
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape, static
from coda_compile.torch_internals import real_tensors

NOT_CAUSAL = "the attention mask is not exactly causal at every size, so it stays"
# The lowest bfloat16 or float32 number hides a score as infinity does; float16's may not.
HIDING = -1e38
_LONGEST_SIDE = 2**24  # of a dense mask: a longer one would not fit in memory
_MOST_NUMBERS = 4
_EITHER = frozenset([False, True])
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.neg)


def cannot_follow(name: str) -> Decline:
    return Decline(f"the attention mask is made with {name}, which the rule cannot follow")


class Mask:
    """An element's value is an integer expression of its index, or the set of numbers that it may be."""

    def __init__(self, result: Node, unknown: Mapping[Node, str]) -> None:
        """`unknown` says why each input of the mask's graph may hold anything."""
        self._result, self._unknown = result, unknown
        self._largest: dict[Any, int] = {}
        self._values: dict[Element, Any] = {}
        self._shown = frozenset([fake(result).dtype == torch.bool])  # true, or nothing added
        self._is_square = len(shape(result)) >= 2 and same(*shape(result)[-2:])
        self.doubts: list[str] = []  # why a boolean could be either

    def numbers(self) -> frozenset[Any]:
        """Raises `Decline` unless it holds only a few."""
        return self._numbers_at(list(map(self._any_index, shape(self._result))))

    def is_causal(self) -> bool:
        if not self._is_square:
            return False
        *batch, first, gap = map(self._any_index, shape(self._result))
        shown, hidden = (
            self._numbers_at([*batch, *at]) for at in ((first + gap, first), (first, first + gap + 1))
        )
        hides = hidden == {False} if True in self._shown else all(x <= HIDING for x in hidden)
        return shown == self._shown and hides

    def shows_all(self) -> bool:
        return self.numbers() == self._shown

    def shows_diagonal(self) -> bool:
        """Then every query sees some key."""
        index = list(map(self._any_index, shape(self._result)))
        return self._is_square and self._numbers_at([*index[:-1], index[-2]]) == self._shown

    def _numbers_at(self, index: Sequence[Any]) -> frozenset[Any]:
        if not isinstance(value := self._at(self._result, index), frozenset):
            raise Decline(NOT_CAUSAL)
        return value

    def _any_index(self, size: Size) -> Any:
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        if (fixed := static(size)) is not None:
            self._largest[symbol] = fixed - 1
        return symbol

    def _compare(self, comparison: str, left: Any, right: Any) -> frozenset[bool]:
        """The outcomes that a comparison of integers has, over all indices and sizes."""
        ends = [0.0, 0.0]
        for term, factor in sympy.expand(left - right).as_coefficients_dict().items():
            least = 1 if term.is_positive and term.is_integer else 0 if term.is_nonnegative else -math.inf
            most = 1 if term == 1 else self._largest.get(term, math.inf)
            ends = list(map(operator.add, ends, sorted(float(factor) * end for end in (least, most))))
        differences = [*ends, 0] if ends[0] < 0 < ends[1] else ends
        return frozenset(bool(getattr(operator, comparison)(difference, 0)) for difference in differences)

    def _holds(self, comparison: str, left: Any, right: Any) -> bool:
        if (outcomes := self._compare(comparison, left, right)) == _EITHER:
            raise Decline(NOT_CAUSAL)
        return True in outcomes

    def _stored(self, value: Any, dtype: torch.dtype) -> Any:
        """As a tensor of this type holds it. Raises `Decline` if an integer could wrap around."""
        if not isinstance(value, sympy.Expr) or value.is_Integer:
            with real_tensors():
                number = int(value) if isinstance(value, sympy.Expr) else value
                return frozenset([torch.tensor(number, device="cpu", dtype=_wide(number)).to(dtype).item()])
        if not value.is_integer or dtype not in nodes.INDICES:
            raise Decline(NOT_CAUSAL)
        largest = {symbol: self._largest.get(symbol, _LONGEST_SIDE) for symbol in value.free_symbols}
        terms = sympy.expand(value).as_coefficients_dict().items()
        if sum(abs(factor * term.subs(largest)) for term, factor in terms) > torch.iinfo(dtype).max:
            raise Decline("the attention mask's index arithmetic could wrap around, so it stays")
        return value

    def _at(self, node: Node, index: Sequence[Any]) -> Any:
        return self._value(element(node, index))

    def _value(self, read: Any) -> Any:
        if not isinstance(read, Element):
            return _expression(read)
        if read not in self._values:
            try:
                self._values[read] = self._derive(read)
            except (Decline, RuntimeError, ValueError) as error:  # such as a division by zero
                decline = error if isinstance(error, Decline) else cannot_follow(nodes.op_name(read.node))
                if fake(read.node).dtype != torch.bool:
                    raise decline from None
                self._values[read] = _EITHER
                self.doubts.append(str(decline))
        return self._values[read]

    def _derive(self, read: Element) -> Any:
        node, dtype = read.node, fake(read.node).dtype
        index = [0 if position is None else position for position in read.at]
        if node.op == "placeholder":
            raise Decline(self._unknown[node])
        if read.constant is not None:
            return self._stored(_expression(read.constant), dtype)
        if is_op(node, nodes.prims.iota):
            start, step = (_expression(node.kwargs[name]) for name in ("start", "step"))
            return self._stored(start + step * index[0], dtype)
        if nodes.is_pointwise(node) and str(node.target).startswith(("aten.", "prims.")):
            return self._pointwise(node, list(map(self._value, read.operands)))
        if is_op(node, aten.cumsum) and dtype in nodes.INDICES:
            return self._stored(self._running_sum(arg(node, 0), arg(node, 1), index), dtype)
        sources = [self._at(*source) for source in self._sources(node, index)]
        if len(sources) > 1 and not all(isinstance(x, frozenset) for x in sources):
            raise Decline(NOT_CAUSAL)
        return frozenset().union(*sources) if len(sources) > 1 else sources[0]

    def _sources(self, node: Node, index: list[Any]) -> Iterator[tuple[Node, Sequence[Any]]]:
        """For an operator that only moves elements: where this one may come from."""
        source = arg(node, 0)
        if is_op(node, aten.cat) and all(fake(part).dtype == fake(node).dtype for part in source):
            dim, parts = arg(node, 1, "dim", 0), [x for x in source if not same(nodes.numel(x), 0)]
            for part in parts:
                is_inside = self._compare("lt", index[dim], size := _expression(shape(part)[dim]))
                if True in is_inside or part is parts[-1]:
                    yield part, index
                if False not in is_inside:
                    return
                index = _with(index, dim, index[dim] - size)
        elif is_op(node, aten.slice):
            dim, step = arg(node, 1, "dim", 0), _expression(arg(node, 4, "step", 1))
            first = self._position(_expression(arg(node, 2, "start") or 0), shape(source)[dim])
            yield source, _with(index, dim, first + step * index[dim])
        elif is_op(node, aten.select):
            dim = arg(node, 1) % len(shape(source))
            yield (
                source,
                [*index[:dim], self._position(_expression(arg(node, 2)), shape(source)[dim]), *index[dim:]],
            )
        elif is_op(node, aten.index) and len(_integer_indices(node)) == len(shape(source)):
            positions = (_integer(self._at(x, index)) for x in arg(node, 1))
            yield source, list(map(self._position, positions, shape(source)))
        elif is_op(node, aten.repeat) and all(
            same(old, 1) or same(old, new) for old, new in zip(shape(source)[::-1], shape(node)[::-1])
        ):
            yield source, index
        elif is_op(node, *nodes.VIEWS, aten.repeat, aten.index, nodes.prims.device_put):
            yield source, index if is_op(node, nodes.prims.device_put) else self._anywhere(source)
        else:
            raise cannot_follow(nodes.op_name(node))

    def _anywhere(self, node: Node) -> list[Any]:
        return list(map(self._any_index, shape(node)))

    def _position(self, position: Any, size: Size) -> Any:
        """Counted from the start."""
        if self._holds("lt", position, 0):
            position += _expression(size)
        return position if self._holds("ge", position, 0) else 0

    def _running_sum(self, source: Node, dim: int, index: Sequence[Any]) -> Any:
        """Only of equal terms. The first is looked at apart, since `diff` treats it apart."""
        later = self._any_index(shape(source)[dim]) + 1
        first, other = (_integer(self._at(source, _with(index, dim, position))) for position in (0, later))
        if first != other:
            raise Decline(NOT_CAUSAL)
        return first * (index[dim] + 1)

    def _pointwise(self, node: Node, values: list[Any]) -> Any:
        given: list[Any] = [x.meta["val"] if isinstance(x, Node) else x for x in node.args]
        if not any(isinstance(x, sympy.Expr) for x in values):
            with real_tensors():
                choices = [
                    [torch.full([1] * x.dim(), one, dtype=x.dtype, device="cpu") for one in value]
                    if torch.is_tensor(x)
                    else [value]
                    for x, value in zip(given, values)
                ]
                operator_: Any = node.target
                numbers = {
                    operator_(*operands, **node.kwargs).item() for operands in itertools.product(*choices)
                }
            if len(numbers) <= _MOST_NUMBERS:
                return frozenset(numbers)
        elif node.target is nodes.CAST:
            return self._stored(values[0], fake(node).dtype)
        elif not node.kwargs and len(given) <= 2 and all(map(_is_integer, given)):
            integers, name = list(map(_integer, values)), nodes.op_name(node)
            if is_op(node, *_ARITHMETIC):
                return self._stored(getattr(operator, name)(*integers), fake(node).dtype)
            if is_op(node, *nodes.COMPARISONS):
                return self._compare(
                    name, *(_integer(self._stored(x, torch.result_type(*given))) for x in integers)
                )
        raise Decline(NOT_CAUSAL)


def _expression(value: Any) -> Any:
    value = value.meta["val"] if isinstance(value, Node) else value
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if not isinstance(value, torch.SymInt):
        raise Decline(NOT_CAUSAL)
    return value.node.expr if static(value) is None else static(value)


def _wide(number: Any) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64


def _is_integer(value: Any) -> bool:
    return value.dtype in nodes.INDICES if torch.is_tensor(value) else isinstance(value, (int, torch.SymInt))


def _integer(value: Any) -> Any:
    """Raises `Decline` unless it is known."""
    if isinstance(value, frozenset) and (len(value) > 1 or not isinstance(min(value), int)):
        raise Decline(NOT_CAUSAL)
    return int(min(value)) if isinstance(value, frozenset) else value


def _integer_indices(lookup: Node) -> list[Node]:
    return [x for x in arg(lookup, 1) if x is not None and fake(x).dtype in nodes.INDICES]


def _with(index: Sequence[Any], dim: int, position: Any) -> list[Any]:
    changed = list(index)
    changed[dim] = position
    return changed

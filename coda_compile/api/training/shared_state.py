"""The Python state that a function can reach by name: whether a call changed it, and undoing that."""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

_ABSENT = object()
_CONTAINERS = (dict, list, set, collections.deque)


def is_framework(module: str | None) -> bool:
    return (module or "").partition(".")[0] in {"torch", "triton", "numpy", *sys.stdlib_module_names}


class SharedState:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.is_beyond_undoing = False
        self._memos: list[tuple[Any, int]] = []
        self._copies: list[tuple[Any, Any, list[Any]]] = []
        pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
        seen = set()
        while pending:
            value, names = pending.pop()
            if (key := (id(value), isinstance(value, types.ModuleType) and names)) not in seen:
                seen.add(key)
                self.objects[id(value)] = value
                names = _names_in(value.__code__) if isinstance(value, types.FunctionType) else names
                pending += [(x, names) for x in self._parts(value, names)]

    @property
    def memoised_code(self) -> set[Any]:
        return {getattr(memo.__wrapped__, "__code__", None) for memo, _ in self._memos}

    def restore(self) -> bool:
        """Returns whether anything had changed. A memo only forgets, since it may hold a fake tensor."""
        for memo, misses in self._memos:
            if memo.cache_info().misses != misses:
                memo.cache_clear()
        changed = [x for x in self._copies if list(map(id, _contents(*x[:2]))) != list(map(id, x[2]))]
        for owner, names, contents in changed:
            _put_back(owner, names, contents)
        return bool(changed)

    def _watch(self, owner: Any, names: Iterable[str] | None = None) -> list[Any]:
        names = None if names is None else list(names)
        self.objects[id(owner)] = owner
        self._copies.append((owner, names, _contents(owner, names)))
        return self._copies[-1][2]

    def _parts(self, value: Any, names: frozenset[str]) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            if is_framework(home := value.__globals__.get("__name__", "")):
                yield vars(value).get("__wrapped__")
                return
            yield from (vars(value), value.__defaults__, value.__kwdefaults__, value.__closure__)
            yield from (sys.modules.get(x) for x in (home, *names))  # it may import them
            yield from self._watch(value.__globals__, names)
        elif isinstance(value, types.ModuleType):
            yield from () if is_framework(value.__name__) else self._watch(vars(value), names)
        elif isinstance(value, type):
            if not is_framework(value.__module__):
                yield from (*value.__bases__, *self._watch(value, {*vars(value), *names}))
        elif isinstance(value, functools._lru_cache_wrapper):
            self._memos.append((value, value.cache_info().misses))
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, (tuple, frozenset)):
            yield from value
        elif isinstance(value, (*_CONTAINERS, types.CellType)):
            yield from self._watch(value)
        elif isinstance(value, Iterator) or hasattr(type(value), "__array_finalize__"):
            self.is_beyond_undoing |= not hasattr(value, "write")  # a file is watched as it is written
        elif _has_own_state(value):
            yield from (type(value), getattr(value, "__dict__", None))
            yield from self._watch(value, slots) if (slots := _slots_of(type(value))) else ()


def _has_own_state(value: Any) -> bool:
    """Loggers and Triton's kernels keep caches, which are nobody else's business."""
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return isinstance(value, nn.Module) or packages.isdisjoint(("torch", "triton", "logging"))


def _slots_of(kind: type) -> list[str]:
    own = [vars(x) for x in kind.__mro__ if "__slots__" in vars(x) and not is_framework(x.__module__)]
    return [name for members in own for name, x in members.items() if inspect.ismemberdescriptor(x)]


def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _contents(owner: Any, names: list[str] | None) -> list[Any]:
    if names is not None and not isinstance(owner, (dict, type)):
        return [getattr(owner, name, _ABSENT) for name in names]
    if names is not None:
        present = owner if isinstance(owner, dict) else vars(owner)
        return [present.get(name, _ABSENT) for name in names]
    if isinstance(owner, types.CellType):
        return [] if owner == types.CellType() else [owner.cell_contents]
    return [x for pair in owner.items() for x in pair] if isinstance(owner, dict) else list(owner)


def _put_back(owner: Any, names: list[str] | None, contents: list[Any]) -> None:
    if names is not None:
        kind: Any = dict if isinstance(owner, dict) else None
        for name, old, new in zip(names, contents, _contents(owner, names)):
            if old is _ABSENT and new is not _ABSENT:
                (kind.pop if kind else delattr)(owner, name)
            elif old is not new:
                (kind.__setitem__ if kind else setattr)(owner, name, old)
    elif isinstance(owner, types.CellType):
        owner.cell_contents = next(iter(contents), None)
    else:
        owner.clear()
        refill = dict(zip(contents[::2], contents[1::2])) if isinstance(owner, dict) else contents
        (owner.update if isinstance(owner, (dict, set)) else owner.extend)(refill)

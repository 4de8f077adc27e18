"""The `coda.*` keys of `torch.compile(options=...)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

PREFIX = "coda."
TARGETS = ("auto", "sm90", "reference", "reference-float32")
RULES = (
    *("causal", "merged", "scale", "shift", "adjoint", "rotation"),
    *("loss", "exponent", "embedding", "recompute", "fuse"),
)


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    min_rows: int = 1024
    low_memory_loss: bool = False
    strict: bool = False
    disable: tuple[str, ...] = ()


def _is_rule_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset)) and all(rule in RULES for rule in value)


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "target": (lambda value: value in TARGETS, f"one of {', '.join(map(repr, TARGETS))}"),
    "min_rows": (lambda value: type(value) is int and value >= 0, "an integer, 0 or more"),
    "low_memory_loss": _FLAG,
    "strict": _FLAG,
    "disable": (_is_rule_list, f"a list of names out of {', '.join(map(repr, RULES))}"),
}


def split_options(options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Ours, checked, and the rest, which are Inductor's."""
    ours: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for key, value in (options or {}).items():
        if not key.startswith(PREFIX):
            others[key] = value
            continue
        name = key.removeprefix(PREFIX).replace("-", "_")
        if name not in _CHECKS:
            valid = ", ".join(PREFIX + field.name for field in dataclasses.fields(Options))
            raise ValueError(f"unknown option {key!r}; the valid ones are {valid}")
        is_valid, expected = _CHECKS[name]
        if not is_valid(value):
            raise ValueError(f"{key} must be {expected}, not {value!r}")
        ours[name] = tuple(sorted(value)) if name == "disable" else value
    return Options(**ours), others

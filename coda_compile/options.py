"""The `coda.*` keys of `torch.compile(options=...)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

PREFIX = "coda."


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    min_rows: int = 1024
    low_memory_loss: bool = False
    strict: bool = False
    disable: tuple[str, ...] = ()
    precision: str = "model"
    keep_bfloat16: tuple[str, ...] = ()
    fp8_forward: bool = False
    fp8_preactivations: bool = False
    fuse_experts: bool = True

    def without(self, rules: Collection[str]) -> Options:
        return dataclasses.replace(self, disable=tuple(sorted({*self.disable, *rules})))


def _checks(targets: Collection[str], rules: Collection[str]) -> dict[str, tuple[Callable[[Any], bool], str]]:
    """For each option, a test of its value and the words for what is expected."""

    def is_name_list(value: Any) -> bool:
        return isinstance(value, (list, tuple, set, frozenset)) and all(
            isinstance(x, str) and x for x in value
        )

    def is_rule_list(value: Any) -> bool:
        return is_name_list(value) and all(rule in rules for rule in value)

    flag = (lambda value: isinstance(value, bool), "True or False")
    return {
        "target": (lambda value: value in tuple(targets), f"one of {', '.join(map(repr, targets))}"),
        "min_rows": (lambda value: type(value) is int and value >= 0, "an integer, 0 or more"),
        "low_memory_loss": flag,
        "strict": flag,
        "fuse_experts": flag,
        "disable": (is_rule_list, f"a list of names out of {', '.join(map(repr, rules))}"),
        "precision": (lambda value: value in ("model", "fp8"), "'model' or 'fp8'"),
        "fp8_forward": flag,
        "fp8_preactivations": flag,
        "keep_bfloat16": (is_name_list, "a list of module names, such as ['down_proj', 'layers.0']"),
    }


def split_options(
    options: Mapping[str, Any] | None, targets: Collection[str], rules: Collection[str]
) -> tuple[Options, dict[str, Any]]:
    """Ours, checked, and the rest, which are Inductor's."""
    checks = _checks(targets, rules)
    ours: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for key, value in (options or {}).items():
        if not key.startswith(PREFIX):
            others[key] = value
            continue
        name = key.removeprefix(PREFIX).replace("-", "_")
        if name not in checks:
            valid = ", ".join(PREFIX + field.name for field in dataclasses.fields(Options))
            raise ValueError(f"unknown option {key!r}; the valid ones are {valid}")
        is_valid, expected = checks[name]
        if not is_valid(value):
            raise ValueError(f"{key} must be {expected}, not {value!r}")
        ours[name] = tuple(sorted(value)) if name in ("disable", "keep_bfloat16") else value
    return Options(**ours), others

"""An attention mask as a formula in its four indices and a few tensors, which are called its tables."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

BLOCK = 128  # the side of the squares of a mask that attention skips or takes whole
BATCH, HEAD, QUERY, KEY = AXES = range(4)

# ("index", axis), ("table", number, axes), ("constant", number, dtype), ("cast", step, dtype), or an ATen
# operator's overload and its operands, each of which is a number or `(step,)`.
Step = tuple[Any, ...]


@dataclass(frozen=True)
class MaskFormula:
    """The last step tells whether a query sees a key."""

    steps: tuple[Step, ...]

    @property
    def axes(self) -> set[int]:
        """Those along which the mask may vary."""
        indexed = {step[1] for step in self.steps if step[0] == "index"}
        return indexed.union(*(step[2] for step in self.steps if step[0] == "table"))

    def evaluate(
        self, call: Callable[..., Any], indices: Sequence[Any], tables: Sequence[Any], device: torch.device
    ) -> Any:
        """`call(operator, ...)` may compute, or add a node to a graph. `indices` are int32."""
        values: list[Any] = []
        for name, *operands in self.steps:
            if name == "index":
                value = indices[operands[0]]
            elif name == "table":
                value = call(
                    torch.ops.aten.index.Tensor, tables[operands[0]], [indices[x] for x in operands[1]]
                )
            elif name == "constant":
                dtype = getattr(torch, operands[1])
                value = call(torch.ops.aten.full.default, [], operands[0], dtype=dtype, device=device)
            elif name == "cast":
                dtype = getattr(torch, operands[1])
                value = call(torch.ops.prims.convert_element_type.default, values[operands[0]], dtype)
            else:
                operator = functools.reduce(getattr, name.split("."), torch.ops.aten)
                value = call(operator, *(values[x[0]] if isinstance(x, Sequence) else x for x in operands))
            values.append(value)
        return values[-1]

    def to_json(self) -> str:
        return json.dumps(self.steps, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> MaskFormula:
        return MaskFormula(tuple(map(tuple, json.loads(text))))

"""What an epilogue computes, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

from coda_compile.ir.sections import Section


def evaluate(
    section: Section, accumulators: Sequence[Any], inputs: Sequence[Any], shape: tuple[int, int]
) -> list[Any]:
    """The [M, N] value of every op."""
    inputs = [x.float() if x.is_floating_point() else x for x in inputs]
    like = next(x for x in (*accumulators, *inputs) if x.is_floating_point())
    leaves = {
        "accumulator": accumulators.__getitem__,
        "load": lambda slot: section.inputs[slot].traits.spread(inputs[slot], *shape),
        "constant": like.new_tensor,
    }
    values: list[Any] = []
    for op in section.ops:
        meaning: Any = op.traits.meaning or leaves[op.name]
        values.append(meaning(*(values[index] for index in op.args), *op.attrs).expand(shape))
    return values

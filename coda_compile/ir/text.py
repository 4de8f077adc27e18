"""A program's epilogues as Python source. Only numbers and the names of primitives reach the text."""

import math
import re
import textwrap
from collections import Counter

from coda_compile.ir.program import Program
from coda_compile.ir.sections import Op, Section
from coda_compile.ir.sizes import ITEM_BYTES

# Python's precedence, so that only the parentheses that matter are written.
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2)}
_UNARY, _ATOM = 3, 4
_LONGEST_INLINE = 50


def epilogue_source(program: Program) -> str:
    return "\n\n\n".join(_epilogue(index, section) for index, section in enumerate(program.sections))


def formula(program: Program) -> str:
    """The epilogues without their plumbing. `acc` is a GEMM's result; other names give an operand's kind."""
    text = re.sub(
        r"(?m)^.* = tile\.(accumulator|load)\(\d+\)\n|maps\.|^def .*\n", "", epilogue_source(program)
    )
    text = re.sub(r"tile\.output\((\d+), (.*)\)  # tile, (\w+)", r"out\1 = \3(\2)", text)
    text = re.sub(r"tile\.output\((\d+), (.*)\)  # (\w+), \w+", r"out\1 = \3(\2)", text)
    return textwrap.dedent(text.replace("tile.", "").replace("\n\n\n", "\n\n"))


def _epilogue(index: int, section: Section) -> str:
    uses = Counter(arg for op in section.ops for arg in op.args)
    uses.update(output.value for output in section.outputs)
    lines = [f"def epilogue_{index}(tile):"]
    texts: list[tuple[str, int]] = []
    for number, op in enumerate(section.ops):
        text, precedence = _expression(op, [texts[arg] for arg in op.args])
        if op.name == "accumulator":
            name = f"acc{op.attrs[0]:d}"
        elif op.name == "load":
            name = f"{section.inputs[op.attrs[0]].kind}{op.attrs[0]:d}"
        elif op.name != "constant" and (uses[number] > 1 or len(text) > _LONGEST_INLINE):
            name = f"v{number}"
        else:
            texts.append((text, precedence))
            continue
        lines.append(f"    {name} = {text}")
        texts.append((name, _ATOM))
    for slot, output in enumerate(section.outputs):
        lines.append(f"    tile.output({slot}, {texts[output.value][0]})  # {output.kind}, {output.dtype}")
    return "\n".join(lines)


def _expression(op: Op, args: list[tuple[str, int]]) -> tuple[str, int]:
    if op.name in _INFIX:
        symbol, precedence = _INFIX[op.name]
        return f"{_wrap(args[0], precedence)} {symbol} {_wrap(args[1], precedence + 1)}", precedence
    if op.name == "neg":
        return f"-{_wrap(args[0], _ATOM)}", _UNARY
    if op.name == "constant":
        number = float(op.attrs[0])
        return (repr(number), _UNARY) if math.isfinite(number) else (f'float("{number}")', _ATOM)
    owner = "tile" if op.traits.reads_tile else "maps"
    attrs = [f'"{attr}"' if attr in ITEM_BYTES else f"{attr:d}" for attr in op.attrs]
    if op.name == "merge":
        attrs[0] = hex(op.attrs[0])
    return f"{owner}.{op.name}({', '.join([text for text, _ in args] + attrs)})", _ATOM


def _wrap(operand: tuple[str, int], precedence: int) -> str:
    return operand[0] if operand[1] >= precedence else f"({operand[0]})"

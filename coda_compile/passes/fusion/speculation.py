"""An epilogue operand that depends on the GEMM's own result, but nearly always has a known value.

For `where(flag, actual, guess)`, the launch first runs on the guess. A second launch then repeats it
in place on the real operand, and returns at once unless the flag is set. The host never waits.
"""

import dataclasses
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Node

from coda_compile.ir.program import Program
from coda_compile.ops.launch import rerun
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.emit import Emitter, refresh_views
from coda_compile.passes.graph.nodes import arg, aten


@contextmanager
def guessing(gemm: Node) -> Iterator[None]:
    """Inside, the GEMM's elementwise users see the guess. Afterwards, every result is exact again."""
    for choice in nodes.find(gemm.graph, aten.where.self) if gemm.meta.get(tags.LIKELY_FALSE) else ():
        if tags.LIKELY_FALSE in choice.meta:
            steps = nodes.followed([gemm], nodes.is_elementwise)
            if users := [user for user in choice.users if user in steps]:
                break
    else:
        yield
        return
    guess = Emitter(choice)(aten.clone.default, arg(choice, 2))
    for user in users:
        user.replace_input_with(choice, guess)
    try:
        yield
    finally:
        for user in users:
            user.replace_input_with(guess, choice)
        for launch in nodes.consumers(guess):
            _repeat(launch, guess, choice)


def _repeat(launch: Node, guess: Node, choice: Node) -> None:
    results = sorted(launch.users, key=lambda result: arg(result, 1))
    decisive = nodes.ancestors_after([choice], launch)
    emit = Emitter.after(choice).as_glue()
    operands = [emit.like(choice, x) if nodes.without_views(x) is guess else x for x in arg(launch, 0)]
    program = dataclasses.replace(Program.from_json(arg(launch, 1)), is_conditional=True)
    flag = emit.reshape(arg(choice, 0), [1])
    again = emit(rerun, [*operands, flag], program.to_json(), *launch.args[2:4], results)
    repeated = [emit(operator.getitem, again, index) for index in range(len(results))]
    for old, new in zip(results, repeated):
        old.replace_all_uses_with(new, lambda user: user is not again and user not in decisive)
    nodes.delay_users(repeated, repeated[-1])
    refresh_views(repeated)

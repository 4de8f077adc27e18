"""What is tried when Inductor's work on one of our graphs fails. Strict mode tries nothing."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule

from coda_compile.ir.target import KernelError
from coda_compile.notices import warn_once
from coda_compile.ops import flex_lowering
from coda_compile.ops.masked_attention import masked_attention_backward
from coda_compile.passes.hooks import Snapshot
from coda_compile.passes.padding.attention import has_masks
from coda_compile.passes.repeats import cuts
from coda_compile.report import failures
from coda_compile.torch_internals import InductorError, inductor_config

_SPARSE = "the build of block-sparse attention"


@dataclass(frozen=True)
class Fallback:
    error: type[Exception]  # or one that it has caused
    words: str = ""  # in that error
    concerns: Callable[[Graph], Any] = lambda graph: True
    disables: tuple[str, ...] = ()
    setting: Callable[[], Any] = contextlib.nullcontext
    failed: str = ""  # what to name in the report. The graph is then not cached.
    warning: str = ""

    def cause_in(self, error: BaseException | None) -> BaseException | None:
        while error and not (isinstance(error, self.error) and self.words in str(error)):
            error = error.__cause__ or error.__context__
        return error


# For a forward or a backward graph. Kernels build while Inductor works, so a failure shows only at the end.
OF_A_PARTITION = (
    Fallback(
        InductorError,
        "PassManager::run failed",
        setting=functools.partial(inductor_config.patch, max_fusion_size=1),
        warning="Triton failed on a kernel, so Inductor merges none in this graph, which is slower",
    ),
    Fallback(KernelError, disables=("fuse",), failed="a kernel's build"),
    # A backward graph is compiled after its forward pass has run, too late to keep the dense mask.
    Fallback(
        InductorError,
        concerns=lambda graph: graph.find_nodes(op="call_function", target=masked_attention_backward),
        setting=flex_lowering.turned_off,
        failed=_SPARSE,
        warning='attention\'s backward pass runs slowly, in plain PyTorch. Add "masks" to coda.disable.',
    ),
)
OF_DYNAMOS_GRAPH = (
    Fallback(InductorError, concerns=has_masks, disables=("masks",), failed=_SPARSE),
    Fallback(
        Exception, concerns=cuts.may_cut, disables=("repeats",), failed="compiling repeated blocks once"
    ),
)


def attempt(
    compile: Callable[[tuple[str, ...]], Any], graph: GraphModule, fallbacks: Sequence[Fallback], phase: str
) -> Any:
    """`compile(disabled rules)`, and after each failure again with the first fallback for it."""
    untried = [fallback for fallback in fallbacks if fallback.concerns(graph.graph)]
    blocks = [(x, Snapshot(x.graph)) for x in graph.modules() if untried and isinstance(x, GraphModule)]
    taken: dict[Fallback, BaseException] = {}
    with contextlib.ExitStack() as settings:
        while True:
            try:
                compiled = compile(tuple(rule for fallback in taken for rule in fallback.disables))
                break
            except Exception as error:
                if not (fallback := next((x for x in untried if x.cause_in(error)), None)):
                    raise
                taken[fallback] = fallback.cause_in(error) or error
            untried.remove(fallback)
            settings.enter_context(fallback.setting())
            for block, snapshot in blocks:
                snapshot.restore()
                block.recompile()
    # Only now is it known that these were the causes.
    for fallback, cause in taken.items():
        if fallback.failed:
            failures.give_up(cause, fallback.failed, phase, None)
        if fallback.warning:
            warn_once(fallback.warning)
    return compiled

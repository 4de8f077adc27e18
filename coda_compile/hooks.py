"""Our passes as Inductor hooks. A pass that fails leaves the graph as it found it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, Node

from coda_compile import journal, lowering, patterns
from coda_compile.fingerprint import source_digest
from coda_compile.options import Options
from coda_compile.passes import algebra, causal, fuse, gemms, replacement
from coda_compile.passes.context import Context
from coda_compile.report import Declined, Report
from coda_compile.torch_internals import CustomGraphPass, inductor_config

FUSE = "post_grad_custom_pre_pass"


def _prepare(graph: Graph, context: Context) -> None:
    if "DDPOptimizer" in str(getattr(graph.owning_module, "compile_subgraph_reason", "")):
        journal.warn_once(
            "torch.compile(DDP(model)) cuts the graph at gradient buckets, which parts norms from their "
            "projections. Set torch._dynamo.config.optimize_ddp = False to keep every fusion."
        )
    replacement.apply_patterns(graph, context)
    causal.drop_masks(graph, context)


_PASSES: dict[str, Callable[[Graph, Context], None]] = {
    "pre_grad_custom_pass": _prepare,
    "joint_custom_pre_pass": algebra.rewrite,
    "joint_custom_post_pass": algebra.finish,
    FUSE: fuse.fuse,
}


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._copy = graph, Graph()
        _copy_nodes(graph, self._copy)

    def restore(self) -> None:
        for node in self._graph.nodes:
            node.args, node.kwargs = (), {}
        for node in list(self._graph.nodes):
            self._graph.erase_node(node)
        _copy_nodes(self._copy, self._graph)


def _copy_nodes(source: Graph, target: Graph) -> None:
    copies: dict[Node, Node] = {}
    for node in source.nodes:
        copies[node] = target.node_copy(node, copies.__getitem__)
        copies[node].name = node.name


def give_up(error: BaseException, what: str, phase: str, report: Report | None) -> None:
    """One warning, and the cause in the report."""
    summary = f"{what} failed with {type(error).__name__}"
    warnings.warn(f"coda: {summary}, so Inductor takes over. Set coda.strict to see the cause.", stacklevel=1)
    journal.publish([Declined(phase, "", "the whole graph", f"{summary}: {error}")], report)


@dataclasses.dataclass(eq=False)
class Hook(CustomGraphPass):
    """One of our passes, after whatever the user has put on the same hook."""

    name: str
    options: Options
    earlier: list[Any]
    report: Report | None
    waits_for_kernels: bool

    def __call__(self, graph: Graph) -> None:
        for hook in self.earlier:
            hook(graph)
        snapshot = None if self.options.strict else Snapshot(graph)
        context = Context(self.options, is_watched=self.report is not None or journal.is_on())
        try:
            _PASSES[self.name](graph, context)
            if self.name == FUSE and self.waits_for_kernels:
                lowering.wait_for_kernels(graph)
        except Exception as error:
            if snapshot is None:
                raise
            snapshot.restore()
            give_up(
                error,
                f"the {_PASSES[self.name].__name__.strip('_')} pass",
                context.phase or "forward",
                self.report,
            )
        else:
            journal.publish(context.entries, self.report)

    def uuid(self) -> Any:
        earlier = [hook.uuid() if isinstance(hook, CustomGraphPass) else None for hook in self.earlier]
        if None in earlier:
            return None
        surroundings = earlier, patterns.fingerprint(), gemms.may_copy_saved_tensors()
        return repr((source_digest("**/*.py"), self.name, self.options, surroundings))

    def __deepcopy__(self, memo: Any) -> Hook:
        # Inductor copies its configuration; entries must still reach the one report.
        return self


def hooks(
    options: Options,
    settings: Mapping[str, Any],
    report: Report | None = None,
    waits_for_kernels: bool = False,
) -> dict[str, Any]:
    """The Inductor settings that run our passes."""
    return {
        name: Hook(
            name,
            options,
            others_on(settings.get(name, getattr(inductor_config, name))),
            report,
            waits_for_kernels,
        )
        for name in _PASSES
    }


def others_on(setting: Any) -> list[Any]:
    """The passes on a hook that are not ours."""
    passes = list(setting) if isinstance(setting, (list, tuple)) else [setting] if setting else []
    return [other for found in passes for other in (found.earlier if isinstance(found, Hook) else [found])]

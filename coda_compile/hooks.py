"""Our passes as Inductor hooks. A pass that fails leaves the graph as it found it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from coda_compile import failures, journal, lowering, patterns, target
from coda_compile.fingerprint import source_digest
from coda_compile.options import Options
from coda_compile.passes import algebra, budget, causal, fuse, gemms, nodes, replacement, streams
from coda_compile.passes.context import Context
from coda_compile.report import Report
from coda_compile.torch_internals import (
    CustomGraphPass,
    CustomPartitionerFn,
    InferenceAwarePass,
    inductor_config,
    min_cut_rematerialization_partition,
)

FUSE = "post_grad_custom_pre_pass"
_PARTITIONER = "custom_partitioner_fn"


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
        nodes.copy_nodes(graph, self._copy)

    def restore(self) -> None:
        for node in self._graph.nodes:
            node.args, node.kwargs = (), {}
        for node in list(self._graph.nodes):
            self._graph.erase_node(node)
        nodes.copy_nodes(self._copy, self._graph)


@dataclasses.dataclass(eq=False)
class Hook(InferenceAwarePass):
    """One of our passes, after whatever the user has put on the same hook."""

    name: str
    options: Options
    earlier: list[Any]
    report: Report | None
    is_in_plain_inductor: bool  # then no backend of ours has checked the GPU, or will catch a failed build

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for hook in self.earlier:
            is_aware = InferenceAwarePass is not CustomGraphPass and isinstance(hook, InferenceAwarePass)
            hook(graph, is_inference=is_inference) if is_aware else hook(graph)
        if self._is_blocked():
            return
        snapshot = None if self.options.strict else Snapshot(graph)
        options = dataclasses.replace(self.options, target=target.definite(self.options.target))
        context = Context(options, is_watched=self.report is not None or journal.is_on())
        try:
            if not streams.declines(graph, context, is_reported=self.name == FUSE):
                _PASSES[self.name](graph, context)
            if self.name == FUSE and self.is_in_plain_inductor:
                lowering.wait_for_kernels(graph)
        except Exception as error:
            if snapshot is None:
                raise
            snapshot.restore()
            name = _PASSES[self.name].__name__.strip("_")
            failures.give_up(error, f"the {name} pass", context.phase or "forward", self.report)
        else:
            journal.publish(context.entries, self.report)

    def _is_blocked(self) -> bool:
        """`enable()` must not start CUDA, so the GPU is first looked at here."""
        obstacle = self.is_in_plain_inductor and target.obstacle(self.options.target)
        if obstacle:
            target.warn_of(obstacle)
        return bool(obstacle)

    def uuid(self) -> Any:
        earlier = [hook.uuid() if isinstance(hook, CustomGraphPass) else None for hook in self.earlier]
        if None in earlier:
            return None
        surroundings = patterns.fingerprint(), gemms.may_copy_saved_tensors(), self._is_blocked()
        ours = source_digest("**/*.py"), self.name, self.options, failures.generation()
        return repr((ours, earlier, surroundings))

    def __deepcopy__(self, memo: Any) -> Hook:
        # Inductor copies its configuration; entries must still reach the one report.
        return self


@dataclasses.dataclass
class Partitioner(CustomPartitionerFn):
    """Inductor's partitioner, or the user's, held to the memory budget."""

    earlier: Any

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> budget.Halves:
        partition = self.earlier or min_cut_rematerialization_partition
        weights = kwargs.get("static_lifetime_input_indices") or ()
        return budget.partition_within_budget(
            gm, lambda joint: partition(joint, joint_inputs, **kwargs), kwargs["num_fwd_outputs"], weights
        )

    def uuid(self) -> Any:
        return self.earlier.uuid() if self.earlier else "coda"


def hooks(
    options: Options,
    settings: Mapping[str, Any],
    report: Report | None = None,
    is_in_plain_inductor: bool = False,
) -> dict[str, Any]:
    """The Inductor settings that run our passes."""

    def current(name: str) -> Any:
        return settings.get(name, getattr(inductor_config, name))

    partitioner = current(_PARTITIONER)
    hook = functools.partial(Hook, options=options, report=report, is_in_plain_inductor=is_in_plain_inductor)
    return {name: hook(name, earlier=others_on(current(name))) for name in _PASSES} | {
        _PARTITIONER: partitioner if isinstance(partitioner, Partitioner) else Partitioner(partitioner)
    }


def others_on(setting: Any) -> list[Any]:
    """The passes on a hook that are not ours."""
    passes = list(setting) if isinstance(setting, (list, tuple)) else [setting] if setting else []
    return [other for found in passes for other in (found.earlier if isinstance(found, Hook) else [found])]

"""The pipeline's stages as Inductor hooks. A stage that fails leaves the graph as it found it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from coda_compile.fingerprint import source_digest
from coda_compile.ir.target import Target
from coda_compile.notices import warn_once
from coda_compile.ops import flash_kernels, loading
from coda_compile.options import Options
from coda_compile.passes import dumps, pipeline
from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Boundary, Context
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.inductor import budget, donations
from coda_compile.passes.patterns import registry
from coda_compile.passes.stages import Stage
from coda_compile.report import failures, journal
from coda_compile.report.report import Report
from coda_compile.torch_internals import (
    CustomGraphPass,
    CustomPartitionerFn,
    InferenceAwarePass,
    allow_guards_on_declared_ranges,
    attention_kernels,
    copy_input_sources,
    forget_node_order,
    get_donated_idxs,
    inductor_config,
    is_inside_a_transform,
    min_cut_rematerialization_partition,
    stable_topological_sort,
    view_to_reshape,
)
from coda_compile.torch_repairs import mend_autograd_cache, mend_donation, mend_loop_reordering, mend_reshapes

Choose = Callable[[Any], tuple[Target | None, str | None]]  # from a graph's devices: a target, and a warning
FUSE = Stage.FUSION.value
PARTITIONER = "custom_partitioner_fn"
_MOST_NODES_TO_PLAN_TWICE = 1500  # a larger graph takes longer to plan than its kernels to build


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._copy = graph, Graph()
        nodes.copy_nodes(graph, self._copy)
        copy_input_sources(graph, self._copy)

    def restore(self) -> None:
        for node in self._graph.nodes:
            node.args, node.kwargs = (), {}
        for node in list(self._graph.nodes):
            self._graph.erase_node(node)
        nodes.copy_nodes(self._copy, self._graph)
        copy_input_sources(self._copy, self._graph)
        forget_node_order(self._graph)


@dataclasses.dataclass(eq=False)
class Hook(InferenceAwarePass):
    """One stage of our pipeline, after whatever the user has put on the same hook."""

    stage: Stage
    options: Options
    target: Target
    earlier: list[Any]
    report: Report | None
    # Inside plain Inductor, no backend of ours has looked at the GPU, or will catch a failed build.
    choose: Choose | None
    boundary: Boundary | None
    float32_gradients: tuple[int, ...] = ()

    def target_for(self, graph: Graph) -> Target | None:
        if not self.choose:
            return self.target
        values = (x.meta.get("val", example(x)) for x in graph.find_nodes(op="placeholder"))
        target, warning = self.choose({x.device for x in values if isinstance(x, Tensor)})
        if warning:
            warn_once(warning)
        return target

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for hook in self.earlier:
            is_aware = InferenceAwarePass is not CustomGraphPass and isinstance(hook, InferenceAwarePass)
            hook(graph, is_inference=is_inference) if is_aware else hook(graph)
        if not (target := self.target_for(graph)):
            return
        allow_guards_on_declared_ranges()
        mend_donation(donations.shared_results)
        mend_loop_reordering()
        mend_reshapes()
        if self.stage is Stage.PARTITION:  # Inductor puts its patterns' nodes in order only after this hook
            stable_topological_sort(graph)
        snapshot = None if self.options.strict else Snapshot(graph)
        context = Context(
            self.options,
            target,
            self.report is not None or journal.is_on(),
            self.boundary,
            self.float32_gradients,
            self.report is not None,
        )
        prefix, doing = self.stage.name.lower(), "a pass"
        dumps.dump(graph, prefix)
        try:
            for step in pipeline.passes_for(self.stage, graph, context):
                doing = f"the {step.name} pass"
                step.apply(graph, context)
                dumps.dump(graph, f"{prefix}_{step.name}")
            if self.stage is Stage.FUSION and self.choose:
                doing = "a kernel's build"
                loading.wait_for_kernels(graph)
        except Exception as error:
            if snapshot is None:
                raise
            snapshot.restore()
            for step in pipeline.vital_passes(self.stage):
                step.apply(graph, context)
            failures.give_up(error, doing, context.phase or "forward", self.report)
        else:
            journal.publish(context.entries, self.report)

    def start_builds(self, backward: GraphModule) -> None:
        """Plans a copy of the backward graph now, so that its kernels build beside the forward graph's."""
        target = self.target_for(backward.graph)
        is_tuned = inductor_config.max_autotune or inductor_config.max_autotune_gemm
        if is_tuned or not (target and target.device_type and target.has_kernels):
            return
        graph, context = Graph(), Context(self.options, target, boundary=self.boundary)
        nodes.copy_nodes(backward.graph, graph)
        with contextlib.suppress(Exception):  # it will fail again in its turn, and say why
            view_to_reshape(GraphModule(backward, graph))
            for step in pipeline.passes_for(Stage.FUSION, graph, context):
                step.apply(graph, context)
            loading.start_builds(graph)

    def uuid(self) -> Any:
        earlier = [hook.uuid() if isinstance(hook, CustomGraphPass) else None for hook in self.earlier]
        # Module names are in no cache key.
        if None in earlier or self.options.keep_bfloat16:
            return None
        # A cached graph brings its guards along, and this is all of ours that runs for it.
        allow_guards_on_declared_ranges()
        surroundings = (
            registry.fingerprint(),
            gemms.may_copy_saved_tensors(),
            attention_kernels(),
            flash_kernels.version(),
            is_inside_a_transform(),
            # torch 2.11's keys omit these types.
            [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")],
            torch.get_default_dtype(),
            self.boundary and list(map(sorted, self.boundary)),
            self.float32_gradients,
            get_donated_idxs(),  # Inductor's key omits which saved tensors a backward graph overwrites
            getattr(self.choose(())[0], "name", "") if self.choose else None,
        )
        # No pass runs for a cached graph, so a process that dumps has keys of its own.
        process = failures.generation(), dumps.folder() and os.getpid()
        return repr((source_digest("**/*.py"), self.stage, self.options, earlier, surroundings, process))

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
        forward, backward = budget.partition_within_budget(
            gm, lambda joint: partition(joint, joint_inputs, **kwargs), kwargs["num_fwd_outputs"], weights
        )
        backward.graph.output_node().meta[tags.WEIGHTS] = frozenset(weights)
        for half in (forward, backward):  # Inductor's key holds a module's notes, but none of a node's
            half.meta[tags.STEERING] = repr(list(map(_steering, half.graph.nodes)))
        fuser = getattr(inductor_config, FUSE)
        is_compiled = isinstance(fuser, Hook) and not fuser.report
        if is_compiled and len(backward.graph.nodes) <= _MOST_NODES_TO_PLAN_TWICE:
            fuser.start_builds(backward)
        return forward, backward

    def uuid(self) -> Any:
        return self.earlier.uuid() if self.earlier else "coda"


def _steering(node: Node) -> Any:
    """What the joint graph tells the fusion stage about a node."""
    own = (key for key in node.meta if key.startswith(tags.PREFIX) and key not in tags.FOR_THE_REPORT)
    return nodes.is_backward(node), [(key, node.meta[key]) for key in sorted(own)]


def hooks(
    options: Options,
    target: Target,
    settings: Mapping[str, Any],
    report: Report | None = None,
    choose: Choose | None = None,
    boundary: Boundary | None = None,
) -> dict[str, Any]:
    """The Inductor settings that run our passes."""

    def current(name: str) -> Any:
        return settings.get(name, getattr(inductor_config, name))

    mend_autograd_cache(writes.writes_to_shared_input)
    partitioner = current(PARTITIONER)
    return {
        x.value: Hook(x, options, target, others_on(current(x.value)), report, choose, boundary)
        for x in Stage
    } | {PARTITIONER: partitioner if isinstance(partitioner, Partitioner) else Partitioner(partitioner)}


def without_ours(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for plain Inductor, even after `enable()`."""
    plain = dict(settings)
    for name in (*(stage.value for stage in Stage), PARTITIONER):
        current = settings.get(name, getattr(inductor_config, name))
        if isinstance(current, Hook):
            plain[name] = dataclasses.replace(current, choose=lambda devices: (None, None))
        elif isinstance(current, Partitioner):
            plain[name] = current.earlier
    return plain


def others_on(setting: Any) -> list[Any]:
    """The passes on a hook that are not ours."""
    passes = list(setting) if isinstance(setting, (list, tuple)) else [setting] if setting else []
    return [other for found in passes for other in (found.earlier if isinstance(found, Hook) else [found])]

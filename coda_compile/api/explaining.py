"""`explain`: plan a function as the backend would, and report on it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from coda_compile import backend, parts
from coda_compile.api import dry_runs, graph_breaks, saved_bytes
from coda_compile.api.training.calls import compiling_with
from coda_compile.kernels.target import choose
from coda_compile.options import Options
from coda_compile.packing import running
from coda_compile.passes import hooks
from coda_compile.passes.graph.nodes import arg, fake, is_tensor
from coda_compile.report.entries import Declined, Saved
from coda_compile.report.report import Report
from coda_compile.torch_internals import (
    TracingContext,
    V,
    compile_fx,
    dynamo_config,
    fake_tensor_prop,
    functorch_config,
    graph_break_reasons,
    inductor_config,
    view_to_reshape,
)

_calls = itertools.count()


def explain(fn: Callable[..., Any], options: Mapping[str, Any] | None = None) -> Callable[..., Report]:
    """`explain(fn)(*args, **kwargs)` tells what `torch.compile(fn, backend="coda", options=options)` does.

    It calls `fn` once and plans both passes. It compiles no kernel, computes no gradient, and
    puts back the random state and any buffer that the call changes.
    """
    return _explainer(fn, options, computes=True, counts_saved=True)


def explain_without_running(
    fn: Callable[..., Any],
    options: Mapping[str, Any] | None = None,
    counts_saved: bool = False,
    cuts_every_block: bool = False,
) -> Callable[..., Report]:
    """Activations are left uninitialised, so that a model of any size can be planned."""
    return _explainer(fn, options, False, counts_saved, cuts_every_block)


def _explainer(
    fn: Callable[..., Any],
    options: Mapping[str, Any] | None,
    computes: bool,
    counts_saved: bool,
    cuts_every_block: bool = False,
) -> Callable[..., Report]:
    backend.parse_options(options)

    def run(*args: Any, **kwargs: Any) -> Report:
        report, routers, earlier_breaks = Report(), [], len(graph_break_reasons)
        with contextlib.ExitStack() as undo:

            def plan(graph: GraphModule, inputs: Sequence[Any], **own: Any) -> Any:
                """A prepared model brings options of its `own`."""
                ours, settings = backend.parse_options(
                    {**own.get("options", {}), **(options or {})}, own.get("mode")
                )
                routers.append(graph_breaks.picks_top_k(graph.graph))
                target, obstacle = choose(ours.target, backend.devices_of(inputs))
                if obstacle:
                    report.add(Declined("forward", "", getattr(fn, "__name__", type(fn).__name__), obstacle))
                if not target:
                    return graph.forward
                ours = dataclasses.replace(ours, target=target.name)

                def plan_one(graph: GraphModule, inputs: Sequence[Any], own: Options) -> Any:
                    planner = _Planner(report, settings, _compiler(undo, computes), counts_saved)
                    planned = parts.compile_each(
                        graph, inputs, own, settings, planner, report, cuts_every_block
                    )
                    saved = planner.saved()

                    def call(*arguments: Any) -> Any:
                        report.saved += saved  # after a graph break, one graph may serve every layer
                        return planned(*arguments)

                    return call

                def plan_opened(graph: GraphModule, inputs: Sequence[Any]) -> Any:
                    return running.compile_graph(graph, inputs, ours, settings, plan_one, report)

                compiled = parts.with_weights_opened(graph, inputs, ours, settings, plan_opened, report)
                return compiled if computes else dry_runs.undisturbed(compiled)

            vars(plan)["coda_options"] = options or {}
            undo.enter_context(_planning())
            undo.enter_context(compiling_with(lambda arguments: arguments | {"backend": plan}))
            if not computes:
                undo.enter_context(dry_runs.WithoutLargeWork())
            result = torch.compile(in_a_new_frame(fn), backend=plan)(*args, **kwargs)
        report.graph_breaks += graph_breaks.as_entries(graph_break_reasons[earlier_breaks:], any(routers))
        graph_breaks.blame_for_logits(report, result)
        return report

    return run


class _Planner:
    """Plans each part of one graph. What a part's pieces share is reported for each of them."""

    def __init__(
        self, report: Report, settings: Mapping[str, Any], compiler: Any, counts_saved: bool
    ) -> None:
        self._report, self._settings, self._compiler, self._counts = report, settings, compiler, counts_saved
        self._ours: list[Any] = []
        self._theirs: list[Any] = []

    def __call__(self, part: parts.Part) -> Any:
        theirs = saved_bytes.kept_by_inductor(part, self._settings) if self._counts else None
        meter = saved_bytes.Meter(part.settings[hooks.PARTITIONER].earlier)
        lists = [
            getattr(self._report, name)
            for name in ("rewrites", "fusions", "declined", "leftovers", "precisions")
        ]
        known = list(map(len, lists))
        planned = compile_fx(
            part.module, part.inputs, self._compiler, part.settings | {hooks.PARTITIONER: meter}
        )
        entries = [entry for own, count in zip(lists, known) for entry in own[count:]]
        for piece in part.pieces[1:]:
            names = piece.module_names(like=part.pieces[0])
            for entry in entries:
                self._report.add(entry.renamed(names))
        if meter.kept is not None and theirs is not None:
            self._ours.append((part, meter.kept))
            self._theirs.append((part, theirs))
        return planned

    def saved(self) -> list[Saved]:
        return [Saved(saved_bytes.total(self._ours), saved_bytes.total(self._theirs))] if self._ours else []


def in_a_new_frame(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts compiles for each code object, and ours must not use up the function's own limit."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"explained_{next(_calls)}")
    return call


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        torch.random.fork_rng(devices),
        functorch_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        dynamo_config.patch(recompile_limit=dynamo_config.accumulated_recompile_limit),
    ):
        yield


def run_fusion_pass(graph: GraphModule, inputs: Sequence[Any], is_inference: bool = False) -> None:
    """What Inductor does to a partitioned graph, up to and including our hook."""
    view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        getattr(inductor_config, hooks.FUSE)(graph.graph, is_inference)
    _report_strides(graph)
    graph.recompile()


def _compiler(undo: contextlib.ExitStack, computes: bool) -> Callable[..., Any]:
    def plan_without_compiling(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        view_to_reshape(graph)
        unfused = dry_runs.eager_copy(graph)
        dry_run = None if computes else dry_runs.results_from_integers(unfused)
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        copies = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        mutated = [names.index(arg(node, 0).name) for node in copies if arg(node, 0).name in names]
        run_fusion_pass(graph, inputs, kwargs.get("is_inference", False))

        def call(arguments: list[Any]) -> Any:
            if dry_run:
                return dry_run(arguments)
            for index in mutated:
                undo.callback(arguments[index].data.copy_, arguments[index].detach().clone())
            return unfused(*arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    return plan_without_compiling


def _report_strides(graph: GraphModule) -> None:
    """As Inductor does: the backward pass is planned for the strides that saved tensors really have."""
    reported = TracingContext.get().output_strides
    if reported is not None:
        for node in arg(graph.graph.output_node(), 0):
            reported.append(fake(node).stride() if is_tensor(node) else None)
